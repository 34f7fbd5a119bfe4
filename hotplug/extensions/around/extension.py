"""Keeps a layer on each function that a live plugin wraps, and on no other."""

from __future__ import annotations

import functools
import sys
import weakref
from collections.abc import Callable, Collection
from types import FunctionType, MethodType
from typing import TYPE_CHECKING, Any

from hotplug.base.errors import Problem
from hotplug.base.origin import origin_of
from hotplug.extensions.around import checks
from hotplug.extensions.around.decorator import Wrapper
from hotplug.extensions.around.isolation import isolated
from hotplug.hooks.dispatch.call_sites import CallSites, Extension, blame
from hotplug.hooks.model.provider import Provider
from hotplug.patching import import_hook, layers, lookup
from hotplug.patching.lookup import Found

if TYPE_CHECKING:
    from hotplug.hooks.registry import Registry

Call = Callable[..., Any]


class _Site(layers.Layer):
    """A wrapped function. Each commit has its own chain of wrappers for it."""

    __slots__ = ("commits", "owner")

    def __init__(self, function: FunctionType, owner: AroundExtension) -> None:
        super().__init__(function, owner.registry.cell)
        self.owner = owner
        self.commits: list[weakref.ref[CallSites]] = []
        """Those that wrap it. One that is over stays alive while it is pinned."""

    def entry(self, sites: CallSites) -> Any:
        bound = self.owner.bound
        found = ((w, bound[w.hook]) for w in _wrappers(sites.providers) if w.hook in bound)
        return self.chain({w: each for w, each in found if each.function is self.function}, sites)

    def chain(self, wrappers: dict[Wrapper, Found], sites: CallSites) -> Any:
        """The first wrapper is the outermost. Each is given a `call` that looks like the target."""
        call: Call = self.inner
        kind = self.inner.__code__.co_flags & layers.KINDS
        for wrapper, found in reversed(wrappers.items()):
            function, below = sites.intercepted(wrapper), call
            if below is not self.inner:
                below = functools.update_wrapper(functools.partial(below), self.inner)
            if wrapper.isolate:
                call = isolated(wrapper, function, below, kind)
            else:
                call = MethodType(function, below)
            if found.is_meant:
                call = _only_for(found.is_meant, call, below)
        return call, [sites.tokens[wrapper.provider] for wrapper in wrappers], wrappers

    def raised(self, entry: Any) -> None:
        below = self.inner.__code__
        blame((wrapper for wrapper in entry[2] if not wrapper.isolate), lambda code: code is below)


class AroundExtension(Extension):
    def __init__(self, registry: Registry) -> None:
        super().__init__(registry)
        self.bound: dict[str, Found] = {}
        """The targets of the current commit that exist. Never edited."""
        self._seen: dict[str, object] = {}
        self._sites: dict[FunctionType, _Site] = {}
        self._imports = import_hook.Imports(self.look)

    def check(self, providers: Collection[Provider]) -> dict[Provider, Problem]:
        faults: dict[Provider, Problem] = {}
        for wrapper in _wrappers(providers):
            if wrapper.provider not in faults and (message := _fault(wrapper)):
                faults[wrapper.provider] = wrapper.place.problem("mismatch", message)
        return faults

    def prepare(self, sites: CallSites) -> None:
        wrappers = _wrappers(sites.providers)
        self._imports.expect({wrapper.hook.partition(":")[0] for wrapper in wrappers})
        self._seen = {wrapper.hook: lookup.state(wrapper.hook) for wrapper in wrappers}
        self.bound = {name: each for name in self._seen if (each := self._find(name)).function}
        chains: dict[FunctionType, dict[Wrapper, Found]] = {}
        for wrapper in wrappers:
            if found := self.bound.get(wrapper.hook):
                chains.setdefault(found.function, {})[wrapper] = found
        for function, chain in chains.items():
            site = self._sites[function] = self._sites.get(function) or _Site(function, self)
            sites[site] = site.chain(chain, sites)
            site.commits = [each for each in site.commits if each() is not None]
            site.commits.append(weakref.ref(sites))
            site.attach()
        if self._awaits_script():
            import_hook.follow_script(self.has_moved, self._follow_on)

    def tidy(self) -> None:
        wanted = {found.function for found in self.bound.values()}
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
        return any(lookup.state(target) != state for target, state in self._seen.items())

    def look(self) -> None:
        if self.has_moved():
            self.registry.review(rebuild=True)

    def _find(self, target: str) -> Found:
        """A target keeps its function, and so its earlier references, until it is defined anew.

        The program may give the name to a mock, or to a decorator that still calls the function.
        """
        old, new = self.bound.get(target), lookup.find(target)
        if old is None or origin_of(old.function.__globals__):
            return new
        return new if new.function and _redefines(new.function, old.function) else old

    def _follow_on(self) -> bool:
        self.look()
        return self._awaits_script()

    def _awaits_script(self) -> bool:
        main = sys.modules.get("__main__")
        modules = (target.partition(":")[0] for target in self._seen if target not in self.bound)
        return any(sys.modules.get(module) is main for module in modules)


def _redefines(new: FunctionType, old: FunctionType) -> bool:
    """True for the same function, and after its module has been run again."""
    one, other = _undecorated(new), _undecorated(old)
    if one is other:
        return new is old
    codes = map(layers.original_code, (one, other))
    return len({(code.co_filename, code.co_qualname) for code in codes}) == 1


def _undecorated(function: FunctionType) -> FunctionType:
    chain = [function]
    while type(inside := layers.decorated(chain[-1])) is FunctionType and inside not in chain:
        chain.append(inside)
    return chain[-1]


def _only_for(is_meant: Callable[[object], bool], wrapped: Call, below: Call) -> Call:
    def choose(*args: Any, **kwargs: Any) -> Any:
        return (wrapped if args and is_meant(args[0]) else below)(*args, **kwargs)

    return choose


def _wrappers(providers: Collection[Provider]) -> list[Wrapper]:
    return [wrapper for provider in providers for wrapper in provider.wrappers]


def _fault(wrapper: Wrapper) -> str | None:
    found = lookup.find(wrapper.hook)
    if found.function:
        return checks.mismatch(wrapper, found.function)
    if wrapper.provider.has_been_live and not wrapper.provider.mismatch:
        bound = wrapper.provider.registry.extension(AroundExtension).bound
        return None if wrapper.hook in bound else found.fault
    return found.fault or lookup.misspelling(wrapper.hook)
