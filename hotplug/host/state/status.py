"""What `host.status()` returns. The attributes are the fields of `hotplug status --json`."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Mapping
from typing import Any, Literal

from hotplug.base.errors import Problem, closest
from hotplug.hooks.model.impls import Impl
from hotplug.hooks.registry import Registry
from hotplug.host.state.host_state import Failure, HostState
from hotplug.loading.generation import Generation

State = Literal["live", "stale", "failed", "waiting", "disabled"]


@dataclasses.dataclass(frozen=True)
class PluginStatus:
    name: str
    state: State
    generation: int
    """How many of its loads have gone live."""
    source: str
    sha256: str
    """Of the source that serves or, if none does, of the source on disk."""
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
    """Targets, and hooks of the adopted project, that do not exist yet, and why."""
    uncalled: list[str] = dataclasses.field(default_factory=list)
    """Hooks of the adopted project whose implementation has not been called since it loaded."""


@dataclasses.dataclass(frozen=True)
class HostStatus:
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
    """Those of whole folders."""

    def plugin(self, name: str) -> PluginStatus:
        """The entry of one plugin. Raises `KeyError` if there is none."""
        return {plugin.name: plugin for plugin in self.plugins}[name]

    def as_json(self) -> dict[str, Any]:
        plugins = [vars(p) | {"problem": p.problem and p.problem._asdict()} for p in self.plugins]
        return vars(self) | {"plugins": plugins, "problems": [p._asdict() for p in self.problems]}


def declared_hooks(registry: Registry) -> set[str]:
    return {name for name, spec in registry.current.specs.items() if spec.module}


def adopted_hooks(registry: Registry) -> set[str]:
    return {name for extension in registry.extensions.values() for name in extension.hook_names()}


def unmatched(generation: Generation, declared: Collection[str]) -> list[str]:
    return unmatched_in(generation.impls, declared)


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
    state: HostState, lingering: dict[str, int], pending: dict[str, list[str]]
) -> list[PluginStatus]:
    declared = declared_hooks(state.registry)
    with state.lock:
        names = {name for name, record in state.records.items() if record.is_plugin}
        names |= state.disabled & state.disk.keys()
        found = (_of_plugin(state, name, declared, lingering, pending) for name in sorted(names))
        return [status for status in found if status]


def _of_plugin(
    state: HostState,
    name: str,
    declared: set[str],
    lingering: dict[str, int],
    pending: dict[str, list[str]],
) -> PluginStatus | None:
    record = state.records.get(name)
    live, serving = (record.live, record.serving) if record else (None, None)
    problem = (live and live.mismatch) or shown_problem(record.failure if record else None, state)
    problem = problem or (live.tolerated_mismatch if live else None)
    unit = live.unit if live else state.disk.get(name)
    shown: State
    if serving:
        shown = "stale" if problem else "live"
    elif name in state.disabled:
        shown, problem = "disabled", None
    elif problem:
        shown = "waiting" if problem.reason == "requirement" else "failed"
    else:
        return None  # its first load is under way
    missing = unmatched(serving, declared) if serving else []
    found = unit and PluginStatus(
        name=name,
        state=shown,
        generation=state.counts.get(name, 0),
        source=unit.path,
        sha256=unit.sha256,
        hooks=sorted(declared & serving.impls.keys()) if serving else [],
        unmatched=[*missing, *serving.strays] if serving else [],
        errors=sum(g.errors for g in _with_package(serving)) if serving else 0,
        lingering=lingering.get(name, 0),
        problem=problem,
        suggestions={hook: guess for hook in missing if (guess := closest(hook, declared))},
        pending=pending.get(name, []),
        rolled_back=name in state.rollbacks,
    )
    if found and serving and serving.wrappers:
        found = _with_targets(found, serving)
    return _with_adopted(found, serving, state) if found and serving else found


def _with_targets(status: PluginStatus, generation: Generation) -> PluginStatus:
    """A target in a module that is nowhere to be found counts as unmatched too."""
    from hotplug.extensions.around.extension import AroundExtension
    from hotplug.patching import lookup

    bound = generation.registry.extension(AroundExtension).bound
    names = sorted({wrapper.hook for wrapper in generation.wrappers})
    found = {name: lookup.find(name) for name in names if not bound.get(name)}
    awaiting = {name: each.waiting or each.fault or "it is new" for name, each in found.items()}
    lost = {name: part for name in awaiting if (part := lookup.missing_module(name))}
    return dataclasses.replace(
        status,
        wraps=[name for name in names if name not in awaiting],
        awaiting=awaiting
        | {name: f"there is no module {part!r} yet" for name, part in lost.items()},
        unmatched=[*status.unmatched, *lost],
    )


def _with_adopted(status: PluginStatus, generation: Generation, state: HostState) -> PluginStatus:
    if (guest := generation.guest) is None:
        return status
    known = adopted_hooks(state.registry)
    if not known:
        why = f"the program has no hooks of the project {state.settings.adopt!r} yet"
        awaiting = status.awaiting | dict.fromkeys(sorted(guest.impls), why)
        return dataclasses.replace(status, awaiting=awaiting, uncalled=guest.uncalled())
    missing = unmatched_in(guest.impls, known)
    guesses = {hook: guess for hook in missing if (guess := closest(hook, known))}
    is_ours = any(extension.serves(generation) for extension in state.registry.extensions.values())
    return dataclasses.replace(
        status,
        hooks=sorted({*status.hooks, *(known & guest.impls.keys())}),
        unmatched=[*status.unmatched, *missing],
        suggestions=status.suggestions | guesses,
        uncalled=[hook for hook in guest.uncalled() if hook in known and is_ours],
    )


def _with_package(plugin: Generation) -> list[Generation]:
    """An entry point's callbacks belong to its package, which bears the plugin's name."""
    return [
        generation for generation in plugin.import_closure() if generation.label == plugin.label
    ]
