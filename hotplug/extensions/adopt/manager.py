"""One adopted `pluggy.PluginManager`.

Nothing of a hot plugin is stored in it. Its hooks and its table of names keep what the program
registered, and add the current commit's plugins each time they are read. So a commit changes every
manager at once, and a failed load has nothing to undo.
"""

from __future__ import annotations

import threading
from collections.abc import Collection, Iterator, MutableMapping
from typing import TYPE_CHECKING, Any
from weakref import WeakSet

import pluggy

from hotplug.base.errors import Problem, did_you_mean
from hotplug.base.reports import summary
from hotplug.extensions.adopt import pluggy_private
from hotplug.extensions.adopt.plugin import AdoptedPlugin
from hotplug.hooks.dispatch.call_sites import blame
from hotplug.hooks.model.impls import Impl

if TYPE_CHECKING:
    from hotplug.extensions.adopt.extension import AdoptExtension, Answer


class AdoptedManager(MutableMapping[str, object]):
    """Takes the place of the manager's table of names, and so lives as long as the manager."""

    __hash__ = object.__hash__
    __eq__ = object.__eq__

    def __init__(self, manager: pluggy.PluginManager, adoption: AdoptExtension) -> None:
        self.manager, self._adoption = manager, adoption
        self.own: dict[str, object] = pluggy_private.names_of(manager)
        self.callers: dict[str, pluggy.HookCaller] = {}
        """The hooks that have been taken over."""
        self._lists: list[pluggy_private.Own] = []
        self.registering: set[int] = set()
        """Threads on which pluggy is validating. It sees only the program's own plugins there."""
        self.discovering: set[int] = set()
        """Threads on which it is loading entry points. It passes over those that it sees."""
        self._dropped: WeakSet[AdoptedPlugin] = WeakSet()
        self._verified: WeakSet[Impl] = WeakSet()
        """Each is verified once, since pluggy warns of a deprecated hook as it does that."""
        self._edition = 0
        pluggy_private.set_names(manager, self)

    def give_back(self) -> None:
        pluggy_private.set_names(self.manager, self.own)
        while self.callers:
            pluggy_private.give_back(self.callers.popitem()[1])
        self.forget()

    def hooks(self) -> dict[str, pluggy.HookCaller]:
        """Not one that has no name yet, because it is still being unpickled."""
        return {
            name: hook
            for name, hook in vars(self.manager.hook).copy().items()
            if isinstance(hook, pluggy.HookCaller) and getattr(hook, "name", None) == name
        }

    def take_over(self, wanted: Collection[str]) -> None:
        """Historic hooks are always taken, so that a replay knows which calls it has missed."""
        for name, caller in self.hooks().items():
            if type(caller) is pluggy.HookCaller and (name in wanted or caller.is_historic()):
                cell, key = self._adoption.registry.cell, self._adoption.hook(name)
                self._lists.append(pluggy_private.take_over(caller, cell, key, self))
                self.callers[name] = caller

    def forget(self) -> None:
        """Have each hook merge its list afresh."""
        self._edition += 1
        for own in self._lists:
            own.memo = (None, [])

    def admits(self, guest: AdoptedPlugin) -> bool:
        """False if the program has blocked or unregistered it, or has registered it itself."""
        if guest.name in self.own or guest in self._dropped:
            return False
        return not any(map(guest.is_same, list(self.own.values())))

    def fault(self, guest: AdoptedPlugin) -> Problem | None:
        if not guest.is_installed and (message := self._conflict(guest)):
            return next(iter(guest.hookimpls)).place.problem("conflict", message)
        hooks = self.hooks()
        for impl, hookimpl in guest.hookimpls.items() if self.admits(guest) else ():
            caller = hooks.get(impl.hook)
            if caller and caller.has_spec() and impl not in self._verified:
                try:
                    pluggy_private.verify(self.manager, caller, hookimpl)
                except Exception as error:
                    return impl.place.problem("mismatch", _explain(error, impl, hookimpl, caller))
                self._verified.add(impl)
        return None

    def _conflict(self, guest: AdoptedPlugin) -> str | None:
        for name, plugin in list(self.own.items()):
            if plugin is None or guest.is_same(plugin):
                continue
            if guest.is_copy(plugin):
                return (
                    f"the program has loaded this file too, as {name!r}, and would call it twice; "
                    "give the program and hotplug a plugins folder each"
                )
            if name == guest.name:
                return f"the program has its own plugin named {name!r}; rename this file"
        return None

    # What a taken-over hook asks for, on the calling thread.

    def merge(self, name: str, own: pluggy_private.Own, answers: tuple[Answer, ...]) -> list[Any]:
        edition = self._edition
        ours = [answer.hookimpl for answer in reversed(answers) if self.admits(answer.guest)]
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
        return threading.get_ident() in self.registering

    def raised(self, answers: tuple[Answer, ...]) -> None:
        blame((answer.impl for answer in answers), pluggy_private.is_call_loop)

    # The table of names.

    def guests(self) -> list[AdoptedPlugin]:
        if self.is_hiding():
            return []
        guests = [guest for guest in self._adoption.guests() if self.admits(guest)]
        is_discovering = threading.get_ident() in self.discovering
        return [guest for guest in guests if not (is_discovering and guest.is_fixed)]

    def copy(self) -> dict[str, object]:
        return self.own | {guest.name: guest.stand_in for guest in reversed(self.guests())}

    def __getitem__(self, name: str) -> object:
        return self.own[name] if name in self.own else self.copy()[name]

    def __setitem__(self, name: str, plugin: object) -> None:
        self.own[name] = plugin
        self.forget()

    def __delitem__(self, name: str) -> None:
        if name in self.own:
            del self.own[name]
        else:  # until its next generation
            self._dropped.update(guest for guest in self.guests() if guest.name == name)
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


def _explain(error: Exception, impl: Impl, hookimpl: Any, caller: Any) -> str:
    if not isinstance(error, pluggy.PluginValidationError):
        return summary(error)
    offered = [*caller.spec.argnames, *caller.spec.kwargnames]
    for name in hookimpl.argnames:
        if name not in offered:
            advice = did_you_mean(name, offered) or "; remove it"
            return f"the hook {impl.hook}({', '.join(offered)}) has no parameter {name!r}{advice}"
    return f"{impl.hook}: {str(error).splitlines()[-1]}"
