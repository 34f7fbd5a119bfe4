"""The operations behind `status`, `events`, `reload` and the other commands that steer a host."""

from __future__ import annotations

import importlib.util
import inspect
import sys
from collections.abc import Callable
from typing import Any

from hotplug.base.origin import DecryptedSource, origin_of
from hotplug.control.server.endpoint import Endpoint
from hotplug.control.server.request import Request
from hotplug.hooks.model.params import declaration, innermost
from hotplug.host import operations
from hotplug.host.engine import Engine
from hotplug.host.events import Event
from hotplug.host.state import overrides

_FOLLOW_EVERY = 0.1


def status(engine: Engine, request: Request) -> dict[str, Any]:
    return engine.service(Endpoint).status().as_json()


def events(engine: Engine, request: Request) -> None:
    """Stream lists of events: the history, and with `follow` each new one until the end."""
    follow, since = request.get("follow", bool, False), engine.service(Endpoint).forked_at
    last: Event | None = None
    while True:
        history, new = engine.event_log.history.copy(), []
        while history and history[-1] is not last and history[-1].time >= since:
            new.append(history.pop())
        if new:
            last = new[0]
            request.send([_event(event) for event in reversed(new)])
        if not follow or request.ending.is_set():
            return
        request.ending.wait(_FOLLOW_EVERY)


def reload(engine: Engine, request: Request) -> object:
    return _steer(engine, request, operations.reload, request.get("name", str, None))


def rollback(engine: Engine, request: Request) -> object:
    return _steer(engine, request, operations.rollback, request.get("name", str))


def disable(engine: Engine, request: Request) -> object:
    return _steer(engine, request, operations.disable, request.get("name", str))


def enable(engine: Engine, request: Request) -> object:
    return _steer(engine, request, operations.enable, request.get("name", str))


def needs(engine: Engine, request: Request) -> object:
    """What a client must know to install a plugin's dependencies. The host installs nothing."""
    name = request.get("name", str)
    operations.expect_plugin(engine, name)
    operations.settle(engine)
    plugin = next((p for p in status(engine, request)["plugins"] if p["name"] == name), None)
    return {
        "python": sys.executable,
        "has_pip": importlib.util.find_spec("pip") is not None,
        "plugin": plugin,
    }


def hookpoints(engine: Engine, request: Request) -> object:
    """What `hotplug new` needs: where plugins go, and the signatures that they can answer."""
    specs = [spec for spec in engine.registry.current.specs.values() if spec.module]
    hooks = {
        spec.name: {"parameters": declaration(spec.params), "is_async": spec.is_async}
        | {"doc": _doc(spec.body) if spec.body else None}
        for spec in specs
    }
    folders = [folder.path for folder in engine.catalog.folders]
    return {"folders": folders, "hooks": _adopted(engine) | hooks}


def standing_orders(engine: Engine, request: Request) -> object:
    return overrides.of(engine.state).standing


def catch_up(engine: Engine, request: Request) -> None:
    from hotplug.workers.catch_up import catch_up

    catch_up(engine)


def _steer(
    engine: Engine, request: Request, operation: Callable[[Engine, Any], bool | None], name: object
) -> object:
    endpoint = engine.service(Endpoint)
    with endpoint.steering:
        if request.gone:  # it gave up while an earlier command was running
            return None
        try:
            succeeded = operation(engine, name) is not False
        finally:
            endpoint.on_steered()
    now = endpoint.status().as_json()
    return {"ok": succeeded, "plugins": now["plugins"], "problems": now["problems"]}


def _event(event: Event) -> dict[str, Any]:
    return event._asdict() | {"problem": event.problem and event.problem._asdict()}


def _doc(function: Callable[..., Any]) -> str | None:
    """Nothing from an encrypted file, since `hotplug new` writes it to the disk."""
    origin = origin_of(getattr(innermost(function), "__globals__", {}))
    is_secret = origin and any(
        isinstance(data, DecryptedSource) for data in origin.sources.values()
    )
    return None if is_secret else inspect.getdoc(function)


def _adopted(engine: Engine) -> dict[str, Any]:
    project = engine.settings.adopt
    if not project:
        return {}
    from hotplug.extensions.adopt.extension import AdoptExtension

    managers = [each.manager for each in engine.registry.extension(AdoptExtension).managers()]
    return {
        name: {"parameters": ", ".join(spec.argnames), "is_async": False, "project": project}
        | {"doc": _doc(spec.function)}
        for manager in filter(None, managers)
        for name, caller in list(vars(manager.hook).items())
        if (spec := getattr(caller, "spec", None))
    }
