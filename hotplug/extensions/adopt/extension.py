"""Adoption: hot plugins for every `pluggy.PluginManager` of one project."""

from __future__ import annotations

import functools
import gc
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from types import ModuleType
from typing import Any
from weakref import WeakSet, WeakValueDictionary

import pluggy

from hotplug.base.errors import Problem, UsageError, closest
from hotplug.concurrency import threads
from hotplug.extensions.adopt import pluggy_private
from hotplug.extensions.adopt.manager import AdoptedManager
from hotplug.extensions.adopt.plugin import AdoptedImpl, AdoptedPlugin, PluginProxy, distribution_of
from hotplug.hooks.dispatch.call_sites import CallSites
from hotplug.hooks.extension import Description, Extension, IsBorrowed, OfferedHook
from hotplug.hooks.model.impls import find_impls
from hotplug.hooks.model.provider import Impl, Provider
from hotplug.hooks.registry import Registry
from hotplug.host.state.status import unmatched_in
from hotplug.loading.generation import Generation
from hotplug.patching import layers

Call = Callable[..., Any]
_NAME = "adopt"
_begun: list[AdoptExtension] = []


class _Hook:
    """The call site of one hook name, which all the managers share."""

    def __init__(self, name: str) -> None:
        self.name = name

    def entry(self, sites: CallSites) -> tuple[tuple[AdoptedImpl, ...], list[object]]:
        answers = tuple(
            AdoptedImpl(hot, impl, hot.serving(impl, sites.intercepted(impl)))
            for hot in _plugins_of(sites.providers)
            for impl in reversed(hot.impls.get(self.name, ()))
        )
        return answers, [sites.tokens[answer.impl.provider] for answer in answers]


class AdoptExtension(Extension):
    """The extension behind `--adopt`. Each hook name of the project is a call site."""

    name = _NAME

    def __init__(self, registry: Registry) -> None:
        self.registry = registry
        self._group = ""
        self.seen: frozenset[str] = frozenset()
        """The project names of all the managers that this process has had."""
        self.on_change: Callable[[], None] = lambda: None
        self._managed: WeakSet[AdoptedManager] = WeakSet()
        self._hooks: dict[str, _Hook] = {}
        self._wanted: set[str] = set()
        self._proxies: WeakValueDictionary[tuple[str, str], PluginProxy] = WeakValueDictionary()
        self._shown: list[PluginProxy] = []
        self._is_tidy = True
        self._layers: list[layers.Layer] = []

    def begin(self, project: str, group: str | None) -> None:
        if project == "hotplug":
            raise UsageError("hotplug's own hook points need no adoption; drop --adopt hotplug")
        self.project, self._group = project, group or ""
        for name, method in self._overrides().items():
            if function := getattr(pluggy.PluginManager, name, None):  # Some are new in 1.7.
                self._layers.append(layers.add_layer(function, functools.partial(_over, method)))
        _begun.append(self)
        pluggy.PluginManager.__setstate__ = _set_state  # type: ignore[attr-defined]
        for manager in _existing_managers():
            self._adopt(manager)

    def close(self) -> None:
        if self in _begun:
            _begun.remove(self)
            if not _begun:
                del pluggy.PluginManager.__setstate__  # type: ignore[attr-defined]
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
        return _plugins_of(self.registry.cell.cell_contents[0].providers)

    def is_current(self, name: str, answers: object) -> bool:
        return self.registry.sites.get(self.hook(name), (None,))[0] is answers

    def collect(self, provider: Provider, plugin: object, is_borrowed: IsBorrowed) -> None:
        """Find what a plugin has marked with the project's own `hookimpl`."""
        assert isinstance(provider, Generation)
        if not (impls := find_impls(provider, plugin, is_borrowed, self.project)):
            return
        entry = provider.unit.entry
        module = entry.partition(":")[0] if entry else provider.root
        proxy = self._proxies.setdefault((provider.label, module), PluginProxy(module))
        hot = provider.extensions[_NAME] = AdoptedPlugin(provider.label, plugin, proxy, impls)
        if entry:
            hot.is_installed = True
            hot.is_fixed = any(each.unit.fixed for each in provider.imports.values())
            hot.distribution = distribution_of(self._group, provider.name)

    def impls(self, provider: Provider) -> Mapping[str, list[Impl]]:
        hot = _plugin_of(provider)
        return hot.impls if hot else {}

    def answered(self, provider: Provider) -> set[str]:
        return self.hook_names().intersection(self.impls(provider))

    def describe(self, provider: Provider) -> Description:
        if (hot := _plugin_of(provider)) is None:
            return Description()
        if not (known := self.hook_names()):
            why = f"the program has no hooks of the project {self.project!r} yet"
            awaiting = dict.fromkeys(sorted(hot.impls), why)
            return Description(awaiting=awaiting, uncalled=hot.uncalled())
        missing = unmatched_in(hot.impls, known)
        is_admitted = any(managed.admits(hot) for managed in self.managers())
        return Description(
            hooks=list(known.intersection(hot.impls)),
            unmatched=missing,
            suggestions={hook: guess for hook in missing if (guess := closest(hook, known))},
            uncalled=[hook for hook in hot.uncalled() if hook in known and is_admitted],
        )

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
            if hot := _plugin_of(provider):
                found = (managed.mismatch(hot) for managed in self.managers())
                if problem := next(filter(None, found), None):
                    problems[provider] = problem
        return problems

    def is_behind(self, provider: Provider) -> bool:
        hot = _plugin_of(provider)
        return hot is not None and any(True for _ in self._backlog(hot))

    def replay(self, provider: Provider) -> None:
        """The program's result callbacks wait for the commit, so a failure leaves no trace."""
        if (hot := _plugin_of(provider)) is None:
            return
        for caller, calls in list(self._backlog(hot)):
            for impl in hot.impls[caller.name]:
                hookimpl = hot.serving(impl, impl.function)
                for kwargs, callback in calls:
                    results = pluggy_private.call_one(caller, hookimpl, kwargs)
                    if results and callback:
                        provider.deferred.append(functools.partial(callback, results[0]))
            hot.replayed[caller] = hot.replayed.get(caller, 0) + len(calls)

    def prepare(self, sites: CallSites) -> None:
        plugins = _plugins_of(sites.providers)
        self._wanted = {name for hot in plugins for name in hot.impls}
        for hook in map(self.hook, self._wanted):
            sites[hook] = hook.entry(sites)
        for hot in plugins:
            hot.proxy.__show__(hot.plugin)
            hot.replayed.clear()
        self.poll()
        self._shown += [hot.proxy for hot in plugins]
        self._is_tidy = False

    def poll(self) -> None:
        with self.registry.lock:
            for managed in self.managers():
                managed.take_over(self._wanted)

    def tidy(self) -> None:
        if self._is_tidy:
            return
        self._is_tidy = True
        live = {hot.proxy for hot in _plugins_of(self.registry.sites.providers)}
        for proxy in set(self._shown) - live:
            proxy.__show__(None)
        self._shown = list(live)
        for managed in self.managers():
            managed.forget()

    def _backlog(self, hot: AdoptedPlugin) -> Iterator[tuple[pluggy.HookCaller, list[Any]]]:
        """Yield each historic hook that has calls which a plugin has not had, and those calls."""
        for managed in filter(lambda managed: managed.admits(hot), self.managers()):
            for caller in filter(None, map(managed.callers.get, hot.impls)):
                if calls := pluggy_private.history(caller)[hot.replayed.get(caller, 0) :]:
                    yield caller, calls

    def _adopt(self, manager: pluggy.PluginManager) -> None:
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
        self._changed(managed)

    def _changed(self, managed: AdoptedManager) -> None:
        """The program has added hooks or plugins. A plugin that no longer fits goes out first."""
        if any(map(managed.mismatch, _plugins_of(self.registry.sites.providers))):
            self.registry.review()
        with self.registry.lock:
            if managed in self._managed:
                managed.take_over(self._wanted)
        managed.forget()
        self.on_change()

    def _ours(self, manager: pluggy.PluginManager) -> AdoptedManager | None:
        names = pluggy_private.names_of(manager)
        return names if isinstance(names, AdoptedManager) and names in self._managed else None

    # Layers on `PluginManager`'s methods. Each takes the original first.

    def _overrides(self) -> dict[str, Call]:
        return {
            "__init__": self._init,
            "add_hookspecs": self._change,
            "register": self._change,
            "check_pending": self._change,
            "load_setuptools_entrypoints": self._discover,
            "get_hookcallers": self._hookcallers,
            "subset_hook_caller": self._subset,
            "list_plugin_distinfo": functools.partial(self._packages, pluggy_private.facade),
            "list_plugin_distributions": functools.partial(self._packages, lambda found: found),
        }

    def _init(self, call: Call, manager: Any, /, *args: Any, **kwargs: Any) -> None:
        call(manager, *args, **kwargs)
        self._adopt(manager)

    def _change(self, call: Call, manager: Any, /, *args: Any, **kwargs: Any) -> Any:
        """pluggy checks the program's plugins alone: a hot one must not make the program fail."""
        managed, thread = self._ours(manager), threads.task_id()
        if managed is None or thread in managed.registering:
            return call(manager, *args, **kwargs)
        managed.registering.add(thread)
        try:
            return call(manager, *args, **kwargs)
        finally:
            managed.registering.discard(thread)
            self._changed(managed)

    def _discover(self, call: Call, manager: Any, /, *args: Any, **kwargs: Any) -> Any:
        managed, thread = self._ours(manager), threads.task_id()
        discovering = set() if managed is None else managed.discovering
        discovering.add(thread)
        try:
            return call(manager, *args, **kwargs)
        finally:
            discovering.discard(thread)

    def _hookcallers(self, call: Call, manager: Any, plugin: object) -> Any:
        """A plugin that was listed a moment ago and has gone since has no hooks, not `None`."""
        found = call(manager, plugin)
        return [] if found is None and type(plugin) is PluginProxy else found

    def _subset(self, call: Call, manager: Any, name: str, remove_plugins: Iterable[object]) -> Any:
        """Its hook is taken over at once: the program may keep the subset until it is needed."""
        caller = getattr(manager.hook, name)
        if type(caller) is pluggy.HookCaller and (managed := self._ours(manager)) is not None:
            with self.registry.lock:
                managed.take_over({name})
        if type(caller) is not pluggy_private.Caller:
            return call(manager, name, remove_plugins)
        without = set(remove_plugins)
        return pluggy_private.Subset(caller, without) if without else caller

    def _packages(self, present: Call, call: Call, manager: Any) -> Any:
        managed = self._ours(manager)
        plugins = [] if managed is None else managed.hot_plugins()
        hot = [(each.proxy, present(each.distribution)) for each in plugins if each.distribution]
        return [*call(manager), *hot]


def _set_state(manager: pluggy.PluginManager, state: Any) -> None:
    """A manager that is unpickled, as in a worker, or copied never runs `__init__`."""
    if inherited := getattr(super(pluggy.PluginManager, manager), "__setstate__", None):
        inherited(state)
    else:
        attributes, slots = state if isinstance(state, tuple) else (state, {})
        vars(manager).update(attributes or {})
        for name, value in slots.items():
            setattr(manager, name, value)
    for adoption in list(_begun):
        adoption._adopt(manager)


def _over(method: Call, inner: Call) -> Call:
    return functools.partial(method, inner)


def _plugin_of(provider: Provider) -> AdoptedPlugin | None:
    hot: AdoptedPlugin | None = provider.extensions.get(_NAME)
    return hot


def _plugins_of(providers: Iterable[Provider]) -> list[AdoptedPlugin]:
    return list(filter(None, map(_plugin_of, providers)))


def _existing_managers() -> list[pluggy.PluginManager]:
    candidates = gc.get_objects()
    if gc.get_freeze_count():  # the collector does not list frozen objects
        modules = [each for each in list(sys.modules.values()) if type(each) is ModuleType]
        candidates += [value for module in modules for value in list(vars(module).values())]
    return [each for each in candidates if issubclass(type(each), pluggy.PluginManager)]
