"""The meter behind `--metrics`, which counts every call and times only some of a busy one's.

A proxy would cost several times as much as the call itself, so generated calls count inline:

    (f if next(meter.count) < meter.due else meter.timed(impl, f))(a0)
"""

from __future__ import annotations

import bisect
import functools
import inspect
import itertools
from collections.abc import Sized
from time import perf_counter_ns
from typing import Any

from hotplug.metrics.counts import value_of
from hotplug.metrics.meters import BOUNDS, Meter
from hotplug.metrics.proxies import Function, Measurable, proxy

_MIN_NANOSECONDS_APART = 1_000_000
_NANOSECONDS_FOR_EACH_METER = 100_000
"""A sample takes a few microseconds. So all meters together use a few percent of a core at most."""
_MAX_SKIPPED = 1000
_bucket_of = functools.partial(bisect.bisect_left, [bound * 1e9 for bound in BOUNDS])
"""These meters last as long as the host, so they keep no finer buckets than it reports."""


class _Sample:
    """The count and the time at which a call was chosen to be timed."""

    __slots__ = ("_following", "calls", "time")

    def __init__(self, calls: int, time: int) -> None:
        self.calls, self.time = calls, time
        self._following: dict[None, _Sample] = {}

    def follow_with(self, sample: _Sample) -> _Sample:
        """Return the next sample, which is the first one offered. This takes no lock."""
        return self._following.setdefault(None, sample)


class SampledMeter:
    """One plugin's calls for one hook point, in all its generations."""

    __slots__ = ("_latest", "_peers", "count", "due", "times")

    def __init__(self, peers: Sized) -> None:
        self._peers = peers
        """It has an item for each meter of the host."""
        self.count = itertools.count()
        self.due = 0
        """This is the number of the next call to be timed."""
        self.times = Meter(_bucket_of)
        """Each call in it stands also for those that were skipped before it."""
        self._latest = _Sample(0, 0)

    @property
    def calls(self) -> int:
        """How many calls have begun."""
        return value_of(self.count)

    def timed(self, impl: Measurable, function: Function) -> Function:
        """Return a proxy that times this one call, and choose the next one to time."""
        earlier = self._latest
        sample = _Sample(calls := self.calls, now := perf_counter_ns())
        self._latest = following = earlier.follow_with(sample)
        if following is not sample:
            return function  # Another thread's sample stands for the calls since `earlier`.
        weight = calls - earlier.calls
        apart = max(len(self._peers) * _NANOSECONDS_FOR_EACH_METER, _MIN_NANOSECONDS_APART)
        most = min(weight * apart // max(now - earlier.time, 1), _MAX_SKIPPED)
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
