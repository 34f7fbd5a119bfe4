"""Puts a trial's meters round the functions of both sides, on top of `metrics/proxies.py`."""

from __future__ import annotations

import copy
import functools
import inspect
import itertools
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator
from typing import Any

from hotplug.base import exceptions
from hotplug.hooks.model.provider import Impl
from hotplug.metrics.proxies import Measurable, proxy
from hotplug.rollout.meters import SAMPLE_EVERY, ServingMeter, SideMeter

Function = Callable[..., Any]


class _WholeCall:
    """All that a hook point or a wrapped function runs, in the shape of an implementation."""

    def __init__(self, function: Function, awaited: str) -> None:
        self.function, self.awaited, self.wraps = function, awaited, False
        self.timeout: float | None = None


def metered_impl(impl: Impl, meter: SideMeter) -> Impl:
    measured = copy.copy(impl)
    measured.function = functools.wraps(impl.function)(_metered(impl, impl.flags, meter))
    return measured


def metered_call(meter: SideMeter, call: Function, flags: int) -> Function:
    """Meter a whole call. `flags` are those of a function of the same kind."""
    return _metered(_WholeCall(call, "yes" if flags & inspect.CO_COROUTINE else "no"), flags, meter)


def _metered(impl: Measurable, flags: int, meter: SideMeter) -> Function:
    function = impl.function
    if flags & (inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR) and not impl.wraps:
        return proxy(impl, functools.partial(_with_watched_items, function, meter), meter)
    timed = proxy(impl, function, meter)
    if impl.wraps or impl.timeout or impl.awaited == "maybe" or not isinstance(meter, ServingMeter):
        return timed
    sample = _sampled_awaited if impl.awaited == "yes" else _sampled
    return sample(function, timed, proxy(impl, function, meter, SAMPLE_EVERY), meter)


def _sampled(
    function: Function, timed: Function, weighted: Function, meter: ServingMeter
) -> Function:
    """Count every call and error of a quick function, but time only some."""
    turns, untimed = itertools.cycle(range(SAMPLE_EVERY)), meter.untimed

    def sampled(*args: Any, **kwargs: Any) -> Any:
        if not meter.is_sampling:
            return timed(*args, **kwargs)
        if not next(turns):
            return weighted(*args, **kwargs)
        untimed.append(None)
        try:
            return function(*args, **kwargs)
        except (Exception, SystemExit) as error:
            _count_error(meter, error)
            raise
        finally:
            untimed.pop()
            meter.calls += 1

    return sampled


def _sampled_awaited(
    function: Function, timed: Function, weighted: Function, meter: ServingMeter
) -> Function:
    turns, untimed = itertools.cycle(range(SAMPLE_EVERY)), meter.untimed

    async def sampled(*args: Any, **kwargs: Any) -> Any:
        if not meter.is_sampling:
            return await timed(*args, **kwargs)
        if not next(turns):
            return await weighted(*args, **kwargs)
        untimed.append(None)
        try:
            return await function(*args, **kwargs)
        except (Exception, SystemExit) as error:
            _count_error(meter, error)
            raise
        finally:
            untimed.pop()
            meter.calls += 1

    return sampled


def _count_error(meter: SideMeter, error: BaseException) -> None:
    """Count an error, and take the proxy's frame out of its traceback."""
    meter.count_error()
    if traceback := exceptions.traceback_of(error):
        BaseException.with_traceback(error, traceback.tb_next)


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
        _count_error(meter, error)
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
            _count_error(self._meter, error)
            raise
