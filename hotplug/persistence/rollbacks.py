"""Renews the rollbacks of an earlier run, if their plugins' files are still as they were."""

from __future__ import annotations

from collections.abc import Iterable

from hotplug.base import log
from hotplug.base.errors import HotplugError
from hotplug.host.engine import Engine
from hotplug.host.state.overrides import Rollback
from hotplug.persistence.entries import StoredRollback
from hotplug.persistence.store import StateStore
from hotplug.sources.unit import Unit


class Rollbacks:
    """A rollback waits for its plugin's file, since a folder may be mounted after the start."""

    def __init__(self, engine: Engine, store: StateStore) -> None:
        self._engine, self._state, self._store = engine, engine.state, store
        self._waiting: dict[str, dict[str, Unit]] = {}
        """This has the source of each rollback that `StateStore.waiting` has."""
        engine.state.listeners.append(self._renew_arrived)

    def restore(self, name: str, stored: StoredRollback) -> None:
        state = self._state
        if state.overrides.rollback_of(name):
            return
        try:
            units = state.units_of(name, stored.source)
        except HotplugError as error:
            log.warning(f"{name}: its rollback has ended, so its file is loaded: {error}")
            return
        with state.lock:
            self._waiting[name], self._store.waiting[name] = units, stored
            self._renew_arrived([name])

    def _renew_arrived(self, names: Iterable[str]) -> None:
        """This runs under the state's lock, before a file that has just arrived is queued."""
        for name in self._waiting.keys() & names:
            if name in self._state.disk and name in self._waiting:
                self._renew(name, self._store.waiting.pop(name), self._waiting.pop(name))

    def _renew(self, name: str, stored: StoredRollback, units: dict[str, Unit]) -> None:
        state, runtime = self._state, self._engine.runtime
        state.follow_resources(stored.over)
        over = {each: state.disk.get(each) for each in stored.over}
        if stored.over != {each: unit.sha256 if unit else "" for each, unit in over.items()}:
            again = f"`hotplug rollback {name} --to {stored.source.short}` renews it"
            runtime.publisher.note(f"{name}: its files have changed, so its rollback ends; {again}")
            return
        runtime.publisher.note(f"{name}: still rolled back to {stored.source.short}")
        names = state.overrides.set_rollback(name, Rollback(units, over))
        runtime.queue.add(state.reconsider(names))
