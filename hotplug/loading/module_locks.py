"""Lets one thread run a module while others wait for it, as Python's import locks do."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Hashable, Iterator

from hotplug.concurrency import locks
from hotplug.concurrency.event_loop import running_loop
from hotplug.concurrency.locks import wait_until

_lock = locks.native_rlock()
_owners: dict[Hashable, int] = {}
_awaited: dict[int, Hashable] = {}
_lenders: set[int] = set()


@contextlib.contextmanager
def module_lock(key: Hashable) -> Iterator[None]:
    """Where waiting would close a cycle, go on without the lock and see a half-run module."""
    me = threading.get_ident()
    is_nested = _owners.get(key) == me
    try:
        wait_until(lambda: _may_go_on(me, key))
        yield
    finally:
        _awaited.pop(me, None)
        if not is_nested and _owners.get(key) == me:
            del _owners[key]


def _may_go_on(me: int, key: Hashable) -> bool:
    """Takes the lock if it is free."""
    with _lock:
        _owners.setdefault(key, me)
        if _leads_to(me, key):
            _awaited.pop(me, None)
            return True
        _awaited[me] = key
        return False


@contextlib.contextmanager
def lent_to_the_loop() -> Iterator[None]:
    """This thread waits for the program's loop, which must therefore not wait for its locks."""
    _lenders.add(me := threading.get_ident())
    try:
        yield
    finally:
        _lenders.discard(me)


def after_fork() -> None:
    """In a forked child: free the locks of the threads that have not come along."""
    locks.free_after_fork(_lock)
    _awaited.clear()
    _lenders.clear()
    for key in [key for key, owner in _owners.items() if owner != threading.get_ident()]:
        del _owners[key]


def _leads_to(me: int, key: Hashable) -> bool:
    for _ in range(len(_owners) + 1):
        owner = _owners.get(key)
        if owner is None or owner == me:
            return owner == me
        if owner in _lenders and running_loop():
            return True
        key = _awaited.get(owner)
    return False
