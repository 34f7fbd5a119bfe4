"""From an `around` target to its function. Imports no module, and runs none of the program."""

from __future__ import annotations

import functools
import inspect
import linecache
import re
import sys
from collections.abc import Iterable
from importlib.machinery import ModuleSpec
from types import FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from hotplug.base.problems import closest
from hotplug.hooks import patching
from hotplug.hooks.impls import Impl
from hotplug.hooks.params import Kind, innermost, params_of

_ABSENT: Any = object()
_HOLDERS: dict[type, str] = {
    staticmethod: "__func__",
    classmethod: "__func__",
    MethodType: "__func__",
    property: "fget",
    functools.cached_property: "func",
}
_WAYS_IN = ("__wrapped__", "callback", "func", "__init__", "__call__")
_A_TYPO = 0.85
"""How alike an existing module's name must be for an absent one to count as misspelt."""


class Found(NamedTuple):
    """One of the three is set."""

    function: Any = None
    waiting: str = ""
    fault: str = ""


def find(target: str) -> Found:
    name, _, path = target.partition(":")
    module = sys.modules.get(name)
    if module is None:
        return Found(waiting=f"{name} is not imported yet")
    value: object = module
    walked: list[str] = []
    for step in path.split("."):
        parent, value = value, _attribute(value, step)
        if value is _ABSENT and is_running(module) and _may_define(module, step):
            return Found(waiting=f"{name} has not defined {path} yet")
        if value is _ABSENT:
            return Found(fault=_no_such(target, parent, walked, step))
        walked.append(step)
    function = _function_in(value)
    if function is None:
        return Found(fault=_not_a_function(target, value))
    return Found(function)


def state(target: str) -> object:
    """A value that changes when `find` would find something else. It is quick, and inert."""
    name, _, path = target.partition(":")
    module = sys.modules.get(name, _ABSENT)
    value = functools.reduce(_attribute, path.split("."), module)
    return id(module), is_running(module), value is _ABSENT, id(_function_in(value))


def is_running(module: object) -> bool:
    """Whether a module's top-level code may yet define more."""
    names = getattr(module, "__dict__", {})
    is_main = names.get("__name__") in ("__main__", "__mp_main__")
    return is_main or getattr(names.get("__spec__"), "_initializing", False)


def missing_module(target: str) -> str | None:
    """The target's module, or a package above it, if that is nowhere to be found."""
    return _search(target)[0]


def misspelling(target: str) -> str | None:
    """What to say if the module is nowhere to be found, and one with nearly its name is."""
    missing, folders = _search(target)
    parent, dot, last = (missing or "").rpartition(".")
    if missing and (near := _similar_module(last, folders)):
        meant = f"{parent}{dot}{near}{target.removeprefix(missing)}"
        return f"there is no module {missing!r}; did you mean {meant!r}?"
    return None


def _search(target: str) -> tuple[str | None, list[str] | None]:
    name = target.partition(":")[0]
    parts, folders = name.split("."), None
    for index in range(len(parts) if name not in sys.modules else 0):
        part = ".".join(parts[: index + 1])
        if part in sys.modules:
            folders = list(getattr(sys.modules[part], "__dict__", {}).get("__path__", ()))
        elif spec := _spec(part, folders):
            folders = _folders(spec)
        else:
            return part, folders
    return None, None


def mismatch(wrapper: Impl, function: FunctionType) -> str | None:
    """Why a wrapper cannot go round a function, if it cannot."""
    return _wrong_kind(wrapper, function) or _wrong_params(wrapper, function)


def _attribute(value: object, name: str) -> Any:
    if issubclass(type(value), ModuleType):
        return vars(value).get(name, _ABSENT)
    if issubclass(type(value), property) and name in ("fget", "fset", "fdel"):
        return getattr(value, name)
    if type(value) is functools.partial and name == "func":
        return value.func
    return _ABSENT if value is _ABSENT else inspect.getattr_static(value, name, _ABSENT)


def _function_in(value: object) -> FunctionType | None:
    if type(value) is FunctionType:
        return value
    held = next((name for kind, name in _HOLDERS.items() if issubclass(type(value), kind)), None)
    return _function_in(getattr(value, held)) if held else None


def _source(module: object) -> str:
    return "".join(linecache.getlines(vars(module).get("__file__") or ""))


def _may_define(module: object, name: str) -> bool:
    source = _source(module)
    return not source or re.search(rf"\b{name}\b|import \*", source) is not None


def _no_such(target: str, parent: object, walked: list[str], step: str) -> str:
    name, _, path = target.partition(":")
    known: Iterable[str] = object.__dir__(parent)
    if issubclass(type(parent), type):
        known = type.__dir__(parent)
    if is_running(sys.modules.get(name)):
        known = [*known, *re.findall(r"\b(?:def|class) (\w+)", _source(sys.modules[name]))]
    near = closest(step, known)
    meant = ".".join([*walked, near or "", *path.split(".")[len(walked) + 1 :]])
    advice = f"did you mean '{name}:{meant}'?" if near else "check the target's name"
    return f"{':'.join(filter(None, [name, '.'.join(walked)]))} has no {step!r}; {advice}"


def _not_a_function(target: str, value: object) -> str:
    what = f"a value of type {type(value).__name__}"
    if issubclass(type(value), type):
        what = "a class"
    elif callable(value) and type(value).__module__ in ("builtins", "functools"):
        what = "a C callable"
    inside = next((name for name in _WAYS_IN if _function_in(_attribute(value, name))), None)
    advice = f"did you mean '{target}.{inside}'?" if inside else "wrap a function that uses it"
    return f"{target} is {what}, and only Python functions can be wrapped; {advice}"


def _spec(name: str, folders: list[str] | None) -> ModuleSpec | None:
    from importlib.machinery import PathFinder

    if folders is not None:  # by its last part, or a namespace package would look for its parent
        return PathFinder.find_spec(name.rpartition(".")[2], folders)
    import importlib.util

    try:
        return importlib.util.find_spec(name)
    except Exception:
        return None


def _folders(spec: ModuleSpec) -> list[str]:
    return list(spec.submodule_search_locations or ())


def _similar_module(name: str, folders: list[str] | None) -> str | None:
    import difflib
    import pkgutil

    known = {found.name for found in pkgutil.iter_modules(folders)}
    if folders is None:
        known.update(each for each in list(sys.modules) if "." not in each)
    return next(iter(difflib.get_close_matches(name, sorted(known), 1, _A_TYPO)), None)


def _wrong_kind(wrapper: Impl, function: FunctionType) -> str | None:
    outer = patching.original_code(function).co_flags & patching.KINDS
    inner = innermost(function)
    below = patching.original_code(inner).co_flags if type(inner) is FunctionType else 0
    ours, target = wrapper.flags & patching.KINDS, wrapper.hook
    if outer == inspect.CO_COROUTINE and ours != outer:
        return f"{target} is `async def`, so its wrapper must be too: `return await call(...)`"
    if not ours or ours == (outer or below & patching.KINDS):
        return None
    if outer == inspect.CO_ASYNC_GENERATOR:
        return f"{target} is an async generator; write `async for item in call(...): yield item`"
    if ours == inspect.CO_GENERATOR:
        return f"{target} is not a generator, so its wrapper cannot `yield`; `return call(...)`"
    return f"{target} is not `async def`, but its wrapper is; make that a plain `def`"


def _wrong_params(wrapper: Impl, function: FunctionType) -> str | None:
    if not wrapper.params or wrapper.params[0].kind > Kind.STAR:
        return "a wrapper takes the original first: write `def wrapper(call, *args, **kwargs)`"
    # Its own code's parameters: a decorator may supply some of those of the function below.
    code = patching.original_code(function)
    if (
        code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS)
        or innermost(function) is not function
    ):
        return None
    theirs, ours = params_of(function), wrapper.params[1:]
    if any(param.kind in (Kind.STAR, Kind.STARS) for param in wrapper.params):
        return None
    if sum(not p.optional for p in theirs) > len(ours) or sum(not p.optional for p in ours) > len(
        theirs
    ):
        names = ", ".join(param.name for param in theirs)
        return (
            f"{wrapper.hook} takes ({names}), and its wrapper must take those after `call`; "
            "write `(call, *args, **kwargs)` to take any"
        )
    return None
