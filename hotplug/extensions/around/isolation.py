"""`around(errors="isolate")`: whatever the wrapper raises, the original runs exactly once."""

from __future__ import annotations

import functools
import inspect
from collections.abc import AsyncIterator, Callable, Generator
from types import MethodType
from typing import Any

from hotplug.hooks.dispatch import failures
from hotplug.hooks.model.impls import Impl
from hotplug.patching.layers import KINDS

Call = Callable[..., Any]
_NOTHING: Any = object()


def isolated(impl: Impl, wrapper: Call, inner: Call, kind: int) -> Call:
    """`wrapper` round `inner`, for a target whose code has the flag `kind`."""
    own = getattr(getattr(impl.function, "__code__", None), "co_flags", 0)
    kind = kind or impl.flags & inspect.CO_COROUTINE or own & KINDS  # under a plain decorator
    drive, attempt, method = _WAYS[kind]
    looks = vars(functools.update_wrapper(functools.partial(inner), inner))

    def run(*args: Any, **kwargs: Any) -> Any:
        call = functools.partial(method, this := attempt(impl, inner))
        call.__dict__ = looks
        return drive(this, MethodType(wrapper, call), args, kwargs)

    return run


class _Attempt:
    """One call: what the original has done in it so far."""

    def __init__(self, impl: Impl, inner: Call) -> None:
        self.impl, self.inner = impl, inner
        self.result = _NOTHING
        self.error: BaseException | None = None
        self.held: list[object] = []
        """What a generator has given to the wrapper since the wrapper last yielded."""

    def call(self, /, *args: Any, **kwargs: Any) -> Any:
        self.error = None
        try:
            self.result = self.inner(*args, **kwargs)
        except BaseException as error:
            self.error = error
            raise
        return self.result

    def items(self, /, *args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
        return _Watched(self.call(*args, **kwargs), self.held.append, self)

    async def async_items(self, /, *args: Any, **kwargs: Any) -> AsyncIterator[Any]:
        try:
            async for item in self.call(*args, **kwargs):
                self.held.append(item)
                yield item
        except Exception as error:
            self.error = error
            raise

    def forgive(self, error: BaseException) -> None:
        """Skip the wrapper, unless it only passed on an error."""
        if error is self.error:
            raise error
        failures.skip(self.impl, error)

    def outcome(self, args: Any, kwargs: Any) -> Any:
        if self.error is not None:
            raise self.error
        return self.inner(*args, **kwargs) if self.result is _NOTHING else self.result


class _Watched(Generator[Any, Any, Any]):
    """Passes on all that a generator does, and tells of each item."""

    def __init__(self, items: Any, seen: Callable[[Any], None], attempt: _Attempt) -> None:
        self._items, self._seen, self._attempt = items, seen, attempt

    def send(self, value: Any) -> Any:
        return (
            self._step(next, self._items) if value is None else self._step(self._items.send, value)
        )

    def throw(self, error: Any, *_: Any) -> Any:
        self._attempt.error = error
        if not hasattr(self._items, "throw"):
            raise error
        return self._step(self._items.throw, error)

    def close(self) -> None:
        """The original stays open: a wrapper that fails must not take the rest with it."""
        if self._items is not self._attempt.result:
            getattr(self._items, "close", lambda: None)()

    def _step(self, step: Call, argument: Any) -> Any:
        try:
            item = step(argument)
        except StopIteration:
            raise
        except BaseException as error:
            if self._items is self._attempt.result:
                self._attempt.error = error
            raise
        self._seen(item)
        return item


def _plain(attempt: _Attempt, wrapper: Call, args: Any, kwargs: Any) -> Any:
    try:
        try:
            return wrapper(*args, **kwargs)
        except (Exception, SystemExit) as error:
            attempt.forgive(error)
        return attempt.outcome(args, kwargs)
    finally:
        attempt.error = None  # this frame is in its traceback


class _AwaitedAttempt(_Attempt):
    """The wrapper may have handed the original to a task, which outlives the wrapper's failure."""

    has_begun = has_ended = is_taken = False
    ending: Any = None

    async def awaited(self, /, *args: Any, **kwargs: Any) -> Any:
        if self.is_taken:
            return None
        self.has_begun, self.has_ended, self.error = True, False, None
        try:
            self.result = await self.inner(*args, **kwargs)
        except BaseException as error:
            self.error = error
            raise
        finally:
            self.has_ended = True
            if self.ending:
                self.ending.set()
        return self.result

    async def awaited_outcome(self, args: Any, kwargs: Any) -> Any:
        self.is_taken = True
        if not self.has_begun:
            return await self.inner(*args, **kwargs)
        if not self.has_ended:
            import asyncio

            self.ending = asyncio.Event()
            await self.ending.wait()
        return self.outcome(args, kwargs)


async def _coroutine(attempt: _AwaitedAttempt, wrapper: Call, args: Any, kwargs: Any) -> Any:
    try:
        try:
            return await wrapper(*args, **kwargs)
        except (Exception, SystemExit) as error:
            if attempt.error is not None and not isinstance(attempt.error, Exception | SystemExit):
                raise  # the wrapper cancelled the original, which so has no outcome
            attempt.forgive(error)
        return await attempt.awaited_outcome(args, kwargs)
    finally:
        attempt.error = None


def _generator(attempt: _Attempt, wrapper: Call, args: Any, kwargs: Any) -> Any:
    try:
        try:
            items = iter(wrapper(*args, **kwargs))
            return (yield from _Watched(items, lambda _: attempt.held.clear(), attempt))
        except (Exception, SystemExit) as error:
            attempt.forgive(error)
        yield from attempt.held
        return (yield from attempt.outcome(args, kwargs))
    finally:
        attempt.error = None
        getattr(attempt.result, "close", lambda: None)()


async def _async_generator(attempt: _Attempt, wrapper: Call, args: Any, kwargs: Any) -> Any:
    rest = None
    try:
        items = aiter(wrapper(*args, **kwargs))
    except (Exception, SystemExit) as error:
        attempt.forgive(error)
        items = None
    try:
        while items is not None:
            try:
                item = await anext(items)
            except StopAsyncIteration:
                return
            except (Exception, SystemExit) as error:
                attempt.forgive(error)
                break
            attempt.held.clear()
            yield item
        for item in attempt.held:
            yield item
        async for item in (rest := attempt.outcome(args, kwargs)):
            yield item
    finally:
        attempt.error = None
        for unfinished in (items, rest or attempt.result):
            if hasattr(unfinished, "aclose"):
                await unfinished.aclose()


_WAYS: dict[int, tuple[Call, type[_Attempt], Call]] = {
    0: (_plain, _Attempt, _Attempt.call),
    inspect.CO_COROUTINE: (_coroutine, _AwaitedAttempt, _AwaitedAttempt.awaited),
    inspect.CO_GENERATOR: (_generator, _Attempt, _Attempt.items),
    inspect.CO_ASYNC_GENERATOR: (_async_generator, _Attempt, _Attempt.async_items),
}
"""For each kind of function: what runs the wrapper, its record, and the wrapper's `call`."""
