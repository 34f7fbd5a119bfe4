"""The resources that plugins have asked for, as a source of units.

Nobody knows which files a plugin reads until it runs. So the thread that runs it reads a resource
for the first time, with `open`, and hands it over with `add`. From then on the loader follows it
as it follows source. A host whose plugins ask for none has nothing here to scan or to watch.
"""

from __future__ import annotations

import os
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from hotplug.base.errors import HotplugError, Problem
from hotplug.base.files import is_inside
from hotplug.concurrency import threads
from hotplug.sources import resource_names
from hotplug.sources.files.debounce import GRACE
from hotplug.sources.files.listing import NOTHING
from hotplug.sources.files.reading import STILL
from hotplug.sources.files.watch_map import WatchMap
from hotplug.sources.folder import Folder
from hotplug.sources.resources.tracker import NO_ROOT, Root, Tracker
from hotplug.sources.trust import Trust
from hotplug.sources.unit import Findings, ScanContext, Source, Unit, same

if TYPE_CHECKING:
    from hotplug.sources.signing.signed_folder import SignedFolder

_OPEN_TIMEOUT = STILL + 1
"""Seconds for which a first read waits for a writer to finish."""


class Resources:
    """Follows resources. Any thread may `open` one; `add` and `drop` need the state's lock."""

    problem: Problem | None = None

    def __init__(
        self,
        trust: Trust,
        folders: Callable[[], Sequence[Folder | SignedFolder]],
        installed: Source,
    ) -> None:
        self.units: dict[str, Unit] = {}
        self.unsettled: dict[str, float] = {}
        self.findings = Findings()
        self.watches = WatchMap()
        self.inherited: dict[str, Unit] = {}
        """In a spawned worker, the verified files of its parent, which the disk may have lost."""
        self._trust, self._folders, self._installed = trust, folders, installed
        self._trackers: dict[str, Tracker] = {}
        self._added: deque[str] = deque()
        self._noted: set[str] = set()
        self._roots: dict[str, Root] = {}

    # What the threads that run plugins call.

    def folder_paths(self) -> list[str]:
        return [folder.path for folder in self._folders()]

    def open(self, name: str) -> Tracker:
        """Read a resource for the first time. Raises `HotplugError` if it never stops changing."""
        tracker, deadline = _new_tracker(name), time.monotonic() + _OPEN_TIMEOUT
        tracker.unit = self.inherited.pop(name, None)
        folder = self._folder_of(tracker)
        while pending := self._refresh(tracker, folder, ScanContext(time.monotonic(), asked=True)):
            if pending > deadline:
                raise HotplugError(f"{tracker.path} is still being written; wait for its writer")
            threads.sleep(max(pending - time.monotonic(), 0))
        return tracker

    def add(self, tracker: Tracker) -> Unit:
        assert tracker.unit is not None
        self.units[tracker.name], self._trackers[tracker.name] = tracker.unit, tracker
        self._added.append(tracker.name)
        return tracker.unit

    def secret_text(self, name: str) -> bytes | None:
        """The contents of a secret's file, which its unit leaves out."""
        text: bytes | None = getattr(self._trackers[name], "data", None)
        return text

    # What the loader calls.

    @property
    def has_new(self) -> bool:
        """Whether a resource has been added that is not watched yet."""
        return bool(self._added)

    def drop(self, name: str) -> None:
        del self.units[name], self._trackers[name]
        self.unsettled.pop(name, None)
        self.watches.set_unit(name, NOTHING)

    def directories(self) -> dict[str, bool]:
        return self.watches.directories

    def note(self, path: str) -> bool:
        if not self._trackers:
            return False
        neighbours = self.watches.listers(os.path.dirname(path))
        concerned = {name for name in neighbours if self._trackers[name].is_concerned(path)}
        concerned |= self.watches.owners_of_path(path)
        self._noted |= concerned
        return bool(concerned)

    def scan(self, context: ScanContext) -> set[str]:
        """The folders have just been scanned, so resources come from the same release as source."""
        if not (self._trackers or self._added):
            return set()
        self.findings, changed = Findings(), set()
        moved = self._take_moved_folders()
        for name in self._take_due(everything=context.everything or bool(moved)):
            tracker = self._trackers[name]
            folder = self._folder_of(tracker)
            self.unsettled.pop(name, None)
            if self._must_wait(tracker, folder):
                self._noted.add(name)
                continue
            if self._update(tracker, folder, context, is_new_release=folder in moved):
                changed.add(name)
                self.findings.is_release |= folder in moved
        return changed

    def _take_due(self, everything: bool) -> set[str]:
        now, (noted, self._noted) = time.monotonic(), (self._noted, set())
        noted.update(self._added.popleft() for _ in range(len(self._added)))
        noted.update(name for name, until in self.unsettled.items() if until <= now)
        return set(self._trackers) if everything else {n for n in noted if n in self._trackers}

    def _take_moved_folders(self) -> list[Folder | SignedFolder]:
        """The folders that have had a symlink swapped, or a new release, since the last scan."""
        before, self._roots = self._roots, {each.path: self._root(each) for each in self._folders()}
        moved = []
        for folder in self._folders():
            old, new = before.get(folder.path), self._roots[folder.path]
            if old and (old.real != new.real or old.listed is not new.listed):
                moved.append(folder)
        return moved

    def _must_wait(self, tracker: Tracker, folder: Folder | SignedFolder | None) -> bool:
        """Whether the plugins beside a resource stay as they are for now, so that it must too."""
        if folder is None:
            return bool(self._installed.unsettled) and not tracker.name.startswith(
                resource_names.SECRET
            )
        return not folder.is_whole

    def _update(
        self,
        tracker: Tracker,
        folder: Folder | SignedFolder | None,
        context: ScanContext,
        is_new_release: bool,
    ) -> bool:
        """Read a resource again, and return whether its unit has changed."""
        if is_new_release and folder and folder.index.was_swapped:
            pending = self._refresh(tracker, folder, context._replace(asked=True))
        else:
            grace = folder.grace(context) if isinstance(folder, Folder) else GRACE
            pending = self._refresh(tracker, folder, context, grace)
        self.watches.set_unit(tracker.name, tracker.listing)
        if pending:
            self.unsettled[tracker.name] = pending
        if tracker.unit is None or same(tracker.unit, self.units[tracker.name]):
            return False
        self.units[tracker.name] = tracker.unit
        return True

    def _refresh(
        self,
        tracker: Tracker,
        folder: Folder | SignedFolder | None,
        context: ScanContext,
        grace: float = 0.0,
    ) -> float | None:
        """Update a tracker's unit, or else return when to try again."""
        before = tracker.unit
        if pending := tracker.refresh(self._root(folder), context, grace):
            return pending.until
        if same(before, tracker.unit):
            tracker.unit = before  # An unchanged unit stays one object, which gathers proofs.
        if tracker.unit and folder and not isinstance(folder, Folder):
            tracker.unit = folder.with_proof(tracker.unit)
        return None

    def _folder_of(self, tracker: Tracker) -> Folder | SignedFolder | None:
        """A secret belongs to no folder even if it lies in one, because it is never signed."""
        if tracker.name.startswith(resource_names.SECRET):
            return None
        holders = (each for each in self._folders() if is_inside(tracker.path, each.path))
        return max(holders, key=lambda each: len(each.path), default=None)

    def _root(self, folder: Folder | SignedFolder | None) -> Root:
        if folder is None:
            return NO_ROOT
        listed = None if isinstance(folder, Folder) else folder.accepted.listed
        real = folder.index.real or folder.path
        return Root(folder.path, real, not self._trust.allow_world_writable, listed)


def _new_tracker(name: str) -> Tracker:
    """The readers are imported late, because most programs never need them."""
    if name.startswith(resource_names.PATTERN):
        from hotplug.sources.resources.declared import PatternTracker

        return PatternTracker(name)
    from hotplug.sources.resources.single import FileTracker, SecretTracker

    return SecretTracker(name) if name.startswith(resource_names.SECRET) else FileTracker(name)
