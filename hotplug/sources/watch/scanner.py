"""Decides when to scan: on events, when a change is due to settle, and on a slow timer.

The timer is the backstop. If it finds a change that no event announced, or the system drops
events or runs out of watches, it speeds up and becomes polling. Events that still come are used.
"""

from __future__ import annotations

import math
import time

from hotplug.base import log
from hotplug.base.exhaustion import is_shortage
from hotplug.concurrency import switch_interval, threads
from hotplug.sources.catalog import Catalog
from hotplug.sources.files.reading import STILL
from hotplug.sources.unit import ScanContext, Unit
from hotplug.sources.watch import watchers
from hotplug.sources.watch.batching import Batcher, BurstBatcher, SettleBatcher
from hotplug.sources.watch.events import FileEvent
from hotplug.sources.watch.watchers import NullWatcher, Watcher

HURRIED = 100e-6
"""The switch interval while a change is on its way."""
_BACKSTOP_PERIOD = 2.0
_POLL_PERIOD = 0.25
_LONG_PERIOD = 10.0
_RETRY_PERIOD = 1.0
_EVENT_TIMEOUT = 0.05
"""Seconds that an event may take to arrive after its change can be seen on disk."""

Changes = dict[str, Unit | None]


class Scanner:
    """Turns file events and timers into scans of a catalog, and returns the changes in batches."""

    def __init__(self, catalog: Catalog, watch: bool, poll: bool, *, settle: float = 0.0) -> None:
        self.catalog = catalog
        poll = poll or not watchers.can_have_events()
        self.mode = "off" if not watch else "poll" if poll else "events"
        self.watcher: Watcher = NullWatcher()
        self.found_release = False
        """Whether the changes from the last `scan` must go live in one commit, however slowly."""
        self._settle = settle
        self._batcher: Batcher = SettleBatcher(catalog, settle) if settle else BurstBatcher(catalog)
        self._held_until = self._next_rescan = self._retry_events_at = math.inf
        self._had_event = self._missed_events = False
        self._has_watcher = self._has_watches = False
        self._writing: dict[str, bool | None] = {}
        """For each path with an event since the last scan: whether a writer is at work there."""
        self._writers: dict[str, float] = {}
        """When each file was last written to, until it is closed."""
        if self.mode == "events":
            try:
                self.watcher, self._has_watcher = watchers.open_watcher(), True
            except (OSError, ImportError) as error:
                self._fall_back_after(error)

    def next_due(self, asked: bool) -> float:
        if self.mode == "off" and not asked:
            return math.inf
        if self._had_event or self.catalog.resources.has_new or (asked and self.catalog.changed):
            return 0.0
        return min([self._next_rescan, self._held_until, *self.catalog.unsettled.values()])

    def wait(self, timeout: float) -> None:
        """Block until there are events, the watcher is woken or the time is up."""
        self._read_events(timeout)

    def scan(
        self, *, everything: bool = False, asked: bool = False, first: bool = False
    ) -> Changes:
        """Scan what is due. The switch interval stays lowered until `relax`."""
        started, self.found_release = time.monotonic(), False
        if not everything and self.next_due(asked) > started:
            return {}
        if started >= self._retry_events_at:
            self._retry_events()
        is_prompted = bool(self._had_event or self.catalog.unsettled or self.catalog.changed)
        context = self._begin_scan(started, everything, asked, first)
        if everything or self.catalog.unsettled or (context.everything and _is_contended()):
            switch_interval.lower(self, HURRIED)
        found = self.catalog.scan(context)
        if context.is_backstop and not is_prompted:
            self._check_for_missed_event()
        found |= self._update_watches(context)
        is_barred = any(folder.index.is_barred for folder in self.catalog.folders)
        if context.everything or is_barred:
            self._plan_rescan(0 if first else time.monotonic() - started, is_barred)
        return self._take_batch(context, found)

    def rescan_soon(self) -> None:
        """Scan everything next time. Events may have been missed by a failed scan or a fork."""
        self._missed_events, self._next_rescan = True, 0.0

    def resume_unscanned(self, pause: float) -> None:
        """Watch what an earlier scanner has found, and look for missed changes after `pause`."""
        self._missed_events, self._next_rescan = True, time.monotonic() + pause
        self._watch({})

    def relax(self) -> None:
        switch_interval.restore(self)

    def _read_events(self, timeout: float | None) -> bool:
        """Note the events, and return whether there were any.

        With no timeout this only takes what has come, and leaves a wake-up for the next `wait`.
        """
        try:
            events = self.watcher.take() if timeout is None else self.watcher.wait(timeout)
        except OSError as error:  # The program has closed our descriptors.
            self.watcher, self._has_watcher = NullWatcher(), False
            self._fall_back(error.strerror or "the watcher failed")
            return False
        for event in events:
            self._note(event)
        return bool(events)

    def _note(self, event: FileEvent) -> None:
        path, kind = event
        if kind == "lost":
            self._fall_back("the system dropped file events")
            return
        is_source, now = self.catalog.note(path), time.monotonic()
        self._batcher.note(event, is_source, now)
        if not is_source:
            return
        switch_interval.lower(self, HURRIED)
        self._had_event = True
        if kind == "writing":
            self._writers[path], self._writing[path] = now, True
        elif kind == "whole":
            self._writers.pop(path, None)
            self._writing[path] = False
        else:
            self._writing.setdefault(path, None)

    def _begin_scan(self, now: float, everything: bool, asked: bool, first: bool) -> ScanContext:
        has_events = self.mode == "events"
        is_timer = now >= self._next_rescan or (not has_events and now >= self._held_until)
        is_backstop = is_timer and has_events and not (everything or self._missed_events)
        self._writers = {path: at for path, at in self._writers.items() if now - at < STILL}
        writing = self._writing | dict.fromkeys(self._writers, True)
        everything = everything or is_timer or self._missed_events
        self._had_event, self._missed_events, self._writing = False, False, {}
        return ScanContext(now, everything, asked, first, writing, has_events, is_backstop)

    def _update_watches(self, context: ScanContext) -> bool:
        """Watch what the scan found, and return whether that brought more changes to light.

        A directory may change between being listed and being watched, so it is scanned again.
        """
        found = False
        while new := self._watch(self.catalog.take_watch_changes(context.everything)):
            is_known = [self.catalog.note(path) for path in new]
            now, everything = time.monotonic(), not all(is_known)
            context = context._replace(now=now, everything=everything, is_backstop=False)
            found |= self.catalog.scan(context)
        return found

    def _watch(self, changes: dict[str, bool | None]) -> list[str]:
        if not self._has_watches:  # After a fork the catalog is older than this scanner.
            changes, self._has_watches = {**self.catalog.directories()}, True
        try:
            return self.watcher.watch(changes)
        except OSError as error:
            self._fall_back_after(error)
            return []

    def _take_batch(self, context: ScanContext, found: bool) -> Changes:
        """Return the changes that the catalog has collected, unless more of them are to come."""
        if not (context.asked or context.first):
            pending = self._batcher.check(context, found)
            # A copy may have gone on during the scan, and even ended, without our having heard.
            if not pending and self.catalog.changed and self._read_events(None):
                pending = self._batcher.check(context, found_more=False)
            if pending:
                self._held_until = pending.until
                return {}
        self._held_until = math.inf
        if not self.catalog.changed:
            return {}
        self.found_release = self.catalog.is_release or (self._settle > 0 and not context.first)
        self._batcher.reset()
        return self.catalog.take_changes()

    def _check_for_missed_event(self) -> None:
        """After the backstop: start polling if it found a change that had no event."""
        folders = self.catalog.folders
        if any(folder.findings.needed_no_event for folder in folders):
            return
        units = [each.units.get(name) for each in folders for name in self.catalog.changed]
        if any(unit and unit.files for unit in units) or any(each.unsettled for each in folders):
            deadline = time.monotonic() + _EVENT_TIMEOUT
            while not self._had_event and time.monotonic() < deadline:
                threads.sleep(0.002)
                self._read_events(None)
            if not self._had_event:
                self._fall_back("a file changed without an event, as on some shared mounts")

    def _plan_rescan(self, cost: float, is_barred: bool) -> None:
        if self.mode == "off":
            period = math.inf
        elif self.mode == "events" and not is_barred:
            period = _backstop_period(cost)
        else:
            period = max(_POLL_PERIOD, min(cost * 20, _LONG_PERIOD))
        self._next_rescan = time.monotonic() + period

    def _retry_events(self) -> None:
        """Go back to events if the shortage that stopped them is over."""
        try:
            if not self._has_watcher:
                self.watcher, self._has_watcher = watchers.open_watcher(), True
                self.watcher.wake()  # Another thread may just have woken the old watcher.
            self.watcher.watch(self.catalog.directories())
        except (OSError, ImportError) as error:
            self._retry_events_at = _next_try(error)
            return
        self.mode, self._retry_events_at = "events", math.inf
        self.rescan_soon()
        log.info("file events are available again; no longer polling")

    def _fall_back_after(self, error: OSError | ImportError) -> None:
        if self.mode == "events":
            self._fall_back(getattr(error, "strerror", None) or str(error))
            self._retry_events_at = _next_try(error)

    def _fall_back(self, why: str) -> None:
        self._next_rescan = 0.0
        if self.mode == "events":
            self.mode = "poll"
            log.warning(f"{why}; polling for changes instead")


def _backstop_period(cost: float) -> float:
    """Aim at 0.25% of a core. Where that would take over 10 s, allow up to 0.7%."""
    return min(max(_BACKSTOP_PERIOD, cost * 400), max(_LONG_PERIOD, cost * 150))


def _next_try(error: Exception) -> float:
    return time.monotonic() + _RETRY_PERIOD if is_shortage(error) else math.inf


def _is_contended() -> bool:
    """Whether busy threads make each system call cost a whole switch interval."""
    started = time.monotonic()
    threads.sleep(0.0001)
    return time.monotonic() - started > 0.002
