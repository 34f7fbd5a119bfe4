"""The health of a whole program, as a command puts it together from its processes' answers."""

from __future__ import annotations

import time
from collections.abc import Iterator

from hotplug.base.errors import UsageError
from hotplug.base.text import some
from hotplug.control.client import ACCEPT_TIMEOUT, Exchange, Program, ask
from hotplug.health.model import Health, HealthProblem

_SETTLE_TIMEOUT = 2.0
"""Each process loads a save for itself, so they may disagree for this long."""
_ASK_EVERY = 0.1


def check(program: Program, max_errors: float, ready: bool) -> Health:
    exchange = ask_settled(program, "health", max_errors, 0 if ready else _SETTLE_TIMEOUT)
    health = of_answers(exchange)
    return health.readiness() if ready else health


def ask_settled(program: Program, op: str, max_errors: float, timeout: float) -> Exchange:
    """Ask every process, and ask again while they disagree, for up to `timeout` seconds."""
    deadline = time.monotonic() + timeout
    while True:
        exchange = ask(program, op, {"max_errors": max_errors}, silence=ACCEPT_TIMEOUT)
        if not any(_disagreements(exchange)) or time.monotonic() >= deadline:
            return exchange
        time.sleep(_ASK_EVERY)


def of_answers(exchange: Exchange) -> Health:
    found = [
        HealthProblem(each["kind"], each["plugin"], worker.pid, each["message"])
        for worker, answer in exchange.results.items()
        for each in answer["problems"]
    ]
    for worker, error in exchange.faults.items():
        is_old = isinstance(error, UsageError)
        why = "it runs an earlier hotplug, which has no health check" if is_old else str(error)
        found.append(HealthProblem("unanswered", None, worker.pid, why))
    if not exchange.results:
        found += not_running(f"no process of {exchange.program.name} answers").problems
    return Health([*found, *_disagreements(exchange)])


def not_running(why: str) -> Health:
    return Health([HealthProblem("not-running", None, None, why)])


def _disagreements(exchange: Exchange) -> Iterator[HealthProblem]:
    """Compare the processes, except those in the middle of a load, which may be a slow one."""
    settled = {w.pid: a["plugins"] for w, a in exchange.results.items() if not a["is_loading"]}
    for name in sorted({name for plugins in settled.values() for name in plugins}):
        pids: dict[str, list[int]] = {}
        for pid, plugins in settled.items():
            state, sha256 = plugins.get(name, ("absent", ""))
            pids.setdefault(f"{state} {sha256[:8]}".strip(), []).append(pid)
        if len(pids) > 1:
            sides = "; ".join(f"{side} in pid {some(each)}" for side, each in pids.items())
            advice = f"`hotplug status {name}` says how to settle it"
            yield HealthProblem(
                "disagreement", name, None, f"the workers disagree: {sides}; {advice}"
            )
