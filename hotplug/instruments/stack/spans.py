"""`span`: names a region of the program in profiles.

An open span belongs to the frame that opened it. So it follows a coroutine or generator through
its suspensions, and an instrument that attaches halfway through still sees it.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
from collections.abc import AsyncIterator, Callable, Generator
from types import FrameType
from typing import Any, TypeVar, cast

from hotplug.base.errors import UsageError

F = TypeVar("F", bound=Callable[..., Any])

OPEN: dict[FrameType, tuple[span, ...]] = {}
"""Each frame's open spans, outermost first. Only the frame's own thread changes its entry."""

_CONTEXTLIB = vars(contextlib)


class span:
    """Name a region in profiles: `with hotplug.span("forward"):`, or `@hotplug.span("step")`."""

    __slots__ = ("_frames", "name")

    def __init__(self, name: str) -> None:
        if not isinstance(name, str):
            raise UsageError(f'span needs a name, as in hotplug.span("forward"), not {name!r}')
        self.name = name
        self._frames: list[FrameType] = []

    def __enter__(self) -> None:
        frame = _user_of(sys._getframe(1))
        self._frames.append(frame)
        OPEN[frame] = (*OPEN.get(frame, ()), self)

    def __exit__(self, *_: object) -> None:
        frame = sys._getframe(1)
        if frame not in self._frames and (frame := _user_of(frame)) not in self._frames:
            frame = self._frames[-1]  # The span was entered in one function and left in another.
        self._frames.remove(frame)
        others = list(OPEN.pop(frame, (self,)))
        others.remove(self)
        if others:
            OPEN[frame] = tuple(others)

    def __call__(self, function: F) -> F:
        if inspect.iscoroutinefunction(function):
            wrap: Callable[[str, Any], Any] = _around_coroutine
        elif inspect.isasyncgenfunction(function):
            wrap = _around_async_generator
        else:
            wrap = _around_generator if inspect.isgeneratorfunction(function) else _around
        return cast(F, functools.wraps(function)(wrap(self.name, function)))


def _user_of(frame: FrameType) -> FrameType:
    """Return the frame that owns a span, skipping context managers, whose frames do not last."""
    while (caller := frame.f_back) and (
        frame.f_globals is _CONTEXTLIB
        or frame.f_code.co_name in _MANAGING
        or (caller.f_globals is _CONTEXTLIB and caller.f_code.co_name in _MANAGING)
    ):
        frame = caller
    return frame


_MANAGING = frozenset({"__enter__", "__exit__", "__aenter__", "__aexit__"})


def _around(name: str, function: Any) -> Any:
    def spanned(*args: Any, **kwargs: Any) -> Any:
        with span(name):
            return function(*args, **kwargs)

    return spanned


def _around_coroutine(name: str, function: Any) -> Any:
    async def spanned(*args: Any, **kwargs: Any) -> Any:
        with span(name):
            return await function(*args, **kwargs)

    return spanned


def _around_generator(name: str, function: Any) -> Any:
    def spanned(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
        with span(name):
            return (yield from function(*args, **kwargs))

    return spanned


def _around_async_generator(name: str, function: Any) -> Any:
    async def spanned(*args: Any, **kwargs: Any) -> AsyncIterator[Any]:
        inner = function(*args, **kwargs)
        step = inner.asend(None)
        with span(name), contextlib.suppress(StopAsyncIteration):
            while True:
                item = await step
                try:
                    sent = yield item
                except GeneratorExit:
                    await inner.aclose()
                    raise
                except BaseException as error:
                    step = inner.athrow(error)
                else:
                    step = inner.asend(sent)

    return spanned
