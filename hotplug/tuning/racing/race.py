"""The race for one workload: check, warm up, interleaved rounds, and the verdict.

Candidates are compared round by round, so a machine whose speed drifts favours none of them.
"""

from __future__ import annotations

import math
import operator
import random
import statistics
import time
from collections.abc import Callable, Mapping, Sequence

from hotplug.tuning.racing.runner import Failed
from hotplug.tuning.racing.trials import MAX_TIMED, Run, Trials
from hotplug.tuning.recorder import Measurement
from hotplug.tuning.winners.candidates import Contender

_BATCH_SECONDS = 0.001
"""Quick calls are timed in batches of about this long."""
_MIN_ROUNDS = 5
_MAX_ROUNDS = 21
_ROUNDS_TIMEOUT = 3.0
"""After this many seconds of rounds, a close race ends once it has had `_MIN_ROUNDS`."""
_DROP_FACTORS = {1: 2.5, 2: 2.0, 3: 1.5, 4: 1.25}
"""After each early round, drop a lane whose best time is this many times the leader's."""
_WITHIN_REACH = 1.1
_STANDARD_ERRORS = 3
_ERROR_OF_MEDIAN = 1.858
"""The standard error of a median is this, times the spread, over the root of the rounds."""


class Lane:
    """One candidate in one race."""

    def __init__(self, candidate: Contender, run: Run) -> None:
        self.candidate, self.run = candidate, run
        self.best = math.inf
        """Its least time so far, in a round or in warming up."""
        self.times: list[float] = []

    @property
    def seconds(self) -> float:
        return statistics.median(self.times)

    @property
    def measurement(self) -> Measurement:
        return Measurement(*_middle_and_spread(self.times), len(self.times))

    def batch(self, samples: int) -> int:
        """How many passes over the samples make up one measurement."""
        return max(1, int(_BATCH_SECONDS / max(self.best * samples, 1e-8)))

    def beats(self, other: Lane, tolerance: float) -> bool:
        """Whether it is faster by more than the tolerance, and by more than the noise."""
        leads = [math.log(b / a) for a, b in zip(self.times, other.times, strict=False)]
        lead, spread = _middle_and_spread(leads)
        noise = _STANDARD_ERRORS * _ERROR_OF_MEDIAN * spread / math.sqrt(len(leads))
        return lead > max(noise, math.log1p(tolerance))


def _middle_and_spread(values: list[float]) -> tuple[float, float]:
    middle = statistics.median(values)
    return middle, statistics.median(abs(each - middle) for each in values)


def _leader(lanes: list[Lane]) -> Lane:
    """The quickest lane. Each time is divided by its round's median, which cancels drift."""
    usual = [statistics.median(each) for each in zip(*(x.times for x in lanes), strict=False)]
    return min(lanes, key=lambda lane: statistics.median(map(operator.truediv, lane.times, usual)))


class Race:
    """Finds the fastest of the candidates that answer correctly, for one workload."""

    def __init__(
        self,
        trials: Trials,
        tolerance: float,
        drop: Callable[[Contender, Failed], None],
        is_barred: Callable[[Contender], bool],
    ) -> None:
        self.lanes: list[Lane] = []
        """The lanes that have not failed, the reference first. Slow ones stay in this list."""
        self._trials, self._tolerance = trials, tolerance
        self._drop, self._is_barred = drop, is_barred

    def run(self, lanes: Sequence[Lane], incumbent: Contender) -> Lane:
        """Find the winner. The reference comes first; if that fails, this raises `Failed`."""
        reference = lanes[0]
        reference.best = self._trials.learn(reference.run)
        self.lanes = list(lanes)
        for lane in lanes[1:]:
            if self._is_barred(lane.candidate):
                self.lanes.remove(lane)
            else:
                self._survives(lane, self._check)
        while True:  # This repeats only when a lane has failed.
            finalists = self._run_rounds(self.lanes, _DROP_FACTORS)
            if finalists and (recalled := self._recalled(_leader(finalists))):
                finalists = self._run_rounds(finalists + recalled, {})
            if finalists:
                winner = self._verdict(finalists, incumbent)
                if winner is reference or self._survives(winner, self._check_again):
                    return winner

    def _run_rounds(self, lanes: list[Lane], drop_factors: Mapping[int, float]) -> list[Lane]:
        """Run rounds, and return the lanes that are level with the leader."""
        running = list(lanes)
        for lane in running:
            lane.times = []
        deadline, order = time.monotonic() + _ROUNDS_TIMEOUT, random.Random(0)
        for rounds in range(1, _MAX_ROUNDS + 1):
            self._trials.begin_round()
            # In a fixed order, the same lane would always find the caches cold.
            order.shuffle(running)
            running = [lane for lane in running if self._survives(lane, self._time)]
            if not running:
                break
            leader = _leader(running)
            if rounds in drop_factors:
                limit = leader.seconds * max(drop_factors[rounds], 1 + self._tolerance)
                running = [lane for lane in running if lane.best <= limit]
            elif rounds >= _MIN_ROUNDS:
                running = [lane for lane in running if not leader.beats(lane, self._tolerance)]
                if len(running) == 1 or time.monotonic() > deadline:
                    break
        return running

    def _recalled(self, leader: Lane) -> list[Lane]:
        """The lanes that were dropped early, but are close now that the leader has slowed."""
        limit = leader.seconds * (_WITHIN_REACH + self._tolerance)
        return [x for x in self.lanes if len(x.times) < _MIN_ROUNDS and x.best <= limit]

    def _verdict(self, finalists: list[Lane], incumbent: Contender) -> Lane:
        """Prefer the past winner if it is a finalist. If it failed, prefer the reference."""
        holder = next((x for x in self.lanes if x.candidate is incumbent), self.lanes[0])
        return holder if holder in finalists else _leader(finalists)

    def _survives(self, lane: Lane, step: Callable[[Lane], None]) -> bool:
        try:
            step(lane)
        except Failed as failure:
            if lane is self.lanes[0]:
                raise
            self._drop(lane.candidate, failure)
            self.lanes.remove(lane)
            return False
        return True

    def _check(self, lane: Lane) -> None:
        lane.best = self._trials.check(lane.run)

    def _check_again(self, lane: Lane) -> None:
        """Check the winner again: one that keeps state, as in a buffer, is right only at first."""
        self._trials.check(lane.run, MAX_TIMED)

    def _time(self, lane: Lane) -> None:
        """Time one batch. If a cold call made it too short, time a longer one in its place."""
        passes = 0
        while lane.batch(self._trials.timed) > 2 * passes:
            passes = lane.batch(self._trials.timed)
            seconds = max(self._trials.time(lane.run, passes), 1e-9)
            lane.best = min(lane.best, seconds)
        lane.times.append(seconds)
