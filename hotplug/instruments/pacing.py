"""Gets the sampler the GIL at moments of its own choosing.

A thread that wants the GIL waits one switch interval before it asks for it. With the default 5 ms
it nearly always gets it earlier, when the program happens to release it, so every sample would
land on a system call or in numpy. With 10 µs it gets it where the program really is.

Such an interval costs nothing while one thread is busy, as nobody else is asking. Several busy
threads would pass the GIL round all the time, so then it holds only just before each sample.
"""

from __future__ import annotations

import contextlib
import random
import sys
import time

from hotplug.base import switching

_PROMPT = 10e-6
_RELAXED = 2e-3
_LEAD = 500e-6
_PR_SET_TIMERSLACK = 29


class Pacer:
    """Made and used on the sampling thread."""

    def __init__(self, rate: float) -> None:
        self._period = 1 / rate
        self._random = random.Random()  # the program's own sequence is not ours to advance
        self._contended = False
        _tighten_timers()
        switching.lower(self, _PROMPT)

    def pause(self) -> float:
        """Until the next sample. It varies, so as not to keep step with a loop in the program."""
        return self._period * self._random.uniform(0.5, 1.5)

    def before_sample(self) -> None:
        if self._contended:
            switching.lower(self, _PROMPT)
            time.sleep(self._random.uniform(0, min(_LEAD, self._period / 4)))

    def after_sample(self, contended: bool) -> None:
        if contended or self._contended:
            switching.lower(self, _RELAXED if contended else _PROMPT)
        self._contended = contended

    def close(self) -> None:
        switching.restore(self)


def _tighten_timers() -> None:
    """Linux lets a thread's timers run 50 µs late, which is longer than a short burst."""
    if sys.platform == "linux":
        with contextlib.suppress(ImportError, OSError, AttributeError):
            import ctypes

            ctypes.CDLL(None).prctl(_PR_SET_TIMERSLACK, *map(ctypes.c_ulong, (1000, 0, 0, 0)))
