"""Finds a chain of references from a module of the program to a retired generation.

The search goes forwards from `sys.modules`, one object at a time. `gc.get_referrers` would stop
every thread for a pass over the whole heap at each step, and can hand out half-built objects.
None of the program's code runs: objects are told apart by `id` and `type`, and are never compared,
hashed, printed or given to `isinstance`.
"""

from __future__ import annotations

import functools
import gc
import heapq
import itertools
import sys
import time
import weakref
from collections import deque
from collections.abc import Iterable
from types import FunctionType
from typing import Any, NamedTuple

from hotplug.base.origin import MARK
from hotplug.base.paths import is_library
from hotplug.host.holders import naming
from hotplug.loading.generation import Generation

_MAX_ITEMS = 100_000
"""Larger containers are skipped, since listing one would hold up the program's threads."""
_STEPS_PER_CHECK = 64
"""Reading the thread's CPU time takes a system call, so it is not done for each object."""
_LIBRARY_COST = 24
"""Libraries' modules wait until the routes of the program's own application have been reached."""
_SMALL_BITS = 6
"""A container with more than 2 ** 6 items is probably data, so each doubling costs triple."""
_CODE_COST = 5
"""Classes and functions lead to very many objects, and seldom to a registry."""
_CACHE = type(functools.cache(len))
_CONTAINERS = (dict, list, tuple, set, frozenset, deque)


class Reached(NamedTuple):
    """An object that the search has reached, and the one through which it did."""

    value: object
    parent: Reached | None
    cost: int
    is_cached: bool = False
    """Whether the chain passes through an `lru_cache`, which holds code but does not call it."""


class HolderSearch:
    """One search for several generations, which ends when it has used some seconds of CPU time.

    Each step has a cost that grows with the size of the container, and the cheapest chain is
    followed first. So the program's bulk data does not use up the time before its registries.
    The search refers to the generations weakly, so that they can be collected meanwhile.
    """

    def __init__(self, generations: Iterable[weakref.ref[Generation]], seconds: float) -> None:
        self.found: dict[weakref.ref[Generation], str] = {}
        """For each generation that was found, an expression such as `app.routes[3].endpoint`."""
        self.missing = set(generations)
        self.cached: set[weakref.ref[Generation]] = set()
        """A cache holds these, which explains their survival if nothing else is found."""
        self.timed_out = False
        self._deadline = time.thread_time() + seconds
        self._targets = {id(reference()): reference for reference in self.missing if reference()}
        self._seen: set[tuple[int, bool]] = set()
        self._module_names: dict[int, str] = {}
        self._queue: list[tuple[int, int, Reached]] = []
        self._order, self._steps = itertools.count(), itertools.count()
        self._plugin_modules = {
            generation.root + suffix
            for generation in filter(None, (reference() for reference in self.missing))
            for suffix in generation.unit.files
        }

    def run(self) -> None:
        self._add_modules()
        while self._queue and self.missing and not self.timed_out:
            self._follow(heapq.heappop(self._queue)[-1])

    def _add_modules(self) -> None:
        """Prefer the program's own modules: they are the likeliest holders, and name it best."""
        for name, module in sys.modules.copy().items():
            namespace = naming.attributes(module)
            self._seen.update(itertools.product((id(module), id(namespace)), (False, True)))
            if (reference := self._targets.get(id(namespace.get(MARK)))) and type(name) is str:
                self.found.setdefault(reference, f"sys.modules[{name!r}]")
                self.missing.discard(reference)
            if type(name) is str and name.partition(".")[0] not in ("hotplug", "typing"):
                self._module_names[id(namespace)] = name
                file = namespace.get("__file__")
                is_own = name in ("__main__", "logging") or (
                    type(file) is str and not is_library(file)
                )
                self._add(Reached(namespace, None, 0 if is_own else _LIBRARY_COST))

    def _add(self, link: Reached) -> None:
        priority = 0 if self._is_plugin_code(link) else link.cost
        heapq.heappush(self._queue, (priority, next(self._order), link))

    def _is_plugin_code(self, link: Reached) -> bool:
        value = link.value
        if type(value) is _CACHE:
            value = vars(value).get("__wrapped__")
        return naming.defined_in(value) in self._plugin_modules

    def _follow(self, link: Reached) -> None:
        # A cached function of the plugin's own is not such a cache: somebody calls it.
        is_cached = link.is_cached or (
            type(link.value) is _CACHE and not self._is_plugin_code(link)
        )
        for value in filter(gc.is_tracked, gc.get_referents(link.value)):
            if next(self._steps) % _STEPS_PER_CHECK == 0 and time.thread_time() >= self._deadline:
                self.timed_out = True
                return
            # A generation is held through the globals of one of its modules.
            owner = id(value.get(MARK)) if type(value) is dict else 0
            if owner in self._targets:
                self._note(self._targets[owner], Reached(value, link, 0, is_cached))
            elif (id(value), is_cached) not in self._seen:
                self._seen.add((id(value), is_cached))
                if (cost := _cost(value)) is not None:
                    self._add(Reached(value, link, link.cost + cost, is_cached))

    def _note(self, reference: weakref.ref[Generation], end: Reached) -> None:
        generation = reference()
        if generation is None or reference in self.found:
            return
        if end.is_cached:
            self.cached.update(map(weakref.ref, generation.import_closure()))
            return
        chain, link = [end.value], end.parent
        while link:
            chain.insert(0, link.value)
            link = link.parent
        root = self._module_names[id(chain[0])]
        self.found[reference] = naming.expression(root, chain, self._plugin_modules)
        # It holds the helpers that it imports, so those need no explanation of their own.
        self.missing.difference_update(map(weakref.ref, generation.import_closure()))


def _cost(value: object) -> int | None:
    """Return the cost of looking into an object, or `None` if the search must leave it alone."""
    kind = type(value)
    if naming.module_of(kind).startswith("hotplug."):
        return None
    if issubclass(kind, _CONTAINERS):
        length = _length(value)
        bits = length.bit_length()
        return bits + 2 * max(bits - _SMALL_BITS, 0) if length <= _MAX_ITEMS else None
    return _CODE_COST if issubclass(kind, (type, FunctionType)) else 1


def _length(container: Any) -> int:
    """Return a container's length without calling a subclass's `__len__`."""
    base: Any = next(base for base in _CONTAINERS if issubclass(type(container), base))
    return int(base.__len__(container))
