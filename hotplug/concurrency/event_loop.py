"""Which event loop is the program's. Imports asyncio only once the program uses it."""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any, TypeVar, TypeVarTuple

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

T = TypeVar("T")
Ts = TypeVarTuple("Ts")


def running_loop() -> AbstractEventLoop | None:
    """The loop that runs on this thread, if one does."""
    try:
        loop: AbstractEventLoop = sys.modules["asyncio"].get_running_loop()
    except (KeyError, AttributeError, RuntimeError):
        return None
    return loop


def last_loop() -> AbstractEventLoop:
    """A loop for clean-ups. At exit Python's executors take no work, so it does that itself."""
    import asyncio

    class Last(asyncio.SelectorEventLoop):
        def run_in_executor(self, executor: Any, func: Any, *args: *Ts) -> asyncio.Future[Any]:
            with contextlib.suppress(RuntimeError):
                return super().run_in_executor(executor, func, *args)
            future = self.create_future()
            try:
                future.set_result(func(*args))
            except Exception as error:
                future.set_exception(error)
            return future

    return Last()


class ProgramLoop:
    """The loop on which a host runs async plugin code. A closed loop counts as none."""

    def __init__(self) -> None:
        self._loop: AbstractEventLoop | None = None
        self.on_change: Callable[[], None] = lambda: None
        self.blocked = False
        """True while the loop's own thread waits for the host, and so cannot run anything."""
        self.waiters: set[int] = set()
        """The threads that wait for a result from the loop."""
        self.driver: int | None = None
        """The thread of a first load, which may turn a loop that the program has not started."""

    def get(self) -> AbstractEventLoop | None:
        loop = self._loop
        return None if loop is None or loop.is_closed() else loop

    def use(self, loop: AbstractEventLoop | None) -> None:
        self._loop = loop
        self.on_change()

    def after_fork(self) -> None:
        """A forked child cannot run its parent's loop."""
        self._loop, self.blocked, self.waiters = None, False, set()
        if self.driver != threading.get_ident():
            self.driver = None

    def notice(self) -> None:
        """Called as a hook point is awaited: the first loop to do so becomes the program's."""
        if self.get() is None and (loop := running_loop()) is not None:
            self.use(loop)

    def is_here(self) -> bool:
        """Whether the calling thread is the one that runs the loop."""
        return self._loop is not None and running_loop() is self._loop

    def is_usable(self) -> bool:
        """Whether this thread can wait for the loop now."""
        loop = self.get()
        if loop is None or self.blocked or running_loop() is not None:
            return False
        return loop.is_running() or self.driver == threading.get_ident()

    def run(self, awaitable: Awaitable[T]) -> T:
        """Wait for a result on a thread that runs no loop. A temporary loop may stand in."""
        import asyncio

        loop = self.get()
        if loop is None or not self.is_usable():
            return asyncio.run(_result(awaitable))
        if not loop.is_running():
            return loop.run_until_complete(awaitable)
        self.waiters.add(me := threading.get_ident())
        try:
            result, error = asyncio.run_coroutine_threadsafe(_outcome(awaitable), loop).result()
        finally:
            self.waiters.discard(me)
        if error:
            raise error
        return result[0]


async def _result(awaitable: Awaitable[T]) -> T:
    return await awaitable


async def _outcome(awaitable: Awaitable[T]) -> tuple[list[T], SystemExit | None]:
    """Carry a `SystemExit` out as a value: raised in a task, it would stop the program's loop."""
    try:
        return [await awaitable], None
    except SystemExit as error:
        return [], error
