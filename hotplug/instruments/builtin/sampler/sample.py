"""What the sampler reads at one moment, and what it remembers of each thread."""

from __future__ import annotations

import heapq
import threading
import time
from collections.abc import Collection, Iterator
from itertools import chain, repeat, starmap, takewhile
from operator import and_, attrgetter
from typing import NamedTuple

from hotplug.concurrency import threads
from hotplug.concurrency.thread_activity import cpu_clock, cpu_time
from hotplug.instruments.profile.model import ROOT, Track
from hotplug.instruments.stack.snapshot import MAX_STACKS_AT_ONCE, Position, Snapshot
from hotplug.instruments.stack.stop_the_world import Step, call

_RESTING_AFTER = 20
"""The stack of a thread that has not moved in this many samples is not read until it does."""
_MAX_IN_TURN = MAX_STACKS_AT_ONCE // 2
_MAX_BUSIEST = MAX_STACKS_AT_ONCE // 8
"""A sample reads this many stacks in turn, and this many of the busiest threads every time.

The rest of its limit is for threads that it finds at a new position.
"""


class ThreadState:
    """What the sampler remembers of one thread."""

    def __init__(self, ident: int, name: str, native_id: int | None, age: float) -> None:
        self.ident, self.native_id = ident, native_id
        self.name, self.is_skipped = name, threads.runs_no_plugins(name)
        self.is_ours = False
        """Whether hotplug started it, judged by the bottom of its stack."""
        self.has_ended = False
        self.clock = cpu_time(self.native_id)
        self.track: Track | None = None
        self.position: Position = (ident, 0, 0)
        self.stack = self.last_running = ROOT
        self.read_in = -1
        """The number of the sample that last read its stack, or -1 if none has."""
        self.is_stale = True
        """Whether it may have moved since its stack was read."""
        self.is_waiting = self.is_purposeful = self.is_idle_loop = False
        self.loop_idle_seconds = 0.0
        """Elapsed time for which it has been an event loop with nothing to run."""
        self.uncharged_cpu = min(self.clock or 0.0, age)
        """CPU time that no stack has been charged with yet."""
        self.unread_seconds = 0.0
        """Elapsed time for which it has waited to have its stack read for the first time."""
        self.used: float | None = None
        """CPU time between the last two readings of its clock."""
        self.seen = self.woke = self.still = 0
        """Counts of samples: all of them, those after it had run, and those since it last did."""

    def rename(self, name: str) -> None:
        if name != self.name:
            self.name, self.is_skipped = name, threads.runs_no_plugins(name)

    def read_clock(self) -> None:
        before, self.clock = self.clock, cpu_time(self.native_id)
        self.used = None if before is None or self.clock is None else self.clock - before
        self.has_ended = before is not None and self.clock is None
        self.woke += self.seen > 0 and bool(self.used)

    def count_sample(self, position: Position) -> None:
        """Note whether it has moved. One that ran may be in the same place under other callers."""
        has_moved = self.used != 0 or position != self.position
        self.woke += self.read_in >= 0 and position != self.position and not self.used
        self.seen += 1
        self.still = 0 if has_moved else self.still + 1
        # Its clock is read after its stack, so it may also have moved on since the last sample.
        self.is_stale |= self.still <= 1


class ReadingPlan(NamedTuple):
    """Which stacks the next sample reads."""

    wanted: list[int]
    """The ids of the threads whose stacks are read in any case."""
    unmoved: set[Position]
    """The stack of any other thread is read only if it is at none of these positions."""


def plan_reading(known: Collection[ThreadState]) -> ReadingPlan:
    """Read every thread that is not at rest. If there are too many, they take turns."""
    due = [t for t in known if not t.is_skipped and (t.is_stale or t.still <= _RESTING_AFTER)]
    if len(due) > _MAX_IN_TURN:
        due = heapq.nsmallest(_MAX_IN_TURN, due, key=lambda t: (not t.is_stale, t.read_in))
    busiest = heapq.nlargest(_MAX_BUSIEST, (t for t in known if t.used), key=attrgetter("used"))
    wanted = {t.ident for t in (*due, *busiest) if not t.is_skipped}
    return ReadingPlan(list(wanted), {t.position for t in known})


class Sample:
    """The stacks, the time, the threads' names and some CPU clocks. False until it is taken."""

    def __init__(self, clocked: list[ThreadState]) -> None:
        self.snapshot = Snapshot()
        self.listed: dict[int, threading.Thread] = {}
        self._clocked = clocked
        self._readings: list[float] = []

    def steps(self, plan: ReadingPlan) -> list[Step]:
        clocks = map(time.clock_gettime, [cpu_clock(t.native_id) or 0 for t in self._clocked])
        readings = map(self._readings.append, chain(call(time.perf_counter), clocks))
        names = map(self.listed.update, threads.listings())
        room = MAX_STACKS_AT_ONCE - len(plan.wanted)
        return [*self.snapshot.steps(plan.wanted, plan.unmoved, room), names, readings]

    def __bool__(self) -> bool:
        return bool(self._readings)

    @property
    def time(self) -> float:
        return self._readings[0]

    @property
    def clocks(self) -> dict[ThreadState, float]:
        return dict(zip(self._clocked, self._readings[1:], strict=False))


def while_quiet(sleepers: list[ThreadState], samples: list[Sample], count: int) -> Iterator[bool]:
    """Tell before each sample whether no sleeper has woken, and there are still `count` threads.

    The iterator runs no bytecode. It raises `OSError` once a sleeper has ended.
    """
    clocks, then = [cpu_clock(t.native_id) for t in sleepers], [t.clock for t in sleepers]
    readings = map(list, starmap(map, repeat((time.clock_gettime, clocks))))
    are_asleep = map(then.__eq__, readings)
    are_as_many = map(count.__eq__, map(len, [sample.snapshot.positions for sample in samples]))
    return chain([True], takewhile(bool, map(and_, are_asleep, are_as_many)))
