"""Where a hook point with `workload=` learns which strategy to run.

Each commit asks its registry's planner for a plan, which is therefore a function of that commit's
implementations.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from hotplug.base import log, reports
from hotplug.hooks.model.impls import Impl
from hotplug.hooks.model.spec import Spec

Run = Callable[..., Any]
"""Takes the hook point's arguments by position."""

_MOST_REMEMBERED = 4096


class Plan(NamedTuple):
    winners: Mapping[object, Run]
    """By the stored form of a workload."""
    stored_form: Callable[[object], object] = repr
    watch: Run | None = None
    """Is shown the arguments of every call, while inputs are being captured."""


Planner = Callable[[Spec, Sequence[Impl]], Plan]


class Routes:
    """The slow half of one commit's routing. Runs on callers' threads, with no lock."""

    def __init__(self, hook: str, chosen: Plan, reference: Run) -> None:
        self.known: dict[object, Run] = {}
        """By workload, as the program's function returns it."""
        self._hook, self._plan, self._reference = hook, chosen, reference
        self._warned = False

    def find(self, workload: object) -> Run:
        winner = self._plan.winners.get(self._plan.stored_form(workload))
        if len(self.known) < _MOST_REMEMBERED * (2 if winner else 1):
            self.known[workload] = winner or self._reference
        return winner or self._reference

    def unclassed(self, error: Exception) -> Run:
        if not self._warned:
            self._warned = True
            headline = f"{self._hook}: workload= failed, so the reference answers such calls"
            log.warning(reports.render(headline, reports.from_error(error)))
        return self._reference
