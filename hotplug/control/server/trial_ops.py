"""The operations behind `promote`, `reload --wait`, `status --args` and a trial's `rollback`.

A command first asks for `trials`. The verdict that it then sends may reach a process after another
has passed it on, so here it is no error that a trial has ended already.
"""

from __future__ import annotations

from typing import Any

from hotplug.control.server.host_ops import run_command
from hotplug.control.server.request import Request
from hotplug.host import operations
from hotplug.host.engine import Engine

_POLL_EVERY = 0.05


def trials(engine: Engine, request: Request) -> dict[str, Any]:
    """Say whether a plugin is on trial or rejected, with a shadow trial's first differences."""
    name, state = request.get("name", str), engine.state
    if engine.settings.has_trials:
        operations.settle(engine, name)  # It may have been saved a moment ago.
    operations.expect_plugin(engine, name)
    candidate, policy = state.candidates.of(name), state.candidates.policy
    is_rejected = state.overrides.rejection_of(name, state.units) is not None
    return {
        "is_on_trial": candidate is not None,
        "is_rejected": is_rejected,
        "why_not": operations.not_on_trial(name, is_rejected),
        "differences": policy.report_differences(candidate) if policy and candidate else [],
    }


def promote(engine: Engine, request: Request) -> object:
    force = request.get("force", bool, False)

    def promote_here(engine: Engine, name: str) -> bool:
        return operations.promote(engine, name, force, may_have_ended=True)

    return run_command(engine, request, promote_here, request.get("name", str))


def reject(engine: Engine, request: Request) -> object:
    def reject_here(engine: Engine, name: str) -> None:
        if not operations.reject(engine, name):
            operations.settle(engine, name)

    return run_command(engine, request, reject_here, request.get("name", str))


def await_verdicts(engine: Engine, request: Request) -> object:
    """Answer as `reload` does, once a plugin's trial has ended, or all trials have."""
    name, candidates = request.get("name", str, None), engine.state.candidates

    def is_on_trial() -> bool:
        return bool(candidates.of(name) if name else candidates.current)

    while not request.ending.is_set():
        if not is_on_trial():
            engine.sync(scans=False, only=name)  # A new save may be about to take its place.
            if not is_on_trial():
                break
        request.ending.wait(_POLL_EVERY)

    def is_applied(engine: Engine, name: str | None) -> bool:
        return operations.is_applied(engine, name) and not is_on_trial()

    return run_command(engine, request, is_applied, name)
