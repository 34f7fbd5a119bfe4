"""Puts a trial's meters round the functions of both sides, on top of `metrics/proxies.py`."""

from __future__ import annotations

import copy
import functools
import inspect
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator
from time import perf_counter
from typing import Any

from hotplug.hooks.model.provider import Impl
from hotplug.metrics.proxies import Measurable, count_error, proxy
from hotplug.rollout import replies
from hotplug.rollout.meters import QUICK, ServingMeter, SideMeter

Function = Callable[..., Any]


class _WholeCall:
    """All that a hook point or a wrapped function runs, in the shape of an implementation."""

    def __init__(self, function: Function, awaited: str) -> None:
        self.function, self.awaited, self.wraps = function, awaited, False
        self.timeout: float | None = None


def metered_impl(impl: Impl, meter: SideMeter) -> Impl:
    measured, function = copy.copy(impl), _metered(impl, impl.flags, meter)
    if watcher := replies.WATCHERS.get(getattr(impl, "interface", "")):  # It is a mount.
        function = watcher(function, meter)
    measured.function = functools.wraps(impl.function)(function)
    return measured


def metered_call(meter: SideMeter, call: Function, flags: int) -> Function:
    """Meter a whole call. `flags` are those of a function of the same kind."""
    return _metered(_WholeCall(call, "yes" if flags & inspect.CO_COROUTINE else "no"), flags, meter)


def _metered(impl: Measurable, flags: int, meter: SideMeter) -> Function:
    function = impl.function
    if flags & (inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR) and not impl.wraps:
        return proxy(impl, functools.partial(_with_watched_items, function, meter), meter)
    if impl.wraps or impl.timeout or impl.awaited == "maybe" or not isinstance(meter, ServingMeter):
        return proxy(impl, function, meter)
    return (_light_awaited if impl.awaited == "yes" else _light)(function, meter)


# Most calls go to the serving code, so its proxies do less: they do not note where a call runs.


def _light(function: Function, meter: ServingMeter) -> Function:
    numbers, under_way = meter.numbers, meter.under_way

    def measured(*args: Any, **kwargs: Any) -> Any:
        under_way[number := next(numbers)] = began = perf_counter()
        try:
            return function(*args, **kwargs) if kwargs else function(*args)
        except (Exception, SystemExit) as error:
            count_error(meter, error)
            raise
        finally:
            del under_way[number]
            if (spent := perf_counter() - began) > QUICK or number >= meter.due:
                meter.add_time(number, spent)

    return measured


def _light_awaited(function: Function, meter: ServingMeter) -> Function:
    numbers, under_way = meter.numbers, meter.under_way

    async def measured(*args: Any, **kwargs: Any) -> Any:
        under_way[number := next(numbers)] = began = perf_counter()
        try:
            return await function(*args, **kwargs)
        except (Exception, SystemExit) as error:
            count_error(meter, error)
            raise
        finally:
            del under_way[number]
            if (spent := perf_counter() - began) > QUICK or number >= meter.due:
                meter.add_time(number, spent)

    return measured


# A generator's code runs only after its call has returned, and its errors must count even so.


def _with_watched_items(function: Function, meter: SideMeter, /, *args: Any, **kwargs: Any) -> Any:
    items = function(*args, **kwargs)
    if inspect.isgenerator(items):
        return _watched(items, meter)
    return _WatchedAsync(items, meter) if inspect.isasyncgen(items) else items


def _watched(items: Generator[Any, Any, Any], meter: SideMeter) -> Generator[Any, Any, Any]:
    try:
        return (yield from items)
    except (Exception, SystemExit) as error:
        count_error(meter, error)
        raise


class _WatchedAsync(AsyncGenerator[Any, Any]):
    """A proxy for an async generator, which counts the error that ends it."""

    def __init__(self, items: AsyncGenerator[Any, Any], meter: SideMeter) -> None:
        self._items, self._meter = items, meter

    def asend(self, value: Any) -> Any:
        return self._step(self._items.asend(value))

    def athrow(self, *error: Any) -> Any:
        return self._step(self._items.athrow(*error))

    def aclose(self) -> Any:
        return self._items.aclose()

    async def _step(self, step: Awaitable[Any]) -> Any:
        try:
            return await step
        except StopAsyncIteration:
            raise
        except (Exception, SystemExit) as error:
            count_error(self._meter, error)
            raise
