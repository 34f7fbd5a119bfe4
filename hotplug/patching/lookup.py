"""From an `around` target to its function. Imports no module, and runs none of the program."""

from __future__ import annotations

import functools
import linecache
import symtable
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec
from types import MethodType
from typing import Any, NamedTuple

from hotplug.base.errors import closest
from hotplug.patching.attributes import ABSENT, attribute, is_a, outer_function, walk

_TYPO_SIMILARITY = 0.85
"""How alike an existing module's name must be for an absent one to count as misspelt."""


class Found(NamedTuple):
    """The result of looking for a target: its function, what it waits for, or what is wrong."""

    function: Any = None
    waiting: str = ""
    fault: str = ""
    is_meant: Callable[[object], bool] | None = None
    """For a method that others share: whether a call with this `self` or `cls` is the target's."""


def find(target: str) -> Found:
    name, _, path = target.partition(":")
    if sys.modules.get(name) is None:
        return Found(waiting=f"{name} is not imported yet")
    values, steps = _walk(target), path.split(".")
    if values[1] is ABSENT and _may_yet_define(values[0], steps[0]):
        return Found(waiting=f"{name} has not defined {path} yet")
    if values[-1] is ABSENT:
        return Found(fault=_no_such(target, [value for value in values if value is not ABSENT]))
    if function := outer_function(values[-1]):
        return Found(function, is_meant=_receivers(values, steps))
    return Found(fault=_not_a_function(target, values[-1]))


def state(target: str) -> object:
    """Return a value that changes when `find` would find something else.

    It is quick, and has no side effects, so it can be polled.
    """
    values = _walk(target)
    function = outer_function(values[-1])
    path = [*values[:-1], function] if function else values[:1]
    return _is_running(values[0]), values[-1] is ABSENT, *map(id, path)


def missing_module(target: str) -> str | None:
    """Return the target's module, or a package above it, if that is nowhere to be found."""
    return _search(target)[0]


def misspelling(target: str) -> str | None:
    """Return advice if the module is nowhere to be found, and it is plain what was meant."""
    missing, folders = _search(target)
    if missing is None:
        return None
    parent, dot, last = missing.rpartition(".")
    rest = target.removeprefix(missing)
    if outer_function(_walk(inside := f"{parent}:{last}{rest.replace(':', '.')}")[-1]):
        return f"{missing} is not a module; did you mean {inside!r}?"
    if near := _similar_module(last, folders):
        return f"there is no module {missing!r}; did you mean '{parent}{dot}{near}{rest}'?"
    return None


def _walk(target: str) -> list[Any]:
    """Return the target's module, and the value of each name after it."""
    name, _, path = target.partition(":")
    return walk(sys.modules.get(name, ABSENT), path)


def _receivers(values: list[Any], steps: list[str]) -> Callable[[object], bool] | None:
    """Return a test of a call's `self` or `cls`, if the method is shared with others.

    An inherited method is the target only for the class or the object that was named.
    """
    if is_a(values[-2], property):
        values, steps = values[:-1], steps[:-1]
    (owner, value), name = values[-2:], steps[-1]
    if type(value) is MethodType:
        return lambda first: first is value.__self__
    kind = owner if is_a(owner, type) else type(owner)
    is_shared = any(vars(base).get(name) is value for base in kind.__mro__)
    if is_a(value, staticmethod) or not is_shared or (owner is kind and name in vars(kind)):
        return None
    if is_a(value, classmethod):
        return lambda first: isinstance(first, type) and issubclass(first, kind)
    return (lambda first: is_a(first, kind)) if owner is kind else (lambda first: first is owner)


def _is_running(module: object) -> bool:
    """Whether a module's top-level code has yet to finish."""
    names = getattr(module, "__dict__", {})
    is_main = names.get("__name__") in ("__main__", "__mp_main__")
    return is_main or getattr(names.get("__spec__"), "_initializing", False)


def _may_yet_define(module: object, name: str) -> bool:
    return _is_running(module) and not {name, "*"}.isdisjoint(_names_to_come(module))


def _names_to_come(module: object) -> frozenset[str]:
    source = "".join(linecache.getlines(vars(module).get("__file__") or ""))
    return _names_in(source) if source else frozenset("*")


@functools.lru_cache(maxsize=8)
def _names_in(source: str) -> frozenset[str]:
    """Return the globals that a source binds, and each `Class.method`. "*" means any name."""
    try:
        table = symtable.symtable(source, "<target>", "exec")
    except (SyntaxError, ValueError):
        return frozenset("*")
    names = {s.get_name() for s in table.get_symbols() if s.is_local() or s.is_declared_global()}
    for scope in table.get_children():
        if isinstance(scope, symtable.Class):
            names.update(f"{scope.get_name()}.{each.get_name()}" for each in scope.get_children())
    return frozenset(names | ({"*"} if "import *" in source else set()))


def _no_such(target: str, values: list[Any]) -> str:
    """Say which name of the target does not exist. `values` are those of the names that do."""
    name, _, path = target.partition(":")
    steps, parent = path.split("."), values[-1]
    walked, (step, *rest) = steps[: len(values) - 1], steps[len(values) - 1 :]
    known = [*(type.__dir__(parent) if is_a(parent, type) else object.__dir__(parent))]
    if not walked:
        if _is_running(parent):
            known += _names_to_come(parent)
        classes = ((key, kind) for key, kind in list(vars(parent).items()) if is_a(kind, type))
        known += (f"{key}.{step}" for key, kind in classes if step in vars(kind))
    near = min((each for each in known if each.endswith(f".{step}")), default=None)
    if near := near or closest(step, set(known) - {step}):
        advice = f"did you mean '{name}:{'.'.join([*walked, near, *rest])}'?"
    elif attribute(parent, "__getattr__") is not ABSENT:
        advice = "if it is looked up on demand, name the module or class that defines it"
    else:
        advice = "check the target's name"
    return f"{':'.join(filter(None, [name, '.'.join(walked)]))} has no {step!r}; {advice}"


def _not_a_function(target: str, value: object) -> str:
    what, ways_in = f"a value of type {type(value).__name__}", ["__wrapped__", "callback", "func"]
    if is_a(value, type):
        what, ways_in = "a class", ["__init__"]
    elif callable(value) and outer_function(attribute(value, "__call__")):
        ways_in.append("__call__")
    elif callable(value):
        what = "a C callable"
    inside = next((name for name in ways_in if outer_function(attribute(value, name))), None)
    advice = f"did you mean '{target}.{inside}'?" if inside else "wrap a function that uses it"
    return f"{target} is {what}, and only Python functions can be wrapped; {advice}"


def _search(target: str) -> tuple[str | None, list[str] | None]:
    """Return the first part of the module's name that is not found, and the folders searched."""
    name = target.partition(":")[0]
    parts, folders = name.split("."), None
    for index in range(len(parts) if name not in sys.modules else 0):
        part = ".".join(parts[: index + 1])
        if part in sys.modules:
            folders = list(getattr(sys.modules[part], "__dict__", {}).get("__path__", ()))
        elif spec := _spec(part, folders):
            folders = list(spec.submodule_search_locations or ())
        else:
            return part, folders
    return None, None


def _spec(name: str, folders: list[str] | None) -> ModuleSpec | None:
    # Only the last part is asked for, or a namespace package would look for its parent.
    if folders is not None:
        return PathFinder.find_spec(name.rpartition(".")[2], folders)
    try:
        return find_spec(name)
    except Exception:
        return None


def _similar_module(name: str, folders: list[str] | None) -> str | None:
    import difflib
    import pkgutil

    known = {found.name for found in pkgutil.iter_modules(folders)}
    if folders is None:
        known.update(each for each in list(sys.modules) if "." not in each)
    return next(iter(difflib.get_close_matches(name, sorted(known), 1, _TYPO_SIMILARITY)), None)
