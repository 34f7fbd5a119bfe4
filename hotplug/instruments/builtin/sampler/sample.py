"""What the sampler reads at one moment, and what it remembers of each thread."""

from __future__ import annotations

import threading
import time
from collections.abc import Iterator, Set
from itertools import chain, repeat, starmap, takewhile
from operator import and_

from hotplug.concurrency import threads
from hotplug.instruments.profile.model import ROOT, Track
from hotplug.instruments.stack.idle import cpu_clock, cpu_time
from hotplug.instruments.stack.snapshot import Position, Snapshot
from hotplug.instruments.stack.stop_the_world import Step, call


class ThreadState:
    """What the sampler remembers of one thread."""

    def __init__(self, ident: int, name: str, native_id: int | None, age: float) -> None:
        self.name, self.native_id = name, native_id
        self.is_ours = False
        """Whether hotplug started it, by the bottom of its stack."""
        self.has_ended = False
        self.clock = cpu_time(self.native_id)
        self.track: Track | None = None
        self.position: Position = (ident, 0, 0)
        self.stack = self.last_running = ROOT
        self.is_waiting = self.is_purposeful = False
        self.owed = min(self.clock or 0.0, age)
        """CPU time that no stack has been charged with yet."""
        self.used: float | None = None
        """CPU time between the last two readings of its clock."""
        self.seen = self.woke = self.still = 0

    def read_clock(self) -> None:
        before, self.clock = self.clock, cpu_time(self.native_id)
        self.used = None if before is None or self.clock is None else self.clock - before
        self.has_ended = before is not None and self.clock is None
        self.woke += self.seen > 0 and bool(self.used)

    def needs_walk(self, position: Position) -> bool:
        """Count a sample. One that ran may be at the same position, but under other callers."""
        has_moved = self.used != 0 or position != self.position
        self.woke += self.seen > 0 and position != self.position and not self.used
        self.seen += 1
        self.still = 0 if has_moved else self.still + 1
        return has_moved or self.still == 1  # if it woke from rest, that sample did not walk it

    @property
    def is_skipped(self) -> bool:
        return threads.runs_no_plugins(self.name)


class Sample:
    """The stacks, the time, the threads' names and some CPU clocks. False until it is taken."""

    def __init__(self, watched: list[ThreadState]) -> None:
        self.snapshot = Snapshot()
        self.listed: dict[int, threading.Thread] = {}
        self._watched = watched
        self._readings: list[float] = []

    def steps(self, resting: Set[Position]) -> list[Step]:
        clocks = (call(time.clock_gettime, cpu_clock(t.native_id)) for t in self._watched)
        readings = map(self._readings.append, chain(call(time.perf_counter), *clocks))
        names = map(self.listed.update, threads.listings())
        return [*self.snapshot.steps(resting), names, readings]

    def __bool__(self) -> bool:
        return bool(self._readings)

    @property
    def time(self) -> float:
        return self._readings[0]

    @property
    def clocks(self) -> dict[ThreadState, float]:
        return dict(zip(self._watched, self._readings[1:], strict=False))


def while_quiet(sleepers: list[ThreadState], samples: list[Sample], count: int) -> Iterator[bool]:
    """Before each look: whether no sleeper has woken, and there are still `count` threads.

    It runs no bytecode. It raises `OSError` once a sleeper has ended.
    """
    clocks, then = [cpu_clock(t.native_id) for t in sleepers], [t.clock for t in sleepers]
    readings = map(list, starmap(map, repeat((time.clock_gettime, clocks))))
    are_asleep = map(then.__eq__, readings)
    are_as_many = map(count.__eq__, map(len, [sample.snapshot.positions for sample in samples]))
    return chain([True], takewhile(bool, map(and_, are_asleep, are_as_many)))
