"""The meters of a trial's two sides. Their methods run inside calls, on the program's threads.

The counts that they add to a `Meter`'s take no lock. Without a GIL, one may now and then be lost.
"""

from __future__ import annotations

import itertools
import math
import sys
from collections import Counter
from collections.abc import Callable
from contextvars import ContextVar

from hotplug.base import exceptions, reports
from hotplug.base.errors import Problem
from hotplug.hooks.dispatch.pinning import current_pin
from hotplug.metrics.counts import value_of
from hotplug.metrics.meters import Meter, Reading, seconds_of
from hotplug.rollout import verdict
from hotplug.rollout.verdict import Tally, Times

QUICK = 50e-6
"""Calls that take fewer seconds than this have no bearing on a verdict."""
_MAX_WEIGHT = 251
_MAX_KINDS = 16

faults: ContextVar[list[object] | None] = ContextVar("hotplug_faults", default=None)
"""A caller that must know whether the candidate has raised puts a list here, which then grows."""


class SideMeter(Meter):
    """What one side has done for one hook."""

    def __init__(self, trial: int) -> None:
        super().__init__()
        self.calls = self.raised = self.late = 0
        self._trial = trial
        """All the meters of one trial have this number."""
        self._repeats: Counter[str] = Counter()
        self._overlaps: Counter[str] = Counter()

    def count_error(self) -> None:
        self.raised += 1
        self._count_repeat("raised")

    def count_overrun(self) -> None:
        self.late += 1
        self._count_repeat("late")

    def tally(self, late: int, overdue: int) -> Tally:
        """A call may both raise and be late, so only the more frequent kind counts."""
        errors, kind = max((self.raised, "raised"), (late, "late"))
        repeats = min(self._repeats[kind], errors)
        overlaps = min(self._overlaps[kind], errors - repeats)
        return Tally(self.calls + overdue, errors + overdue, repeats, overlaps)

    def times(self, since: Reading | None = None) -> Times:
        reading = self.read().since(since) if since else self.read()
        return {seconds_of(bucket): count for bucket, count in reading.histogram.items()}

    def _count_repeat(self, kind: str) -> None:
        if pin := current_pin():
            if not pin.mark((id(self), kind)):
                self._repeats[kind] += 1
            elif not pin.mark((self._trial, kind)):
                self._overlaps[kind] += 1


class ServingMeter(SideMeter):
    """The serving code's meter. It counts every call, but keeps the times of few quick ones."""

    def __init__(self, trial: int) -> None:
        super().__init__(trial)
        self.numbers = itertools.count()
        """It numbers the calls through the light proxies."""
        self.under_way: dict[int, float] = {}
        """By number, this has the `perf_counter` at which each of those calls began."""
        self.due = 0
        """The time of the call with this number is kept even if it is quick."""
        self._weight = 1

    def add(self, nanoseconds: int, calls: int = 1) -> None:
        self.calls += 1
        Meter.add(self, nanoseconds, calls)

    def add_time(self, number: int, seconds: float) -> None:
        """Keep a slow call's time, or that of a quick call which stands for those before it."""
        Meter.add(self, int(seconds * 1e9), 1 if seconds > QUICK else self._weight)
        if number >= self.due:
            self._weight = min(number // 16 + 1, _MAX_WEIGHT)
            self.due = number + self._weight

    def tally(self, late: int, overdue: int) -> Tally:
        running, tally = len(self.under_way), super().tally(late, overdue)
        return tally._replace(calls=tally.calls + value_of(self.numbers) - running)


class CandidateMeter(SideMeter):
    """The candidate's meter. It keeps the evidence, and calls `judge` when a verdict may be due."""

    def __init__(
        self, trial: int, on_answer: Callable[[], None], judge: Callable[[], None]
    ) -> None:
        super().__init__(trial)
        self.late_after = math.inf
        """A call that takes more seconds than this counts as an error."""
        self.slow_after = 0.001
        """A call that takes fewer seconds than this cannot lead to a rejection for speed."""
        self.warm: Reading | None = None
        """This is the reading at the end of the warm-up."""
        self._on_answer, self._judge = on_answer, judge
        self._kinds: Counter[object] = Counter()
        self._problems: dict[object, Problem] = {}

    @property
    def commonest_error(self) -> Problem | None:
        kinds = Counter(dict.copy(self._kinds)).most_common(1)
        return self._problems[kinds[0][0]] if kinds else None

    def add(self, nanoseconds: int, calls: int = 1) -> None:
        self.calls += 1
        Meter.add(self, nanoseconds, calls)
        if self.calls >= verdict.WARM_UP and self.warm is None:
            self.warm = self.read()
        if (seconds := nanoseconds / 1e9) > self.late_after:
            self.count_overrun()
        elif seconds > self.slow_after and self.calls % 2 == 0:
            self._judge()
        self._on_answer()

    def count_error(self) -> None:
        """The proxy calls this while it handles the error."""
        if (error := sys.exception()) is not None:
            self._keep_evidence(error)  # First, as another thread may judge as soon as it counts.
        super().count_error()
        if (found := faults.get()) is not None:
            found.append(self)
        self._judge()

    def count_overrun(self) -> None:
        super().count_overrun()
        self._judge()

    def _keep_evidence(self, error: BaseException) -> None:
        kind = (exceptions.type_name(error), *(line for _, line in exceptions.frames_of(error)))
        if kind not in self._problems and len(self._problems) < _MAX_KINDS:
            self._problems[kind] = reports.from_error(error)
        if kind in self._problems:
            self._kinds[kind] += 1
