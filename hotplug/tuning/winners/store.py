"""The winners that one host knows, kept in step with the cache file.

Plans are made under the registry's lock, so nothing here holds `_lock` while it regenerates.
"""

from __future__ import annotations

import threading
from collections.abc import Hashable, Sequence

from hotplug.base import log
from hotplug.concurrency import locks, threads
from hotplug.hooks.dispatch import codegen, routing
from hotplug.hooks.model.provider import Impl
from hotplug.hooks.model.spec import Spec
from hotplug.host.engine import Engine
from hotplug.tuning import forms
from hotplug.tuning.winners import cache, identity
from hotplug.tuning.winners.candidates import Contender, candidates
from hotplug.tuning.winners.entries import StoredWinner

_POLL_INTERVAL = 0.5


class Store:
    """The winners that one host knows. A thread reads the cache file again when it changes."""

    def __init__(self, engine: Engine, stopped: locks.Flag) -> None:
        self.cache = cache.Cache(cache.path_for(engine.settings))
        self._registry, self._stopped = engine.registry, stopped
        self._lock = locks.native_rlock()
        self._saved: dict[Hashable, StoredWinner] | None = None
        self._unsaved: dict[Hashable, StoredWinner] = {}
        """Winners that could not be written. They last as long as the process."""
        self._stamp: object = None
        self._follower: threading.Thread | None = None

    def plan(self, spec: Spec, strategies: Sequence[Impl]) -> routing.Plan:
        if not any(entry.hook == spec.name for entry in self.entries()):
            return routing.Plan({})
        runs: dict[int, routing.Run] = {}
        winners = {}
        for workload, winner in self.winners(spec, candidates(strategies)).items():
            if winner.impl:
                if id(winner) not in runs:
                    runs[id(winner)] = codegen.compile_winner(spec, winner.impl, winner.values)
                winners[workload] = runs[id(winner)]
        return routing.Plan(winners, forms.stored)

    def winners(self, spec: Spec, competitors: Sequence[Contender]) -> dict[object, Contender]:
        """For each workload, the competitor that won it with this source on this machine."""
        wanted = (spec.name, identity.reference(spec), identity.machine())
        by_name = {(each.strategy, frozenset(each.config.items())): each for each in competitors}
        found: dict[object, Contender] = {}
        for entry in self.entries():
            if (entry.hook, entry.reference, entry.machine) == wanted:
                named = by_name.get((entry.strategy, frozenset(entry.config.items())))
                if named and named.won(entry):
                    found[entry.workload] = named
        return found

    def entries(self) -> list[StoredWinner]:
        if self._saved is None:
            with self._lock:
                if self._saved is None:
                    self._read()
                    self._start_following()
        return list(((self._saved or {}) | self._unsaved).values())

    def save(self, new: Sequence[StoredWinner]) -> str | None:
        """Store winners and route to them. If the file cannot be written, return why."""
        try:
            self.cache.add(new)
        except OSError as error:
            self.adopt(new)
            return (
                f"cannot write the tuning cache {self.cache.path} ({error.strerror}), so the "
                "winners last only until the program ends; set tuning_cache to a writable file"
            )
        with self._lock:
            replaced = {entry.key for entry in new}
            self._unsaved = {k: entry for k, entry in self._unsaved.items() if k not in replaced}
        self.refresh()
        return None

    def adopt(self, unsaved: Sequence[StoredWinner]) -> None:
        with self._lock:
            self._unsaved = self._unsaved | {entry.key: entry for entry in unsaved}
        self.refresh()

    def forget(self) -> None:
        self._unsaved = {}
        self.refresh()

    def refresh(self) -> None:
        """Read the file now, and route as it says."""
        with self._lock:
            self._read()
            self._start_following()
        specs = self._registry.current.specs
        names = [name for name, spec in specs.items() if spec.workload]
        if names and not self._stopped.is_set():
            self._registry.regenerate(*names)

    def stop(self) -> None:
        threads.join(self._follower, 1)

    def after_fork(self, stopped: locks.Flag) -> None:
        self._lock, self._stopped, self._follower = locks.native_rlock(), stopped, None
        # Read the file again: the parent may have read it and not yet routed to its winners.
        self._stamp = object()
        self._start_following()

    def _read(self) -> None:
        self._stamp = self.cache.stamp()
        try:
            self._saved = {entry.key: entry for entry in self.cache.read()}
        except OSError as error:
            self._saved = self._saved or {}
            log.warning(
                f"cannot use the tuning cache {self.cache.path} ({error.strerror}); "
                "mend that, or set tuning_cache to another file"
            )

    def _start_following(self) -> None:
        if self._follower is None and not self._stopped.is_set():
            self._follower = threads.spawn("tuning-cache", self._follow)

    def _follow(self) -> None:
        """Take up other processes' winners once the file stops changing: `cp` is not atomic."""
        earlier = self._stamp
        while not self._stopped.wait(_POLL_INTERVAL):
            stamp = self.cache.stamp()
            if stamp == earlier and stamp != self._stamp:
                try:
                    self.refresh()
                except Exception:
                    log.internal_error("reading the tuning cache")
            earlier = stamp
