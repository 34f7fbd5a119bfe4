"""Holds changes back until the copy that made them is over, so that they go live together.

Otherwise a new helper could serve under an old plugin, a pair that nobody has tested.
"""

from __future__ import annotations

import contextlib
import math
import os
import time
from collections.abc import Iterator
from typing import Protocol

from hotplug.base import log
from hotplug.sources.catalog import Catalog
from hotplug.sources.files import listing, reading
from hotplug.sources.files.debounce import QUIET
from hotplug.sources.unit import Pending, ScanContext, Source
from hotplug.sources.watch.copiers import Copiers
from hotplug.sources.watch.events import FileEvent

_BURST_TIMEOUT = 2.0
"""Seconds after which changes go live even if the burst goes on."""
_COPIER_TIMEOUT = 0.5
"""Seconds without a new event after which a running copier is taken to be working elsewhere."""
_COPIER_STEP = 0.002
_SAME_BURST = 0.05
"""A unit that began to change this many seconds before a burst is not waited for."""
_RESTLESS_AFTER = 10
"""How many settle periods may pass before a folder that is never still is reported."""


class Batcher(Protocol):
    """Decides when the changes that the catalog has collected may be taken."""

    def note(self, event: FileEvent, is_source: bool, now: float) -> None:
        """Take in an event. `is_source` is false for a path that no unit depends on."""

    def check(self, context: ScanContext, found_more: bool) -> Pending | None:
        """After each scan: return when to scan again, or `None` if the changes may be taken."""

    def reset(self) -> None:
        """Start afresh, because the changes have been taken."""


class BurstBatcher:
    """The default. It lets a single save through at once, and waits for the end of a burst.

    The signs of a burst are events for two source files, a source file that is deleted (as git and
    tar do before they write one), and a running copier. A poll sees no events, so what it finds
    must be confirmed by another poll.
    """

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._copiers = Copiers()
        self._changing_since: dict[str, float] = {}
        self._held_since: float | None = None
        self._was_copying = self._is_burst = False
        self._paths: set[str] = set()
        self._first_event = self._last_event = -math.inf

    def note(self, event: FileEvent, is_source: bool, now: float) -> None:
        is_over = now > min(self._last_event + QUIET, self._first_event + _BURST_TIMEOUT)
        if is_over and self._held_since is None:
            self._paths, self._is_burst, self._first_event = set(), False, now
        # A copy writes each path once. A file that a plugin keeps writing prolongs nothing.
        is_new = event.path not in self._paths
        if is_source and (event.kind == "deleted" or (is_new and self._paths)):
            self._is_burst = True
        if is_new and (is_source or (self._paths and self._is_in_folder(event.path))):
            self._paths.add(event.path)
            self._last_event = now

    def check(self, context: ScanContext, found_more: bool) -> Pending | None:
        now, changed = context.now, self._catalog.changed
        unsettled = _unsettled_files(self._catalog)
        since = {name: self._changing_since.get(name, now) for name in (*changed, *unsettled)}
        self._changing_since = since
        if not changed:
            return None
        if self._held_since is None:
            self._held_since = now
        if now > self._held_since + _BURST_TIMEOUT:
            return None
        began = min(since[name] for name in changed) - _SAME_BURST
        waits = [until for name, until in unsettled.items() if since[name] >= began]
        if not context.has_events and (found_more or self._was_copying):
            self._is_burst, self._last_event = True, now
        self._was_copying = now < self._last_event + _COPIER_TIMEOUT and self._copiers.are_at_work()
        if self._is_burst and now < self._last_event + QUIET:
            return Pending(self._last_event + QUIET)
        if self._was_copying:
            return Pending(now + _COPIER_STEP)
        return Pending(min(waits)) if waits else None

    def reset(self) -> None:
        self._held_since, self._paths = None, set()
        self._was_copying = self._is_burst = False
        self._changing_since = {
            name: since
            for name, since in self._changing_since.items()
            if name not in self._catalog.changed
        }
        self._copiers.forget()

    def _is_in_folder(self, path: str) -> bool:
        return any(path.startswith(each.index.real + os.sep) for each in self._catalog.folders)


class SettleBatcher:
    """The `settle` setting. It waits until nothing in the folders has changed for so many seconds.

    It compares listings and uses no events, because a slow copy spends its time on data files and
    temporary files, in folders or on mounts that give no events.
    """

    def __init__(self, catalog: Catalog, seconds: float) -> None:
        self._catalog, self._seconds = catalog, seconds
        self._files: dict[str, reading.Signature] | None = None
        self._next_listing = self._still_since = self._warn_at = -math.inf

    def note(self, event: FileEvent, is_source: bool, now: float) -> None:
        return None

    def check(self, context: ScanContext, found_more: bool) -> Pending | None:
        now = context.now
        if not self._catalog.changed:
            return None
        if found_more:
            self._still_since = time.monotonic()
        if now < self._next_listing:
            return Pending(self._next_listing)
        self._compare_listings()
        end = self._still_since + self._seconds
        if now < end:
            self._next_listing = min(time.monotonic() + self._seconds / 4, end)
            return Pending(self._next_listing)
        waits = _unsettled_files(self._catalog).values()
        return Pending(min(waits)) if waits else None

    def reset(self) -> None:
        self._files, self._next_listing = None, -math.inf

    def _compare_listings(self) -> None:
        folders = self._catalog.folders
        files = {path: sign for folder in folders for path, sign in _walk(folder.index.real)}
        before, self._files, now = self._files, files, time.monotonic()
        if before is None:
            self._still_since, self._warn_at = now, now + _RESTLESS_AFTER * self._seconds
        elif different := before.items() ^ files.items():
            self._still_since = now
            if now > self._warn_at:
                self._warn_at = math.inf
                log.warning(
                    f"changes are waiting, because {log.short_path(max(different)[0])} keeps "
                    f"changing (settle is {self._seconds:g} s); if no copy is running, move that "
                    "file out of the folder, or run `hotplug reload`"
                )


def _unsettled_files(catalog: Catalog) -> dict[str, float]:
    sources: list[Source] = [*catalog.folders, catalog.resources]
    return {name: until for each in sources for name, until in each.unsettled.items()}


def _walk(top: str) -> Iterator[tuple[str, reading.Signature]]:
    """Everything below a folder, except what is behind symlinks, in hidden folders and caches."""
    directories = [top]
    while directories:
        with contextlib.suppress(PermissionError, FileNotFoundError):
            for entry in listing.entries(directories.pop()):
                if entry.name == "__pycache__":
                    continue
                if not entry.is_dir(follow_symlinks=False):
                    yield entry.path, reading.signature(entry.stat(follow_symlinks=False))
                elif not entry.name.startswith("."):
                    yield entry.path, ()
                    directories.append(entry.path)
