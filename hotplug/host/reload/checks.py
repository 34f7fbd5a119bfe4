"""The checks that a generation must pass, apart from running without an error."""

from __future__ import annotations

import sys
from collections.abc import Mapping

from hotplug.base.errors import LoadError, Problem, did_you_mean
from hotplug.base.origin import origin_of
from hotplug.host.state.host_state import HostState
from hotplug.host.state.status import adopted_hooks
from hotplug.loading.generation import Generation
from hotplug.loading.requirements import needs
from hotplug.loading.requirements.metadata import NO_NEEDS, Needs, read_needs
from hotplug.sources.unit import SourceFile, Unit, package_unit


def as_loadable(state: HostState, unit: Unit) -> Unit:
    """An installed package that the program has imported itself is not ours to replace."""
    module = sys.modules.get(unit.module or "")
    if module is None or unit.fixed:
        return unit
    live = state.live(unit.name)
    is_ours = live and origin_of(getattr(module, "__dict__", {})) is live and not live.is_shared
    return unit if is_ours else unit._replace(fixed=True)


def check(state: HostState, units: Mapping[str, Unit], generation: Generation) -> None:
    """Raise `LoadError` if none of the generation's code may run."""
    unit, verdict = generation.unit, state.records[generation.name].verdict
    if verdict and verdict[0] is units.get(unit.name):
        raise LoadError(verdict[1])
    if unit.problem:
        raise LoadError(unit.problem)
    if unit.fixed:
        _check_fixed(state, unit)
    generation.needs = declared = _needs_of(unit, units)
    generation.before, generation.after = declared.before, declared.after
    if declared.plugins and (cycle := _cycle(unit.name, units)):
        message = f"its needs form a cycle: {' needs '.join(cycle)}; remove one of them"
        raise needs.Unmet(declared.unmet(message))
    if declared is not NO_NEEDS:
        needs.check(declared)


def check_still_answers(state: HostState, generation: Generation) -> None:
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
    if generation.guest:
        hooks |= generation.guest.impls.keys() & adopted_hooks(state.registry)
    return hooks | {wrapper.hook for wrapper in generation.wrappers}


def missing_plugins(state: HostState, generation: Generation, absent: list[str]) -> Problem:
    plugins = [name for name, unit in state.disk.items() if unit.is_plugin]

    def why(name: str) -> str:
        if name in state.disabled:
            return f"needs the plugin {name!r}, which is disabled; enable it"
        if name in plugins:
            return f"needs the plugin {name!r}, which is not live; mend that first"
        guess = did_you_mean(name, set(plugins) - {generation.name})
        return f"needs the plugin {name!r}, which is absent{guess or '; add it'}"

    return generation.needs.unmet("\n".join(map(why, absent)))


def _check_fixed(state: HostState, unit: Unit) -> None:
    first = state.fixed.get(unit.name) if unit.module in sys.modules else None
    if state.live(unit.name) or (first and first.sha256 != unit.sha256):
        why = "is imported by the program itself" if unit.files else "has compiled code or is huge"
        message = f"the package {unit.module} {why}, so it cannot be reloaded; restart the program"
        raise LoadError(Problem("restart-needed", message, unit.path))
    state.fixed[unit.name] = unit


def _needs_of(unit: Unit, units: Mapping[str, Unit]) -> Needs:
    file = _entry_file(unit.entry, units) if unit.entry else unit.files.get("")
    return read_needs(file) if file and not unit.module else NO_NEEDS


def _entry_file(entry: str, units: Mapping[str, Unit]) -> SourceFile | None:
    module = root = entry.partition(":")[0]
    while root and package_unit(root) not in units:
        root = root.rpartition(".")[0]
    return units[package_unit(root)].files.get(module.removeprefix(root)) if root else None


def _cycle(start: str, units: Mapping[str, Unit]) -> list[str] | None:
    """A chain of needs that leads back to `start`, going by the source on disk."""
    paths, seen = [[start]], {start}
    for path in paths:
        try:
            following = _needs_of(units[path[-1]], units).plugins
        except (KeyError, LoadError):
            continue
        if start in following:
            return [*path, start]
        paths += [[*path, name] for name in following if name not in seen]
        seen.update(following)
    return None
