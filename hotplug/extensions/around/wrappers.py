"""The wrappers that a plugin brings: those that it makes as it loads, and those that it imports."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable
from types import FunctionType, MethodType
from typing import Any

from hotplug.hooks.extension import IsBorrowed
from hotplug.hooks.model.provider import Impl, Provider
from hotplug.hooks.model.spec import Errors

NAME = "around"
_MARK = "hotplug_around"


class Wrapper(Impl):
    """One wrapper of one target. Its `hook` is the target, as the plugin wrote it."""

    def __init__(
        self, provider: Provider, target: str, function: Callable[..., Any], errors: Errors
    ) -> None:
        options: Any = {}
        super().__init__(provider, target, function, options)
        self.isolate = errors == "isolate"


def add(wrapper: Wrapper) -> None:
    wrapper.provider.extensions.setdefault(NAME, []).append(wrapper)


def of(providers: Iterable[Provider]) -> list[Wrapper]:
    """Return the wrappers of these plugins, outermost first."""
    return [wrapper for provider in providers for wrapper in provider.extensions.get(NAME, ())]


def mark(function: Callable[..., Any], target: str, errors: Errors) -> None:
    """Mark a function of a helper or an installed package, for the plugin that imports it."""
    marked = getattr(function, "__func__", function)
    setattr(marked, _MARK, {**getattr(marked, _MARK, {}), target: errors})


def add_marked(provider: Provider, plugin: object, is_borrowed: IsBorrowed) -> None:
    """Give a plugin a wrapper for each marked function that it has a name for."""
    functions = []
    for name in dir(plugin):
        value = inspect.getattr_static(plugin, name, None)
        if type(value) in (staticmethod, classmethod, MethodType):
            value = value.__func__
        if type(value) is FunctionType and _MARK in vars(value):
            functions.append(getattr(plugin, name))
    for function in dict.fromkeys(functions):
        if not is_borrowed(function):
            for target, errors in getattr(function, _MARK).items():
                add(Wrapper(provider, target, function, errors))
