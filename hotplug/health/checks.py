"""The health of one process.

A route may ask for it on every request. So unlike `status`, it never collects garbage or waits.
"""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import Any

from hotplug.base import log
from hotplug.base.errors import Problem
from hotplug.health.model import Health, HealthProblem, Kind
from hotplug.host.engine import Engine
from hotplug.host.state import status

_Finding = tuple[Kind, str | None, str]
_STATES: dict[Kind, str] = {
    "failed": "failed to load",
    "stale": "stale, generation {generation} keeps serving",
    "waiting": "waiting",
}


def check(engine: Engine | None, max_errors: float, ready: bool = False) -> Health:
    pid = os.getpid()
    if engine is None:
        return Health([HealthProblem("not-running", None, pid, "the host is not running")])
    plugins = [fields for fields, _ in status.states_of(engine.state)]
    found = list(_required(engine, plugins))
    if engine.all_workers_dying():
        found.append(("not-running", None, "no worker survives, so the program serves nothing"))
    if engine.crash:
        found.append(("not-running", None, _line("the program has crashed", engine.crash)))
    if not ready:
        found += [
            *_states(plugins),
            *_errors(engine, max_errors),
            *(("stuck", s.plugin, _line("stuck", s.problem)) for s in engine.stuck_calls()),
            *(("dead-job", job.plugin, _line("", job.problem)) for job in engine.dead_jobs()),
            *(("stale", None, _line("not patched", problem)) for problem in _unpatched(engine)),
            *(("host", None, _line("", problem)) for problem in engine.problems()),
        ]
    return Health(HealthProblem(kind, plugin, pid, text) for kind, plugin, text in found)


def _required(engine: Engine, plugins: list[dict[str, Any]]) -> Iterator[_Finding]:
    registry = engine.registry
    unanswered = dict.fromkeys(registry.unanswered_required(), "no plugin answers it")
    for hook, why in unanswered.items():
        yield "required", None, f"calls of the required hook point {hook} raise: {why}"
    for hook, why in registry.builder.refusals.items():
        if hook not in unanswered:
            yield "required", None, f"calls of {hook} raise: {why}"
    serving = {each["name"] for each in plugins if each["state"] in ("live", "stale", "trial")}
    for name in engine.settings.require:
        if name not in serving:
            yield "required", name, "it is required, and is not serving"


def _states(plugins: list[dict[str, Any]]) -> Iterator[_Finding]:
    for each in plugins:
        if headline := _STATES.get(each["state"]):
            yield each["state"], each["name"], _line(headline.format(**each), each["problem"])


def _unpatched(engine: Engine) -> list[Problem]:
    return [each.problem for each in engine.patches() if each.problem]


def _errors(engine: Engine, max_errors: float) -> Iterator[_Finding]:
    totals = engine.registry.totals
    for name in list(totals.meters):
        errors, calls = totals.recent_errors(name)
        if errors and errors / calls > max_errors:
            yield (
                "errors",
                name,
                f"{errors} of its last {calls} calls raised; see the program's log",
            )


def _line(headline: str, problem: Problem) -> str:
    """Put a problem on one line, with its place."""
    text = ": ".join(
        filter(None, [headline, "; ".join(map(str.strip, problem.message.splitlines()))])
    )
    place = log.short_path(problem.file or "")
    if not place or place in text:
        return text
    return f"{text} ({place}:{problem.line})" if problem.line else f"{text} ({place})"
