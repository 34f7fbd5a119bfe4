"""Gets the sampler the GIL at moments of its own choosing.

A thread that wants the GIL waits one switch interval before it asks for it. With the default 5 ms
it nearly always gets it earlier, when the program happens to release it, so every sample would
land on a system call or in numpy. With 10 µs it gets it where the program really is.

Such an interval costs nothing while one thread is busy, as nobody else is asking. Several busy
threads would pass the GIL round all the time, so then it is 100 µs, and holds only just before each
sample. They also keep the sampler waiting its turn, which lowers the rate.

At that interval the sampler would lose the GIL again within a few lines of Python, and miss the end
of a long C call. So the wait for a sample's moment is a step of the snapshot itself.

Python code that runs a hundred times a second finds the processor's caches cold each time. So while
only one thread is awake, several snapshots are taken in a row with no bytecode between them, and
are then read together.
"""

from __future__ import annotations

import contextlib
import os
import random
import struct
import sys
import time

from hotplug.concurrency import locks, switch_interval
from hotplug.instruments.stack.stop_the_world import Step, call

_PROMPT = 10e-6
_SHARED = 100e-6
_RELAXED = 2e-3
_REMEMBERED = 5
"""Samples for which contention counts. Between two, one thread may well have kept the GIL."""
_MAX_IN_A_ROW = 16
_LATE = 300e-6
_LONGEST_WAIT = 0.2
"""Of the snapshots in a row. The rest before that is the attachment's, which can be ended."""
_PR_SET_TIMERSLACK = 29
_SCHED_SETATTR = {"x86_64": 314, "aarch64": 274}
_SCHED_ATTR = struct.Struct("IIQiIQQQ")
_SLICE_NS = 100_000
"""Linux 6.12 and later let a thread with a shorter slice go first. Earlier ones ignore it."""


class Pacer:
    """Made and used on the sampling thread."""

    def __init__(self, rate: float) -> None:
        self._period = 1 / rate
        self._random = random.Random()  # the program's own sequence is not ours to advance
        self._contended = 0
        self._in_a_row = 1
        """The most samples to take together. It doubles for as long as rows are not cut short."""
        self._moment = time.perf_counter()
        self._later: list[float] = []
        """The moments of a row, after its first."""
        self._held = locks.native_lock()
        self._held.acquire()
        _wake_promptly()

    def pause(self) -> float:
        """Choose the next moment, and return how long to rest before `until_samples`.

        The moments vary, so as not to keep step with a loop in the program.
        """
        now, step = time.perf_counter(), self._step()
        self._moment = max(self._moment + step, now + step / 4)
        return max(self._moment - now - (0 if self._contended else _LONGEST_WAIT), 0)

    def until_samples(self, within: float) -> list[Step]:
        """The wait for the chosen moment, and for some later ones in the next `within` seconds."""
        self._later = []
        if self._contended:
            switch_interval.lower(self, _SHARED)
            return [self.sleep(self._random.uniform(0, _LATE))]
        switch_interval.lower(self, _PROMPT)
        moment, waits = self._moment, [self._until(self._moment, least=0)]
        end = time.perf_counter() + min(within, _LONGEST_WAIT) - 1.5 * self._period
        while within > 0 and len(waits) < self._in_a_row and moment < end:
            moment += (step := self._step())
            self._later.append(moment)
            waits.append(self._until(moment, least=step / 4))
        return waits

    def _step(self) -> float:
        return self._period * self._random.uniform(0.5, 1.5)

    def _until(self, moment: float, least: float) -> Step:
        left = map(moment.__sub__, call(time.perf_counter))
        return map(self._held.acquire, [True], map(max, left, [least]))

    def sleep(self, seconds: float) -> Step:
        return call(self._held.acquire, True, seconds)

    def lateness(self, now: float) -> float:
        """Seconds since the chosen moment, if that is more than waking takes."""
        late = now - self._moment
        return late if late > _LATE else 0.0

    def after_snapshot(self) -> None:
        """Let this thread finish its work without passing the GIL back and forth."""
        switch_interval.lower(self, _RELAXED)

    def after_samples(self, count: int, contended: bool) -> None:
        """`count` is how many were taken, which is fewer than planned if a row was cut short."""
        if count > 1:
            self._moment = self._later[count - 2]
        self._contended = _REMEMBERED if contended else max(self._contended - 1, 0)
        self._in_a_row = min(2 * count, _MAX_IN_A_ROW)

    def close(self) -> None:
        switch_interval.restore(self)


def _wake_promptly() -> None:
    """Ask Linux to run this thread when its timer is due. Neither request needs privileges.

    Otherwise a timer may run 50 µs late, and a thread on the same CPU may first use up its slice of
    some milliseconds. A shorter burst of work would be over before each sample.
    """
    if sys.platform != "linux":
        return
    with contextlib.suppress(ImportError, OSError, AttributeError):
        import ctypes

        libc, word = ctypes.CDLL(None), ctypes.c_ulong
        libc.prctl(_PR_SET_TIMERSLACK, word(1000), word(0), word(0), word(0))
        call = _SCHED_SETATTR.get(os.uname().machine) if sys.maxsize > 2**32 else None
        if call and os.sched_getscheduler(0) == os.SCHED_OTHER:
            nice = os.getpriority(os.PRIO_PROCESS, 0)
            wanted = _SCHED_ATTR.pack(_SCHED_ATTR.size, os.SCHED_OTHER, 0, nice, 0, _SLICE_NS, 0, 0)
            libc.syscall(word(call), word(0), wanted, word(0))
