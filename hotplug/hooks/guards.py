"""Keeps a guard from failing open: finds the hook points whose calls must raise for want of one."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from hotplug.base.errors import Problem
from hotplug.hooks.model.lineup import Lineup
from hotplug.hooks.model.provider import Provider
from hotplug.hooks.model.spec import Spec

_ALIKE = 0.75
"""A name must be this much like a hook point's to count as a misspelling of it."""


class NearMiss(NamedTuple):
    """The unanswered hook point that a required plugin was most likely meant to answer."""

    hook: str
    problem: Problem


def near_miss(
    plugin: Provider, lineup: Lineup, specs: Mapping[str, Spec], candidates: Iterable[str]
) -> NearMiss | None:
    """Return which of `candidates` a required plugin has misspelt, if it answers nothing at all."""
    if not plugin.required or plugin.extensions or any(hook in specs for hook in plugin.impls):
        return None
    import difflib

    unanswered = [name for name in candidates if specs[name].module and not lineup.answers(name)]
    for name, (impl, *_) in plugin.impls.items():
        meant = [] if impl.optional else difflib.get_close_matches(name, unanswered, 1, _ALIKE)
        if meant:
            message = (
                f"it is required, and answers nothing: no hook point is named {name!r}; "
                f"did you mean {meant[0]!r}?"
            )
            return NearMiss(meant[0], impl.place.problem("mismatch", message))
    return None


class NearMisses:
    """The live required plugins that turned out to be misspelt when a hook point was declared.

    The right name may yet be declared, so such a plugin stays. Until then it is shown as a
    mismatch, and calls of the hook point that it seems to have meant raise.
    """

    def __init__(self) -> None:
        self._found: dict[Provider, NearMiss] = {}

    def update(
        self, lineup: Lineup, specs: Mapping[str, Spec], declared: Iterable[str]
    ) -> dict[str, str]:
        """Follow a commit, and return for each such hook point why its calls raise."""
        candidates = [*declared, *(miss.hook for miss in self._found.values())]
        for plugin in self._found:
            plugin.tolerated_mismatch = None
        found = ((each, near_miss(each, lineup, specs, candidates)) for each in lineup.required)
        self._found = {plugin: miss for plugin, miss in found if miss}
        for plugin, miss in self._found.items():
            plugin.tolerated_mismatch = miss.problem
        return {
            miss.hook: f"the plugin {plugin.label} is a mismatch: {miss.problem.message}"
            for plugin, miss in self._found.items()
        }
