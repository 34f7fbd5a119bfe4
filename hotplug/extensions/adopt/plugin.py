"""What a plugin brings to adopted managers, and how it appears in their lists of plugins."""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import Any, NamedTuple

import pluggy

from hotplug.extensions.adopt import pluggy_private
from hotplug.hooks.model.provider import Impl, Provider

NAME = "adopt"
"""This is the extension's key in `provider.extensions`."""


class PluginProxy(ModuleType):
    """The plugin object that a manager lists: the same one through all generations."""

    __slots__ = ("__plugin",)

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.__plugin: object = None
        for attribute in ("__doc__", "__spec__", "__loader__", "__package__"):
            del vars(self)[attribute]

    def __getattr__(self, name: str) -> Any:
        if self.__plugin is None and name in ("__spec__", "__loader__", "__package__", "__file__"):
            return None
        return getattr(self.__plugin, name)

    def __dir__(self) -> list[str]:
        return dir(self.__plugin)

    def __repr__(self) -> str:
        return f"<hot plugin {self.__name__!r}>"

    def __show__(self, plugin: object) -> None:
        self.__plugin = plugin
        vars(self)["__doc__"] = plugin.__doc__ if plugin is not None else None


class AdoptedPlugin:
    """One generation's implementations of the adopted project's hooks."""

    def __init__(
        self, name: str, plugin: object, proxy: PluginProxy, impls: dict[str, list[Impl]]
    ) -> None:
        self.name, self.plugin, self.proxy, self.impls = name, plugin, proxy, impls
        self.hookimpls = {
            impl: pluggy_private.new_impl(proxy, name, impl.function, impl.options)
            for each in impls.values()
            for impl in each
        }
        self.is_installed = False
        self.is_fixed = False
        """It is installed and can never be reloaded, so the program may as well load it itself."""
        self.distribution: Any = None
        self.folder: str | None = None
        """This is the folder of its package, if it is one."""
        self.missed: dict[str, int] | None = None
        """For each of its hooks, this says how many calls there had been when it went live."""
        self.unserved: str | None = None
        """It says why the program does not serve the plugin's static files or templates."""
        self.called: set[Impl] = set()
        self.replayed: dict[object, int] = {}
        """For each historic hook of each manager, how many calls it has had before going live."""

    def uncalled(self) -> list[str]:
        return sorted({impl.hook for impl in self.hookimpls if impl not in self.called})

    def serving(self, impl: Impl, function: Callable[..., Any]) -> pluggy.HookImpl:
        """Return pluggy's record of an implementation, which notes its first call and no other."""

        @functools.wraps(impl.function)
        def first_call(*args: Any, **kwargs: Any) -> Any:
            self.called.add(impl)
            served.function = function
            return function(*args, **kwargs)

        @functools.wraps(impl.function)
        async def first_await(*args: Any, **kwargs: Any) -> Any:
            return await first_call(*args, **kwargs)

        first: Callable[..., Any]
        first = first_await if inspect.iscoroutinefunction(impl.function) else first_call
        first = function if impl in self.called else first
        served = pluggy_private.with_function(self.hookimpls[impl], first)
        return served  # type: ignore[no-any-return]

    def is_same(self, plugin: object) -> bool:
        """Whether a plugin that the program registered is this one, in whatever generation."""
        if plugin is self.plugin:
            return True
        both = type(plugin) is ModuleType and type(self.plugin) is ModuleType
        return both and vars(plugin).get("__name__") == self.proxy.__name__

    def is_copy(self, plugin: object) -> bool:
        """Whether it is a module that the program made from the same file."""
        if not (type(plugin) is type(self.plugin) is ModuleType):
            return False
        files: list[Any] = [vars(each).get("__file__") for each in (plugin, self.plugin)]
        with contextlib.suppress(OSError, TypeError):
            return len(set(map(os.path.basename, files))) == 1 and os.path.samefile(*files)
        return False


class AdoptedImpl(NamedTuple):
    """One hot implementation of an adopted hook, with pluggy's record of it."""

    plugin: AdoptedPlugin
    impl: Impl
    hookimpl: pluggy.HookImpl


def plugin_of(provider: Provider) -> AdoptedPlugin | None:
    hot: AdoptedPlugin | None = provider.extensions.get(NAME)
    return hot


def plugins_of(providers: Iterable[Provider]) -> list[AdoptedPlugin]:
    return list(filter(None, map(plugin_of, providers)))
