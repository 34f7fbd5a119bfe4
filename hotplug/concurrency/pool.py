"""The worker threads on which loads and plain callbacks run."""

from __future__ import annotations

import contextlib
import contextvars
import math
import threading
import time
from _queue import SimpleQueue
from collections import deque

from hotplug.base import log
from hotplug.concurrency import locks, threads
from hotplug.concurrency.threads import Work

_RESIDENTS = 2
"""This many threads stay when there is no work, so that a save need not wait for one to start."""
_MAX_WORKING = 8
_OVERDUE = 1.0
"""Work that has run for this many seconds may be hung, so it stops counting towards the limit."""
_RETRY_PAUSE = 0.1
_CLOSE_TIMEOUT = 0.4

_Inbox = SimpleQueue[Work | None]


class Pool:
    """A bounded set of threads for plugin code, which may never return.

    Submitted work is never lost, and never waits long behind hung work. If it cannot start, because
    enough threads are working or the system has none to give, it waits in a queue. It is started
    from there by the next thread to finish, or by `tick`. Any thread may call any method.
    """

    def __init__(self) -> None:
        self._lock = locks.native_rlock()
        self._urgent: deque[Work] = deque()
        self._backlog: deque[Work] = deque()
        self._threads: dict[_Inbox, threading.Thread] = {}
        self._idle: list[_Inbox] = []
        self._busy_since: dict[_Inbox, float] = {}
        self._is_closed = self._has_warned = self._is_ticking = False

    def open(self) -> None:
        """Start the resident threads, as far as the system allows."""
        with self._lock, contextlib.suppress(RuntimeError):
            while len(self._threads) < _RESIDENTS and not self._is_closed:
                self._idle.append(self._add_thread())

    def submit(self, work: Work, *, urgent: bool = False) -> None:
        """Run `work` on a worker thread. Urgent work starts however many are working."""
        (self._urgent if urgent else self._backlog).append(work)
        self.tick()

    def tick(self) -> float:
        """Start the waiting work that can start, and return when to try again."""
        with self._lock:
            if self._is_ticking:  # A signal handler or a finalizer has interrupted this thread.
                return time.monotonic()
            try:
                self._is_ticking = True
                return self._start_waiting()
            finally:
                self._is_ticking = False

    def _start_waiting(self) -> float:
        while queue := self._startable():
            try:
                inbox = self._idle.pop() if self._idle else self._add_thread()
            except RuntimeError as error:
                self._warn(error)
                return time.monotonic() + _RETRY_PAUSE
            self._assign(inbox, queue.popleft())
        if self._backlog:
            return min(self._working(), default=0) + _OVERDUE
        self._has_warned = False
        return math.inf

    def run_waiting_here(self) -> bool:
        """Run one piece of waiting work on the calling thread, and say whether there was any."""
        with self._lock:
            work = self._backlog.popleft() if self._backlog else None
        if work:
            _run(work)
        return work is not None

    def close(self) -> None:
        """End the idle threads, and wait a moment for those that are finishing their work."""
        with self._lock:
            self._is_closed = True
            ending = list(self._threads.values())
            while self._idle:
                self._idle.pop().put(None)
        deadline = time.monotonic() + _CLOSE_TIMEOUT
        for thread in ending:
            threads.join(thread, max(deadline - time.monotonic(), 0))

    def _startable(self) -> deque[Work]:
        """Return the queue whose first work may start now, or else an empty one."""
        if self._backlog and not self._urgent and len(self._working()) < _MAX_WORKING:
            return self._backlog
        return self._urgent

    def _working(self) -> list[float]:
        """Return the starting times of the work that counts towards the limit."""
        overdue = time.monotonic() - _OVERDUE
        return [since for since in self._busy_since.values() if since > overdue]

    def _add_thread(self) -> _Inbox:
        inbox: _Inbox = SimpleQueue()
        self._threads[inbox] = threads.spawn("worker", lambda: self._serve(inbox))
        return inbox

    def _assign(self, inbox: _Inbox, work: Work) -> None:
        self._busy_since[inbox] = time.monotonic()
        inbox.put(work)

    def _serve(self, inbox: _Inbox) -> None:
        while work := inbox.get():
            _run(work)
            del work  # An idle thread must not keep a generation alive.
            with self._lock:
                del self._busy_since[inbox]
                if queue := self._startable():
                    self._assign(inbox, queue.popleft())
                elif self._is_closed or len(self._idle) >= _RESIDENTS:
                    del self._threads[inbox]
                    return
                else:
                    self._idle.append(inbox)

    def _warn(self, error: RuntimeError) -> None:
        if not self._has_warned:
            self._has_warned = True
            log.warning(
                f"cannot start a thread ({error}), so loads and callbacks wait until one is free; "
                "check the process's limits on threads and memory"
            )


def _run(work: Work) -> None:
    try:
        contextvars.Context().run(work)
    except Exception:
        log.internal_error("running a load or a callback")
    except BaseException:
        pass  # This is an `interrupt` that arrived after its load had ended.
