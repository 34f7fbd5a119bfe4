"""The operation by which a worker tells its parent the signatures of its hook points.

A first process that never imports the app, such as gunicorn's, has no hook points. With those of
its workers it judges each save as they do, so that later workers get no bad source from it.
"""

from __future__ import annotations

from typing import Any

from hotplug.base.errors import UsageError
from hotplug.control.server.request import Request
from hotplug.hooks.model.params import Kind, Param
from hotplug.hooks.model.provider import owner_of
from hotplug.hooks.model.spec import Spec
from hotplug.host.engine import Engine

_FIELDS = {
    "name": str,
    "is_async": bool,
    "firstresult": bool,
    "historic": bool,
    "required": bool,
    "module": str,
    "file": str,
    "line": int,
}


def is_programs(spec: Spec) -> bool:
    """Whether the program itself has declared a hook point here, and not a plugin or hotplug."""
    is_declared = spec.body is not None and not spec.name.startswith("hotplug_")
    return is_declared and owner_of(spec.body) is None


def has_app(engine: Engine) -> bool:
    """Whether this process has imported code that declares hook points."""
    return any(map(is_programs, engine.registry.current.specs.values()))


def describe(spec: Spec) -> dict[str, Any]:
    params = [[param.name, int(param.kind), param.optional] for param in spec.params]
    return {field: getattr(spec, field) for field in _FIELDS} | {
        "params": params,
        "pure": spec.pure,
    }


def learn(engine: Engine, request: Request) -> None:
    """A process with hook points of its own learns none: that could unload what it relies on."""
    specs = [_read(each) for each in request.get("hookpoints", list)]
    known = engine.registry.current.specs
    if (new := [spec for spec in specs if known.get(spec.name) != spec]) and not has_app(engine):
        engine.registry.declare_remote(new)


def _read(described: Any) -> Spec:
    try:
        fields: dict[str, Any] = {name: kind(described[name]) for name, kind in _FIELDS.items()}
        fields["pure"] = bool(described.get("pure"))  # An older release's worker does not say.
        params = tuple(Param(n, Kind(kind), bool(opt)) for n, kind, opt in described["params"])
        is_valid = all(param.name.isidentifier() for param in params)  # They go into source.
    except (AttributeError, LookupError, OverflowError, TypeError, ValueError):
        is_valid = False
    if not is_valid:
        raise UsageError("the request's 'hookpoints' are not as a worker describes them")
    return Spec(params=params, errors="isolate", body=None, defaults={}, **fields)
