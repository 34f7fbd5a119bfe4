"""Finds a plugin's implementations in the way that the adopted managers do.

A subclass of `PluginManager` may have its own `parse_hookimpl_opts`, as pytest's has. The program
often makes its manager after the plugins have loaded, so they are then searched a second time.
"""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from types import ModuleType
from weakref import WeakKeyDictionary, WeakValueDictionary

import pluggy

from hotplug.base import exceptions
from hotplug.base.reports import summary
from hotplug.extensions.adopt import programs
from hotplug.extensions.adopt.manager import AdoptedManager
from hotplug.extensions.adopt.plugin import NAME, AdoptedPlugin, PluginProxy, plugin_of
from hotplug.hooks.extension import IsBorrowed
from hotplug.hooks.model.impls import find_impls
from hotplug.hooks.model.provider import Impl, Provider
from hotplug.host.reload import discover
from hotplug.loading.generation import Generation

Impls = dict[str, list[Impl]]
Managers = Sequence[AdoptedManager]


class ImplCollector:
    """Gives each generation that has implementations its `AdoptedPlugin`."""

    def __init__(self, project: str, group: str) -> None:
        self._project, self._group = project, group
        self._proxies: WeakValueDictionary[tuple[str, str], PluginProxy] = WeakValueDictionary()
        self._searched: WeakKeyDictionary[Provider, set[object]] = WeakKeyDictionary()
        """For each generation, these are the `parse_hookimpl_opts` that have searched it."""
        self._warnings: WeakKeyDictionary[Provider, list[str]] = WeakKeyDictionary()

    def warnings_of(self, provider: Provider) -> list[str]:
        return self._warnings.get(provider, [])

    def collect(
        self, provider: Provider, plugin: object, is_borrowed: IsBorrowed, managers: Managers
    ) -> None:
        assert isinstance(provider, Generation)
        finders = _finders(managers)
        marked = find_impls(provider, plugin, is_borrowed, self._project)
        impls = marked
        if finders:
            impls = {}
            for manager in finders.values():
                impls |= find_impls(provider, plugin, is_borrowed, self._project, manager)
        self._searched[provider] = {pluggy.PluginManager.parse_hookimpl_opts, *finders}
        self._warnings[provider] = [
            *self._passed_over(marked, impls),
            *programs.unused_parts(self._project, plugin),
        ]
        hot = plugin_of(provider)
        if _outline(impls) != _outline(hot.impls if hot else {}):
            provider.extensions[NAME] = self._new_plugin(provider, plugin, impls)

    def is_behind(self, provider: Provider, managers: Managers) -> bool:
        """Whether a manager has come since that may find other implementations in a plugin."""
        searched = self._searched.get(provider)
        return searched is not None and not _finders(managers).keys() <= searched

    def catch_up(self, provider: Provider, managers: Managers) -> None:
        if self.is_behind(provider, managers):
            assert isinstance(provider, Generation)
            plugin = discover.run_plugin(provider)  # Its code has run, and does not run again.
            self.collect(provider, plugin, discover.borrowing_test(provider), managers)

    def catch_up_live(self, providers: Iterable[Provider], managers: Managers) -> bool:
        """Return whether any plugin has changed. The program calls this, and gets no error."""
        has_changed = False
        for provider in providers:
            before = plugin_of(provider)
            try:
                self.catch_up(provider, managers)
            except BaseException as error:  # The manager may be half made, so it is tried again.
                if exceptions.is_a(error, KeyboardInterrupt):
                    raise
                self._warnings[provider] = [
                    f"the program's manager cannot search it for implementations "
                    f"({summary(error)}); correct the plugin and save it"
                ]
            has_changed |= plugin_of(provider) is not before
        return has_changed

    def _passed_over(self, marked: Impls, found: Impls) -> Iterator[str]:
        for hook in sorted(marked.keys() - found.keys()):
            yield (
                f"{self._project} passes over its implementation of {hook}, although that is "
                f"marked; name the function as {self._project}'s manual says"
            )

    def _new_plugin(self, generation: Generation, plugin: object, impls: Impls) -> AdoptedPlugin:
        entry = generation.unit.entry
        module = entry.partition(":")[0] if entry else generation.root
        proxy = self._proxies.setdefault((generation.label, module), PluginProxy(module))
        hot = AdoptedPlugin(generation.label, plugin, proxy, impls)
        if type(plugin) is ModuleType and "__path__" in vars(plugin):
            hot.folder = next(map(os.fspath, plugin.__path__), None)
        if entry or hot.folder:
            from hotplug.extensions.adopt import distributions  # It is slow to import.

            if entry:
                hot.is_installed = True
                hot.is_fixed = any(each.unit.fixed for each in generation.imports.values())
                hot.distribution = distributions.of_entry_point(self._group, generation.name)
            elif hot.folder:
                hot.distribution = distributions.of_folder(hot.folder)
        return hot


def _finders(managers: Managers) -> dict[object, pluggy.PluginManager]:
    """Return one manager for each way of finding implementations, by its `parse_hookimpl_opts`.

    A manager that has no hooks is left out, since its `__init__` may not have finished.
    """
    return {
        getattr(parse := each.manager.parse_hookimpl_opts, "__func__", parse): each.manager
        for each in managers
        if vars(each.manager.hook)
    }


def _outline(impls: Mapping[str, list[Impl]]) -> dict[str, list[object]]:
    return {hook: [(impl.function, impl.options) for impl in each] for hook, each in impls.items()}
