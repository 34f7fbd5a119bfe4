"""Spells a chain of references as a Python expression, without running any object's own code."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Collection, Iterator
from types import FunctionType, GetSetDescriptorType, MemberDescriptorType, MethodType
from typing import Any

_TYPE = vars(type)
"""Reading a class through these descriptors bypasses its metaclass."""


def expression(root: str, chain: list[object], modules: Collection[str]) -> str:
    """Spell a chain that begins with the globals of `root`, up to the first object of `modules`."""
    text, is_namespace = root, True
    for holder, held in itertools.pairwise(chain):
        leads_to_namespace = held is attributes(holder)
        if not leads_to_namespace:
            text += _step(holder, held, is_namespace)
        is_namespace = leads_to_namespace or issubclass(type(holder), type)
        if defined_in(held) in modules:
            break
    return text


def attributes(value: object) -> dict[Any, Any]:
    """Return an instance's `__dict__`, or an empty one if reading it would run code."""
    for name, descriptor in _descriptors(type(value)):
        if name == "__dict__":
            with contextlib.suppress(AttributeError, TypeError):
                found = descriptor.__get__(value)
                return found if type(found) is dict else {}
    return {}


def module_of(kind: type) -> str:
    try:
        name = _TYPE["__module__"].__get__(kind)
    except AttributeError:
        return ""
    return name if type(name) is str else ""


def defined_in(value: Any) -> str:
    """Return the name of the module that defines a function, a class or an instance's class."""
    if type(value) is MethodType:
        value = value.__func__
    if type(value) is FunctionType:
        name = value.__globals__.get("__name__")
        return name if type(name) is str else ""
    return module_of(value if issubclass(type(value), type) else type(value))


def _step(holder: Any, held: object, is_namespace: bool) -> str:
    """Return the attribute or subscript that leads from one object to the next."""
    kind = type(holder)
    if issubclass(kind, dict):
        for key, value in list(dict.items(holder)):
            if value is held and type(key) is str:
                return f".{key}" if is_namespace else f"[{key[:80]!r}]"
    for base in (list, tuple):
        if issubclass(kind, base):
            for index, value in enumerate(base.__iter__(holder)):
                if value is held:
                    return f"[{index}]"
    for name, value in _fields(holder):
        if value is held and type(name) is str:
            return f".{name}"
    return "" if issubclass(kind, type) else "[...]"


def _fields(value: object) -> list[tuple[object, object]]:
    """Return an instance's attributes, with those in slots."""
    fields = list(attributes(value).items())
    for name, descriptor in _descriptors(type(value)):
        if type(descriptor) is MemberDescriptorType:
            with contextlib.suppress(AttributeError, TypeError):
                fields.append((name, descriptor.__get__(value)))
    return fields


def _descriptors(kind: type) -> Iterator[tuple[str, Any]]:
    """Yield the descriptors of a class that the interpreter itself implements."""
    for base in _TYPE["__mro__"].__get__(kind):
        for name, member in list(_TYPE["__dict__"].__get__(base).items()):
            if type(member) is GetSetDescriptorType or type(member) is MemberDescriptorType:
                yield name, member
