"""Gets the sampler the GIL at moments of its own choosing.

A thread that wants the GIL waits one switch interval before it asks for it. With the default 5 ms
it nearly always gets it earlier, when the program happens to release it, so every sample would
land on a system call or in numpy. With 10 µs it gets it where the program really is.

Such an interval costs nothing while one thread is busy, as nobody else is asking. Several busy
threads would pass the GIL round all the time, so then it is 100 µs, and holds only just before each
sample. They also keep the sampler waiting its turn, which lowers the rate. With many threads,
`switch_interval` allows neither value, and the profile says that it is less exact.

At a short interval the sampler would lose the GIL again within a few lines of Python, and miss the
end of a long C call. So the wait for a sample's moment is a step of the snapshot itself.

Python code that runs a hundred times a second finds the processor's caches cold each time. Beside
busy threads it also waits for the GIL again. So a series of snapshots is taken with no bytecode
between them, and they are then read together. A thread that wakes or starts ends the series.
"""

from __future__ import annotations

import contextlib
import os
import random
import struct
import sys
import time
from itertools import chain

from hotplug.concurrency import locks, switch_interval
from hotplug.instruments.cpu_budget import SHARE, CpuBudget
from hotplug.instruments.stack.stop_the_world import Step, call

MAX_RATE = 2000
_PROMPT, _SHARED, _RELAXED = 10e-6, 101e-6, 2e-3
"""The switch intervals beside one busy thread, beside several, and between two samples."""
_COARSE = 500e-6
"""With a longer switch interval than this, a sample is likely to land on a system call."""
_CONTENTION_MEMORY = 5
"""For how many samples contention counts. Between two, one thread may well have kept the GIL."""
_MAX_SERIES = 16
_WAKING_TIME = 300e-6
_LONGEST_WAIT = 0.2
"""How long a series may block. The attachment does any rest before that, as it can be ended."""
_PR_SET_TIMERSLACK = 29
_SCHED_SETATTR = {"x86_64": 314, "aarch64": 274}
_SCHED_ATTR = struct.Struct("IIQiIQQQ")
_SLICE_NS = 100_000
"""Linux 6.12 and later let a thread with a shorter slice go first. Earlier ones ignore it."""


class Pacer:
    """Chooses the moments of the samples. Make it and use it on the sampling thread."""

    def __init__(self, rate: float, cpu_share: float = SHARE) -> None:
        self.coarse_samples = 0
        """How many samples were taken at a switch interval too long to be exact."""
        self._period = 1 / rate
        self._budget = CpuBudget(cpu_share)
        self._random = random.Random()  # The program's own random sequence must not advance.
        self._contended = 0
        self._is_coarse = False
        self._series_length = 1
        """How many samples to take together. It doubles for as long as no series is cut short."""
        self._moment = time.perf_counter()
        self._later: list[float] = []
        """The moments of a series, after its first."""
        self._held = locks.native_lock()
        self._held.acquire()
        _wake_promptly()

    def pause(self) -> float:
        """Choose the next moment, and return how long to rest before `until_samples`.

        The moments vary, so as not to keep step with a loop in the program. They come further
        apart than was asked if the sampler would otherwise exceed its budget.
        """
        rest, now, step = self._budget.rest_needed(), time.perf_counter(), self._step()
        self._moment = max(self._moment + step, now + rest + step / 4)
        return max(self._moment - now - _LONGEST_WAIT, rest)

    def until_samples(self, within: float) -> list[Step]:
        """Return a wait for the chosen moment, and for later ones in the next `within` seconds."""
        self._later = []
        dip = None
        if self.is_contended:
            dip = switch_interval.lower_with_dips(self, _RELAXED, _SHARED)
        self._is_coarse = (dip.short if dip else switch_interval.lower(self, _PROMPT)) > _COARSE
        moment, waits = self._moment, [self._until(self._moment, least=0)]
        end = time.perf_counter() + min(within, _LONGEST_WAIT) - 1.5 * self._period
        while within > 0 and len(waits) < self._series_length and moment < end:
            moment += (step := self._step())
            self._later.append(moment)
            waits.append(self._until(moment, least=0 if dip else step / 4))
        if dip:
            return [chain(wait, dip.down(), self._short_sleep(), dip.up()) for wait in waits]
        return waits

    @property
    def is_contended(self) -> bool:
        return self._contended > 0

    def _short_sleep(self) -> Step:
        """Let go of the GIL, which may have come at a system call, and ask for it again."""
        return self.sleep(self._random.uniform(0, _WAKING_TIME))

    def _step(self) -> float:
        return self._period * self._random.uniform(0.5, 1.5)

    def _until(self, moment: float, least: float) -> Step:
        left = map(moment.__sub__, call(time.perf_counter))
        return map(self._held.acquire, [True], map(max, left, [least]))

    def sleep(self, seconds: float) -> Step:
        return call(self._held.acquire, True, seconds)

    def lateness(self, now: float) -> float:
        """Return the seconds since the chosen moment, or 0 if waking up explains them."""
        late = now - self._moment
        return late if late > _WAKING_TIME else 0.0

    def after_snapshot(self) -> None:
        """Let this thread finish its work without passing the GIL back and forth."""
        switch_interval.lower(self, _RELAXED)

    def after_samples(self, count: int, contended: bool) -> None:
        """Note that `count` were taken, which is fewer than planned if a series was cut short."""
        if count > 1:
            self._moment = self._later[count - 2]
        self._contended = _CONTENTION_MEMORY if contended else max(self._contended - count, 0)
        self._series_length = min(2 * count, _MAX_SERIES)
        self.coarse_samples += count * self._is_coarse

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
