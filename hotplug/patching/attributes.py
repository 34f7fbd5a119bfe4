"""Follows a dotted name to a function, and runs none of the program's code on the way.

`around` and `trace` both find their targets this way. `getattr` and `isinstance` would not do:
they run properties, import lazy modules and wake proxies.
"""

from __future__ import annotations

import functools
from types import FunctionType, GetSetDescriptorType, MemberDescriptorType, MethodType, ModuleType
from typing import Any
from weakref import WeakSet

from hotplug.patching import layers

ABSENT: Any = object()
"""Stands for the value of a name that does not exist."""

STAY_OUTSIDE: WeakSet[Any] = WeakSet()
"""These wrappers are hotplug's own. An `around` wrapper goes on the function beneath them."""

_DESCRIPTORS: dict[type, str] = {
    staticmethod: "__func__",
    classmethod: "__func__",
    MethodType: "__func__",
    property: "fget",
    functools.cached_property: "func",
}
"""The types that make a method or an attribute out of a function, and where each keeps it."""


def is_a(value: object, kind: type) -> bool:
    """Do as `isinstance`, without asking a proxy for its `__class__`."""
    return issubclass(type(value), kind)


def walk(start: object, path: str) -> list[Any]:
    """Return `start`, and then the value of each name in a dotted path, or `ABSENT`."""
    values = [start]
    for name in path.split("."):
        values.append(attribute(values[-1], name))
    return values


def attribute(value: Any, name: str) -> Any:
    """Return an attribute as it is stored, or `ABSENT`. A descriptor is returned, and not run."""
    if value is ABSENT:
        return ABSENT
    if is_a(value, ModuleType):
        return namespace_of(value).get(name, ABSENT)
    if is_a(value, property) and name in ("fget", "fset", "fdel"):
        return getattr(value, name)
    if type(value) is functools.partial and name == "func":
        return value.func
    if type(value) is FunctionType and name == "__wrapped__":
        return ABSENT if (inside := layers.decorated(value)) is None else inside
    inherited = class_attribute(type(value), name, ABSENT)
    if is_a(value, type):
        return class_attribute(value, name, inherited)
    is_data_descriptor = class_attribute(type(inherited), "__set__") is not None
    return inherited if is_data_descriptor else namespace_of(value).get(name, inherited)


def class_attribute(kind: type, name: str, default: object = None) -> Any:
    """Return what a class or its bases define under this name.

    On Python 3.12, `inspect.getattr_static` would cache the class, and so keep its generation.
    """
    return next((vars(base)[name] for base in kind.__mro__ if name in vars(base)), default)


def namespace_of(value: object) -> dict[str, Any]:
    """Return an object's `__dict__`. It counts as empty if Python code would have to provide it."""
    descriptor = class_attribute(type(value), "__dict__")
    if type(descriptor) not in (GetSetDescriptorType, MemberDescriptorType):
        return {}
    try:
        namespace = descriptor.__get__(value)
    except Exception:
        return {}
    return namespace if type(namespace) is dict else {}


def outer_function(value: object) -> FunctionType | None:
    """Return the function that a call enters first: inside descriptors, but outside decorators."""
    while value is not None and type(value) is not FunctionType:
        value = _described_by(value)
    if value is not None and value in STAY_OUTSIDE:
        return outer_function(layers.decorated(value)) or value
    return value


def wrapped_by(value: Any) -> Any:
    """Return what a callable passes its calls to, or `None` if that cannot be told from outside."""
    kind = type(value)
    if kind is FunctionType:
        return layers.decorated(value)
    if kind in (functools.partial, functools.partialmethod):
        return value.func
    if (function := _described_by(value)) is not None:
        return function
    if issubclass(kind, type) or not callable(value):
        return None
    if (inner := namespace_of(value).get("__wrapped__")) is not None:
        return inner
    call = class_attribute(kind, "__call__")
    return call if type(call) is FunctionType else None


def _described_by(value: object) -> Any:
    name = next((name for kind, name in _DESCRIPTORS.items() if is_a(value, kind)), None)
    return getattr(value, name, None) if name else None
