"""A host's link to its winners. Every host has one, so it loads nothing until it is needed."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from hotplug.base import threads
from hotplug.hooks import routing

if TYPE_CHECKING:
    from hotplug.hooks.impls import Impl
    from hotplug.hooks.spec import Spec
    from hotplug.host.engine import Engine
    from hotplug.tuning.store import Store


class Router:
    def __init__(self, engine: Engine) -> None:
        self.watches: dict[str, routing.Run] = {}
        """For each hook point whose inputs are being captured, what is shown them."""
        self.busy = threads.native_lock()
        """Held for the length of a tuning: two at once would spoil each other's times."""
        self.stopped = threads.event()
        self._engine = engine
        self._stores: dict[None, Store] = {}
        routing.planners[engine.registry] = self._plan

    @property
    def store(self) -> Store:
        if not self._stores:
            from hotplug.tuning.store import Store

            # Of two threads that get here together, both take the first one's.
            self._stores.setdefault(None, Store(self._engine, self.stopped))
        return self._stores[None]

    def stop(self) -> None:
        self.stopped.set()
        routing.planners.pop(self._engine.registry, None)
        for store in self._stores.values():
            store.stop()

    def after_fork(self) -> None:
        self.busy, self.stopped = threads.native_lock(), threads.event()
        for store in self._stores.values():
            store.after_fork(self.stopped)
        captured, self.watches = self.watches, {}
        if captured:
            self._engine.registry.regenerate(*captured)

    def _plan(self, spec: Spec, strategies: Sequence[Impl]) -> routing.Plan:
        """Runs under the registry's lock."""
        return self.store.plan(spec, strategies)._replace(watch=self.watches.get(spec.name))
