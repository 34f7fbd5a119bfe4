"""Brings a worker up to date with the commands that it has missed.

A command may come while a worker is starting, too late for it to inherit and too soon for it to
hear. So such a worker asks its parent, or its siblings' file, which overrides have changed since.
"""

from __future__ import annotations

from hotplug.base import log
from hotplug.base.errors import HotplugError
from hotplug.control.server.endpoint import Endpoint
from hotplug.host import operations
from hotplug.host.engine import Engine, Service
from hotplug.host.state.overrides import Overrides


class CatchUp(Service):
    """A service of a worker's engine. It also answers the control operation "catch-up"."""

    def __init__(self, engine: Engine) -> None:
        self._engine, self._endpoint = engine, engine.service(Endpoint)
        self._endpoint.catch_up = self.run

    def run_soon(self) -> None:
        self._engine.runtime.pool.submit(self.run, urgent=True)

    def run(self) -> None:
        overrides = self._engine.state.overrides
        with operations.exclusive(self._engine):
            if (now := self._latest()) is None:
                return
            then, self._endpoint.inherited = self._endpoint.inherited, now
            for name in sorted(then.keys() | now.keys()):
                if then.get(name) != now.get(name) != overrides.standing().get(name):
                    self._obey(overrides, name, now.get(name))

    def _latest(self) -> dict[str, str] | None:
        """Return the program's standing overrides, if there is anyone to ask."""
        endpoint = self._endpoint
        if endpoint.parent is None:
            from hotplug.workers.siblings import Siblings

            written = self._engine.service(Siblings).read()
            return written.standing if written else None
        standing: dict[str, str] | None = endpoint.ask_parent("orders")
        return standing

    def _obey(self, overrides: Overrides, name: str, wanted: str | None) -> None:
        try:
            if wanted == "disabled":
                operations.disable(self._engine, name)
                return
            operations.enable(self._engine, name)
            if wanted is None and overrides.rollback_of(name):
                operations.reload(self._engine, name)
            elif wanted not in (None, overrides.standing().get(name)):
                operations.rollback(self._engine, name, to=wanted)
        except HotplugError as error:
            log.warning(f"this worker cannot follow the operator's last command: {error}")
