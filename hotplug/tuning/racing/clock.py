"""The time that a call takes by itself, in a process and on a machine that have other work.

Wall time would charge a strategy for every wait for the GIL: 5 ms each time that numpy lets go of
it beside a busy thread. CPU time would make sleeping, I/O and other threads' help free. So this
takes the wall time, less the waits that others caused, and never less than the CPU time:

- the time in the system's run queue, which Linux counts;
- the waits for the GIL. Each is a timed wait of one switch interval, which `steady` makes short,
  so they add up to no more than the number of context switches times that. A
  strategy's waits for its own threads look the same, so they are taken off only in a program
  that `has_busy_threads`, and only if another thread has run.

Where the system does not count these, it is plain wall time.
"""

from __future__ import annotations

import contextlib
import resource
import sys
import time
from collections.abc import Iterator

from hotplug.concurrency import switch_interval, threads

_SWITCH_INTERVAL = 50e-6
_TIMER_SLACK = 60e-6
"""One wait for the GIL takes at most this much longer than the switch interval."""
_PAUSE = 1e-3


@contextlib.contextmanager
def steady() -> Iterator[None]:
    owner = object()
    switch_interval.lower(owner, _SWITCH_INTERVAL)
    try:
        yield
    finally:
        switch_interval.restore(owner)


def has_busy_threads() -> bool:
    """Whether other threads of this process run while this one pauses."""
    before = time.process_time() - time.thread_time()
    threads.sleep(_PAUSE)
    return time.process_time() - time.thread_time() - before > _PAUSE / 4


class Stopwatch:
    """Times the code between its creation and `read`. Both must happen on the same thread."""

    def __init__(self, has_busy_threads: bool) -> None:
        self._gil_wait = sys.getswitchinterval() + _TIMER_SLACK if has_busy_threads else 0.0
        _wait_for_gpu()
        self._opened = time.perf_counter()
        self._queued, self._switches = _queued(), _switches()
        self._process, self._thread = time.process_time(), time.thread_time()
        self._wall = time.perf_counter()

    def read(self) -> float:
        _wait_for_gpu()
        wall = time.perf_counter() - self._wall
        thread, process = time.thread_time() - self._thread, time.process_time() - self._process
        if not thread:
            return wall  # The CPU clock moves in ticks that are too coarse to use.
        gil = (_switches() - self._switches) * self._gil_wait if process - thread > 20e-6 else 0.0
        waits = gil + _queued() - self._queued
        # Reading the counters takes time too, and the waits during that are not the call's.
        outside = time.perf_counter() - self._opened - wall
        return min(wall, max(thread, wall - max(0.0, waits - outside)))


def _switches() -> int:
    if sys.platform != "linux":
        return 0
    return resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw


def _queued() -> float:
    try:
        with open("/proc/thread-self/schedstat", "rb", buffering=0) as file:
            return int(file.read(128).split()[1]) / 1e9
    except (OSError, ValueError, IndexError):
        return 0.0


def _wait_for_gpu() -> None:
    """Wait for CUDA, since a call that launches a kernel returns before the work is done."""
    cuda = sys.modules.get("torch.cuda")
    if cuda is not None and getattr(cuda, "is_initialized", bool)():
        cuda.synchronize()
