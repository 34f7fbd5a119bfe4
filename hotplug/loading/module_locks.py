"""Lets one thread run a module while others wait for it, as Python's import locks do."""

from __future__ import annotations

import contextlib
from collections.abc import Hashable, Iterator

from hotplug.concurrency import locks
from hotplug.concurrency.event_loop import running_loop
from hotplug.concurrency.locks import wait_until
from hotplug.concurrency.threads import TaskId, task_id

_lock = locks.native_rlock()
_owners: dict[Hashable, TaskId] = {}
"""The thread or greenlet that is running each module."""
_awaited: dict[TaskId, Hashable] = {}
"""The module that each thread or greenlet is waiting for."""
_waiting_for_loop: set[TaskId] = set()


@contextlib.contextmanager
def module_lock(key: Hashable) -> Iterator[None]:
    """Hold the lock of one module.

    If waiting for it would deadlock, the caller goes on without it and sees a half-run module.
    """
    me = task_id()
    is_nested = _owners.get(key) == me
    try:
        wait_until(lambda: _may_go_on(me, key))
        yield
    finally:
        _awaited.pop(me, None)
        if not is_nested and _owners.get(key) == me:
            del _owners[key]


def _may_go_on(me: TaskId, key: Hashable) -> bool:
    """Take the lock if it is free, and return whether the caller can stop waiting."""
    with _lock:
        _owners.setdefault(key, me)
        if _is_held_up_by(me, key):
            _awaited.pop(me, None)
            return True
        _awaited[me] = key
        return False


@contextlib.contextmanager
def waiting_for_the_loop() -> Iterator[None]:
    """Note that this thread waits for the program's loop, so that the loop never waits for it."""
    _waiting_for_loop.add(me := task_id())
    try:
        yield
    finally:
        _waiting_for_loop.discard(me)


def after_fork() -> None:
    """In a forked child, free the locks that the parent's other threads held."""
    locks.free_after_fork(_lock)
    _awaited.clear()
    _waiting_for_loop.clear()
    for key in [key for key, owner in _owners.items() if owner != task_id()]:
        del _owners[key]


def _is_held_up_by(me: TaskId, key: Hashable) -> bool:
    """Whether the lock's owner is `me`, or waits for `me` through any number of other threads."""
    for _ in range(len(_owners) + 1):
        owner = _owners.get(key)
        if owner is None or owner == me:
            return owner == me
        if owner in _waiting_for_loop and running_loop():
            return True
        key = _awaited.get(owner)
    return False
