"""How adoption finds managers, and the layers that it puts on `PluginManager`'s methods."""

from __future__ import annotations

import functools
import gc
import sys
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import Any, Protocol

import pluggy

from hotplug.concurrency import threads
from hotplug.extensions.adopt import pluggy_private
from hotplug.extensions.adopt.manager import AdoptedManager
from hotplug.extensions.adopt.plugin import PluginProxy

Call = Callable[..., Any]


class OverridesOwner(Protocol):
    """What the overrides need from the extension."""

    def adopt(self, manager: pluggy.PluginManager) -> None: ...

    def managed(self, manager: pluggy.PluginManager) -> AdoptedManager | None: ...

    def changed(self, managed: AdoptedManager) -> None: ...


_owners: list[OverridesOwner] = []


class ManagerOverrides:
    """The layers on `PluginManager`'s methods. Each takes the original method first."""

    def __init__(self, owner: OverridesOwner) -> None:
        self._owner = owner

    def by_name(self) -> dict[str, Call]:
        return {
            "__init__": self._init,
            "add_hookspecs": self._change,
            "register": self._register,
            "check_pending": self._change,
            "load_setuptools_entrypoints": self._discover,
            "get_hookcallers": self._hookcallers,
            "subset_hook_caller": self._subset,
            "list_plugin_distinfo": functools.partial(self._packages, pluggy_private.facade),
            "list_plugin_distributions": functools.partial(self._packages, lambda found: found),
        }

    def _init(self, call: Call, manager: Any, /, *args: Any, **kwargs: Any) -> None:
        call(manager, *args, **kwargs)
        self._owner.adopt(manager)

    def _change(self, call: Call, manager: Any, /, *args: Any, **kwargs: Any) -> Any:
        """pluggy checks the program's plugins alone: a hot one must not make the program fail."""
        managed, thread = self._owner.managed(manager), threads.task_id()
        if managed is None or thread in managed.registering:
            return call(manager, *args, **kwargs)
        managed.registering.add(thread)
        try:
            return call(manager, *args, **kwargs)
        finally:
            managed.registering.discard(thread)
            self._owner.changed(managed)

    def _register(self, call: Call, manager: Any, plugin: object, name: str | None = None) -> Any:
        """A hot plugin that is registered again stays hot. pluggy would keep its present code."""
        if (managed := self._owner.managed(manager)) is not None:
            if hot := managed.readmit(plugin):
                return hot.name if managed.admits(hot) else None
            if managed.is_empty():  # The program has reset its manager, and now fills it again.
                managed.readmit_all()
        return self._change(call, manager, plugin, name)

    def _discover(self, call: Call, manager: Any, /, *args: Any, **kwargs: Any) -> Any:
        managed, thread = self._owner.managed(manager), threads.task_id()
        if (
            managed is not None
        ):  # pluggy now finds unregistered packages again, so these return too.
            managed.readmit_all()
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
        caller = getattr(manager.hook, name)
        if (
            type(caller) is pluggy.HookCaller
            and (managed := self._owner.managed(manager)) is not None
        ):
            managed.take_over()  # The program may keep the subset, so this cannot wait.
        if type(caller) is not pluggy_private.Caller:
            return call(manager, name, remove_plugins)
        without = set(remove_plugins)
        return pluggy_private.Subset(caller, without) if without else caller

    def _packages(self, present: Call, call: Call, manager: Any) -> Any:
        managed = self._owner.managed(manager)
        plugins = [] if managed is None else managed.hot_plugins()
        hot = [(each.proxy, present(each.distribution)) for each in plugins if each.distribution]
        return [*call(manager), *hot]


def over(method: Call, inner: Call) -> Call:
    return functools.partial(method, inner)


def follow_copies(owner: OverridesOwner) -> None:
    _owners.append(owner)
    pluggy.PluginManager.__setstate__ = _set_state  # type: ignore[attr-defined]


def stop_following_copies(owner: OverridesOwner) -> None:
    if owner in _owners:
        _owners.remove(owner)
        if not _owners:
            del pluggy.PluginManager.__setstate__  # type: ignore[attr-defined]


def _set_state(manager: pluggy.PluginManager, state: Any) -> None:
    """A manager that is unpickled, as in a worker, or copied never runs `__init__`."""
    if inherited := getattr(super(pluggy.PluginManager, manager), "__setstate__", None):
        inherited(state)
    else:
        attributes, slots = state if isinstance(state, tuple) else (state, {})
        vars(manager).update(attributes or {})
        for name, value in slots.items():
            setattr(manager, name, value)
    for owner in list(_owners):
        owner.adopt(manager)


def existing_managers() -> list[pluggy.PluginManager]:
    candidates = gc.get_objects()
    if gc.get_freeze_count():  # The collector does not list frozen objects.
        modules = [each for each in list(sys.modules.values()) if type(each) is ModuleType]
        candidates += [value for module in modules for value in list(vars(module).values())]
    return [each for each in candidates if issubclass(type(each), pluggy.PluginManager)]
