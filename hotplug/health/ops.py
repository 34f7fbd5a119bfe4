"""The operations behind `hotplug health` and `hotplug metrics`."""

from __future__ import annotations

from typing import Any

from hotplug.control.server.request import Request
from hotplug.health import checks, series
from hotplug.health.model import MAX_ERRORS
from hotplug.health.program_counts import ProgramCounts
from hotplug.host.engine import Engine
from hotplug.host.state import status


def health(engine: Engine, request: Request) -> dict[str, Any]:
    """Return the process's problems, and what a command needs to compare it with the others."""
    found = checks.check(engine, request.get("max_errors", float, MAX_ERRORS))
    plugins = (fields for fields, _ in status.states_of(engine.state))
    return {
        "problems": found.as_json()["problems"],
        "plugins": {each["name"]: [each["state"], each["sha256"]] for each in plugins},
        "is_loading": bool(engine.runtime.queue.running),
    }


def metrics(engine: Engine, request: Request) -> dict[str, Any]:
    shared, own = engine.service(ProgramCounts).share()
    return health(engine, request) | {
        "shared": series.to_rows(shared),
        "own": series.to_rows(own),
        "held": list(engine.runtime.collector.holders.warnings()),
    }
