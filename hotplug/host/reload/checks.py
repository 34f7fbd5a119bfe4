"""The checks that a generation must pass, apart from running without an error."""

from __future__ import annotations

import sys
from collections.abc import Mapping

from hotplug.base.errors import Problem, Refusal, did_you_mean
from hotplug.base.origin import origin_of
from hotplug.host.state.host_state import Ledger
from hotplug.host.state.status import adopted_hooks
from hotplug.loading.generation import Generation
from hotplug.loading.requirements import needs
from hotplug.loading.requirements.metadata import NO_NEEDS, Needs, read_needs
from hotplug.sources.unit import SourceFile, Unit, package_unit


def as_loadable(ledger: Ledger, unit: Unit) -> Unit:
    """An installed package that the program has imported itself is not ours to replace."""
    module = sys.modules.get(unit.module or "")
    if module is None or unit.fixed:
        return unit
    live = ledger.live(unit.name)
    is_ours = live and origin_of(getattr(module, "__dict__", {})) is live and not live.is_shared
    return unit if is_ours else unit._replace(fixed=True)


def check(ledger: Ledger, units: Mapping[str, Unit], generation: Generation) -> None:
    """Raise `Refusal` if none of the generation's code may run."""
    unit, verdict = generation.unit, ledger.records[generation.name].verdict
    if verdict and verdict[0] is units.get(unit.name):
        raise Refusal(verdict[1])
    if unit.problem:
        raise Refusal(unit.problem)
    if unit.fixed:
        _check_fixed(ledger, unit)
    generation.needs = declared = _needs_of(unit, units)
    generation.before, generation.after = declared.before, declared.after
    if declared.plugins and (cycle := _cycle(unit.name, units)):
        message = f"its needs form a cycle: {' needs '.join(cycle)}; remove one of them"
        raise needs.Unmet(declared.unmet(message))
    if declared is not NO_NEEDS:
        needs.check(declared)


def check_still_answers(ledger: Ledger, generation: Generation) -> None:
    old = ledger.records[generation.name].serving
    if not (generation.required and old):
        return
    if dropped := sorted(_answered(ledger, old) - _answered(ledger, generation)):
        message = (
            f"it is required, and no longer answers {', '.join(dropped)}; "
            "put the implementation back, or restart without --require"
        )
        raise Refusal(Problem("mismatch", message, generation.unit.path))


def _answered(ledger: Ledger, generation: Generation) -> set[str]:
    hooks = generation.impls.keys() & ledger.registry.current.specs.keys()
    if generation.guest:
        hooks |= generation.guest.impls.keys() & adopted_hooks(ledger.registry)
    return hooks | {wrapper.hook for wrapper in generation.wrappers}


def missing_plugins(ledger: Ledger, generation: Generation, absent: list[str]) -> Problem:
    plugins = [name for name, unit in ledger.disk.items() if unit.is_plugin]

    def why(name: str) -> str:
        if name in ledger.disabled:
            return f"needs the plugin {name!r}, which is disabled; enable it"
        if name in plugins:
            return f"needs the plugin {name!r}, which is not live; mend that first"
        guess = did_you_mean(name, set(plugins) - {generation.name})
        return f"needs the plugin {name!r}, which is absent{guess or '; add it'}"

    return generation.needs.unmet("\n".join(map(why, absent)))


def _check_fixed(ledger: Ledger, unit: Unit) -> None:
    first = ledger.fixed.get(unit.name) if unit.module in sys.modules else None
    if ledger.live(unit.name) or (first and first.sha256 != unit.sha256):
        why = "is imported by the program itself" if unit.files else "has compiled code or is huge"
        message = f"the package {unit.module} {why}, so it cannot be reloaded; restart the program"
        raise Refusal(Problem("restart-needed", message, unit.path))
    ledger.fixed[unit.name] = unit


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
        except (KeyError, Refusal):
            continue
        if start in following:
            return [*path, start]
        paths += [[*path, name] for name in following if name not in seen]
        seen.update(following)
    return None
