"""What `host.health()` returns. The attributes are the fields of `hotplug health --json`."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, Literal, NamedTuple

from hotplug.base.errors import UsageError

MAX_ERRORS = 0.1
Kind = Literal[
    "failed",
    "stale",
    "waiting",
    "required",
    "dead-job",
    "stuck",
    "errors",
    "host",
    "disagreement",
    "unanswered",
    "not-running",
]
_NOT_SERVING = ("required", "not-running")


class HealthProblem(NamedTuple):
    """One thing that is wrong. `pid` is `None` if it is not about one process."""

    kind: Kind
    plugin: str | None
    pid: int | None
    message: str
    machine: str | None = None
    """It is set only by a command with `--on`."""

    def as_json(self) -> dict[str, Any]:
        return {name: it for name, it in self._asdict().items() if it or name != "machine"}

    @property
    def is_not_serving(self) -> bool:
        is_silent_machine = self.kind == "unanswered" and self.pid is None and bool(self.machine)
        return self.kind in _NOT_SERVING or is_silent_machine


class Health:
    """The result of a health check. It is true if nothing is wrong."""

    def __init__(self, problems: Iterable[HealthProblem]) -> None:
        self.problems = list(problems)
        self.ok = not self.problems

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        return f"Health(ok={self.ok}, problems={self.problems})"

    def readiness(self) -> Health:
        """Keep only the problems which mean that the program is not serving what it needs."""
        return Health(each for each in self.problems if each.is_not_serving)

    def as_json(self) -> dict[str, Any]:
        return {"ok": self.ok, "problems": [each.as_json() for each in self.problems]}


def error_share(value: float | str) -> float:
    """Check the share of calls that may raise, which is given as `0.1` or as `"10%"`."""
    text = str(value).strip()
    try:
        share = float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    except ValueError:
        share = -1
    if not 0 <= share <= 1:
        raise UsageError(
            f"the share of errors must be from 0 to 1, as in 0.1 or 10%, not {value!r}"
        )
    return share
