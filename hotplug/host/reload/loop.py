"""The loader thread. It scans, starts reloads and steps the scheduler, and runs no plugin code.

`ReloadLoop.apply_next_change` is the path of every save.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Callable

from hotplug.base import log, reports
from hotplug.base.errors import Problem
from hotplug.base.exhaustion import is_shortage
from hotplug.concurrency import locks, switch_interval, threads
from hotplug.concurrency.pool import Pool
from hotplug.concurrency.scheduler import Scheduler
from hotplug.concurrency.thread_handle import ThreadHandle
from hotplug.host.events import EventPublisher
from hotplug.host.lifecycle.collector import Collector
from hotplug.host.reload.queue import ReloadQueue
from hotplug.host.reload.retries import Retries
from hotplug.host.reload.sync import SyncRequest, SyncRequests
from hotplug.host.state.host_state import HostState
from hotplug.sources.watch.scanner import HURRIED, Scanner

_LONGEST_SLEEP = 2.0
_STOP_TIMEOUT = 5.0
_SHORTEST_STALL = 10.0


class ReloadLoop:
    """The loader thread of one host, and what it does in each turn."""

    def __init__(
        self,
        state: HostState,
        scanner: Scanner,
        queue: ReloadQueue,
        scheduler: Scheduler,
        pool: Pool,
        publisher: EventPublisher,
        collector: Collector,
    ) -> None:
        self.turn_lock = locks.native_rlock()
        """It is held during each turn, so that a fork can come between two turns."""
        self._state, self._scanner, self._queue, self._pool = state, scanner, queue, pool
        self._scheduler, self._publisher, self._collector = scheduler, publisher, collector
        self._retries = Retries(state, scanner, queue)
        timeout = state.settings.load_timeout
        self._requests = SyncRequests(scanner.catalog, queue, self._retries, timeout)
        self._thread: threading.Thread | None = None
        self._in_turn: tuple[ThreadHandle, float] | None = None
        self._is_stopped = False

    def apply_next_change(self, run: Callable[[threads.Work], None], first: bool = False) -> bool:
        """Take the next change from the disk to the callers, and say whether there was one.

        `run` chooses the thread for plugin code. The first load has scanned the disk already.
        """
        if not first:
            self._scan_and_queue()
        if (reload := self._queue.claim_next()) is None:
            return False

        def load() -> None:
            with reload.running(first):
                reload.prepare()
                with reload.commit() as plan:
                    reload.retire(plan)
                reload.report()

        run(load)
        return True

    def scan(self, *, everything: bool = False, asked: bool = False, first: bool = False) -> None:
        """Look at the disk, and queue what has changed."""
        if found := self._scanner.scan(everything=everything, asked=asked, first=first):
            with self._state.lock:
                names = self._state.update(found, self._scanner.catalog.take_renames())
                self._queue.add(names, is_release=self._scanner.found_release)

    def start(self) -> None:
        """Start the thread, unless it runs. Raises `RuntimeError` if the system has none."""
        if self._thread is None:
            with self.turn_lock:
                if self._thread is None and not self._is_stopped:
                    self._thread = threads.spawn("loader", self._run)

    def stop(self) -> None:
        self._is_stopped = True
        self._scanner.watcher.wake()
        threads.join(self._thread, _STOP_TIMEOUT)
        self._requests.release_all()

    def ask(self, request: SyncRequest) -> locks.Flag:
        """Have the loader take up a request, and return the flag that it sets at the end."""
        self._requests.add(request)
        self._scanner.watcher.wake()
        if self._is_stopped:
            request.done.set()
        return request.done

    def retry_soon(self) -> None:
        self._retries.hurry()
        self._scanner.watcher.wake()

    def stall(self) -> Problem | None:
        """Return a problem if the loader has been in one turn for too long.

        It loads no plugin itself, but a finalizer, a decryptor or a log handler can block it.
        """
        limit, in_turn = max(self._state.settings.load_timeout, _SHORTEST_STALL), self._in_turn
        if in_turn is None or time.monotonic() < in_turn[1] + limit:
            return None
        message = (
            f"the loader has been blocked for over {limit:g} s, so no change is applied; "
            "`hotplug stacks` shows where, and the program needs a restart if that does not pass"
        )
        return reports.from_stack("timeout", message, in_turn[0].places())

    def _run(self) -> None:
        due, me = 0.0, ThreadHandle()
        while not self._is_stopped:
            try:
                self._scanner.wait(min(max(due - time.monotonic(), 0), _LONGEST_SLEEP))
                with self.turn_lock:
                    self._in_turn = (me, time.monotonic())
                    due = self._turn()
            except Exception as error:
                if not is_shortage(error):
                    log.internal_error("watching")
                    self._requests.release_all()
                self._scanner.rescan_soon()
                due = time.monotonic() + 1
                threads.sleep(0.2)
            self._in_turn = None
        self._scanner.relax()
        switch_interval.restore(self)

    def _turn(self) -> float:
        """Do all that is due, and return when more will be."""
        self._queue.tick()
        self.apply_next_change(self._run_on_worker)
        self._scheduler.step()
        self._scanner.relax()
        due = self._queue.tick()
        if not self._queue.is_hurried():
            switch_interval.restore(self)
            due = min(due, self._collector.tick())
        self._requests.answer(self._has_callbacks)
        return min(
            due,
            self._pool.tick(),
            self._scanner.next_due(self._requests.await_files),
            self._scheduler.next_deadline(),
            self._retries.due,
            self._requests.next_deadline,
        )

    def _scan_and_queue(self) -> None:
        new = self._requests.take_new()
        self._queue.add_verdicts()
        self.scan(everything=any(each.scans for each in new), asked=self._requests.await_files)
        self._retries.poll(asked=bool(new))
        self._requests.queue_settled()

    def _run_on_worker(self, load: threads.Work) -> None:
        switch_interval.lower(self, HURRIED)
        self._pool.submit(load, urgent=True)
        self._retries.hurry()

    def _has_callbacks(self, request: SyncRequest) -> bool:
        places = ("thread",) if request.blocks_loop else ("thread", "loop")
        is_logging = self._queue.is_reporting() or self._publisher.is_writing
        return is_logging or self._scheduler.is_busy(*places)
