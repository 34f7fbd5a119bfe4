"""What a fork does to a host.

Only the forking thread lives on in the child. So before a fork it takes the locks under which the
host's state changes, and the child finds that state whole. No plugin code runs under them, so the
wait is short; a load is not waited for but dropped. The child keeps the state, the catalog and the
registry, and makes the runtime anew.
"""

from __future__ import annotations

import contextlib
import importlib
import sys
import threading
from collections.abc import Iterator
from importlib.machinery import SourceFileLoader

from hotplug.concurrency import locks, switch_interval, threads
from hotplug.host.engine import Engine
from hotplug.host.shutdown import exit_handlers
from hotplug.loading import module_locks
from hotplug.loading.imports import importer
from hotplug.workers import exits, loader_retry

_LOCK_TIMEOUT = 2.0
_RESCAN_AFTER = 0.5
"""A child looks this late for a save that fell between its parent's watch and its own. A fork then
pays for no scan, and a daemon has closed its descriptors before a scan on another thread opens one.
"""
_parents_values: list[object] = []
"""These are the parent's `per_process` values. Freeing one here might close it there too."""


@contextlib.contextmanager
def held_still(engine: Engine) -> Iterator[None]:
    with contextlib.ExitStack() as held:
        for lock in engine.runtime.fork_locks():
            if lock.acquire(timeout=_LOCK_TIMEOUT):  # A fork must go ahead whatever is stuck.
                held.callback(lock.release)
        yield


def reset_process() -> None:
    """In the child, first of all, free what all hosts share."""
    exits.after_fork()
    importer.after_fork()
    threads.after_fork()
    switch_interval.after_fork()
    module_locks.after_fork()
    exit_handlers.after_fork()
    _drop_imports_under_way()


def disown(engine: Engine, follows: bool, runs_jobs: bool) -> None:
    """In the child, let go of all that is the parent's. This starts no thread."""
    parents = engine.runtime
    for lock in parents.fork_locks():
        locks.free_after_fork(lock)
    parents.disown()
    engine.role.is_first, engine.role.is_worker = False, True
    engine.role.runs_jobs &= runs_jobs
    engine.renew_runtime(follows)
    engine.runtime.queue.inherit(parents.queue.withdraw())
    live, on_trial = engine.live_generations(), engine.state.candidates.generations()
    lifetimes = {generation.lifetime for generation in (*live, *on_trial)}
    for store in engine.state.stores():
        store.after_fork(lifetimes)
    for generation in on_trial:
        generation.lifetime.clean_ups.clear()
    engine.registry.renew_tokens([*live, *on_trial])
    engine.runtime.handover.inherit(parents.handover, live)


def resume(engine: Engine) -> None:
    """In the child, load afresh what may not be shared, on this thread, and follow changes."""
    state, runtime = engine.state, engine.runtime
    put_off = runtime.queue.withdraw()  # The fork must not wait for what the parent dropped.
    _queue_per_process(engine)
    runtime.load_here()
    with state.lock:
        runtime.queue.inherit(put_off)
        runtime.queue.add(state.use_disk())
    try:
        if engine.catalog.changed or engine.catalog.unsettled:
            _scan_before_returning(engine)
        elif engine.settings.watch:
            runtime.scanner.resume_unscanned(_RESCAN_AFTER)
    finally:
        _follow(engine)


def _follow(engine: Engine) -> None:
    try:
        engine.follow()
    except RuntimeError as error:
        loader_retry.retry_in_hook_calls(engine, error)


def load_what_differs(engine: Engine) -> None:
    """In the child of a parent that follows no changes, catch up with the disk on this thread."""
    _queue_per_process(engine)
    _scan_before_returning(engine)
    engine.runtime.load_here()


def _queue_per_process(engine: Engine) -> None:
    """Queue the plugins that have `per_process` values, with the source that serves."""
    state = engine.state
    with state.lock:
        own = set()
        for record in state.records.values():
            if values := record.store.take_per_process():
                _parents_values.extend(values)
                own.add(record.name)
        stale = [name for name in state.affected(own) if name in state.failures]
        state.use_last_good(name for name in stale if state.records[name].serving)
        if own:  # The serving generations need their own values too, so trials begin again after.
            engine.runtime.queue.add(own | state.use_serving(), forced=own)


def _scan_before_returning(engine: Engine) -> None:
    """Catch up with the disk before the fork returns.

    A daemon then closes every descriptor and opens its own, and a scan on another thread would
    close one of those.
    """
    runtime = engine.runtime
    runtime.scanner.rescan_soon()
    with contextlib.suppress(OSError):  # The scan stays due, so the loader tries again.
        runtime.loop.scan()
    runtime.scanner.relax()


def _drop_imports_under_way() -> None:
    """Forget each module that a thread of the parent was importing: Python would wait for it."""
    table = getattr(vars(importlib).get("_bootstrap"), "_module_locks", {})
    mine = (None, threading.get_ident(), threads.thread_id())  # noqa: TID251 - as importlib does
    for name, reference in list(table.items()):
        if getattr(reference(), "owner", None) not in mine:
            del table[name]
            spec = getattr(sys.modules.get(name), "__spec__", None)
            if getattr(spec, "_initializing", False):
                _forget(name)


def _forget(name: str) -> None:
    """Forget a module and its Python submodules, which a second run would not make attributes."""
    del sys.modules[name]
    for each in [each for each in sys.modules if each.startswith(f"{name}.")]:
        if type(getattr(sys.modules[each], "__loader__", None)) is SourceFileLoader:
            del sys.modules[each]
