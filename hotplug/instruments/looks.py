"""What the sampler reads at one moment, and what it remembers of each thread."""

from __future__ import annotations

import threading
import time
from itertools import chain

from hotplug.base import threads
from hotplug.instruments.idling import cpu_clock, cpu_time
from hotplug.instruments.levels import Position, Snapshot
from hotplug.instruments.profiles import ROOT, Track
from hotplug.instruments.standstill import Step, call


class Followed:
    """What the sampler remembers of one thread."""

    def __init__(self, ident: int, name: str, native_id: int | None, age: float) -> None:
        self.name, self.native_id = name, native_id
        self.is_ours = False
        """The bottom of its stack decides, since gevent hides the names."""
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
        self.woke += self.seen > 1 and bool(self.used)
        if self.used != 0:
            self.still = 0  # it may be back at the same position, under other callers

    @property
    def is_skipped(self) -> bool:
        return threads.runs_no_plugins(self.name)


class Look:
    """The stacks, the time, the threads' names and some CPU clocks. False until it is taken."""

    def __init__(self, watched: list[Followed]) -> None:
        self.snapshot = Snapshot()
        self.listed: dict[int, threading.Thread] = {}
        self._watched = watched
        self._readings: list[float] = []

    def steps(self, resting: set[Position]) -> list[Step]:
        clocks = (call(time.clock_gettime, cpu_clock(t.native_id)) for t in self._watched)
        readings = map(self._readings.append, chain(call(time.perf_counter), *clocks))
        return [*self.snapshot.steps(resting), call(self.listed.update, listed_threads()), readings]

    def __bool__(self) -> bool:
        return bool(self._readings)

    @property
    def time(self) -> float:
        return self._readings[0]

    @property
    def clocks(self) -> dict[Followed, float]:
        return dict(zip(self._watched, self._readings[1:], strict=False))


def listed_threads() -> dict[int, threading.Thread]:
    """Not `threading.enumerate`, whose lock a thread that we have interrupted may hold."""
    active: dict[int, threading.Thread] = vars(threading)["_active"]
    return active
