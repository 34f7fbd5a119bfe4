"""Keeps a layer on each function that a live plugin wraps, and on no other."""

from __future__ import annotations

import functools
import sys
import time
import weakref
from collections import deque
from collections.abc import Callable, Collection, Sequence
from types import FunctionType, MethodType
from typing import Any

from hotplug.base import log
from hotplug.base.errors import Problem
from hotplug.base.origin import origin_of
from hotplug.extensions.around import checks, wrappers
from hotplug.extensions.around.isolation import isolated
from hotplug.extensions.around.wrappers import Wrapper
from hotplug.hooks.dispatch.call_sites import CallSites, blame
from hotplug.hooks.extension import Description, Extension, IsBorrowed
from hotplug.hooks.model.provider import Provider
from hotplug.hooks.registry import Registry
from hotplug.patching import import_hook, layers, lookup, running
from hotplug.patching.lookup import Found

Call = Callable[..., Any]


class _WrappedFunction(layers.Layer):
    """A wrapped function. Each commit has its own chain of wrappers for it."""

    __slots__ = ("commits", "owner")

    def __init__(self, function: FunctionType, owner: AroundExtension) -> None:
        super().__init__(function, owner.registry.cell)
        self.owner = owner
        self.commits: list[weakref.ref[CallSites]] = []
        """These commits wrap it. One that has been replaced stays alive while it is pinned."""

    def entry(self, sites: CallSites) -> Any:
        bound = self.owner.bound
        found = ((w, bound[w.hook]) for w in wrappers.of(sites.providers) if w.hook in bound)
        return self.chain({w: each for w, each in found if each.function is self.function}, sites)

    def chain(self, targets: dict[Wrapper, Found], sites: CallSites) -> Any:
        """Make an entry. The first wrapper is outermost, and each `call` looks like the target."""
        call: Call = self.inner
        kind = self.inner.__code__.co_flags & layers.KINDS
        for wrapper, found in reversed(targets.items()):
            function, below = sites.intercepted(wrapper), call
            if below is not self.inner:
                below = functools.update_wrapper(functools.partial(below), self.inner)
            if wrapper.isolate:
                call = isolated(wrapper, function, below, kind)
            else:
                call = MethodType(function, below)
            if found.is_meant:
                call = _only_for(found.is_meant, call, below)
        for target, observe in sites.observers:
            if target in self.owner.bound and self.owner.bound[target].function is self.function:
                call = observe(call, kind)
        return call, [sites.tokens[wrapper.provider] for wrapper in targets], targets

    def raised(self, entry: Any) -> None:
        below = self.inner.__code__
        blame((wrapper for wrapper in entry[2] if not wrapper.isolate), lambda code: code is below)


class AroundExtension(Extension):
    """The extension behind `@hotplug.around`. Each wrapped function is a call site."""

    name = wrappers.NAME

    def __init__(self, registry: Registry) -> None:
        self.registry = registry
        self.bound: dict[str, Found] = {}
        """These are the current commit's targets that exist. The dict is replaced, never edited."""
        self._seen: dict[str, object] = {}
        self._sites: dict[FunctionType, _WrappedFunction] = {}
        self._candidates: Sequence[CallSites] = ()
        self._imports = import_hook.Imports(self._review_if_moved)
        self._bypassing: deque[tuple[float, running.BypassingCalls]] = deque()
        """These calls were under way when their function was first wrapped, at that time."""

    def collect(self, provider: Provider, plugin: object, is_borrowed: IsBorrowed) -> None:
        wrappers.add_marked(provider, plugin, is_borrowed)

    def answered(self, provider: Provider) -> set[str]:
        return {wrapper.hook for wrapper in wrappers.of([provider])}

    def describe(self, provider: Provider) -> Description:
        """List the targets. One in a module that is nowhere to be found counts as unmatched too."""
        targets, bound = sorted(self.answered(provider)), self.bound
        absent = {name: lookup.find(name) for name in targets if name not in bound}
        awaiting = {name: it.waiting or it.fault or "it is new" for name, it in absent.items()}
        lost = {name: part for name in absent if (part := lookup.missing_module(name))}
        awaiting |= {name: f"there is no module {part!r} yet" for name, part in lost.items()}
        wraps = [name for name in targets if name in bound]
        return Description(unmatched=list(lost), wraps=wraps, awaiting=awaiting)

    def retry_key(self, provider: Provider) -> Callable[[], object]:
        targets = sorted(self.answered(provider))
        return lambda: list(map(lookup.state, targets))

    def check(self, providers: Collection[Provider]) -> dict[Provider, Problem]:
        faults: dict[Provider, Problem] = {}
        for wrapper in wrappers.of(providers):
            if wrapper.provider not in faults and (message := self._mismatch(wrapper)):
                faults[wrapper.provider] = wrapper.place.problem("mismatch", message)
        return faults

    def expect_candidates(self, candidates: Sequence[CallSites]) -> None:
        self._candidates = candidates

    def prepare(self, sites: CallSites) -> None:
        sides = [sites, *self._candidates]
        targets = [wrapper.hook for side in sides for wrapper in wrappers.of(side.providers)]
        self._imports.expect({target.partition(":")[0] for target in targets})
        self._seen = {target: lookup.state(target) for target in targets}
        self.bound = {name: each for name in self._seen if (each := self._find(name)).function}
        for side in sides:
            self._attach(side)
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

    def poll(self) -> None:
        self._review_if_moved()
        while self._bypassing and time.monotonic() > self._bypassing[0][0] + running.LONG_CALL:
            for code in self._bypassing.popleft()[1].remaining():
                log.warning(running.still_running(code, "does not go through its `around` wrapper"))

    def _review_if_moved(self) -> None:
        if self.has_moved():
            self.registry.review(rebuild=True)

    def _attach(self, sites: CallSites) -> None:
        """Give a commit its chains, and put a layer on each function that it wraps."""
        chains: dict[FunctionType, dict[Wrapper, Found]] = {}
        for wrapper in wrappers.of(sites.providers):
            if found := self.bound.get(wrapper.hook):
                chains.setdefault(found.function, {})[wrapper] = found
        if new := [layers.original_code(each) for each in chains if each not in self._sites]:
            self._bypassing.append((time.monotonic(), running.BypassingCalls(new)))
        for function, chain in chains.items():
            site = self._sites[function] = self._sites.get(function) or _WrappedFunction(
                function, self
            )
            sites[site] = site.chain(chain, sites)
            site.commits = [each for each in site.commits if each() is not None]
            site.commits.append(weakref.ref(sites))
            site.attach()

    def _mismatch(self, wrapper: Wrapper) -> str | None:
        found = lookup.find(wrapper.hook)
        if found.function:
            return checks.mismatch(wrapper, found.function)
        if wrapper.provider.has_been_live and not wrapper.provider.mismatch:
            return None if wrapper.hook in self.bound else found.fault
        return found.fault or lookup.misspelling(wrapper.hook)

    def _find(self, target: str) -> Found:
        """A target keeps its function, and so its earlier references, until it is defined anew.

        The program may give the name to a mock, or to a decorator that still calls the function.
        """
        old, new = self.bound.get(target), lookup.find(target)
        if old is None or origin_of(old.function.__globals__):
            return new
        return new if new.function and _redefines(new.function, old.function) else old

    def _follow_on(self) -> bool:
        self._review_if_moved()
        return self._awaits_script()

    def _awaits_script(self) -> bool:
        main = sys.modules.get("__main__")
        modules = (target.partition(":")[0] for target in self._seen if target not in self.bound)
        return any(sys.modules.get(module) is main for module in modules)


def _redefines(new: FunctionType, old: FunctionType) -> bool:
    """Whether `new` is the same function, or its successor after its module has been run again."""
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
