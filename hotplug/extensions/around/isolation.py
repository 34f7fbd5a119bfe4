"""`around(errors="isolate")`: whatever the wrapper raises, the original runs exactly once."""

from __future__ import annotations

import functools
import inspect
from collections.abc import AsyncIterator, Callable, Generator
from types import FrameType, MethodType
from typing import Any

from hotplug.base import exceptions
from hotplug.hooks.dispatch import failures, recursion
from hotplug.hooks.model.provider import Impl
from hotplug.patching.layers import KINDS

Call = Callable[..., Any]
_NOTHING: Any = object()


def isolated(impl: Impl, wrapper: Call, inner: Call, kind: int) -> Call:
    """Put `wrapper` round `inner`. `kind` is the target's generator or coroutine flag, or 0."""
    own = getattr(getattr(impl.function, "__code__", None), "co_flags", 0)
    # A plain decorator hides the target's kind. The wrapper's own kind then tells it.
    kind = kind or impl.flags & inspect.CO_COROUTINE or own & KINDS
    drive, attempt, method = _DRIVERS[kind]
    attributes = vars(functools.update_wrapper(functools.partial(inner), inner))

    def run(*args: Any, **kwargs: Any) -> Any:
        call = functools.partial(method, this := attempt(impl, inner))
        call.__dict__ = attributes
        return drive(this, MethodType(wrapper, call), args, kwargs)

    return run


class _Attempt:
    """One call of a wrapper, and what the original has done in it so far."""

    def __init__(self, impl: Impl, inner: Call) -> None:
        self.impl, self.inner = impl, inner
        self.result = _NOTHING
        self.error: BaseException | None = None
        self.unyielded: list[object] = []
        """The items that a generator has given to the wrapper since the wrapper last yielded."""
        self.is_in_wrapper = True
        """False while the original runs, since an error from there is not isolated."""

    def call(self, /, *args: Any, **kwargs: Any) -> Any:
        self.error, self.is_in_wrapper = None, False
        try:
            self.result = self.inner(*args, **kwargs)
        except BaseException as error:
            self.error = error
            raise
        finally:
            self.is_in_wrapper = True
        return self.result

    def items(self, /, *args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
        return _Watched(self.call(*args, **kwargs), self.unyielded.append, self)

    async def async_items(self, /, *args: Any, **kwargs: Any) -> AsyncIterator[Any]:
        try:
            items = self.call(*args, **kwargs)
            self.is_in_wrapper = False
            async for item in items:
                self.unyielded.append(item)
                self.is_in_wrapper = True
                yield item
                self.is_in_wrapper = False
        except Exception as error:
            self.error = error
            raise
        finally:
            self.is_in_wrapper = True

    def skip_wrapper(self, error: BaseException) -> None:
        """Count and log the wrapper's error. Raise it again if it is really the original's."""
        if error is self.error:
            raise error
        failures.skip(self.impl, error)
        self.is_in_wrapper = False

    def outcome(self, args: Any, kwargs: Any) -> Any:
        """Return or raise what the original did. Run it now if the wrapper has not."""
        if self.error is not None:
            raise self.error
        return self.inner(*args, **kwargs) if self.result is _NOTHING else self.result


class _Watched(Generator[Any, Any, Any]):
    """A proxy for a generator, which shows each item to `seen` before it passes the item on."""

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
        """Leave the original open: if the wrapper fails, the caller gets the remaining items."""
        if self._items is not self._attempt.result:
            getattr(self._items, "close", lambda: None)()

    def _step(self, step: Call, argument: Any) -> Any:
        is_original = self._items is self._attempt.result
        self._attempt.is_in_wrapper = not is_original
        try:
            item = step(argument)
        except StopIteration:
            raise
        except BaseException as error:
            if self._items is self._attempt.result:
                self._attempt.error = error
            raise
        finally:
            self._attempt.is_in_wrapper = True
        self._seen(item)
        return item


def _plain(attempt: _Attempt, wrapper: Call, args: Any, kwargs: Any) -> Any:
    try:
        try:
            return wrapper(*args, **kwargs)
        except (Exception, SystemExit) as error:
            attempt.skip_wrapper(error)
        return attempt.outcome(args, kwargs)
    finally:
        attempt.error = None  # This frame is in the error's traceback: avoid a cycle.


class _AwaitedAttempt(_Attempt):
    """One call of an async wrapper.

    The wrapper may hand the original to a task, which outlives the wrapper's failure. If that task
    has begun, we wait for it. If not, we run the original ourselves, and the task does nothing.
    """

    has_begun = has_ended = is_taken = False
    ending: Any = None

    async def awaited(self, /, *args: Any, **kwargs: Any) -> Any:
        if self.is_taken:
            return None
        self.has_begun, self.has_ended, self.error = True, False, None
        self.is_in_wrapper = False
        try:
            self.result = await self.inner(*args, **kwargs)
        except BaseException as error:
            self.error = error
            raise
        finally:
            self.has_ended, self.is_in_wrapper = True, not self.is_taken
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
            original = attempt.error
            if original is not None and not exceptions.is_a(original, Exception, SystemExit):
                raise  # The wrapper cancelled the original, so there is no outcome to return.
            attempt.skip_wrapper(error)
        return await attempt.awaited_outcome(args, kwargs)
    finally:
        attempt.error = original = None


def _generator(attempt: _Attempt, wrapper: Call, args: Any, kwargs: Any) -> Any:
    try:
        try:
            items = iter(wrapper(*args, **kwargs))
            return (yield from _Watched(items, lambda _: attempt.unyielded.clear(), attempt))
        except (Exception, SystemExit) as error:
            attempt.skip_wrapper(error)
        yield from attempt.unyielded
        return (yield from attempt.outcome(args, kwargs))
    finally:
        attempt.error = None
        getattr(attempt.result, "close", lambda: None)()


async def _async_generator(attempt: _Attempt, wrapper: Call, args: Any, kwargs: Any) -> Any:
    rest = None
    try:
        items = aiter(wrapper(*args, **kwargs))
    except (Exception, SystemExit) as error:
        attempt.skip_wrapper(error)
        items = None
    try:
        while items is not None:
            try:
                item = await anext(items)
            except StopAsyncIteration:
                return
            except (Exception, SystemExit) as error:
                attempt.skip_wrapper(error)
                break
            attempt.unyielded.clear()
            yield item
        for item in attempt.unyielded:
            yield item
        async for item in (rest := attempt.outcome(args, kwargs)):
            yield item
    finally:
        attempt.error = None
        for unfinished in (items, rest or attempt.result):
            if hasattr(unfinished, "aclose"):
                await unfinished.aclose()


_DRIVERS: dict[int, tuple[Call, type[_Attempt], Call]] = {
    0: (_plain, _Attempt, _Attempt.call),
    inspect.CO_COROUTINE: (_coroutine, _AwaitedAttempt, _AwaitedAttempt.awaited),
    inspect.CO_GENERATOR: (_generator, _Attempt, _Attempt.items),
    inspect.CO_ASYNC_GENERATOR: (_async_generator, _Attempt, _Attempt.async_items),
}
"""For each kind of function: what runs the wrapper, its attempt, and the wrapper's `call`."""


def _describe(frame: FrameType) -> recursion.ActiveCall | None:
    if not any(frame.f_code is drive.__code__ for drive, _, _ in _DRIVERS.values()):
        return None
    attempt: _Attempt = frame.f_locals["attempt"]
    return recursion.ActiveCall(id(attempt.impl), attempt.is_in_wrapper)


globals()[recursion.DESCRIBER] = _describe
