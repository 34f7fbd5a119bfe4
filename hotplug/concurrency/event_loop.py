"""Knows which event loop is the program's. It imports asyncio only once the program uses it."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Awaitable, Callable, Iterator
from typing import TYPE_CHECKING, Any, TypeVar, TypeVarTuple

from hotplug.concurrency import threads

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
    """Make a loop for the async clean-ups of a program whose own loop has closed."""
    import asyncio

    class LastLoop(asyncio.SelectorEventLoop):
        """A loop that does an executor's work itself at exit, when Python's executors take none."""

        def run_in_executor(self, executor: Any, func: Any, *args: *Ts) -> asyncio.Future[Any]:
            with contextlib.suppress(RuntimeError):
                return super().run_in_executor(executor, func, *args)
            future = self.create_future()
            try:
                future.set_result(func(*args))
            except Exception as error:
                future.set_exception(error)
            return future

    return LastLoop()


class ProgramLoop:
    """The loop on which a host runs async plugin code. A closed loop counts as none."""

    def __init__(self) -> None:
        self._loop: AbstractEventLoop | None = None
        self.on_change: Callable[[], None] = lambda: None
        self.blocked = False
        """True while the loop's own thread waits for the host, and so cannot run anything."""
        self.waiters: set[threads.TaskId] = set()
        """The threads that wait for a result from the loop."""
        self.driver: threads.TaskId | None = None
        """The thread of a first load, which may turn a loop that the program has not started."""

    def get(self) -> AbstractEventLoop | None:
        loop = self._loop
        return None if loop is None or loop.is_closed() else loop

    def use(self, loop: AbstractEventLoop | None) -> None:
        self._loop = loop
        self.on_change()

    def after_fork(self) -> None:
        """Forget the loop in a forked child, which cannot run its parent's."""
        self._loop, self.blocked, self.waiters = None, False, set()
        if self.driver != threads.task_id():
            self.driver = None

    def notice(self) -> None:
        """Called as a hook point is awaited: the first loop to do so becomes the program's."""
        if self.get() is None and (loop := running_loop()) is not None:
            self.use(loop)

    def is_here(self) -> bool:
        """Whether the calling thread is the one that runs the loop."""
        return self._loop is not None and running_loop() is self._loop

    @contextlib.contextmanager
    def blocking(self) -> Iterator[Callable[[], bool]]:
        """Mark the loop as blocked while this thread waits for the host, if this thread runs it.

        The block gets a function that says whether a load is waiting for the loop meanwhile.
        """
        if not self.is_here() or self.blocked:
            yield lambda: self.is_here() and bool(self.waiters)
            return
        self.blocked = True
        try:
            yield lambda: bool(self.waiters)
        finally:
            self.blocked = False
            self.on_change()

    def is_usable(self) -> bool:
        """Whether this thread can wait for the loop now."""
        loop = self.get()
        if loop is None or self.blocked or running_loop() is not None:
            return False
        return loop.is_running() or self.driver == threads.task_id()

    def run(self, awaitable: Awaitable[T]) -> T:
        """Wait for a result on a thread that runs no loop. A temporary loop may stand in."""
        import asyncio

        loop = self.get()
        if loop is None or not self.is_usable():
            return asyncio.run(_result(awaitable))
        if not loop.is_running():
            return loop.run_until_complete(awaitable)
        self.waiters.add(me := threads.task_id())
        try:
            result, error = asyncio.run_coroutine_threadsafe(_outcome(awaitable), loop).result()
        finally:
            self.waiters.discard(me)
        if error is not None:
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
