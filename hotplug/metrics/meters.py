"""The one mechanism that counts calls, errors and times, and knows which calls are under way.

A `Meter` takes the measurements, and `proxies.metered` puts one round an implementation:

    meter = Meter()
    registry.add_interceptor(lambda impl: metered(impl, meter))
    before = meter.read()
    ...
    lately = meter.read().since(before)   # calls, errors, overruns, seconds, histogram
    for call in under_way.calls(meter):   # impl, age, thread
        ...

Any number of implementations may share a meter, and proxies may be nested.

| user | its meters |
|---|---|
| `top`, trials | their own, through proxies in a commit. Every call is timed |
| `hookpoint(timeout=)` | one that is never read: its proxy only lists the calls under way |
| `--metrics` | `SampledMeter`s in `totals.py`. Every call is counted, and only some are timed |

A trial's serving side, which sees most calls, has lighter proxies: see `rollout/proxies.py`.
A thread borrows a tally to add to, and a reader takes differences, so neither locks. There are
only as many tallies as threads have added at the same instant, however many threads there are.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from typing import NamedTuple

BOUNDS = (
    *(1e-6, 1e-5, 1e-4, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05),
    *(0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, float("inf")),
)
"""These are the upper bounds of the buckets that `--metrics` reports, in seconds."""
_STEPS = 16
"""Buckets for each doubling of time, so that a percentile is right to about 2%."""
_Tally = defaultdict[int | str, int]
"""This has the calls in each bucket, and "errors", "overruns" and "nanoseconds"."""


class Reading(NamedTuple):
    """What a meter has measured of the calls that have ended."""

    errors: int = 0
    overruns: int = 0
    """These calls outran their hook point's `timeout`, and then returned without an error."""
    seconds: float = 0.0
    histogram: Mapping[str, int] = {}
    """This has the number of calls in each bucket of time. See `seconds_of` and `percentile`."""

    @property
    def calls(self) -> int:
        return sum(self.histogram.values())

    def since(self, earlier: Reading) -> Reading:
        return Reading(
            self.errors - earlier.errors,
            self.overruns - earlier.overruns,
            self.seconds - earlier.seconds,
            dict(Counter(self.histogram) - Counter(earlier.histogram)),
        )


def _fine_bucket(nanoseconds: int) -> int:
    return int(math.log2(nanoseconds or 1) * _STEPS)


class Meter:
    """The counts and times of some calls. Any thread may add to it or read it."""

    def __init__(self, bucket_of: Callable[[int], int] = _fine_bucket) -> None:
        self._bucket_of = bucket_of
        """It numbers the bucket of some nanoseconds. `seconds_of` knows only the default's."""
        self._tallies: list[_Tally] = []
        self._unused: list[_Tally] = []

    def add(self, nanoseconds: int, calls: int = 1) -> None:
        """Count calls that have ended, each after this time."""
        tally = self._borrow()
        tally["nanoseconds"] += nanoseconds * calls
        tally[self._bucket_of(nanoseconds)] += calls
        self._unused.append(tally)

    def count_error(self) -> None:
        self._count("errors")

    def count_overrun(self) -> None:
        self._count("overruns")

    def read(self) -> Reading:
        """Return all that it has measured so far."""
        total: Counter[int | str] = Counter()
        for tally in self._tallies.copy():
            total.update(dict.copy(tally))
        errors, overruns = total.pop("errors", 0), total.pop("overruns", 0)
        seconds = total.pop("nanoseconds", 0) / 1e9
        return Reading(errors, overruns, seconds, {str(b): count for b, count in total.items()})

    def _count(self, what: str) -> None:
        tally = self._borrow()
        tally[what] += 1
        self._unused.append(tally)

    def _borrow(self) -> _Tally:
        try:
            return self._unused.pop()
        except IndexError:
            self._tallies.append(tally := _Tally(int))
            return tally


def seconds_of(bucket: str) -> float:
    """Return the time in the middle of one of a histogram's buckets."""
    return float(2 ** ((int(bucket) + 0.5) / _STEPS) / 1e9)


def percentile(histogram: Mapping[str, int], share: float) -> float | None:
    """Return the time in milliseconds within which this share of the calls returned."""
    left = math.ceil(sum(histogram.values()) * share)
    for bucket in sorted(histogram, key=int):
        if (left := left - histogram[bucket]) <= 0:
            return float(f"{seconds_of(bucket) * 1e3:.3g}")
    return None
