"""Call order: a function of the plugins that are live, never of how they came to be."""

from __future__ import annotations

import heapq
from collections import deque
from collections.abc import Iterable
from operator import attrgetter

from hotplug.hooks.model.provider import Impl, Provider


def listed(providers: Iterable[Provider]) -> tuple[Provider, ...]:
    """Plugins by name, each moved down only as far as `before` and `after` demand.

    Where those wishes form a cycle, the first name in the cycle goes first.
    """
    by_name = sorted(providers, key=attrgetter("label"))
    by_name.sort(key=lambda provider: provider.label.casefold())
    if not any(provider.before or provider.after for provider in by_name):
        return tuple(by_name)
    ahead = _ahead(by_name)
    behind: list[list[int]] = [[] for _ in by_name]
    for later, earlier in enumerate(ahead):
        for index in earlier:
            behind[index].append(later)
    ready = [index for index, earlier in enumerate(ahead) if not earlier]
    done: list[Provider] = []
    while len(done) < len(by_name):
        index = heapq.heappop(ready) if ready else _break_cycle(ahead)
        done.append(by_name[index])
        for later in behind[index]:
            if index in ahead[later]:
                ahead[later].remove(index)
                if not ahead[later]:
                    heapq.heappush(ready, later)
    return tuple(done)


def _ahead(providers: list[Provider]) -> list[set[int]]:
    """Return, for each plugin, the positions of those that must come before it."""
    position = {provider.label: index for index, provider in enumerate(providers)}
    ahead: list[set[int]] = [set() for _ in providers]
    for index, provider in enumerate(providers):
        ahead[index].update(position[name] for name in provider.after if name in position)
        for name in filter(position.__contains__, provider.before):
            ahead[position[name]].add(index)
        ahead[index].discard(index)
    return ahead


def _break_cycle(ahead: list[set[int]]) -> int:
    path = [next(index for index, earlier in enumerate(ahead) if earlier)]
    while (step := min(ahead[path[-1]])) not in path:
        path.append(step)
    first = min(path[path.index(step) :])
    ahead[first].clear()
    return first


def call_order(providers: tuple[Provider, ...], hook: str) -> list[Impl]:
    """Return the order in which pluggy calls `providers` when they are registered last to first."""
    return arrange([impl for each in reversed(providers) for impl in each.impls.get(hook, ())])


def arrange(registered: list[Impl]) -> list[Impl]:
    """Return the order in which pluggy calls implementations that were registered in this one.

    pluggy's own `register` takes time in proportion to the plugins present, which would make
    each commit quadratic. This gives the same order in one pass.
    """
    wrappers = _by_priority([impl for impl in registered if impl.wraps])
    return wrappers + _by_priority([impl for impl in registered if not impl.wraps])


def _by_priority(registered: list[Impl]) -> list[Impl]:
    first: deque[Impl] = deque()  # the unbroken run of tryfirst implementations at the front
    rest: deque[Impl] = deque()
    for impl in registered:
        if impl.trylast:
            (first if impl.tryfirst and not rest else rest).append(impl)
        else:
            (first if impl.tryfirst else rest).appendleft(impl)
    return [*first, *rest]
