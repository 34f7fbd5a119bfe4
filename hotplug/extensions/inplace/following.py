"""Tells which files have been saved, and reads each once it is whole."""

from __future__ import annotations

import contextlib
import math
import os
import time
from collections import defaultdict
from collections.abc import Iterable

from hotplug.base import log
from hotplug.sources.files import reading
from hotplug.sources.files.debounce import GRACE
from hotplug.sources.files.reading import FileContents, Signature
from hotplug.sources.watch import watchers
from hotplug.sources.watch.events import FileEvent
from hotplug.sources.watch.watchers import NullWatcher, Watcher

_BACKSTOP_PERIOD = 2.0
_POLL_PERIOD = 0.25
_STEP = 0.01
_STILL_ENOUGH = 0.1
"""Where nothing says whether a writer has finished, a file must be unchanged for this long."""


class FileFollower:
    """Watches single files. One thread waits, and the caller's lock guards the other methods."""

    def __init__(self, uses_events: bool) -> None:
        self.watcher: Watcher = NullWatcher()
        self._has_events = False
        self._signatures: dict[str, Signature | None] = {}
        """For each file, its signature when it was last read, if that can be relied on."""
        self._spellings: dict[str, set[str]] = defaultdict(set)
        """For each path that an event may name, the files that it concerns."""
        self._directories: set[str] = set()
        self._due: dict[str, float] = {}
        """The files to read, and since when each has been seen in its present state."""
        self._whole: set[str] = set()
        self._next_rescan = 0.0
        if uses_events and watchers.can_have_events():
            try:
                self.watcher, self._has_events = watchers.open_watcher(), True
            except (OSError, ImportError) as error:
                self._fall_back(error)

    def follow(self, paths: Iterable[str]) -> None:
        """Begin to watch files. They may have changed before that, so they are due at once."""
        directories = set()
        for path in paths:
            self._signatures[path] = None
            self._due.setdefault(path, time.monotonic())
            for spelling in {path, os.path.realpath(path) if os.path.islink(path) else path}:
                self._spellings[spelling].add(path)
                directories.add(os.path.dirname(spelling))
        self._watch(directories - self._directories)

    def wait(self, longest: float) -> list[FileEvent]:
        timeout = _STEP if self._due else min(longest, self._next_rescan - time.monotonic())
        try:
            return self.watcher.wait(max(timeout, 0))
        except OSError as error:  # The program has closed our descriptors.
            self.watcher = NullWatcher()
            self._fall_back(error)
            return []

    def note(self, events: Iterable[FileEvent]) -> None:
        for path, kind in events:
            if kind == "lost" or path in self._directories:
                self._next_rescan = 0.0
            for file in self._spellings.get(path, ()):
                self._due[file] = time.monotonic()
                if kind == "whole":
                    self._whole.add(file)
                elif kind == "writing":
                    self._whole.discard(file)

    def catch_up(self) -> None:
        """Take in what has changed since the last wait. Only the thread that waits may call it."""
        if not self._has_events:
            self._rescan()
        with contextlib.suppress(OSError):  # The next wait meets this too, and deals with it.
            self.note(self.watcher.take())

    def due(self, rescan: bool = False) -> list[str]:
        """Return the files that may have changed. Now and then, all are compared with the disk."""
        if rescan or time.monotonic() >= self._next_rescan:
            self._rescan()
        return list(self._due)

    def read(self, path: str, is_asked: bool) -> tuple[bool, FileContents | None]:
        """Return whether a due file has settled, and what it holds, or `None` if it is gone."""
        since = self._due.pop(path)
        found = reading.read(path, path)
        if not self._is_settled(path, found, time.monotonic() - since, is_asked):
            self._due[path] = since
            return False, None
        self._whole.discard(path)
        self._signatures[path] = found.signature if found and found.reliable else None
        return True, found

    def _is_settled(
        self, path: str, found: FileContents | None, waited: float, asked: bool
    ) -> bool:
        age = time.time() - found.signature[-1] / 1e9 if found else 0.0
        if found is None or not found.data:  # Some editors leave it missing, and then empty.
            return max(waited, age) >= GRACE
        if found.open is None:
            return asked or path in self._whole or max(waited, age) >= _STILL_ENOUGH
        return not found.open or age >= reading.STILL

    def _rescan(self) -> None:
        started = time.monotonic()
        self._watch(self._directories)  # A watch dies with its directory.
        for path, known in self._signatures.items():
            if known is None or _signature(path) != known:
                self._due.setdefault(path, started)
        period = _BACKSTOP_PERIOD if self._has_events else _POLL_PERIOD
        cost = time.monotonic() - started
        self._next_rescan = started + max(period, min(cost * (400 if self._has_events else 20), 10))

    def _watch(self, directories: set[str]) -> None:
        self._directories |= directories
        try:
            self.watcher.watch(dict.fromkeys(directories, True))
        except OSError as error:
            if self._has_events:
                self._fall_back(error)

    def _fall_back(self, error: Exception) -> None:
        self._has_events, self._next_rescan = False, -math.inf
        log.warning(f"{getattr(error, 'strerror', None) or error}; polling the files to patch")


def _signature(path: str) -> Signature | None:
    try:
        return reading.signature(os.stat(path))
    except OSError:
        return None
