"""The checks that a generation must pass, apart from running without an error."""

from __future__ import annotations

import sys

from hotplug.base import log, reports
from hotplug.base.errors import HotplugError, LoadError, Problem, did_you_mean
from hotplug.base.origin import origin_of
from hotplug.host.reload.needs_graph import NeedsGraph
from hotplug.host.state.host_state import HostState
from hotplug.loading.generation import Generation
from hotplug.loading.requirements import needs
from hotplug.loading.requirements.metadata import NO_NEEDS
from hotplug.sources.unit import Unit

_MAX_GUESSED = 200


def as_loadable(state: HostState, unit: Unit) -> Unit:
    """Mark an installed package as fixed if the program has imported it: it is not ours then."""
    module = sys.modules.get(unit.module or "")
    if module is None or unit.fixed:
        return unit
    live = state.live(unit.name)
    is_ours = live and origin_of(getattr(module, "__dict__", {})) is live and not live.is_shared
    return unit if is_ours else unit._replace(fixed=True)


def check(state: HostState, graph: NeedsGraph, generation: Generation) -> None:
    """Raise `LoadError` if none of the generation's code may run."""
    unit, timed_out = generation.unit, state.records[generation.name].timed_out
    if timed_out and timed_out[0] is graph.units.get(unit.name):
        raise LoadError(timed_out[1])
    if unit.problem:
        raise LoadError(unit.problem)
    if rejection := state.overrides.rejection_of(unit.name, graph.units):
        generation.retry_on |= {name: graph.units[name] for name in rejection.digests}
        raise LoadError(rejection.problem)
    if unit.fixed:
        _check_fixed(state, unit)
    generation.needs = declared = graph.needs_of(unit.name)
    generation.before, generation.after = declared.before, declared.after
    if declared.plugins and (cycle := graph.cycle_through(unit.name)):
        message = f"its needs form a cycle: {' needs '.join(cycle)}; remove one of them"
        raise needs.Unmet(declared.unmet(message))
    if declared is not NO_NEEDS:
        needs.check(declared)


def check_required(state: HostState, folders: list[str]) -> None:
    """Raise `HotplugError` if the first load has left a required plugin without service."""
    for name in state.settings.require:
        record = state.records.get(name)
        if record and record.is_plugin and record.serving:
            continue
        headline = f"the required plugin {name!r}"
        if record and record.failure:
            raise HotplugError(reports.render(f"{headline} did not load", record.failure.problem))
        plugins = [unit.name for unit in state.units.values() if unit.is_plugin]
        advice = did_you_mean(name, plugins) or "; add it, or do not require it"
        places = ", ".join(map(log.short_path, folders))
        raise HotplugError(f"{headline} is not in {places} and not installed{advice}")


def check_still_answers(state: HostState, generation: Generation) -> None:
    """Raise `LoadError` if a required plugin would stop answering something."""
    old = state.records[generation.name].serving
    if not (generation.required and old):
        return
    if dropped := sorted(_answered(state, old) - _answered(state, generation)):
        message = (
            f"it is required, and no longer answers {', '.join(dropped)}; "
            "put the implementation back, or restart without --require"
        )
        raise LoadError(Problem("mismatch", message, generation.unit.path))


def _answered(state: HostState, generation: Generation) -> set[str]:
    hooks = generation.impls.keys() & state.registry.current.specs.keys()
    return hooks.union(*(each.answered(generation) for each in state.registry.extensions.values()))


def missing_plugins(state: HostState, generation: Generation, absent: list[str]) -> Problem:
    """Explain why each of the plugins that a generation needs is not there."""

    def why(name: str) -> str:
        if state.overrides.is_disabled(name):
            return f"needs the plugin {name!r}, which is disabled; enable it"
        if name in state.disk and state.disk[name].is_plugin:
            return f"needs the plugin {name!r}, which is not live; mend that first"
        # Thousands of plugins may need the same absent one, and each guess reads every name.
        units = list(state.disk.values()) if len(state.disk) <= _MAX_GUESSED else []
        plugins = {unit.name for unit in units if unit.is_plugin}
        guess = did_you_mean(name, plugins - {generation.name})
        return f"needs the plugin {name!r}, which is absent{guess or '; add it'}"

    return generation.needs.unmet("\n".join(map(why, absent)))


def _check_fixed(state: HostState, unit: Unit) -> None:
    first = state.fixed.get(unit.name) if unit.module in sys.modules else None
    if state.live(unit.name) or (first and first.sha256 != unit.sha256):
        why = "is imported by the program itself" if unit.files else "has compiled code or is huge"
        message = f"the package {unit.module} {why}, so it cannot be reloaded; restart the program"
        raise LoadError(Problem("restart-needed", message, unit.path))
    state.fixed[unit.name] = unit
