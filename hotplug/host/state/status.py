"""What `host.status()` returns. The attributes are the fields of `hotplug status --json`."""

from __future__ import annotations

import dataclasses
import os
import sys
from collections.abc import Collection, Iterator, Mapping
from typing import Any, Literal, NamedTuple

from hotplug.base import hardware
from hotplug.base.errors import Problem, closest
from hotplug.configuration import status as configuration
from hotplug.hooks.extension import Description
from hotplug.hooks.model.provider import Impl
from hotplug.hooks.registry import Registry
from hotplug.host.state.host_state import Failure, HostState
from hotplug.loading import copies, resources
from hotplug.loading.generation import Generation

State = Literal["live", "stale", "failed", "waiting", "disabled", "trial"]


@dataclasses.dataclass(frozen=True)
class PluginStatus:
    """One plugin's entry in a host's status."""

    name: str
    state: State
    generation: int
    """How many of its loads have gone live."""
    source: str
    sha256: str
    """It is that of the source that serves or, if none does, of the source on disk."""
    hooks: list[str]
    unmatched: list[str]
    errors: int
    """How often the serving generation's implementations and callbacks have raised."""
    lingering: int
    problem: Problem | None
    suggestions: dict[str, str]
    """For unmatched implementations, the hook point that each may have meant."""
    pending: list[str]
    """Callbacks that cannot begin yet, and what they wait for."""
    rolled_back: bool
    wraps: list[str] = dataclasses.field(default_factory=list)
    """The `around` targets that its wrappers are on."""
    awaiting: dict[str, str] = dataclasses.field(default_factory=dict)
    """Targets, adopted hooks and other marked code that cannot be called yet, and why."""
    uncalled: list[str] = dataclasses.field(default_factory=list)
    """Hooks of the adopted project whose implementation has not been called since it loaded."""
    warnings: list[str] = dataclasses.field(default_factory=list)
    """What holds its retired generations or keeps it from being called, and what to do."""
    mounts: list[str] = dataclasses.field(default_factory=list)
    """The prefixes under which it serves web applications."""
    trial: dict[str, Any] | None = None
    """While a change is on trial, this has the mode, the new digest and both sides' counts."""
    config: dict[str, Any] | None = None
    """The configuration that serves, with references in place of secrets."""


class StuckCalls(NamedTuple):
    """Calls that have outrun a timeout or a drain, and are all at the same line."""

    plugin: str
    generation: int
    hook: str
    calls: int
    problem: Problem


class DeadJob(NamedTuple):
    """A job of a live generation that has raised. The problem's message begins with its name."""

    plugin: str
    problem: Problem


class PatchStatus(NamedTuple):
    """One of the program's own files that has been saved since it was imported."""

    file: str
    state: Literal["patched", "stale"]
    problem: Problem | None


@dataclasses.dataclass(frozen=True)
class HostStatus:
    """The status of one host, in one process."""

    pid: int
    name: str
    python: str
    cpus: int
    gpus: int
    watcher: str
    """"events", "poll" or "off"."""
    instruments: list[str]
    plugins: list[PluginStatus]
    problems: list[Problem]
    """These are the problems of whole folders, and of the host itself."""
    stuck: list[StuckCalls] = dataclasses.field(default_factory=list)
    dead_jobs: list[DeadJob] = dataclasses.field(default_factory=list)
    patches: list[PatchStatus] = dataclasses.field(default_factory=list)

    def plugin(self, name: str) -> PluginStatus:
        """The entry of one plugin. Raises `KeyError` if there is none."""
        return {plugin.name: plugin for plugin in self.plugins}[name]

    def as_json(self) -> dict[str, Any]:
        plugins = [vars(p) | {"problem": p.problem and p.problem._asdict()} for p in self.plugins]
        return vars(self) | {
            "plugins": plugins,
            "problems": [problem._asdict() for problem in self.problems],
            "stuck": list(map(with_problem_as_json, self.stuck)),
            "dead_jobs": list(map(with_problem_as_json, self.dead_jobs)),
            "patches": list(map(with_problem_as_json, self.patches)),
        }


def with_problem_as_json(entry: StuckCalls | DeadJob | PatchStatus) -> dict[str, Any]:
    return entry._asdict() | {"problem": entry.problem and entry.problem._asdict()}


def of_host(
    name: str,
    watcher: str,
    instruments: list[str],
    plugins: list[PluginStatus],
    problems: list[Problem],
) -> HostStatus:
    python, cpus, gpus = sys.version.split()[0], hardware.cpus(), hardware.gpus()
    return HostStatus(
        os.getpid(), name, python, cpus, gpus, watcher, instruments, plugins, problems
    )


def declared_hooks(registry: Registry) -> set[str]:
    return {name for name, spec in registry.current.specs.items() if spec.module}


def unmatched_in(answers: Mapping[str, list[Impl]], declared: Collection[str]) -> list[str]:
    return sorted(
        hook
        for hook, impls in answers.items()
        if hook not in declared and not all(impl.optional for impl in impls)
    )


def shown_problem(failure: Failure | None, state: HostState) -> Problem | None:
    if failure is None or failure.culprit is None or failure.culprit not in state.units:
        return failure and failure.problem
    message = f"held back by {failure.culprit.lstrip('/')}: {failure.problem.message}"
    return failure.problem._replace(message=message)


def of_plugins(
    state: HostState,
    lingering: Mapping[str, int],
    pending: Mapping[str, list[str]],
    warnings: Mapping[str, list[str]],
) -> list[PluginStatus]:
    """Describe every plugin, except one whose first load is under way."""
    declared = declared_hooks(state.registry)
    found = []
    for fields, live in states_of(state):
        name = fields["name"]
        fields |= _answers(live if live and not live.mismatch else None, declared)
        fields |= {"lingering": lingering.get(name, 0), "pending": pending.get(name, [])}
        used = live.import_closure() if live and warnings else []
        labels = dict.fromkeys([name, *(each.label for each in used if not each.is_plugin)])
        fields["warnings"] += [text for label in labels for text in warnings.get(label, ())]
        if live:
            fields["warnings"] += [text for each in live.import_closure() for text in each.warnings]
        if live and (live.imports or live.reads):
            fields["config"] = configuration.serving_config(live)
            fields["warnings"] += _data_warnings(state, live, fields)
        found.append(PluginStatus(**fields))
    return found


def states_of(state: HostState) -> Iterator[tuple[dict[str, Any], Generation | None]]:
    """Yield each plugin's state, source and problem, with its live generation. This is quick."""
    rows = {name: (live, failure) for name, is_plugin, live, failure in state.rows() if is_plugin}
    for name in sorted(
        rows.keys() | {name for name in state.overrides.disabled if name in state.disk}
    ):
        live, failure = rows.get(name, (None, None))
        if fields := _own_fields(state, name, live, failure):
            yield fields, live


def _data_warnings(state: HostState, live: Generation, fields: dict[str, Any]) -> list[str]:
    if fields["rolled_back"]:
        return configuration.not_taken_back(live, state.disk)
    if fields["problem"] and (good := state.records[live.name].good):
        return configuration.left_behind(live, state.disk, good[-1].short)
    return []


def _own_fields(
    state: HostState, name: str, live: Generation | None, failure: Failure | None
) -> dict[str, Any] | None:
    """Return the fields that say which source serves, or why none does."""
    problem = (live and live.mismatch) or shown_problem(failure, state)
    if live and not problem:
        problem = live.tolerated_mismatch or copies.outdated_among_imports(live)
        problem = problem or next(filter(None, (part.problem for part in _described(live))), None)
    trial = state.candidates.report(name)
    shown: State
    if live and not live.mismatch:
        shown = "stale" if problem else "live"
    elif state.overrides.is_disabled(name):
        shown, problem = "disabled", None
    elif trial:
        shown, problem = "trial", None
    elif problem:
        shown = "waiting" if problem.reason == "requirement" else "failed"
    else:
        return None
    if (unit := live.unit if live else state.disk.get(name)) is None:
        return None
    return {
        "name": name,
        "state": shown,
        "generation": live.number if live else state.counts.get(name, 0),
        "source": unit.path,
        "sha256": resources.shown_digest(live) if live else unit.sha256,
        "problem": problem,
        "trial": trial,
        "rolled_back": state.overrides.rollback_of(name) is not None,
    }


def _answers(plugin: Generation | None, declared: set[str]) -> dict[str, Any]:
    """Return the fields that say what a serving generation answers, here and in extensions."""
    if plugin is None:
        return {"hooks": [], "unmatched": [], "suggestions": {}, "errors": 0, "warnings": []}
    missing = unmatched_in(plugin.impls, declared)
    own = Description(
        hooks=[hook for hook in plugin.impls if hook in declared],
        unmatched=[*missing, *plugin.unreachable],
        awaiting={name: f"it {why}" for name, why in plugin.unreachable.items()},
        suggestions={hook: guess for hook in missing if (guess := closest(hook, declared))},
    )
    parts = [own, *_described(plugin)]
    return {
        "hooks": sorted({hook for part in parts for hook in part.hooks}),
        "unmatched": [name for part in parts for name in part.unmatched],
        "suggestions": {hook: to for part in parts for hook, to in part.suggestions.items()},
        "wraps": [target for part in parts for target in part.wraps],
        "mounts": [prefix for part in parts for prefix in part.mounts],
        "awaiting": {name: why for part in parts for name, why in part.awaiting.items()},
        "uncalled": [hook for part in parts for hook in part.uncalled],
        "warnings": [text for part in parts for text in part.warnings],
        "errors": _errors_of(plugin),
    }


def _described(plugin: Generation) -> list[Description]:
    return [each.describe(plugin) for each in plugin.registry.extensions.values()]


def _errors_of(plugin: Generation) -> int:
    """Count a plugin's errors. An entry point's callbacks are its package's, which has its name."""
    packages = (each for each in plugin.imports.values() if each.label == plugin.label)
    return plugin.errors + sum(package.errors for package in packages)
