"""The race for one workload: check, warm up, interleaved rounds, and the verdict.

Candidates are compared round by round, so a machine whose speed drifts favours none of them.
"""

from __future__ import annotations

import math
import operator
import random
import statistics
import time
from collections.abc import Callable, Sequence

from hotplug.tuning.candidates import Candidate
from hotplug.tuning.recorder import Measurement
from hotplug.tuning.runner import Failed
from hotplug.tuning.trials import Run, Trials

_BATCH_SECONDS = 0.001
"""Quick calls are timed in batches of about this long."""
_LEAST_ROUNDS = 5
_MOST_ROUNDS = 21
_PATIENCE = 3.0
"""After this many seconds of rounds, a close race ends as soon as it has had the least."""
_HOPELESS = {1: 2.5, 2: 2.0, 3: 1.5, 4: 1.25}
"""After so many rounds, one whose best time is this many times the leader's is dropped."""
_STANDARD_ERRORS = 3
_ERROR_OF_MEDIAN = 1.858
"""The standard error of a median is this, times the spread, over the root of the rounds."""


class Lane:
    """One candidate in one race."""

    def __init__(self, candidate: Candidate, run: Run) -> None:
        self.candidate, self.run = candidate, run
        self.warm_up = math.inf
        self.times: list[float] = []

    @property
    def seconds(self) -> float:
        return statistics.median(self.times)

    @property
    def measurement(self) -> Measurement:
        return Measurement(*_middle_and_spread(self.times), len(self.times))

    @property
    def best(self) -> float:
        return min([self.warm_up, *self.times])

    @property
    def batch(self) -> int:
        return max(1, int(_BATCH_SECONDS / max(self.best, 1e-8)))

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
    """The quickest, by its times as shares of each round's usual time."""
    usual = [statistics.median(each) for each in zip(*(x.times for x in lanes), strict=False)]
    return min(lanes, key=lambda lane: statistics.median(map(operator.truediv, lane.times, usual)))


class Race:
    def __init__(
        self,
        trials: Trials,
        tolerance: float,
        drop: Callable[[Candidate, Failed], None],
        is_barred: Callable[[Candidate], bool],
    ) -> None:
        self.lanes: list[Lane] = []
        """Those that have not failed, the reference first. It includes the slow ones."""
        self._trials, self._tolerance = trials, tolerance
        self._drop, self._is_barred = drop, is_barred
        self._running: list[Lane] = []

    def run(self, lanes: Sequence[Lane], incumbent: Candidate) -> Lane:
        """Find the winner. The reference comes first; if that fails, this raises `Failed`."""
        reference = lanes[0]
        reference.warm_up = self._trials.learn(reference.run)
        self.lanes = [reference, *filter(self._qualifies, lanes[1:])]
        self._running = list(self.lanes)
        deadline, order = time.monotonic() + _PATIENCE, random.Random(0)
        for turn in range(_MOST_ROUNDS):
            # A fixed order would always leave the same one with its neighbour's cold caches.
            for lane in order.sample(self._running, len(self._running)):
                self._time(lane, turn)
            if not self._running:  # all the quick ones have failed
                return self.run([Lane(lane.candidate, lane.run) for lane in self.lanes], incumbent)
            self._drop_slow(turn + 1)
            is_over = len(self._running) == 1 or time.monotonic() > deadline
            if turn + 1 >= _LEAST_ROUNDS and is_over:
                break
        return self._verdict(incumbent)

    def _qualifies(self, lane: Lane) -> bool:
        if self._is_barred(lane.candidate):
            return False
        try:
            lane.warm_up = self._trials.check(lane.run)
        except Failed as failure:
            self._drop(lane.candidate, failure)
            return False
        return True

    def _time(self, lane: Lane, turn: int) -> None:
        try:
            if not lane.times and lane.batch > 1:
                # One cold call says little about how many fit in a batch.
                lane.warm_up = self._trials.time(lane.run, lane.batch, turn)
            lane.times.append(max(self._trials.time(lane.run, lane.batch, turn), 1e-9))
        except Failed as failure:
            if lane is self.lanes[0]:
                raise
            self._drop(lane.candidate, failure)
            self.lanes.remove(lane)
            self._running.remove(lane)

    def _drop_slow(self, rounds: int) -> None:
        leader = _leader(self._running)
        if rounds in _HOPELESS:
            limit = leader.seconds * max(_HOPELESS[rounds], 1 + self._tolerance)
            self._running = [x for x in self._running if x is leader or x.best <= limit]
        else:
            self._running = [x for x in self._running if not leader.beats(x, self._tolerance)]

    def _verdict(self, incumbent: Candidate) -> Lane:
        """All that are still running are level with the leader, so an incumbent among them stays.

        If the incumbent has failed, the reference takes that place.
        """
        holder = next((x for x in self.lanes if x.candidate is incumbent), self.lanes[0])
        return holder if holder in self._running else _leader(self._running)
