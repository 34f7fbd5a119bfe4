"""Tells which of the process's threads have run lately, by their CPU clocks."""

from __future__ import annotations

import _thread
import gc
import math
import operator
import sys
import time
from itertools import chain, compress
from typing import NamedTuple

from hotplug.concurrency import threads

_RECOUNT_AFTER = 0.25
"""Seconds for which a count of the threads is used again. Counting reads every thread's clock."""


class ThreadCount(NamedTuple):
    """How many threads have run since the count before, and how many have not."""

    awake: int
    dormant: int


class ThreadCounter:
    """Counts the threads that run the program's code or a plugin's. It takes no lock.

    A thread counts as awake unless its clock shows otherwise. So all are awake at the first count,
    and on systems that have no clocks for other threads.
    """

    def __init__(self) -> None:
        self._clocks: dict[int, float | None] = {}
        self._latest = ThreadCount(0, 0)
        self._counted_at = -math.inf
        self._started = 0

    def count(self) -> ThreadCount:
        if time.monotonic() - self._counted_at > _RECOUNT_AFTER:
            self._recount()
        new = max(_thread._count() - self._started, 0)
        return ThreadCount(self._latest.awake + new, self._latest.dormant)

    def _recount(self) -> None:
        self._counted_at, self._started = time.monotonic(), _thread._count()
        known, clocks = threads.known(), dict[int, float | None]()
        for ident in _thread_ids():
            if (thread := known.get(ident)) is None:
                clocks[ident] = None
            elif not threads.runs_no_plugins(thread.name):
                clocks[ident] = cpu_time(thread.native_id)
        before, self._clocks = self._clocks, clocks
        dormant = sum(now is not None and now == before.get(key) for key, now in clocks.items())
        self._latest = ThreadCount(len(clocks) - dormant, dormant)


def cpu_clock(native_id: int | None) -> int | None:
    """Return the id of the clock that counts a thread's CPU seconds, if the system has one.

    `time.pthread_getcpuclockid` may crash on a thread that has just ended. Linux also derives this
    clock's id from the thread's number, and reading that clock merely fails.
    """
    return (~native_id << 3) | 6 if sys.platform == "linux" and native_id is not None else None


def cpu_time(native_id: int | None) -> float | None:
    """Return a thread's CPU seconds, or `None` if it has ended or has no clock."""
    try:
        return None if (clock := cpu_clock(native_id)) is None else time.clock_gettime(clock)
    except OSError:
        return None


def _thread_ids() -> list[int]:
    """Return the ids of all threads that can run Python, also those that C code has started.

    Before Python 3.11.8, a collection inside `sys._current_exceptions` can deadlock the process.
    So the collector is off for that call. The steps run with no bytecode between them, or else a
    thread of the program could switch the collector off meanwhile and have us switch it on.
    """
    was_on: list[object] = []
    exceptions: dict[int, object] = {}
    resume = map(operator.call, compress([gc.enable], was_on))
    steps = chain(
        map(was_on.append, map(operator.call, [gc.isenabled, gc.disable])),
        map(exceptions.update, map(operator.call, [sys._current_exceptions])),
        resume,
    )
    try:
        list(steps)
    finally:
        list(resume)  # This has nothing left to do unless the call has raised.
    return list(exceptions)
