"""Finds the sources from before a helper's reload that was stored for only some of its importers.

Plugins are stored one by one, so a kill or another process's start may come between two of them.
"""

from __future__ import annotations

from collections.abc import Set

from hotplug.host.state.history import GoodSource
from hotplug.host.state.host_state import HostState
from hotplug.persistence import fallback
from hotplug.persistence.fallback import Histories


def undone(
    state: HostState, histories: Histories, serving: Set[str], held_back: Set[str]
) -> Histories:
    """Return the histories up to such a reload, or none if no plugin has failed for want of them.

    A plugin reloads with its helpers. So if it was `serving` and has an older one than another
    plugin, its part was not stored. Any other plugin may just have been absent from the reload.
    Of the plugins on earlier source, only those `held_back` for a trial can go to another.
    """
    names = [name for name in serving | held_back if histories.get(name) and name in state.units]
    behind = set(names) - fallback.consistent(state, histories).keys()
    if not any(_has_failed(state, name) for name in behind):
        return {}
    agreed: dict[str, str] = {}
    found = {}
    for name in sorted(names, key=lambda it: (it not in behind, histories[it][-1].time or 0)):
        sources = _up_to(agreed, name, histories[name])
        is_fixed = state.overrides.has_earlier_source(name) and name not in held_back
        if not sources or (is_fixed and sources != histories[name]):
            return {}
        found[name] = sources
        agreed |= sources[-1].digests
    return found


def _has_failed(state: HostState, name: str) -> bool:
    failure = state.failures.get(name)
    return failure is not None and failure.problem.reason != "requirement" and not state.live(name)


def _up_to(agreed: dict[str, str], name: str, history: list[GoodSource]) -> list[GoodSource]:
    """Cut a history after its last source that agrees. Its own code goes back one save at most."""
    recent = {each.digests[name] for each in history[-2:]}
    while history and history[-1].digests[name] in recent:
        if all(agreed.get(unit, it) == it for unit, it in history[-1].digests.items()):
            return history
        history = history[:-1]
    return []
