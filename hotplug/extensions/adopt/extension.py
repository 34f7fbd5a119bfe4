"""Adoption: hot plugins for every `pluggy.PluginManager` of one project."""

from __future__ import annotations

import functools
import gc
import sys
import threading
from collections.abc import Callable, Collection, Iterable, Iterator
from types import ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple
from weakref import WeakSet, WeakValueDictionary

import pluggy

from hotplug.base.errors import Problem, UsageError
from hotplug.extensions.adopt import pluggy_private
from hotplug.extensions.adopt.manager import AdoptedManager
from hotplug.extensions.adopt.plugin import AdoptedPlugin, PluginProxy
from hotplug.hooks.dispatch.call_sites import CallSites, Extension
from hotplug.hooks.model.impls import Impl, find_impls
from hotplug.hooks.model.provider import Provider
from hotplug.patching import layers

if TYPE_CHECKING:
    from hotplug.hooks.registry import Registry

Call = Callable[..., Any]
_begun: list[AdoptExtension] = []


class Answer(NamedTuple):
    guest: AdoptedPlugin
    impl: Impl
    hookimpl: pluggy.HookImpl


class _Hook:
    """The site of one hook name, which all the managers share."""

    def __init__(self, name: str) -> None:
        self.name = name

    def entry(self, sites: CallSites) -> tuple[tuple[Answer, ...], list[object]]:
        answers = tuple(
            Answer(guest, impl, guest.serving(impl, sites.intercepted(impl)))
            for guest in _guests(sites.providers)
            for impl in reversed(guest.impls.get(self.name, ()))
        )
        return answers, [sites.tokens[answer.impl.provider] for answer in answers]


class AdoptExtension(Extension):
    def __init__(self, registry: Registry) -> None:
        super().__init__(registry)
        self.project = ""
        self.seen: frozenset[str] = frozenset()
        """The project names of all the managers that this process has had."""
        self.on_change: Callable[[], None] = lambda: None
        self._managed: WeakSet[AdoptedManager] = WeakSet()
        self._hooks: dict[str, _Hook] = {}
        self._wanted: set[str] = set()
        self._stand_ins: WeakValueDictionary[tuple[str, str], PluginProxy] = WeakValueDictionary()
        self._shown: list[PluginProxy] = []
        self._is_tidy = True
        self._layers: list[layers.Layer] = []

    def begin(self, project: str) -> None:
        if project == "hotplug":
            raise UsageError("hotplug's own hook points need no adoption; drop --adopt hotplug")
        self.project = project
        for name, method in self._overrides().items():
            function = getattr(pluggy.PluginManager, name)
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

    def serves(self, provider: Provider) -> bool:
        guest = provider.guest
        return guest is not None and any(managed.admits(guest) for managed in self.managers())

    def guests(self) -> list[AdoptedPlugin]:
        """Those of the commit that this thread sees."""
        return _guests(self.registry.cell.cell_contents[0].providers)

    def is_current(self, name: str, answers: object) -> bool:
        return self.registry.sites.get(self.hook(name), (None,))[0] is answers

    def receive(
        self, provider: Provider, plugin: object, module: str, is_borrowed: Callable[[Call], bool]
    ) -> AdoptedPlugin | None:
        """Collect what a plugin has marked with the project's own `hookimpl`."""
        impls = find_impls(provider, plugin, is_borrowed, self.project)
        if not impls:
            return None
        stand_in = self._stand_ins.setdefault((provider.label, module), PluginProxy(module))
        return AdoptedPlugin(provider.label, plugin, stand_in, impls)

    def check(self, providers: Collection[Provider]) -> dict[Provider, Problem]:
        faults = {}
        for provider in providers:
            if guest := provider.guest:
                found = (managed.fault(guest) for managed in self.managers())
                if problem := next(filter(None, found), None):
                    faults[provider] = problem
        return faults

    def is_behind(self, provider: Provider) -> bool:
        return any(True for _ in self._backlog(provider.guest))

    def replay(self, provider: Provider) -> None:
        """The program's result callbacks wait for the commit, so a failure leaves no trace."""
        guest = provider.guest
        for caller, calls in list(self._backlog(guest)):
            assert guest is not None
            for impl in guest.impls[caller.name]:
                hookimpl = guest.serving(impl, impl.function)
                for kwargs, callback in calls:
                    results = pluggy_private.call_one(caller, hookimpl, kwargs)
                    if results and callback:
                        provider.deferred.append(functools.partial(callback, results[0]))
            guest.replayed[caller] = guest.replayed.get(caller, 0) + len(calls)

    def prepare(self, sites: CallSites) -> None:
        guests = _guests(sites.providers)
        self._wanted = {name for guest in guests for name in guest.impls}
        for hook in map(self.hook, self._wanted):
            sites[hook] = hook.entry(sites)
        for guest in guests:
            guest.stand_in.__show__(guest.plugin)
            guest.replayed.clear()
        self.look()
        self._shown += [guest.stand_in for guest in guests]
        self._is_tidy = False

    def look(self) -> None:
        with self.registry.lock:
            for managed in self.managers():
                managed.take_over(self._wanted)

    def tidy(self) -> None:
        if self._is_tidy:
            return
        self._is_tidy = True
        live = {guest.stand_in for guest in _guests(self.registry.sites.providers)}
        for stand_in in set(self._shown) - live:
            stand_in.__show__(None)
        self._shown = list(live)
        for managed in self.managers():
            managed.forget()

    def _backlog(
        self, guest: AdoptedPlugin | None
    ) -> Iterator[tuple[pluggy.HookCaller, list[Any]]]:
        for managed in self.managers() if guest else ():
            assert guest is not None
            for name in guest.impls if managed.admits(guest) else ():
                if caller := managed.callers.get(name):
                    done = guest.replayed.get(caller, 0)
                    if calls := pluggy_private.history(caller)[done:]:
                        yield caller, calls

    def _adopt(self, manager: pluggy.PluginManager) -> None:
        project = vars(manager).get("project_name")
        if not isinstance(project, str) or "hook" not in vars(manager):
            return  # still being made, on another thread, which then comes here itself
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
        if any(map(managed.fault, _guests(self.registry.sites.providers))):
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
        managed, thread = self._ours(manager), threading.get_ident()
        if managed is None or thread in managed.registering:
            return call(manager, *args, **kwargs)
        managed.registering.add(thread)
        try:
            return call(manager, *args, **kwargs)
        finally:
            managed.registering.discard(thread)
            self._changed(managed)

    def _discover(self, call: Call, manager: Any, /, *args: Any, **kwargs: Any) -> Any:
        managed, thread = self._ours(manager), threading.get_ident()
        threads = set() if managed is None else managed.discovering
        threads.add(thread)
        try:
            return call(manager, *args, **kwargs)
        finally:
            threads.discard(thread)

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
        guests = [] if managed is None else managed.guests()
        hot = [(each.stand_in, present(each.distribution)) for each in guests if each.distribution]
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


def _guests(providers: Iterable[Provider]) -> list[AdoptedPlugin]:
    return [provider.guest for provider in providers if provider.guest]


def _existing_managers() -> list[pluggy.PluginManager]:
    candidates = gc.get_objects()
    if gc.get_freeze_count():  # the collector does not list frozen objects
        modules = [each for each in list(sys.modules.values()) if type(each) is ModuleType]
        candidates += [value for module in modules for value in list(vars(module).values())]
    return [each for each in candidates if issubclass(type(each), pluggy.PluginManager)]
