"""The operations behind `status`, `events`, `reload` and the other commands that change a host."""

from __future__ import annotations

import functools
import importlib.util
import inspect
import os
import sys
from collections.abc import Callable
from typing import Any

from hotplug.base.origin import DecryptedSource, origin_of
from hotplug.configuration.status import overlooked_files
from hotplug.control.server.endpoint import Endpoint
from hotplug.control.server.request import Request
from hotplug.hooks.model.params import declaration, innermost
from hotplug.host import operations
from hotplug.host.engine import Engine
from hotplug.host.events import Event

_FOLLOW_EVERY = 0.1


def status(engine: Engine, request: Request) -> dict[str, Any]:
    """With `name`, that plugin's entry also has what takes too long to find out for all."""
    now = engine.status().as_json()
    if live := engine.state.live(request.get("name", str, "")):
        for plugin in (each for each in now["plugins"] if each["name"] == live.name):
            plugin["warnings"] += overlooked_files(live)
    return now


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
    name = request.get("name", str, None)
    return run_command(engine, request, operations.reload, name, is_reload=True)


def rollback(engine: Engine, request: Request) -> object:
    return run_command(engine, request, operations.rollback, request.get("name", str))


def rollback_to(engine: Engine, request: Request) -> object:
    operation = functools.partial(operations.rollback, to=request.get("to", str))
    return run_command(engine, request, operation, request.get("name", str))


def disable(engine: Engine, request: Request) -> object:
    return run_command(engine, request, operations.disable, request.get("name", str))


def enable(engine: Engine, request: Request) -> object:
    return run_command(engine, request, operations.enable, request.get("name", str))


def needs(engine: Engine, request: Request) -> object:
    """Say what a client must know to install a plugin's dependencies. The host installs nothing."""
    name = request.get("name", str)
    operations.expect_plugin(engine, name)
    operations.settle(engine, name)
    plugin = next((p for p in status(engine, request)["plugins"] if p["name"] == name), None)
    return {
        "python": sys.executable,
        "has_pip": importlib.util.find_spec("pip") is not None,
        "plugin": plugin,
    }


def hookpoints(engine: Engine, request: Request) -> object:
    """Tell `hotplug new` where plugins go, and the signatures that they can answer."""
    specs = [spec for spec in engine.registry.current.specs.values() if spec.module]
    hooks = {
        spec.name: {"parameters": declaration(spec.params), "is_async": spec.is_async}
        | {"doc": _doc(spec.body) if spec.body else None, "source": _source(spec.body)}
        for spec in specs
    }
    folders = [folder.path for folder in engine.catalog.folders]
    return {"folders": folders, "hooks": _extension_hooks(engine) | hooks}


def standing_orders(engine: Engine, request: Request) -> object:
    return engine.state.overrides.standing()


def catch_up(engine: Engine, request: Request) -> None:
    engine.service(Endpoint).catch_up()


def run_command(
    engine: Engine,
    request: Request,
    operation: Callable[[Engine, Any], bool | None],
    name: object,
    is_reload: bool = False,
) -> object:
    with operations.exclusive(engine):
        if request.gone:  # The client gave up while an earlier command was running.
            return None
    try:
        succeeded = operation(engine, name) is not False
    finally:
        engine.service(Endpoint).on_command()
        unstored = engine.flush()
    succeeded &= engine.service(Endpoint).has_reached_workers(is_reload)
    now = engine.status().as_json()
    reply = {"ok": succeeded} | {field: now[field] for field in ("plugins", "problems", "patches")}
    return reply | {"unstored": unstored} if unstored else reply


def _event(event: Event) -> dict[str, Any]:
    return event._asdict() | {"problem": event.problem and event.problem._asdict()}


def _doc(function: Callable[..., Any]) -> str | None:
    """Return a docstring, but none from an encrypted file: `hotplug new` writes it to the disk."""
    origin = origin_of(getattr(innermost(function), "__globals__", {}))
    is_secret = origin and any(
        isinstance(data, DecryptedSource) for data in origin.sources.values()
    )
    return None if is_secret else inspect.getdoc(function)


def _source(function: Callable[..., Any] | None) -> dict[str, Any] | None:
    """Say where a declaration is, for `hotplug new` to read its annotations there."""
    inner = function and innermost(function)
    if (code := getattr(inner, "__code__", None)) is None:
        return None
    where = {"file": os.path.abspath(code.co_filename), "line": code.co_firstlineno}
    return where | {"name": code.co_name, "module": inner.__module__}


def _extension_hooks(engine: Engine) -> dict[str, Any]:
    return {
        name: {"parameters": hook.parameters, "is_async": False, "project": extension.project}
        | {"doc": _doc(hook.declaration), "source": _source(hook.declaration)}
        for extension in engine.registry.extensions.values()
        for name, hook in extension.offered_hooks().items()
    }
