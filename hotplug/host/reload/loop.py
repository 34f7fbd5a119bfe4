"""The loader thread: it scans, starts changes and steps chores, and never runs plugin code."""

from __future__ import annotations

import functools
import math
import threading
import time
from collections import deque

from hotplug.base import log
from hotplug.base.exhaustion import is_shortage
from hotplug.concurrency import locks, switch_interval, threads
from hotplug.concurrency.pool import Pool
from hotplug.concurrency.scheduler import Scheduler
from hotplug.host.lifecycle.collector import Collector
from hotplug.host.reload.queue import ReloadQueue
from hotplug.host.state.host_state import HostState
from hotplug.loading.requirements.needs import FromOutside
from hotplug.sources.watch.scanner import HURRIED, Scanner

_LONGEST_SLEEP = 2.0
_CALLBACK_WAIT = 2.0
"""How long `sync` waits for callbacks, once everything is live."""


class SyncRequest:
    """A `sync`: first the files settle, then their changes end, then their callbacks return."""

    def __init__(self, forced: set[str], on_loop: bool, looks: bool = True) -> None:
        self.done = locks.Flag()
        self.looks = looks
        """False to wait for what is queued, and leave the disk alone."""
        self.forced = forced
        self.places = ("thread",) if on_loop else ("thread", "loop")
        self.unsettled: set[str] | None = None
        self.ticket: int | None = None
        self.callbacks_until: float | None = None
        self.made = time.monotonic()


class ReloadLoop:
    def __init__(
        self,
        state: HostState,
        scanner: Scanner,
        changes: ReloadQueue,
        scheduler: Scheduler,
        lingering: Collector,
    ) -> None:
        self._state, self._scanner, self._changes = state, scanner, changes
        self._scheduler, self._lingering = scheduler, lingering
        self._incoming: deque[SyncRequest] = deque()
        self._requests: list[SyncRequest] = []
        self._stopping = False
        self._retry_at, self._retry_pause = 0.0, 0.01
        self._thread: threading.Thread | None = None
        self.turn = locks.native_rlock()
        """Held while the loader changes anything, so that a fork can come between two turns."""

    def start(self, pool: Pool) -> None:
        """Harmless if it runs."""
        if self._thread is None:
            with self.turn:
                if self._thread is None and not self._stopping:
                    pool.open()
                    self._thread = threads.spawn("loader", functools.partial(self._run, pool))

    def stop(self) -> None:
        self._stopping = True
        self.wake()
        threads.join(self._thread)
        self._release_all()

    def wake(self) -> None:
        self._scanner.watcher.wake()

    def retry_soon(self) -> None:
        """Something has happened that a waiting plugin may have been waiting for."""
        self._retry_at, self._retry_pause = 0.0, 0.01
        self.wake()

    def ask(self, request: SyncRequest) -> SyncRequest:
        self._incoming.append(request)
        self.wake()
        if self._stopping:
            request.done.set()
        return request

    def scan(self, *, everything: bool = False, asked: bool = False, first: bool = False) -> None:
        """Look at the disk, and queue what has changed."""
        if found := self._scanner.scan(everything=everything, asked=asked, first=first):
            with self._state.lock:
                renames = self._scanner.catalog.take_renames()
                self._changes.queue(self._state.update(found, renames))

    def _run(self, pool: Pool) -> None:
        due = 0.0
        while not self._stopping:
            try:
                self._scanner.wait(min(max(due - time.monotonic(), 0), _LONGEST_SLEEP))
                with self.turn:
                    due = self._turn(pool)
            except Exception as error:
                if not is_shortage(error):
                    log.internal_error("watching")
                    self._release_all()
                self._scanner.rescan_soon()
                due = time.monotonic() + 1
                threads.sleep(0.2)
        self._scanner.relax()
        switch_interval.restore(self)

    def _turn(self, pool: Pool) -> float:
        new = [self._incoming.popleft() for _ in range(len(self._incoming))]
        self._requests += new
        self.scan(everything=any(request.looks for request in new), asked=self._is_asked())
        self._retry(now=bool(new))
        for request in self._requests:
            self._queue_when_settled(request)
        self._changes.tend()
        if reload := self._changes.take():
            switch_interval.lower(self, HURRIED)
            pool.submit(functools.partial(self._changes.run, reload))
            self._retry_at, self._retry_pause = 0.0, 0.01
            del reload
        due = self._changes.tend()
        self._scheduler.step()
        self._scanner.relax()
        if not self._changes.is_hurried():
            switch_interval.restore(self)
            self._lingering.tend()
        self._requests = [request for request in self._requests if not self._answer(request)]
        return min(
            due,
            self._scanner.next_due(self._is_asked()),
            self._scheduler.next_deadline(),
            self._retry_at,
            math.inf if self._changes.is_hurried() else self._lingering.due,
            *(request.callbacks_until or math.inf for request in self._requests),
        )

    def _is_asked(self) -> bool:
        return any(request.looks and request.ticket is None for request in self._requests)

    def _retry(self, now: bool) -> None:
        """Try again the plugins whose needs may have been met, at widening intervals."""
        if not now and time.monotonic() < self._retry_at:
            return
        state, environment = self._state, self._scanner.catalog.environment
        if self._changes.running and not now:
            self._retry_at = time.monotonic() + self._retry_pause
            return
        with state.lock:
            records = list(state.records.values())
        waiting = {r.name: r.failure.retry for r in records if r.failure and r.failure.retry}
        longest = 0.5 if waiting else _LONGEST_SLEEP
        self._retry_pause = min(self._retry_pause * 2, longest) if waiting else longest
        self._retry_at = time.monotonic() + self._retry_pause
        sample = next((record.live for record in records if record.live), None)
        if sample and sample.visibility.has_lost_lines():
            for record in records:
                if record.live and record.name not in state.claimed:
                    record.live.visibility.renew_lines()
        outside = {name for name, retry in waiting.items() if isinstance(retry, FromOutside)}
        if outside and (now or self._scanner.mode != "off"):
            environment.refresh()
            outside = outside if environment.busy or environment.arriving else set()
        ready = waiting.keys() - outside - state.claimed
        self._changes.queue({name for name in ready if waiting[name]()})

    def _queue_when_settled(self, request: SyncRequest) -> None:
        if request.ticket is not None:
            return
        catalog = self._scanner.catalog
        unsettled = set(catalog.unsettled) if request.looks else set()
        request.unsettled = (
            unsettled if request.unsettled is None else request.unsettled & unsettled
        )
        # A file that never stops changing must not hold a `sync` for ever.
        patience = max(min(self._state.settings.load_timeout, 60), 5)
        if not request.unsettled or time.monotonic() > request.made + patience:
            self._retry(now=request.made < time.monotonic() - 0.05)
            request.ticket = self._changes.queue(request.forced, request.forced)

    def _answer(self, request: SyncRequest) -> bool:
        if request.ticket is None or not self._changes.is_done(request.ticket):
            return False
        now = time.monotonic()
        request.callbacks_until = request.callbacks_until or now + _CALLBACK_WAIT
        if self._scheduler.is_busy(*request.places) and now < request.callbacks_until:
            return False
        request.done.set()
        return True

    def _release_all(self) -> None:
        requests, self._requests = [*self._requests, *self._incoming], []
        for request in requests:
            request.done.set()
