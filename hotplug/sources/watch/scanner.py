"""Decides when to scan: on events, when a change is due to settle, and on a slow timer.

The timer is the backstop. If it finds a change that no event announced, or the system drops
events or runs out of watches, it speeds up and becomes polling. Events that still come are used.
"""

from __future__ import annotations

import math
import time

from hotplug.base import log
from hotplug.concurrency import switch_interval, threads
from hotplug.sources.catalog import Catalog
from hotplug.sources.files.reading import STILL
from hotplug.sources.unit import ScanContext, Unit
from hotplug.sources.watch import watchers
from hotplug.sources.watch.events import FileEvent
from hotplug.sources.watch.watchers import NullWatcher, Watcher

HURRIED = 100e-6
"""The switch interval while a change is on its way."""
_BACKSTOP = 2.0
_POLL = 0.25
_SLOWEST = 10.0

Changes = dict[str, Unit | None]


class Scanner:
    def __init__(self, catalog: Catalog, watch: bool, poll: bool) -> None:
        self.catalog = catalog
        self.mode = "off" if not watch else "poll" if poll else "events"
        self.watcher: Watcher = NullWatcher()
        self.found_release = False
        """Whether the changes from the last `scan` must go live in one commit, however slowly."""
        self._next_rescan = math.inf
        self._hinted = self._moved = False
        self._watched: dict[str, bool] = {}
        self._writing: dict[str, bool | None] = {}
        self._writers: dict[str, float] = {}
        if self.mode == "events":
            try:
                self.watcher = watchers.open_watcher()
            except (OSError, ImportError) as error:
                self._fall_back(getattr(error, "strerror", None) or str(error))

    def next_due(self, asked: bool) -> float:
        if self.mode == "off" and not asked:
            return math.inf
        if self._hinted:
            return 0.0
        return min([self._next_rescan, *self.catalog.unsettled.values()])

    def wait(self, timeout: float) -> None:
        try:
            events = self.watcher.wait(timeout)
        except OSError as error:  # the program has closed our descriptors
            self.watcher = NullWatcher()
            self._fall_back(error.strerror or "the watcher failed")
            return
        for event in events:
            self._note(event)

    def _note(self, event: FileEvent) -> None:
        path, kind = event
        if kind == "lost":
            self._fall_back("the system dropped file events")
        elif self.catalog.note(path):
            switch_interval.lower(self, HURRIED)
            self._hinted = True
            if kind == "writing":
                self._writers[path] = time.monotonic()
            elif kind == "whole":
                self._writers.pop(path, None)
            if kind != "other" or path not in self._writing:
                self._writing[path] = None if kind == "other" else kind == "writing"

    def scan(
        self, *, everything: bool = False, asked: bool = False, first: bool = False
    ) -> Changes:
        """Scan what is due. The switch interval stays lowered until `relax`."""
        started, self.found_release = time.monotonic(), False
        if not everything and self.next_due(asked) > started:
            return {}
        timer = started >= self._next_rescan
        unprompted = timer and not (everything or self._hinted or self.catalog.unsettled)
        if everything or self.catalog.unsettled or (timer and _is_contended()):
            switch_interval.lower(self, HURRIED)
        self._writers = {p: at for p, at in self._writers.items() if started - at < STILL}
        writing = self._writing | dict.fromkeys(self._writers, True)
        context = ScanContext(started, everything or timer, asked, first, writing)
        self._hinted, self._writing = False, {}
        changes = self._scan_and_watch(context)
        self.found_release = self.catalog.take_release_flag() and bool(changes)
        if unprompted:
            self._check_hearing(changes)
        is_barred = any(folder.is_barred for folder in self.catalog.folders)
        if context.everything or is_barred:
            self._plan_rescan(0 if first else time.monotonic() - started, is_barred)
        return changes

    def rescan_soon(self) -> None:
        """Events may have been missed: by a scan that failed, or before a fork."""
        self._hinted, self._next_rescan = True, 0.0

    def relax(self) -> None:
        switch_interval.restore(self)

    def _scan_and_watch(self, context: ScanContext) -> Changes:
        """A directory may change between our listing it and watching it, so look again then."""
        self.catalog.scan(context)
        self._moved = any(folder.moved for folder in self.catalog.folders)
        renew = context.everything or any(folder.listed for folder in self.catalog.folders)
        while (wanted := self.catalog.directories()) != self._watched or renew:
            self._watched = wanted
            try:
                if not self.watcher.watch(wanted):
                    break
            except OSError as error:
                self._fall_back(error.strerror or "a folder cannot be watched")
                break
            self.catalog.scan(context._replace(everything=True, now=time.monotonic()))
        return self.catalog.take_changes()

    def _check_hearing(self, changes: Changes) -> None:
        in_folder = any(unit and unit.files and not unit.module for unit in changes.values())
        noticed = any(folder.unsettled for folder in self.catalog.folders)
        if self.mode == "events" and (in_folder or noticed) and not self._moved:
            self.wait(0.05)  # its event may be on the way
            if not self._hinted:
                self._fall_back("a file changed without an event, as on some shared mounts")

    def _plan_rescan(self, cost: float, is_barred: bool) -> None:
        """Rescan less often as it gets dearer: with events, an idle host stays near 0.25% CPU."""
        if self.mode == "events" and not is_barred:
            period = min(max(_BACKSTOP, cost * 400), max(_SLOWEST, cost * 50))
        else:
            period = max(_POLL, min(cost * 20, _SLOWEST)) if self.mode != "off" else math.inf
        self._next_rescan = time.monotonic() + period

    def _fall_back(self, why: str) -> None:
        self._next_rescan = 0.0
        if self.mode == "events":
            self.mode = "poll"
            log.warning(f"{why}; polling for changes instead")


def _is_contended() -> bool:
    """Whether busy threads make each system call cost a whole switch interval."""
    started = time.monotonic()
    threads.sleep(0.0001)
    return time.monotonic() - started > 0.002
