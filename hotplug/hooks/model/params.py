"""Reads a function's parameters without evaluating its annotations."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from enum import IntEnum
from types import FunctionType, MethodType
from typing import Any, NamedTuple


class Kind(IntEnum):
    """How a parameter is passed. The order and values are those of `inspect.Parameter`'s kinds."""

    POSITIONAL = 0
    EITHER = 1
    STAR = 2
    KEYWORD = 3
    STARS = 4


class Param(NamedTuple):
    """One parameter of a function. It is optional if it has a default."""

    name: str
    kind: Kind
    optional: bool = False


Params = tuple[Param, ...]


class Shape:
    """All that generated code has to know in order to call an implementation.

    `shape_of` gives implementations that are called alike the same object. Shapes can thus be
    compared by identity, which is quick even for thousands of implementations.
    """

    def __init__(self, params: Params, awaited: str, is_old_style: bool) -> None:
        self.params, self.awaited, self.is_old_style = params, awaited, is_old_style


shape_of = functools.lru_cache(maxsize=4096)(Shape)


def innermost(function: Callable[..., Any]) -> Any:
    """The function that the user wrote, under its decorators."""
    inner = inspect.unwrap(function)
    return inspect.unwrap(inner.__func__) if isinstance(inner, MethodType) else inner


def params_of(function: Callable[..., Any]) -> Params:
    inner = innermost(function)
    if not isinstance(inner, FunctionType) or hasattr(function, "__signature__"):
        listed = inspect.signature(function).parameters.values()
        return tuple(Param(p.name, Kind(p.kind), p.default is not p.empty) for p in listed)
    params = _from_code(inner)
    bound = isinstance(function, MethodType) or isinstance(inspect.unwrap(function), MethodType)
    return params[1:] if bound and params and params[0].kind < Kind.STAR else params


def defaults_of(function: Callable[..., Any]) -> dict[str, Any]:
    inner = innermost(function)
    if not isinstance(inner, FunctionType) or hasattr(function, "__signature__"):
        listed = inspect.signature(function).parameters.values()
        return {p.name: p.default for p in listed if p.default is not p.empty}
    names = inner.__code__.co_varnames[: inner.__code__.co_argcount]
    positional = zip(reversed(names), reversed(inner.__defaults__ or ()), strict=False)
    return dict(positional) | (inner.__kwdefaults__ or {})


def declaration(params: Params) -> str:
    """The parameter list of a `def`, without defaults."""
    parts = []
    for index, (name, kind, _) in enumerate(params):
        before = params[index - 1].kind if index else Kind.EITHER
        after = params[index + 1].kind if index + 1 < len(params) else Kind.EITHER
        if kind is Kind.KEYWORD and before < Kind.STAR:
            parts.append("*")
        parts.append({Kind.STAR: "*", Kind.STARS: "**"}.get(kind, "") + name)
        if kind is Kind.POSITIONAL and after is not Kind.POSITIONAL:
            parts.append("/")
    return ", ".join(parts)


def _from_code(function: FunctionType) -> Params:
    code = function.__code__
    names = iter(code.co_varnames)
    required = code.co_argcount - len(function.__defaults__ or ())
    params = [
        Param(next(names), Kind(index >= code.co_posonlyargcount), index >= required)
        for index in range(code.co_argcount)
    ]
    keywords = [next(names) for _ in range(code.co_kwonlyargcount)]
    if code.co_flags & inspect.CO_VARARGS:
        params.append(Param(next(names), Kind.STAR))
    params += [Param(n, Kind.KEYWORD, n in (function.__kwdefaults__ or ())) for n in keywords]
    if code.co_flags & inspect.CO_VARKEYWORDS:
        params.append(Param(next(names), Kind.STARS))
    return tuple(params)
