"""A command may come while a worker is starting, too late for it to inherit and too soon to hear.

So such a worker asks its parent, or its siblings' file, which orders have changed since.
"""

from __future__ import annotations

from hotplug.base import log
from hotplug.base.errors import HotplugError
from hotplug.control import client
from hotplug.control.discovery import ProcessInfo
from hotplug.control.server.endpoint import Endpoint
from hotplug.host import operations
from hotplug.host.engine import Engine
from hotplug.host.state import overrides
from hotplug.workers.siblings import Siblings


def catch_up(engine: Engine) -> None:
    endpoint = engine.service(Endpoint)
    with endpoint.steering:
        if (now := _latest(engine, endpoint)) is None:
            return
        then, endpoint.inherited = endpoint.inherited, now
        for name in sorted(then.keys() | now.keys()):
            if then.get(name) != now.get(name) != _standing(engine).get(name):
                _obey(engine, name, now.get(name))


def _latest(engine: Engine, endpoint: Endpoint) -> dict[str, str] | None:
    if endpoint.parent is None:
        written = engine.service(Siblings).read()
        return written.standing if written else None
    parent = ProcessInfo(0, endpoint.name, endpoint.program, endpoint.cwd, 0.0, endpoint.parent)
    return client.ask(client.Program([parent]), "orders").results.get(parent)


def _standing(engine: Engine) -> dict[str, str]:
    return overrides.of(engine.state).standing


def _obey(engine: Engine, name: str, order: str | None) -> None:
    try:
        if order == "disabled":
            operations.disable(engine, name)
            return
        operations.enable(engine, name)
        if order is None and name in engine.state.rollbacks:
            operations.reload(engine, name)
        elif order not in (None, _standing(engine).get(name)):
            operations.rollback(engine, name)
    except HotplugError as error:
        log.warning(f"this worker cannot follow the operator's last command: {error}")
