"""One host's part in tuning: its winners, and the capture that is under way."""

from __future__ import annotations

from collections.abc import Sequence

from hotplug.concurrency import locks
from hotplug.hooks.dispatch import routing
from hotplug.hooks.model.provider import Impl
from hotplug.hooks.model.spec import Spec
from hotplug.host.engine import Engine, Service
from hotplug.tuning.winners.store import Store


class Router(Service):
    """A host's service for tuning. It tells each commit which strategy to run for a workload."""

    def __init__(self, engine: Engine) -> None:
        self.watches: dict[str, routing.Run] = {}
        """For each hook point whose inputs are being captured, the function that copies them."""
        self.busy = locks.native_lock()
        """A tuning holds this throughout, since two at once would spoil each other's times."""
        self.stopped = locks.Flag()
        self.store = Store(engine, self.stopped)
        self._registry = engine.registry

    def plan(self, spec: Spec, strategies: Sequence[Impl]) -> routing.Plan:
        """Plan one hook point's routing. This runs under the registry's lock."""
        return self.store.plan(spec, strategies)._replace(watch=self.watches.get(spec.name))

    def stop(self) -> None:
        self.stopped.set()
        self.store.stop()

    def after_fork(self) -> None:
        self.busy, self.stopped = locks.native_lock(), locks.Flag()
        self.store.after_fork(self.stopped)
        captured, self.watches = self.watches, {}
        if captured:
            self._registry.regenerate(*captured)
