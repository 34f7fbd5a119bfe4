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
    unanswered = [name for name in candidates if specs[name].module and not lineup.answers(name)]
    for name, (impl, *_) in plugin.impls.items():
        if not impl.optional and (meant := _closest(name, unanswered)):
            message = (
                f"it is required, and answers nothing: no hook point is named {name!r}; "
                f"did you mean {meant!r}?"
            )
            return NearMiss(meant, impl.place.problem("mismatch", message))
    for name in unanswered:
        if idle := plugin.idle_functions.get(name):
            message = f"it is required, and answers nothing: {idle.why}"
            return NearMiss(name, idle.place.problem("mismatch", message))
    return None


def _closest(name: str, hooks: list[str]) -> str | None:
    """Find a hook point with a like name, or with like words in another order or case."""
    import difflib

    for spelling in (str, _sorted_words):
        spelt = {spelling(hook): hook for hook in hooks}
        if close := difflib.get_close_matches(spelling(name), spelt, 1, _ALIKE):
            return spelt[close[0]]
    return None


def _sorted_words(name: str) -> str:
    return "_".join(sorted(name.lower().split("_")))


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
