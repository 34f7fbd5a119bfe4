"""What `host.status()` returns. The attributes are the fields of `hotplug status --json`."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection
from typing import Any, Literal

from hotplug.base.problems import Problem, closest
from hotplug.hooks.registry import Registry
from hotplug.host.ledger import Fault, Ledger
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


def unmatched(generation: Generation, declared: Collection[str]) -> list[str]:
    return sorted(
        hook
        for hook, impls in generation.impls.items()
        if hook not in declared and not all(impl.optional for impl in impls)
    )


def shown_problem(fault: Fault | None, ledger: Ledger) -> Problem | None:
    if fault is None or fault.culprit is None or fault.culprit not in ledger.units:
        return fault and fault.problem
    message = f"held back by {fault.culprit.lstrip('/')}: {fault.problem.message}"
    return fault.problem._replace(message=message)


def of_plugins(
    ledger: Ledger, lingering: dict[str, int], pending: dict[str, list[str]]
) -> list[PluginStatus]:
    declared = declared_hooks(ledger.registry)
    with ledger.lock:
        names = {name for name, record in ledger.records.items() if record.is_plugin}
        names |= ledger.disabled & ledger.disk.keys()
        found = (_of_plugin(ledger, name, declared, lingering, pending) for name in sorted(names))
        return [status for status in found if status]


def _of_plugin(
    ledger: Ledger,
    name: str,
    declared: set[str],
    lingering: dict[str, int],
    pending: dict[str, list[str]],
) -> PluginStatus | None:
    record = ledger.records.get(name)
    live, serving = (record.live, record.serving) if record else (None, None)
    problem = (live and live.rejected) or shown_problem(record.fault if record else None, ledger)
    unit = live.unit if live else ledger.disk.get(name)
    state: State
    if serving:
        state = "stale" if problem else "live"
    elif name in ledger.disabled:
        state, problem = "disabled", None
    elif problem:
        state = "waiting" if problem.reason == "requirement" else "failed"
    else:
        return None  # its first load is under way
    missing = unmatched(serving, declared) if serving else []
    return unit and PluginStatus(
        name=name,
        state=state,
        generation=ledger.counts.get(name, 0),
        source=unit.path,
        sha256=unit.sha256,
        hooks=sorted(declared & serving.impls.keys()) if serving else [],
        unmatched=missing,
        errors=sum(g.errors for g in _with_package(serving)) if serving else 0,
        lingering=lingering.get(name, 0),
        problem=problem,
        suggestions={hook: guess for hook in missing if (guess := closest(hook, declared))},
        pending=pending.get(name, []),
        rolled_back=name in ledger.rollbacks,
    )


def _with_package(plugin: Generation) -> list[Generation]:
    """An entry point's callbacks belong to its package, which bears the plugin's name."""
    return [generation for generation in plugin.reach() if generation.label == plugin.label]
