"""Divides a commit into independent changes, and sets aside those that are to go on trial.

A changed plugin is one change with all that its old and new generations import or need, as far as
the commit touches those. So either side of a trial is whole, whichever other trials are promoted.
"""

from __future__ import annotations

from collections.abc import Iterator

from hotplug.host.reload.prepare import Preparation
from hotplug.host.reload.resolve import CommitPlan
from hotplug.host.state.candidates import Candidate
from hotplug.host.state.host_state import HostState
from hotplug.loading.generation import Generation


def set_aside(
    prepared: Preparation, plan: CommitPlan, is_release: bool
) -> tuple[CommitPlan, list[Candidate]]:
    """Return what goes live at once, and the candidates. A release is all one change."""
    state, policy = prepared.state, prepared.state.candidates.policy
    if policy is None or not plan.joining:
        return plan, []
    joining = {each.name: each for each in plan.joining}
    leaving = {each.name: each for each in plan.leaving}
    groups = [joining.keys() | leaving.keys()] if is_release else _groups(state, joining, leaving)
    changes = (
        Candidate(_among(joining, names), _among(leaving, names), state, prepared.units)
        for names in groups
    )
    candidates = [each for each in changes if each.plugins and not policy.is_exempt(each)]
    held = {name for each in candidates for name in each.names}
    rest = plan._replace(
        joining=[each for each in plan.joining if each.name not in held],
        leaving=[each for each in plan.leaving if each.name not in held],
    )
    return rest, candidates


def _among(generations: dict[str, Generation], names: set[str]) -> list[Generation]:
    return [generations[name] for name in sorted(names) if name in generations]


def _groups(
    state: HostState, joining: dict[str, Generation], leaving: dict[str, Generation]
) -> Iterator[set[str]]:
    links = {name: set[str]() for name in (*joining, *leaving)}
    declarers = {hook: each.name for each in joining.values() for hook in each.declared}
    for name, generation in joining.items():
        if generation.is_plugin:
            old = leaving.get(name) or leaving.get(state.former.get(name, ""))
            linked = {declarers[hook] for hook in generation.impls if hook in declarers}
            for side in filter(None, (generation, old)):
                linked.update(each.name for each in side.import_closure())
                # A needed plugin that is merely replaced is there on both sides.
                linked.update(n for n in side.needs.plugins if (n in joining) != (n in leaving))
            for other in linked & links.keys():
                links[name].add(other)
                links[other].add(name)
    while links:
        group = [next(iter(links))]
        for name in group:
            group += links.pop(name, ())
        yield set(group)
