"""The health of a whole program, as a command puts it together from its processes' answers."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator

from hotplug.base.errors import UsageError
from hotplug.control import identity
from hotplug.control.answers import Answers
from hotplug.control.client import ACCEPT_TIMEOUT, Exchange, Program, ask
from hotplug.health.model import Health, HealthProblem

_SETTLE_TIMEOUT = 2.0
"""Each process loads a save for itself, so they may disagree for this long."""
_ASK_EVERY = 0.1
Gather = Callable[[Callable[[Program], Answers]], Answers]
"""It does some work with the program on each machine, and puts the answers together."""


def check_all(gather: Gather, max_errors: float, ready: bool) -> Health:
    timeout = 0 if ready else _SETTLE_TIMEOUT
    health = of_answers(gather(lambda program: ask_settled(program, "health", max_errors, timeout)))
    return health.readiness() if ready else health


def ask_settled(program: Program, op: str, max_errors: float, timeout: float) -> Exchange:
    """Ask every process, and ask again while they disagree, for up to `timeout` seconds."""
    deadline = time.monotonic() + timeout
    while True:
        exchange = ask(program, op, {"max_errors": max_errors}, silence=ACCEPT_TIMEOUT)
        exchange.keep_readable(lambda answer: [(a, b) for a, b in answer["plugins"].values()])
        if not any(_disagreements(exchange)) or time.monotonic() >= deadline:
            return exchange
        time.sleep(_ASK_EVERY)


def of_answers(exchange: Answers) -> Health:
    found = [
        HealthProblem(each["kind"], each.get("plugin"), worker.pid, each["message"], worker.machine)
        for worker, answer in exchange.results.items()
        for each in answer["problems"]
    ]
    for worker, error in exchange.faults.items():
        is_old = isinstance(error, UsageError) and worker.pid
        why = "it runs an earlier hotplug, which has no health check" if is_old else str(error)
        found.append(HealthProblem("unanswered", None, worker.pid or None, why, worker.machine))
    answering = {worker.machine for worker in exchange.results}
    silent = {w.machine: w.name for w in exchange.failures if w.pid and w.machine not in answering}
    for machine, name in silent.items():
        why = f"no process of {name} answers"
        found.append(HealthProblem("not-running", None, None, why, machine))
    return Health([*found, *_disagreements(exchange)])


def not_running(why: str) -> Health:
    return Health([HealthProblem("not-running", None, None, why)])


def _disagreements(exchange: Answers) -> Iterator[HealthProblem]:
    """Compare the processes, except those in the middle of a load, which may be a slow one."""
    settled = {w: a["plugins"] for w, a in exchange.results.items() if not a["is_loading"]}
    everyone = [worker.identity for worker in exchange.results]
    who = "machines" if len({worker.machine for worker in settled}) > 1 else "workers"
    for name in sorted({name for plugins in settled.values() for name in plugins}):
        having: dict[str, list[identity.Identity]] = {}
        for worker, plugins in settled.items():
            state, sha256 = plugins.get(name, ("absent", ""))
            having.setdefault(f"{state} {sha256[:8]}".strip(), []).append(worker.identity)
        if len(having) > 1:
            sides = "; ".join(
                f"{side} {identity.place(it, everyone)}" for side, it in having.items()
            )
            advice = f"`hotplug status {name}` says how to settle it"
            yield HealthProblem(
                "disagreement", name, None, f"the {who} disagree: {sides}; {advice}"
            )
