"""Lets one thread run a module while others wait for it, as Python's import locks do."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Hashable, Iterator

from hotplug.base.loops import running_loop

_changed = threading.Condition()
_owners: dict[Hashable, int] = {}
_awaited: dict[int, Hashable] = {}
_lenders: set[int] = set()


@contextlib.contextmanager
def module_lock(key: Hashable) -> Iterator[None]:
    """Where waiting would close a cycle, go on without the lock and see a half-run module."""
    me = threading.get_ident()
    with _changed:
        while key in _owners and not _leads_to(me, key):
            _awaited[me] = key
            try:
                _changed.wait()
            finally:
                del _awaited[me]
        mine = key not in _owners
        if mine:
            _owners[key] = me
    try:
        yield
    finally:
        if mine:
            with _changed:
                del _owners[key]
                _changed.notify_all()


@contextlib.contextmanager
def lent_to_the_loop() -> Iterator[None]:
    """This thread waits for the program's loop, which must therefore not wait for its locks."""
    with _changed:
        _lenders.add(me := threading.get_ident())
        _changed.notify_all()
    try:
        yield
    finally:
        _lenders.discard(me)


def after_fork() -> None:
    """In a forked child: free the locks of the threads that have not come along."""
    global _changed
    _changed = threading.Condition()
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
