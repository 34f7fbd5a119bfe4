"""Tells a hook point with `workload=` which strategy to run.

Each commit asks the planner for a new plan, so a plan never names an implementation that its
commit does not have.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from hotplug.base import log, reports
from hotplug.hooks.model.provider import Impl
from hotplug.hooks.model.spec import Spec

Run = Callable[..., Any]
"""A function that takes the hook point's arguments by position."""

_MAX_REMEMBERED = 4096


class Plan(NamedTuple):
    """Which strategy answers for which workload, in one commit."""

    winners: Mapping[object, Run]
    """The keys are workloads as `stored_form` gives them."""
    stored_form: Callable[[object], object] = repr
    watch: Run | None = None
    """While inputs are being captured, this is given the arguments of every call."""


Planner = Callable[[Spec, Sequence[Impl]], Plan]


class Routes:
    """Finds the strategy for a workload that a call sees for the first time, and remembers it.

    Generated code looks in `known` first. All of this runs on callers' threads, with no lock.
    """

    def __init__(self, hook: str, chosen: Plan, reference: Run) -> None:
        self.known: dict[object, Run] = {}
        """The keys are workloads as the program's own function returns them."""
        self._hook, self._plan, self._reference = hook, chosen, reference
        self._warned = False

    def find(self, workload: object) -> Run:
        winner = self._plan.winners.get(self._plan.stored_form(workload))
        if len(self.known) < _MAX_REMEMBERED * (2 if winner else 1):
            self.known[workload] = winner or self._reference
        return winner or self._reference

    def on_workload_error(self, error: Exception) -> Run:
        if not self._warned:
            self._warned = True
            headline = f"{self._hook}: workload= failed, so the reference answers such calls"
            log.warning(reports.render(headline, reports.from_error(error)))
        return self._reference
