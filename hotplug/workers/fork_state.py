"""What a fork does to a host.

Only the forking thread lives on in the child. So before a fork it takes the locks under which the
host's state changes, in the order in which everyone takes them, and the child finds that state
whole. No plugin code runs under them, so the wait is short; a load is not waited for but dropped.
The child keeps the ledger, the catalog and the registry, and makes every other part anew.
"""

from __future__ import annotations

import contextlib
import importlib
import sys
import threading
from collections.abc import Iterator
from importlib.machinery import SourceFileLoader
from typing import Any

from hotplug.concurrency import locks, switch_interval, threads
from hotplug.host.engine import Engine
from hotplug.host.shutdown import exit_handlers, pool_sigterm
from hotplug.host.state import overrides
from hotplug.loading import module_locks
from hotplug.loading.imports import importer

_PATIENCE = 2.0
_parents: list[object] = []
"""The parent's `per_process` values. Freeing one here might close it for the parent too."""


@contextlib.contextmanager
def held_still(engine: Engine) -> Iterator[None]:
    with contextlib.ExitStack() as held:
        for lock in _locks(engine):
            if lock.acquire(timeout=_PATIENCE):  # a fork must go ahead whatever is stuck
                held.callback(lock.release)
        yield


def reset_process() -> None:
    """In the child, first: free what all hosts share."""
    locks.free_after_fork(importer._lock)
    threads.after_fork()
    switch_interval.after_fork()
    module_locks.after_fork()
    exit_handlers.after_fork()
    pool_sigterm.after_fork()
    _drop_imports_under_way()


def disown(engine: Engine, follows: bool, runs_jobs: bool) -> None:
    """In the child: let go of all that is the parent's. Starts no thread."""
    for lock in _locks(engine):
        locks.free_after_fork(lock)
    engine.scheduler.wake = engine.queue.wake = lambda: None
    engine.scanner.watcher.disown()
    for change in engine.queue.running:
        if not change.runs_here():
            change.give_up(again=True)
    changes, handover, state = engine.queue, engine.handover, engine.state
    engine.registry.loop.after_fork()
    engine.renew(follows)
    engine.queue.inherit(changes.withdraw())
    live = [record.live for record in state.records.values() if record.live]
    for store in state.stores():
        store.after_fork({generation.lifetime for generation in live})
    engine.handover.is_first_process = False
    engine.handover.runs_jobs = runs_jobs and handover.runs_jobs
    engine.handover.inherit(handover, live)


def resume(engine: Engine) -> None:
    """In the child: load afresh what may not be shared, on this thread, and follow changes."""
    state = engine.state
    with state.lock:
        own = set()
        for record in state.records.values():
            if values := record.store.take_per_process():
                _parents.extend(values)
                own.add(record.name)
        lent = overrides.lend_last_good(state, state.affected(own))
    put_off = engine.queue.withdraw()  # the fork must not wait for what the parent dropped
    engine.load_now(own)
    engine.queue.inherit(put_off)
    overrides.take_back(engine, lent)
    overrides.guard_against_misfits(engine)
    try:
        _catch_up(engine)
    finally:
        engine.follow()


def _catch_up(engine: Engine) -> None:
    """Scan before the fork returns. A daemon then closes every descriptor and opens its own, and a
    scan on another thread would close one of those.
    """
    engine.scanner.rescan_soon()
    with contextlib.suppress(OSError):  # the scan stays due, so the loader tries again
        engine.reload_loop.scan()
    engine.scanner.relax()


def _locks(engine: Engine) -> list[Any]:
    registry = engine.registry
    return [engine.reload_loop.turn, engine.state.lock, registry._lock, registry.history.lock]


def _drop_imports_under_way() -> None:
    """Python would wait for ever for a module that a thread of the parent was importing."""
    table = getattr(vars(importlib).get("_bootstrap"), "_module_locks", {})
    mine = (None, threading.get_ident(), threads.thread_id())
    for name, reference in list(table.items()):
        if getattr(reference(), "owner", None) not in mine:
            del table[name]
            spec = getattr(sys.modules.get(name), "__spec__", None)
            if getattr(spec, "_initializing", False):
                _forget(name)


def _forget(name: str) -> None:
    """With its Python submodules, which would not be attributes of the package once run again."""
    del sys.modules[name]
    for each in [each for each in sys.modules if each.startswith(f"{name}.")]:
        if type(getattr(sys.modules[each], "__loader__", None)) is SourceFileLoader:
            del sys.modules[each]
