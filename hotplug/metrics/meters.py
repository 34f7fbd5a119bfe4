"""Counts and times the calls of implementations, through proxies in a commit.

Each thread only adds to counters of its own, and the reader takes differences, so neither locks.
"""

from __future__ import annotations

import copy
import functools
import inspect
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from time import perf_counter_ns
from typing import Any

from hotplug.base import exceptions
from hotplug.concurrency.threads import thread_id
from hotplug.hooks.model.provider import Impl

_STEPS = 16
"""Buckets for each doubling of time, so that a percentile is right to about 2%."""


class Meter:
    """The counts and times of one plugin's calls for one hook point, in all its generations."""

    def __init__(self) -> None:
        self.generation = 0
        self._tallies: dict[int, defaultdict[int | str, int]] = {}
        """By thread: the calls in each bucket, and "errors" and "nanoseconds"."""
        self._read: Counter[int | str] = Counter()

    def add(self, nanoseconds: int) -> None:
        tally = self._own()
        tally["nanoseconds"] += nanoseconds
        tally[int(math.log2(nanoseconds or 1) * _STEPS)] += 1

    def count_error(self, error: BaseException) -> None:
        """Count an error as the host does, and take the proxy's frame out of its traceback."""
        self._own()["errors"] += exceptions.is_a(error, Exception, SystemExit)
        if traceback := exceptions.traceback_of(error):
            BaseException.with_traceback(error, traceback.tb_next)

    def read(self) -> dict[str, Any]:
        """Return the counts since the last reading."""
        total: Counter[int | str] = Counter()
        for tally in self._tallies.copy().values():
            total.update(dict.copy(tally))
        new, self._read = total - self._read, total
        return {
            "generation": self.generation,
            "errors": new.pop("errors", 0),
            "seconds": new.pop("nanoseconds", 0) / 1e9,
            "histogram": {str(bucket): count for bucket, count in new.items()},
        }

    def _own(self) -> defaultdict[int | str, int]:
        me = thread_id()
        return self._tallies.get(me) or self._tallies.setdefault(me, defaultdict(int))


def percentile(histogram: Mapping[str, int], share: float) -> float | None:
    """Return the time in milliseconds within which this share of the calls returned."""
    left = math.ceil(sum(histogram.values()) * share)
    for bucket in sorted(histogram, key=int):
        if (left := left - histogram[bucket]) <= 0:
            return float(f"{2 ** ((int(bucket) + 0.5) / _STEPS) / 1e6:.3g}")
    return None


def metered(impl: Impl, meter: Meter) -> Impl:
    """Return a copy of an implementation that reports each call to `meter`."""
    kinds = {"yes": _awaited, "maybe": _perhaps_awaited, "no": _plain}
    make = _stepped if impl.wraps else kinds[impl.awaited]
    metered_impl = copy.copy(impl)
    metered_impl.function = functools.wraps(impl.function)(make(impl.function, meter))
    return metered_impl


def _plain(function: Callable[..., Any], meter: Meter) -> Callable[..., Any]:
    def measured(*args: Any, **kwargs: Any) -> Any:
        began = perf_counter_ns()
        try:
            return function(*args, **kwargs)
        except BaseException as error:
            meter.count_error(error)
            raise
        finally:
            meter.add(perf_counter_ns() - began)

    return measured


def _awaited(function: Callable[..., Any], meter: Meter) -> Callable[..., Any]:
    async def measured(*args: Any, **kwargs: Any) -> Any:
        began = perf_counter_ns()
        try:
            result = function(*args, **kwargs)
            return await result if inspect.isawaitable(result) else result
        except BaseException as error:
            meter.count_error(error)
            raise
        finally:
            meter.add(perf_counter_ns() - began)

    return measured


def _perhaps_awaited(function: Callable[..., Any], meter: Meter) -> Callable[..., Any]:
    """Meter a plain decorator over an `async def`, which may or may not return an awaitable."""
    finish = _awaited(lambda result: result, meter)

    def measured(*args: Any, **kwargs: Any) -> Any:
        began, result = perf_counter_ns(), None
        try:
            result = function(*args, **kwargs)
        except BaseException as error:
            meter.count_error(error)
            raise
        finally:
            if not (is_pending := inspect.iscoroutine(result)):
                meter.add(perf_counter_ns() - began)
        return finish(result) if is_pending else result

    return measured


def _stepped(function: Callable[..., Any], meter: Meter) -> Callable[..., Any]:
    return lambda *args, **kwargs: _MeteredGenerator(function(*args, **kwargs), meter)


class _MeteredGenerator:
    """A proxy for a wrapper's generator. It counts only that generator's own time and errors."""

    def __init__(self, generator: Any, meter: Meter) -> None:
        self._generator, self._meter = generator, meter
        self._spent = 0

    def __getattr__(self, name: str) -> Any:
        return getattr(self._generator, name)

    def __iter__(self) -> _MeteredGenerator:
        return self

    def __next__(self) -> Any:
        return self._step(self._generator.send, None)

    def send(self, value: object) -> Any:
        return self._step(self._generator.send, value)

    def throw(self, error: BaseException) -> Any:
        return self._step(self._generator.throw, error)

    def _step(self, step: Callable[[Any], Any], given: object) -> Any:
        began = perf_counter_ns()
        try:
            result = step(given)
        except BaseException as error:
            self._meter.add(self._spent + perf_counter_ns() - began)
            is_chained = exceptions.cause_of(error) is not None
            passed = error is given or (is_chained and exceptions.is_a(given, StopIteration))
            if not passed and not exceptions.is_a(error, StopIteration):
                self._meter.count_error(error)
            raise
        finally:
            given = None  # This frame is in the error's traceback, so it must not hold the error.
        self._spent += perf_counter_ns() - began
        return result
