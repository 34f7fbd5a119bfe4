"""Keeps a layer on each function that a live plugin wraps, and on no other."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable, Collection
from types import FunctionType, MethodType
from typing import TYPE_CHECKING, Any

from hotplug.base.origin import origin_of
from hotplug.base.problems import Problem
from hotplug.hooks import patching
from hotplug.hooks.member import Member
from hotplug.hooks.sites import Outpost, Sites, blame
from hotplug.hooks.wrapping import arrivals, targets
from hotplug.hooks.wrapping.around import Wrapper
from hotplug.hooks.wrapping.isolation import isolated

if TYPE_CHECKING:
    from hotplug.hooks.registry import Registry


class _Site(patching.Layer):
    """A wrapped function. Each commit has its own chain of wrappers for it."""

    __slots__ = ("commits", "owner")

    def __init__(self, function: FunctionType, owner: Wrapping) -> None:
        super().__init__(function, owner.registry.cell)
        self.owner = owner
        self.commits: list[weakref.ref[Sites]] = []
        """Those that wrap it. One that is over stays alive while it is pinned."""

    def entry(self, sites: Sites) -> Any:
        bound = self.owner.bound
        wrappers = [w for w in _wrappers(sites.members) if bound.get(w.hook) is self.function]
        return self.chain(wrappers, sites)

    def chain(self, wrappers: list[Wrapper], sites: Sites) -> Any:
        """The first wrapper is the outermost."""
        call: Callable[..., Any] = self.inner
        kind = self.inner.__code__.co_flags & patching.KINDS
        for wrapper in reversed(wrappers):
            function = sites.tapped(wrapper)
            if wrapper.isolate:
                call = isolated(wrapper, function, call, kind)
            else:
                call = MethodType(function, call)
        return call, [sites.tokens[wrapper.member] for wrapper in wrappers], wrappers

    def raised(self, entry: Any) -> None:
        below = self.inner.__code__
        blame((wrapper for wrapper in entry[2] if not wrapper.isolate), lambda code: code is below)


class Wrapping(Outpost):
    def __init__(self, registry: Registry) -> None:
        super().__init__(registry)
        self.bound: dict[str, FunctionType | None] = {}
        """Each target of the current commit, and its function if that exists. Never edited."""
        self._seen: dict[str, object] = {}
        self._sites: dict[FunctionType, _Site] = {}
        self._imports = arrivals.Imports(self.look)

    def check(self, members: Collection[Member]) -> dict[Member, Problem]:
        faults: dict[Member, Problem] = {}
        for wrapper in _wrappers(members):
            if wrapper.member not in faults and (message := _fault(wrapper)):
                faults[wrapper.member] = wrapper.place.problem("mismatch", message)
        return faults

    def prepare(self, sites: Sites) -> None:
        wrappers = _wrappers(sites.members)
        self._imports.expect({wrapper.hook.partition(":")[0] for wrapper in wrappers})
        self._seen = {wrapper.hook: targets.state(wrapper.hook) for wrapper in wrappers}
        self.bound = {target: self._function_of(target) for target in self._seen}
        chains: dict[FunctionType, list[Wrapper]] = {}
        for wrapper in wrappers:
            if function := self.bound[wrapper.hook]:
                chains.setdefault(function, []).append(wrapper)
        for function, chain in chains.items():
            site = self._sites[function] = self._sites.get(function) or _Site(function, self)
            sites[site] = site.chain(chain, sites)
            site.commits = [
                *(each for each in site.commits if each() is not None),
                weakref.ref(sites),
            ]
            site.attach()
        if self._awaits_script():
            arrivals.follow_script(self.has_moved, self._follow_on)

    def tidy(self) -> None:
        wanted = set(self.bound.values())
        for function, site in list(self._sites.items()):
            pinned = self.registry.is_ever_pinned and any(c() is not None for c in site.commits)
            if function not in wanted and not pinned:
                self._sites.pop(function).remove()

    def close(self) -> None:
        self._imports.expect(())
        while self._sites:
            self._sites.popitem()[1].remove()

    def has_moved(self) -> bool:
        """Whether a target has appeared, or its module has finished or been run again."""
        return any(targets.state(target) != state for target, state in self._seen.items())

    def look(self) -> None:
        if self.has_moved():
            self.registry.review(rebuild=True)

    def _function_of(self, target: str) -> FunctionType | None:
        """A target keeps its function, and so its earlier references, until it is defined anew.

        The program may give the name to a mock, or to a decorator that still calls the function.
        """
        old, new = self.bound.get(target), targets.find(target).function
        is_plugins = old is not None and origin_of(old.__globals__)
        return new if old is None or is_plugins or (new and _redefines(new, old)) else old

    def _follow_on(self) -> bool:
        self.look()
        return self._awaits_script()

    def _awaits_script(self) -> bool:
        main = sys.modules.get("__main__")
        modules = (target.partition(":")[0] for target, found in self.bound.items() if not found)
        return any(sys.modules.get(module) is main for module in modules)


def _redefines(new: FunctionType, old: FunctionType) -> bool:
    """True after a module has been run again."""
    one, other = patching.original_code(new), patching.original_code(old)
    return (one.co_filename, one.co_qualname) == (other.co_filename, other.co_qualname)


def _wrappers(members: Collection[Member]) -> list[Wrapper]:
    return [wrapper for member in members for wrapper in member.wrappers]


def _fault(wrapper: Wrapper) -> str | None:
    found = targets.find(wrapper.hook)
    if found.function:
        return targets.mismatch(wrapper, found.function)
    if wrapper.member.joined and not wrapper.member.rejected:
        bound = wrapper.member.registry.outpost(Wrapping).bound
        return None if bound.get(wrapper.hook) else found.fault
    return found.fault or targets.misspelling(wrapper.hook)
