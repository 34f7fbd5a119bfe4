"""Adoption: hot plugins for every `pluggy.PluginManager` of one project."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any
from weakref import WeakSet

import pluggy

from hotplug.base.errors import Problem, UsageError
from hotplug.extensions.adopt import descriptions, overrides, pluggy_private
from hotplug.extensions.adopt.collector import ImplCollector
from hotplug.extensions.adopt.datasette_files import DatasetteFiles
from hotplug.extensions.adopt.manager import AdoptedManager
from hotplug.extensions.adopt.plugin import (
    NAME,
    AdoptedImpl,
    AdoptedPlugin,
    PluginProxy,
    plugin_of,
    plugins_of,
)
from hotplug.hooks.dispatch import pinning
from hotplug.hooks.dispatch.call_sites import CallSites
from hotplug.hooks.extension import Description, Extension, IsBorrowed, OfferedHook
from hotplug.hooks.model.provider import Impl, Provider
from hotplug.hooks.registry import Registry
from hotplug.patching import layers


class _Hook:
    """The call site of one hook name, which all the managers share."""

    def __init__(self, name: str) -> None:
        self.name = name

    def entry(self, sites: CallSites) -> tuple[tuple[AdoptedImpl, ...], list[object]]:
        answers = tuple(
            AdoptedImpl(hot, impl, hot.serving(impl, sites.intercepted(impl)))
            for hot in plugins_of(sites.providers)
            for impl in reversed(hot.impls.get(self.name, ()))
        )
        return answers, [sites.tokens[answer.impl.provider] for answer in answers]


class AdoptExtension(Extension):
    """The extension behind `--adopt`. Each hook name of the project is a call site."""

    name = NAME

    def __init__(self, registry: Registry) -> None:
        self.registry = registry
        self._collector = ImplCollector("", "")
        self._datasette_files = DatasetteFiles()
        self.seen: frozenset[str] = frozenset()
        """The project names of all the managers that this process has had."""
        self.on_change: Callable[[], None] = lambda: None
        self._managed: WeakSet[AdoptedManager] = WeakSet()
        self._hooks: dict[str, _Hook] = {}
        self._shown: list[PluginProxy] = []
        self._on_trial: list[AdoptedPlugin] = []
        self._is_tidy = True
        self._layers: list[layers.Layer] = []

    def begin(self, project: str, group: str | None) -> None:
        if project == "hotplug":
            raise UsageError("hotplug's own hook points need no adoption; drop --adopt hotplug")
        self.project, self._collector = project, ImplCollector(project, group or "")
        for name, method in overrides.ManagerOverrides(self).by_name().items():
            if function := getattr(pluggy.PluginManager, name, None):  # Some are new in 1.7.
                wrap = functools.partial(overrides.over, method)
                self._layers.append(layers.add_layer(function, wrap))
        overrides.follow_copies(self)
        for manager in overrides.existing_managers():
            self.adopt(manager)

    def close(self) -> None:
        overrides.stop_following_copies(self)
        while self._layers:
            self._layers.pop().remove()
        for managed in self.managers():
            managed.give_back()
        self._managed.clear()

    def managers(self) -> list[AdoptedManager]:
        with self.registry.lock:
            return list(self._managed)

    def hook(self, name: str) -> _Hook:
        return self._hooks.setdefault(name, _Hook(name))

    def hook_names(self) -> set[str]:
        return {name for managed in self.managers() for name in managed.hooks()}

    def plugins(self) -> list[AdoptedPlugin]:
        """Return the hot plugins of the commit that this thread sees."""
        return plugins_of(pinning.commit_in_use(self.registry).table[0].providers)

    def is_current(self, name: str, answers: object) -> bool:
        return self.registry.sites[self.hook(name)][0] is answers

    def collect(self, provider: Provider, plugin: object, is_borrowed: IsBorrowed) -> None:
        self._collector.collect(provider, plugin, is_borrowed, self.managers())

    def impls(self, provider: Provider) -> Mapping[str, list[Impl]]:
        hot = plugin_of(provider)
        return hot.impls if hot else {}

    def answered(self, provider: Provider) -> set[str]:
        return self.hook_names().intersection(self.impls(provider))

    def describe(self, provider: Provider) -> Description:
        found = descriptions.describe(self.project, plugin_of(provider), self.managers())
        warnings = [*self._collector.warnings_of(provider), *found.warnings]
        return found._replace(warnings=warnings)

    def offered_hooks(self) -> Mapping[str, OfferedHook]:
        return {
            name: OfferedHook(", ".join(hook.spec.argnames), hook.spec.function)
            for managed in self.managers()
            for name, hook in managed.hooks().items()
            if hook.spec
        }

    def check(self, providers: Collection[Provider]) -> dict[Provider, Problem]:
        problems = {}
        for provider in providers:
            if hot := plugin_of(provider):
                found = (managed.mismatch(hot) for managed in self.managers())
                if problem := next(filter(None, found), None):
                    problems[provider] = problem
        return problems

    def is_behind(self, provider: Provider) -> bool:
        if self._collector.is_behind(provider, self.managers()):
            return True
        hot = plugin_of(provider)
        return hot is not None and any(True for _ in self._backlog(hot))

    def replay(self, provider: Provider) -> None:
        """The program's result callbacks wait for the commit, so a failure leaves no trace."""
        self._collector.catch_up(provider, self.managers())
        if (hot := plugin_of(provider)) is None:
            return
        for caller, calls in list(self._backlog(hot)):
            for impl in hot.impls[caller.name]:
                hookimpl = hot.serving(impl, impl.function)
                for kwargs, callback in calls:
                    results = pluggy_private.call_one(caller, hookimpl, kwargs)
                    if results and callback:
                        provider.deferred.append(functools.partial(callback, results[0]))
            hot.replayed[caller] = hot.replayed.get(caller, 0) + len(calls)

    def expect_candidates(self, candidates: Sequence[CallSites]) -> None:
        self._on_trial = [hot for sites in candidates for hot in plugins_of(sites.providers)]

    def prepare(self, sites: CallSites) -> None:
        plugins = plugins_of(sites.providers)
        for hook in map(self.hook, {name for hot in plugins for name in hot.impls}):
            sites[hook] = hook.entry(sites)
        self._take_over()
        serving = {hot.proxy for hot in plugins}
        for new in (hot for hot in self._on_trial if hot.proxy not in serving):
            new.proxy.__show__(new.plugin)  # A block that is pinned to its side lists it.
        for hot in plugins:
            hot.proxy.__show__(hot.plugin)
            hot.replayed.clear()
            if hot.missed is None:
                hot.missed = {name: self._calls_of(name) for name in hot.impls}
        self._serve_files(plugins)
        self._shown += [hot.proxy for hot in (*plugins, *self._on_trial)]
        self._is_tidy = False

    def poll(self) -> None:
        self._take_over()
        self._collect_again()
        with self.registry.lock:  # A copy may bring a plugin's files after its code.
            self._serve_files(plugins_of(self.registry.sites.providers))

    def tidy(self) -> None:
        if self._is_tidy:
            return
        self._is_tidy = True
        live = {hot.proxy for hot in (*plugins_of(self.registry.sites.providers), *self._on_trial)}
        for proxy in set(self._shown) - live:
            proxy.__show__(None)
        self._shown = list(live)
        for managed in self.managers():
            managed.forget()

    def _take_over(self) -> None:
        for managed in self.managers():
            managed.take_over()

    def _serve_files(self, plugins: list[AdoptedPlugin]) -> None:
        if self.project == "datasette":
            self._datasette_files.follow(plugins)

    def _calls_of(self, name: str) -> int:
        return max((managed.calls_of(name) for managed in self.managers()), default=0)

    def _collect_again(self) -> None:
        """Let a manager that has its own way to find implementations look at the live plugins."""
        if self._collector.catch_up_live(self.registry.current.providers, self.managers()):
            self.registry.review(rebuild=True)
            self.registry.review()  # Only now are the plugins that it found among the call sites.

    def _backlog(self, hot: AdoptedPlugin) -> Iterator[tuple[pluggy.HookCaller, list[Any]]]:
        """Yield each historic hook that has calls which a plugin has not had, and those calls."""
        for managed in filter(lambda managed: managed.admits(hot), self.managers()):
            for caller in filter(None, map(managed.callers.get, hot.impls)):
                if calls := pluggy_private.history(caller)[hot.replayed.get(caller, 0) :]:
                    yield caller, calls

    # The overrides call these, on the program's threads.

    def adopt(self, manager: pluggy.PluginManager) -> None:
        project = vars(manager).get("project_name")
        if not isinstance(project, str) or "hook" not in vars(manager):
            return  # Another thread is still making it, and then comes here itself.
        with self.registry.lock:
            self.seen |= {project}
            if project != self.project or isinstance(
                pluggy_private.names_of(manager), AdoptedManager
            ):
                return
            self._managed.add(managed := AdoptedManager(manager, self))
        self.changed(managed)

    def changed(self, managed: AdoptedManager) -> None:
        """The program has added hooks or plugins. A plugin that no longer fits goes out first."""
        self._collect_again()
        if any(map(managed.mismatch, plugins_of(self.registry.sites.providers))):
            self.registry.review()
        managed.take_over()
        managed.forget()
        self.on_change()

    def managed(self, manager: pluggy.PluginManager) -> AdoptedManager | None:
        names = pluggy_private.names_of(manager)
        return names if isinstance(names, AdoptedManager) and names in self._managed else None
