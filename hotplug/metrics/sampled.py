"""The meter behind `--metrics`, which counts every call and times only some of a busy one's.

A proxy would cost several times as much as the call itself, so generated calls count inline:

    (f if next(meter.count) < meter.due else meter.timed(impl, f))(a0)
"""

from __future__ import annotations

import bisect
import functools
import inspect
import itertools
import os
from collections.abc import Sized
from time import perf_counter_ns
from typing import Any

from hotplug.concurrency import locks
from hotplug.metrics.counts import value_of
from hotplug.metrics.meters import BOUNDS, Meter
from hotplug.metrics.proxies import Function, Measurable, proxy

_MIN_NANOSECONDS_APART = 1_000_000
_NANOSECONDS_FOR_EACH_METER = 100_000
"""A sample takes a few microseconds. So all meters together use a few percent of a core at most."""
_MAX_SKIPPED = 1000
_bucket_of = functools.partial(bisect.bisect_left, [bound * 1e9 for bound in BOUNDS])
"""These meters last as long as the host, so they keep no finer buckets than it reports."""
_locks = locks.rlocks_by_pid()


class SampledMeter:
    """One plugin's calls for one hook point, in all its generations."""

    __slots__ = ("_peers", "_sampled", "count", "due", "times")

    def __init__(self, peers: Sized) -> None:
        self._peers = peers
        """It has an item for each meter of the host."""
        self.count = itertools.count()
        self.due = 0
        """This is the number of the next call to be timed."""
        self.times = Meter(_bucket_of)
        """Each call in it stands also for those that were skipped before it."""
        self._sampled = (0, 0)
        """This has the count and the time at the latest sample."""

    @property
    def calls(self) -> int:
        """How many calls have begun."""
        return value_of(self.count)

    def timed(self, impl: Measurable, function: Function) -> Function:
        """Return a proxy that times this one call, and choose the next one to time."""
        calls, now = sample = self.calls, perf_counter_ns()
        with _locks[os.getpid()]:  # The block makes no call, so it never loses the GIL.
            earlier = self._sampled
            if calls <= earlier[0]:
                return function  # Another thread's sample already stands for this call.
            self._sampled = sample
        weight = calls - earlier[0]
        apart = max(len(self._peers) * _NANOSECONDS_FOR_EACH_METER, _MIN_NANOSECONDS_APART)
        most = min(weight * apart // max(now - earlier[1], 1), _MAX_SKIPPED)
        # The clock stands in for chance, so that the samples follow no rhythm of the program's.
        self.due = calls + most - (now >> 7) % (most // 2 + 1)
        return proxy(impl, function, self.times, weight)

    def counting(self, impl: Measurable) -> Function:
        """Return a function that counts its calls, for places that have no generated code."""
        function, count = impl.function, self.count

        def plain(*args: Any, **kwargs: Any) -> Any:
            run = function if next(count) < self.due else self.timed(impl, function)
            return run(*args, **kwargs)

        async def awaited(*args: Any, **kwargs: Any) -> Any:
            return await plain(*args, **kwargs)

        return functools.wraps(function)(
            awaited if inspect.iscoroutinefunction(function) else plain
        )
