"""Checks that a wrapper's kind and parameters fit the function that it is to wrap."""

from __future__ import annotations

import inspect
from types import FunctionType

from hotplug.hooks.model.params import Kind, Params, innermost, params_of
from hotplug.hooks.model.provider import Impl
from hotplug.patching import layers


def mismatch(wrapper: Impl, function: FunctionType) -> str | None:
    """Say why `wrapper` cannot wrap `function`. Return `None` if it can."""
    return _wrong_kind(wrapper, function) or _wrong_params(wrapper, function)


def _wrong_kind(wrapper: Impl, function: FunctionType) -> str | None:
    outer = layers.original_code(function).co_flags & layers.KINDS
    inner = innermost(function)
    below = layers.original_code(inner).co_flags if type(inner) is FunctionType else 0
    ours, target = wrapper.flags & layers.KINDS, wrapper.hook
    if outer == inspect.CO_COROUTINE and ours != outer:
        return f"{target} is `async def`, so its wrapper must be too: `return await call(...)`"
    if not ours or ours == (outer or below & layers.KINDS):
        return None
    if outer == inspect.CO_ASYNC_GENERATOR:
        return f"{target} is an async generator; write `async for item in call(...): yield item`"
    if ours == inspect.CO_GENERATOR:
        return f"{target} is not a generator, so its wrapper cannot `yield`; `return call(...)`"
    return f"{target} is not `async def`, but its wrapper is; make that a plain `def`"


def _wrong_params(wrapper: Impl, function: FunctionType) -> str | None:
    if not wrapper.params or wrapper.params[0].kind > Kind.STAR:
        return "a wrapper takes the original first: write `def wrapper(call, *args, **kwargs)`"
    if layers.decorated(function) is not None:  # Its decorator may supply some arguments.
        return None
    theirs, ours = params_of(function), wrapper.params[1:]
    if any(param.kind in (Kind.STAR, Kind.STARS) for param in (*theirs, *wrapper.params)):
        return None
    if _required(theirs) > len(ours) or _required(ours) > len(theirs):
        names = ", ".join(param.name for param in theirs)
        return (
            f"{wrapper.hook} takes ({names}), and its wrapper must take those after `call`; "
            "write `(call, *args, **kwargs)` to take any"
        )
    return None


def _required(params: Params) -> int:
    return sum(not param.optional for param in params)
