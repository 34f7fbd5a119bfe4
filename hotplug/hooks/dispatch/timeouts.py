"""`hookpoint(timeout=)`: cancels async implementations, and lists the calls of all of them.

A plain implementation cannot be stopped, and neither can an async one that blocks its loop. The
host finds those among the calls under way, and reports them as stuck.
"""

from __future__ import annotations

import copy
import functools
import inspect
from collections.abc import Awaitable, Callable
from typing import Any

from hotplug.base import exceptions
from hotplug.concurrency.event_loop import running_loop
from hotplug.hooks.model.provider import Impl
from hotplug.metrics import under_way
from hotplug.metrics.meters import Meter
from hotplug.metrics.proxies import metered

_METER = Meter()
_CANCEL_GRACE = 0.25
"""An async call has this many seconds to end after it was cancelled, before it counts as stuck."""


def limited(impl: Impl, seconds: float) -> Impl:
    """Return a copy of an implementation for a hook point that has this timeout."""
    impl = copy.copy(impl)
    impl.timeout = seconds
    listed = metered(impl, _METER)
    if impl.awaited != "no" and not impl.wraps:
        listed.function = functools.wraps(impl.function)(_cancelling(listed.function, impl))
    return listed


def overdue() -> list[under_way.Call]:
    """Return the calls that have outrun their timeout and are still under way, in any host."""
    return [
        call
        for call in under_way.calls(_METER)
        if call.age > call.impl.timeout + _CANCEL_GRACE * (call.impl.awaited != "no")
    ]


def _cancelling(function: Callable[..., Any], impl: Impl) -> Callable[..., Any]:
    async def awaited(*args: Any, **kwargs: Any) -> Any:
        return await _within_timeout(function(*args, **kwargs), impl)

    def perhaps_awaited(*args: Any, **kwargs: Any) -> Any:
        result = function(*args, **kwargs)
        return _within_timeout(result, impl) if inspect.isawaitable(result) else result

    return awaited if impl.awaited == "yes" else perhaps_awaited


async def _within_timeout(awaitable: Awaitable[Any], impl: Impl) -> Any:
    if running_loop() is None:
        return await awaitable  # Under trio, say, the call can only be reported as stuck.
    import asyncio

    try:
        async with asyncio.timeout(impl.timeout) as limit:
            return await awaitable
    except TimeoutError as error:
        if not limit.expired():
            raise
        cancellation = exceptions.cause_of(error) or error
        message = f"{impl.hook} was cancelled after its timeout of {impl.timeout:g} s"
        # The cancellation's traceback ends in the line at which the plugin was waiting.
        raise TimeoutError(message).with_traceback(exceptions.traceback_of(cancellation)) from None
