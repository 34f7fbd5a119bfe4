"""Joins a host to its tuned winners, and imports nothing of tuning until a hook point needs it."""

from __future__ import annotations

from collections.abc import Sequence

from hotplug.hooks import routing
from hotplug.hooks.impls import Impl
from hotplug.hooks.spec import Spec
from hotplug.host.engine import Engine


class Planner:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        routing.planners[engine.registry] = self._plan

    def stop(self) -> None:
        routing.planners.pop(self._engine.registry, None)

    def after_fork(self) -> None:
        """A child routes as its parent does."""

    def _plan(self, spec: Spec, strategies: Sequence[Impl]) -> routing.Plan:
        from hotplug.tuning.router import Router

        return Router.of(self._engine).plan(spec, strategies)
