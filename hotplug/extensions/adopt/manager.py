"""One adopted `pluggy.PluginManager`.

Nothing of a hot plugin is stored in it. Its hooks and its table of names keep what the program
registered, and add the current commit's plugins each time they are read. So a commit changes every
manager at once, and a failed load has nothing to undo.
"""

from __future__ import annotations

from collections.abc import Iterator, MutableMapping
from typing import Any, Protocol
from weakref import WeakSet

import pluggy

from hotplug.base import exceptions
from hotplug.base.errors import Problem, did_you_mean
from hotplug.base.reports import summary
from hotplug.concurrency import threads
from hotplug.extensions.adopt import pluggy_private
from hotplug.extensions.adopt.plugin import AdoptedImpl, AdoptedPlugin
from hotplug.hooks.dispatch.call_sites import CallSite, blame
from hotplug.hooks.model.provider import Impl
from hotplug.hooks.registry import Registry


class ManagerOwner(Protocol):
    """What an adopted manager needs from the extension that all the managers share."""

    registry: Registry

    def hook(self, name: str) -> CallSite: ...

    def plugins(self) -> list[AdoptedPlugin]: ...

    def is_current(self, name: str, answers: object) -> bool: ...


class AdoptedManager(MutableMapping[str, object]):
    """hotplug's part of a manager. It replaces the table of names, so it lives as long as that."""

    __hash__ = object.__hash__
    __eq__ = object.__eq__

    def __init__(self, manager: pluggy.PluginManager, adoption: ManagerOwner) -> None:
        self.manager, self._adoption = manager, adoption
        self.own: dict[str, object] = pluggy_private.names_of(manager)
        self.callers: dict[str, pluggy.HookCaller] = {}
        """The hooks that have been taken over."""
        self._lists: list[pluggy_private.Own] = []
        self.registering: set[threads.TaskId] = set()
        """pluggy is validating on these threads, and sees only the program's own plugins there."""
        self.discovering: set[threads.TaskId] = set()
        """pluggy is loading entry points on these threads, and passes over those that it sees."""
        self._dropped: WeakSet[AdoptedPlugin] = WeakSet()
        self._verified: WeakSet[Impl] = WeakSet()
        """Each is verified once, since pluggy warns of a deprecated hook as it does that."""
        self._edition = 0
        self._is_given_back = False
        pluggy_private.set_names(manager, self)

    def give_back(self) -> None:
        self._is_given_back = True
        pluggy_private.set_names(self.manager, self.own)
        while self.callers:
            pluggy_private.give_back(self.callers.popitem()[1])
        self.forget()

    def hooks(self) -> dict[str, pluggy.HookCaller]:
        """Return the manager's hooks, except one that has no name yet as it is being unpickled."""
        return {
            name: hook
            for name, hook in vars(self.manager.hook).copy().items()
            if isinstance(hook, pluggy.HookCaller) and getattr(hook, "name", None) == name
        }

    def take_over(self) -> None:
        """Take over every hook, answered or not, so that a later plugin knows what it missed."""
        with self._adoption.registry.lock:
            if self._is_given_back:
                return
            for name, caller in self.hooks().items():
                if type(caller) is pluggy.HookCaller:
                    cell, key = self._adoption.registry.cell, self._adoption.hook(name)
                    self._lists.append(pluggy_private.take_over(caller, cell, key, self))
                    self.callers[name] = caller

    def calls_of(self, name: str) -> int:
        """Return how often a hook has been called. Historic calls are replayed, and not counted."""
        caller = self.callers.get(name)
        return 0 if caller is None else pluggy_private.calls_of(caller)

    def forget(self) -> None:
        """Have each hook merge its list afresh."""
        self._edition += 1
        for own in self._lists:
            own.memo = (None, [])

    def admits(self, hot: AdoptedPlugin) -> bool:
        """Whether a plugin answers here: not if the program blocked, removed or registered it."""
        if hot.name in self.own or hot in self._dropped:
            return False
        return not any(map(hot.is_same, list(self.own.values())))

    def has_unregistered(self, hot: AdoptedPlugin) -> bool:
        return hot in self._dropped

    def is_empty(self) -> bool:
        """Whether it lists no plugin at all. A blocked name is listed with `None`."""
        return all(each is None for each in list(self.own.values())) and not self.hot_plugins()

    def readmit(self, plugin: object) -> AdoptedPlugin | None:
        """If this object stands for a hot plugin, undo its unregistering, and return the plugin."""
        hot = next((each for each in self._adoption.plugins() if each.proxy is plugin), None)
        if hot is not None:
            self._dropped.discard(hot)
            self.forget()
        return hot

    def readmit_all(self) -> None:
        self._dropped.clear()
        self.forget()

    def mismatch(self, hot: AdoptedPlugin) -> Problem | None:
        if not hot.is_installed and (message := self._conflict(hot)):
            return next(iter(hot.hookimpls)).place.problem("conflict", message)
        hooks = self.hooks()
        for impl, hookimpl in hot.hookimpls.items() if self.admits(hot) else ():
            caller = hooks.get(impl.hook)
            if caller and caller.has_spec() and impl not in self._verified:
                try:
                    pluggy_private.verify(self.manager, caller, hookimpl)
                except BaseException as error:
                    if exceptions.is_a(error, KeyboardInterrupt):
                        raise
                    return impl.place.problem("mismatch", _explain(error, impl, hookimpl, caller))
                self._verified.add(impl)
        return None

    def _conflict(self, hot: AdoptedPlugin) -> str | None:
        for name, plugin in list(self.own.items()):
            if plugin is None or hot.is_same(plugin):
                continue
            if hot.is_copy(plugin):
                return (
                    f"the program has loaded this file too, as {name!r}, and would call it twice; "
                    "give the program and hotplug a plugins folder each"
                )
            if name == hot.name:
                return f"the program has its own plugin named {name!r}; rename this file"
        return None

    # What a taken-over hook asks for, on the calling thread.

    def merge(
        self, name: str, own: pluggy_private.Own, answers: tuple[AdoptedImpl, ...]
    ) -> list[Any]:
        edition = self._edition
        ours = [answer.hookimpl for answer in reversed(answers) if self.admits(answer.plugin)]
        impls = pluggy_private.inserted(own, ours)
        own.memo = (answers, impls)
        lasts = edition == self._edition and name in self.callers
        if not (lasts and self._adoption.is_current(name, answers)):
            own.memo = (None, [])
        return impls

    def record(self, history: list[object], call: object, key: Any) -> Any:
        registry = self._adoption.registry
        return registry.history.record(history, call, lambda: registry.sites[key])

    def is_hiding(self) -> bool:
        return threads.task_id() in self.registering

    def raised(self, answers: tuple[AdoptedImpl, ...]) -> None:
        blame((answer.impl for answer in answers), pluggy_private.is_call_loop)

    # The table of names.

    def hot_plugins(self) -> list[AdoptedPlugin]:
        if self.is_hiding():
            return []
        hot_plugins = [hot for hot in self._adoption.plugins() if self.admits(hot)]
        is_discovering = threads.task_id() in self.discovering
        return [hot for hot in hot_plugins if not (is_discovering and hot.is_fixed)]

    def copy(self) -> dict[str, object]:
        return self.own | {hot.name: hot.proxy for hot in reversed(self.hot_plugins())}

    def __getitem__(self, name: str) -> object:
        return self.own[name] if name in self.own else self.copy()[name]

    def __setitem__(self, name: str, plugin: object) -> None:
        self.own[name] = plugin
        self.forget()

    def __delitem__(self, name: str) -> None:
        if name in self.own:
            del self.own[name]
        else:  # It stays out until its next generation, or until it is readmitted.
            self._dropped.update(hot for hot in self.hot_plugins() if hot.name == name)
        self.forget()

    def __iter__(self) -> Iterator[str]:
        return iter(self.copy())

    def __len__(self) -> int:
        return len(self.copy())

    def __repr__(self) -> str:
        return repr(self.copy())

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the manager has the program's own plugins, and is adopted where it arrives."""
        return dict, (), None, None, iter(self.own.items())

    def items(self) -> Any:
        return self.copy().items()

    def values(self) -> Any:
        return self.copy().values()


def _explain(error: BaseException, impl: Impl, hookimpl: Any, caller: Any) -> str:
    if not exceptions.is_a(error, pluggy.PluginValidationError):
        return summary(error)
    offered = [*caller.spec.argnames, *caller.spec.kwargnames]
    for name in hookimpl.argnames:
        if name not in offered:
            advice = did_you_mean(name, offered) or "; remove it"
            return f"the hook {impl.hook}({', '.join(offered)}) has no parameter {name!r}{advice}"
    last_line = exceptions.message(error).rstrip().rpartition("\n")[2]
    return f"{impl.hook}: {last_line}"
