"""Locks and events that work between real threads, whatever gevent has patched.

Use a native lock for short sections of hotplug's own code. Use `PollingLock` or `wait_until` to
wait for plugin code: under gevent that code may be in another greenlet of the waiting thread. A
native lock would block that greenlet too, and one of gevent's could miss another thread's release.
Such waits are rare, so they poll.
"""

from __future__ import annotations

import _thread
import contextlib
import threading
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from hotplug.concurrency import gevent_compat, threads

if TYPE_CHECKING:
    from threading import Event as _Event
else:
    _Event = gevent_compat.original("Event", threading)

_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.0001, 0.01


def native_lock() -> _thread.LockType:
    lock: _thread.LockType = gevent_compat.original("allocate_lock")()
    return lock


def native_rlock() -> _thread.RLock:
    return _thread.RLock()  # gevent replaces only the one in `threading`.


def rlocks_by_pid() -> Mapping[int, _thread.RLock]:
    """Return a lock for each process, for code that a child may run before any fork handler."""
    return defaultdict(_thread.RLock)


def free_after_fork(lock: Any) -> None:
    """In a forked child, release a native lock that a thread of the parent held."""
    if lock.acquire(blocking=False):
        lock.release()
    else:
        lock._at_fork_reinit()


class Flag(_Event):
    """A `threading.Event` that waits on native locks, even if gevent patches the process later."""

    def __init__(self) -> None:
        self._flag = False
        self._waiters: set[_thread.LockType] = set()

    def set(self) -> None:
        self._flag = True
        with contextlib.suppress(KeyError):
            while True:
                self._waiters.pop().release()

    def clear(self) -> None:
        self._flag = False

    def wait(self, timeout: float | None = None) -> bool:
        if self._flag:
            return True
        waiter = native_lock()
        waiter.acquire()
        self._waiters.add(waiter)
        try:
            seconds = -1 if timeout is None else max(timeout, 0)
            return self._flag or waiter.acquire(timeout=seconds) or self._flag
        finally:
            self._waiters.discard(waiter)


def wait_until(condition: Callable[[], object]) -> None:
    """Poll `condition` at widening intervals. This thread's other greenlets run meanwhile."""
    pause = _SHORTEST_PAUSE
    while not condition():
        (gevent_compat.cooperative_sleep() or threads.sleep)(pause)
        pause = min(pause * 2, _LONGEST_PAUSE)


class PollingLock:
    """A lock to hold round plugin code. The thread or greenlet that has it may take it again."""

    def __init__(self) -> None:
        self._holder: dict[None, object] = {}  # `setdefault` tests and takes in one step.
        self._depth = 0

    def __enter__(self) -> None:
        wait_until(self.try_acquire)

    def __exit__(self, *_: object) -> None:
        self.release()

    def try_acquire(self) -> bool:
        me = threads.task_id()
        if self._holder.setdefault(None, me) != me:
            return False
        self._depth += 1
        return True

    def release(self) -> None:
        self._depth -= 1
        if not self._depth:
            self._holder.clear()

    def after_fork(self) -> None:
        """In a forked child, free the lock, unless its holder is the thread that forked."""
        if self._holder.get(None) != threads.task_id():
            self._holder, self._depth = {}, 0
