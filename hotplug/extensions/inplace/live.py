"""Finds the objects that a module's source has made in this process, and runs none of its code."""

from __future__ import annotations

import ast
import builtins
import contextlib
import functools
import gc
import importlib.util
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from types import CodeType, FunctionType, MethodType
from typing import Any

from hotplug.extensions.inplace import codes
from hotplug.patching import attributes, layers, running
from hotplug.patching.attributes import ABSENT, is_a
from hotplug.patching.running import referrers

Namespace = dict[str, Any]

_MAX_STEPS = 6
_MAX_HOLDERS = 100
_ALWAYS_FROZEN = 1000
"""Python 3.12 freezes some hundred objects of its own."""


def functions_by_name(namespace: Namespace) -> set[FunctionType]:
    """Return the functions that a module's names lead to, through classes and decorators."""
    found: dict[int, object] = {}
    pending = list(namespace.values())
    while pending:
        value = pending.pop()
        if id(value) not in found:
            found[id(value)] = value
            if is_a(value, type) and vars(value).get("__module__") == namespace.get("__name__"):
                pending += list(vars(value).values())
            else:
                pending += _inside(value)
    return {value for value in found.values() if type(value) is FunctionType}


def all_functions(namespace: Namespace) -> set[FunctionType]:
    """Return every function that has these globals. This goes through the whole heap."""
    return {each for each in referrers(namespace) if type(each) is FunctionType}


def running_scripts() -> int:
    """Count the frames that run the top-level code of a `__main__` module."""
    tops = (frame for frame in running.frames() if frame.f_code.co_name == "<module>")
    return sum(frame.f_globals.get("__name__") == "__main__" for frame in tops)


def is_heap_frozen() -> bool:
    """Whether the program has called `gc.freeze`, which hides objects from `all_functions`."""
    return gc.get_freeze_count() > _ALWAYS_FROZEN


def held_elsewhere(roots: Iterable[CodeType], functions: Iterable[FunctionType]) -> list[CodeType]:
    """Return the code, in these roots and functions, that something else refers to as well.

    If no code that must be replaced is among it, `functions` are all that run that code, and the
    heap need not be searched. The caller must hold no code of functions in a variable.
    """
    functions = list(functions)
    tops = [*roots, *(function.__code__ for function in functions)]
    every = list({id(code): code for top in tops for code in codes.walk(top)}.values())
    del tops
    if "t" in getattr(sys, "abiflags", ""):  # Without a GIL, reference counts are not exact.
        return every
    known = Counter(id(function.__code__) for function in functions)
    tuples = {id(code.co_consts): code.co_consts for code in every}
    known.update(id(const) for consts in tuples.values() for const in consts)
    every.append(compile("", "", "exec"))  # Nothing else holds this, so its count is the base.
    *counts, base = map(sys.getrefcount, every)
    return [c for c, count in zip(every, counts, strict=False) if count - base != known[id(c)]]


def resolve(namespace: Namespace, parts: Sequence[str]) -> Any:
    """Return what a dotted name stands for in a module, or `ABSENT`."""
    start = namespace.get(parts[0], vars(builtins).get(parts[0], ABSENT)) if parts else ABSENT
    for name in parts[1:]:
        start = attributes.attribute(start, name)
    return start


def imported_namespace(module: str, importer: Namespace) -> Namespace | None:
    """Return the names of the module that `from module import ...` means, if it is imported."""
    try:
        name = importlib.util.resolve_name(module, importer.get("__package__"))
    except ImportError:
        return None
    return attributes.namespace_of(sys.modules[name]) if name in sys.modules else None


def unwrapped(value: object) -> list[Any]:
    """Return a callable and all that it passes its calls to, outermost first."""
    chain = [value]
    while (inner := attributes.wrapped_by(chain[-1])) is not None:
        if any(inner is each for each in chain):
            break
        chain.append(inner)
    return chain


def evaluate(node: ast.expr, namespace: Namespace, names: Namespace | None = None) -> Any:
    return eval(compile(ast.Expression(node), "<hotplug>", "eval"), namespace, names)


def is_same_literal(value: Any, literal: Any) -> bool:
    """Compare as `==` does, but tell `1` from `True`, and call no method of the program's."""
    if type(value) is not type(literal):
        return False
    if isinstance(literal, dict):
        return is_same_literal(list(value.items()), list(literal.items()))
    if isinstance(literal, list | tuple):
        return len(value) == len(literal) and all(map(is_same_literal, value, literal))
    return bool(value == literal)


def module_of(value: object) -> str:
    """Return the name of the module that defines an object's class."""
    return str(attributes.class_attribute(type(value), "__module__", type(value).__module__))


def is_cache(value: object) -> bool:
    return (module_of(value), type(value).__name__) == ("functools", "_lru_cache_wrapper")


def holders(start: list[object]) -> Iterator[object]:
    """Yield what holds these objects, directly or through wrappers and attribute tables."""
    seen = {id(each): each for each in start}
    for _ in range(_MAX_STEPS):
        found = [each for each in referrers(*start) if id(each) not in seen]
        seen |= {id(each): each for each in found}
        yield from found
        if not (start := [each for each in found if _passes_on(each, seen)][:_MAX_HOLDERS]):
            return


def _passes_on(holder: object, seen: dict[int, object]) -> bool:
    if type(holder) is dict:
        return holder is not seen and "__builtins__" not in holder
    return type(holder) in (FunctionType, MethodType, functools.partial) or is_cache(holder)


def _inside(value: Any) -> Iterator[object]:
    if is_a(value, property):
        yield from (value.fget, value.fset, value.fdel)
    elif (inner := attributes.wrapped_by(value)) is not None:
        yield inner
    if type(value) is FunctionType and not layers.is_trampoline(value.__code__):
        for cell in value.__closure__ or ():
            with contextlib.suppress(ValueError):  # An empty cell raises this.
                if type(cell.cell_contents) is FunctionType:
                    yield cell.cell_contents
