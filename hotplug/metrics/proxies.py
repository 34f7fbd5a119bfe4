"""Proxies that report an implementation's calls to a meter, and list them while they run.

They leave no trace in a traceback. `meters.py` describes the whole mechanism.
"""

from __future__ import annotations

import copy
import functools
import inspect
import math
from collections.abc import Awaitable, Callable
from time import perf_counter_ns
from typing import Any, Protocol, TypeVar

from hotplug.base import exceptions
from hotplug.concurrency.gevent_compat import greenlet_finder, original
from hotplug.metrics.meters import Meter
from hotplug.metrics.under_way import RUNNING

Function = Callable[..., Any]
_thread_id = original("get_ident")


class Measurable(Protocol):
    """The part of an `Impl` that a proxy needs."""

    function: Function
    awaited: str
    wraps: bool
    timeout: float | None


ImplT = TypeVar("ImplT", bound=Measurable)


def metered(impl: ImplT, meter: Meter) -> ImplT:
    """Return a copy of an implementation that reports each call to `meter`."""
    metered_impl = copy.copy(impl)
    metered_impl.function = functools.wraps(impl.function)(proxy(impl, impl.function, meter))
    return metered_impl


def proxy(impl: Measurable, function: Function, meter: Meter, weight: int = 1) -> Function:
    """Return what to call in place of `impl`'s function. Each call counts as `weight` calls."""
    limit = impl.timeout * 1e9 if impl.timeout else math.inf
    if impl.wraps:
        return lambda *a, **k: _MeteredGenerator(impl, function(*a, **k), meter, weight)
    make = _awaited if impl.awaited == "yes" else _plain
    return make(impl, function, meter, weight, limit)


def _plain(impl: Measurable, function: Function, meter: Meter, weight: int, limit: float) -> Any:
    """Meter a plain function, which may be a decorator over an `async def`."""
    greenlet = greenlet_finder()
    may_await = impl.awaited == "maybe"

    def measured(*args: Any, **kwargs: Any) -> Any:
        began = perf_counter_ns()
        call = (impl, meter, began, _thread_id(), greenlet and greenlet())
        RUNNING[id(call)] = call
        try:
            result = function(*args, **kwargs)
        except BaseException as error:
            RUNNING.pop(id(call), None)
            meter.add(perf_counter_ns() - began, weight)
            count_error(meter, error)
            raise
        finally:
            RUNNING.pop(id(call), None)
        if may_await and inspect.iscoroutine(result):
            return _awaited(impl, lambda: result, meter, weight, limit)()
        meter.add(spent := perf_counter_ns() - began, weight)
        if spent > limit:
            meter.count_overrun()
        return result

    return measured


def _awaited(
    impl: Measurable, function: Function, meter: Meter, weight: int, limit: float
) -> Callable[..., Awaitable[Any]]:
    async def measured(*args: Any, **kwargs: Any) -> Any:
        began, call = perf_counter_ns(), None
        try:
            call = (impl, meter, began, _thread_id(), function(*args, **kwargs))
            RUNNING[id(call)] = call
            result = await call[-1]
        except BaseException as error:
            RUNNING.pop(id(call), None)  # A trial may judge at the error, and counts a call once.
            meter.add(perf_counter_ns() - began, weight)
            count_error(meter, error)
            raise
        finally:
            RUNNING.pop(id(call), None)
        meter.add(spent := perf_counter_ns() - began, weight)
        if spent > limit:
            meter.count_overrun()
        return result

    return measured


def count_error(meter: Meter, error: BaseException) -> None:
    """Count an error as the host does, and take the proxy's frame out of its traceback."""
    if exceptions.is_a(error, Exception, SystemExit):
        meter.count_error()
    if traceback := exceptions.traceback_of(error):
        BaseException.with_traceback(error, traceback.tb_next)


class _MeteredGenerator:
    """A proxy for a wrapper's generator. It counts only that generator's own time and errors."""

    def __init__(self, impl: Measurable, generator: Any, meter: Meter, weight: int) -> None:
        self._impl, self._generator, self._meter, self._weight = impl, generator, meter, weight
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
        began = perf_counter_ns() - self._spent
        call = (self._impl, self._meter, began, _thread_id(), self._generator)
        RUNNING[id(call)] = call
        try:
            result = step(given)
        except BaseException as error:
            self._meter.add(spent := perf_counter_ns() - began, self._weight)
            is_chained = exceptions.cause_of(error) is not None
            passed = error is given or (is_chained and exceptions.is_a(given, StopIteration))
            if not passed and not exceptions.is_a(error, StopIteration):
                count_error(self._meter, error)
            elif self._impl.timeout and spent > self._impl.timeout * 1e9:
                self._meter.count_overrun()
            raise
        finally:
            RUNNING.pop(id(call), None)
            given = None  # This frame is in the error's traceback, so it must not hold the error.
        self._spent = perf_counter_ns() - began
        return result
