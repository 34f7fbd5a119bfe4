"""Runs plugins' callbacks for tasks: plain ones on a thread, async ones on the program's loop."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import inspect
import math
import time
from collections.abc import Awaitable, Callable, Generator
from types import FrameType
from typing import TYPE_CHECKING, Any

from hotplug.base import exceptions, log, reports
from hotplug.base.errors import Problem
from hotplug.concurrency.event_loop import ProgramLoop
from hotplug.concurrency.pool import Pool
from hotplug.concurrency.scheduler import Scheduler, Task, Wait
from hotplug.loading.generation import Generation

if TYPE_CHECKING:
    import asyncio

NO_LOOP = "is waiting for an event loop"
_NOTHING = ("", math.inf)


class CallbackRun:
    """One run of a callback. Any thread may read `over`."""

    def __init__(self, owner: Generation | None, what: str, wake: Callable[[], None]) -> None:
        self.owner, self.what, self._wake = owner, what, wake
        self.began = self.finished = False
        self.problem: Problem | None = None
        """This describes the error that it raised, if it raised one."""
        self.value: Any = None

    @property
    def over(self) -> bool:
        return self.finished

    @property
    def title(self) -> str:
        owner = self.owner
        return f"{owner.label}: {self.what} of generation {owner.number}" if owner else self.what

    def execute(self, function: Callable[[], Any], interruptible: bool = False) -> None:
        try:
            self.began = True
            self._wake()
            self.value = function()
        except BaseException as error:
            if interruptible and exceptions.is_a(error, KeyboardInterrupt):
                raise
            self.report(error)
        finally:
            self.finish()

    def report(self, error: BaseException) -> None:
        self.problem = reports.from_error(error)
        if self.owner:
            self.owner.errors += 1
        log.error(reports.render(f"{self.title} raised", self.problem))

    def finish(self, _: object = None) -> None:
        self.finished = True
        self._wake()


class AsyncCallbackRun(CallbackRun):
    """A run on the program's loop."""

    def start(self, loop: asyncio.AbstractEventLoop, make: Callable[[], Awaitable[Any]]) -> None:
        self.loop = loop
        self.cancelled = False
        self._task: asyncio.Task[None] | None = None
        self._soon(functools.partial(self._create, make))

    @property
    def over(self) -> bool:
        return self.finished or self.loop.is_closed()

    @property
    def was_cut_short(self) -> bool:
        """Whether the program ended it, as `asyncio.run` does to every task when it is done."""
        return self.cancelled or not self.finished or not self.began

    def cancel(self) -> None:
        self._soon(lambda: self._task and self._task.cancel())

    def _soon(self, callback: Callable[[], object]) -> None:
        with contextlib.suppress(RuntimeError):  # The loop has closed, so `over` is true.
            self.loop.call_soon_threadsafe(callback, context=contextvars.Context())

    def _create(self, make: Callable[[], Awaitable[Any]]) -> None:
        self._task = self.loop.create_task(self._run(make), name=f"hotplug {self.title}")
        self._task.add_done_callback(self.finish)

    async def _run(self, make: Callable[[], Awaitable[Any]]) -> None:
        import asyncio

        self.began = True
        try:
            await make()
        except asyncio.CancelledError:
            self.cancelled = True
        except (Exception, SystemExit) as error:
            self.report(error)


def runs_callback(frame: FrameType) -> bool:
    """Whether this is the frame from which the host calls a plugin's callback."""
    return frame.f_code in (CallbackRun.execute.__code__, AsyncCallbackRun._run.__code__)


class Callbacks:
    """Runs callbacks for tasks, logs what they raise, and waits for none for ever."""

    def __init__(self, scheduler: Scheduler, pool: Pool, loop: ProgramLoop, timeout: float) -> None:
        self.loop = loop
        self.timeout = max(timeout, 1.0)
        """After this many seconds, the next callback no longer waits for one that still runs."""
        self.run_inline = True
        """Plain callbacks run on the stepping thread at a start or a stop, and else in the pool."""
        self.pending: dict[CallbackRun, str] = {}
        """These runs cannot begin yet, for the reason that `status` shows."""
        self.inline = _NOTHING
        """This says what runs on the stepping thread, and since when."""
        self.on_job_death: Callable[[Generation, Problem], None] = lambda owner, problem: None
        self._scheduler, self._pool = scheduler, pool

    def pending_by_plugin(self) -> dict[str, list[str]]:
        found: dict[str, list[str]] = {}
        for run, why in self.pending.copy().items():
            if run.owner:
                found.setdefault(run.owner.label, []).append(f"{run.what} {why}")
        return found

    def wake(self) -> None:
        self._scheduler.wake()

    def call(
        self, owner: Generation | None, what: str, function: Callable[..., Any], *arguments: object
    ) -> Generator[Wait, None, bool]:
        """Run a callback to its end, and say whether it succeeded. A failure is logged."""
        run, work = CallbackRun(owner, what, self.wake), functools.partial(function, *arguments)
        if inspect.iscoroutinefunction(function):
            return (yield from self._await(run, work))
        if not self.run_inline:
            self._pool.submit(functools.partial(run.execute, work))
            yield Wait(lambda: run.began, on="thread")  # Its time in the queue is not its fault.
        else:
            self.inline = (run.title, time.monotonic())
            run.execute(work, interruptible=True)
            self.inline = _NOTHING
        yield from self.await_end(run)
        if inspect.isawaitable(run.value):
            return (yield from self._await(run, lambda: run.value))
        return run.over and not run.problem

    def await_end(self, run: CallbackRun) -> Task:
        deadline = time.monotonic() + self.timeout
        if isinstance(run, AsyncCallbackRun):
            yield Wait(lambda: run.over, deadline, "loop")
        else:
            yield Wait(lambda: run.over, deadline, "thread")
        if not run.over:
            log.warning(f"{run.title} has not returned after {self.timeout:g} s; going on")

    def wait_for(self, run: CallbackRun, why: str, until: Callable[[], object]) -> Task:
        self.pending[run] = why
        try:
            yield Wait(until)
        finally:
            del self.pending[run]

    def _await(self, run: CallbackRun, make: Callable[[], Any]) -> Generator[Wait, None, bool]:
        while True:
            yield from self.wait_for(run, NO_LOOP, self.loop.get)
            if loop := self.loop.get():
                task = AsyncCallbackRun(run.owner, run.what, self.wake)
                task.start(loop, make)
                yield from self.await_end(task)
                if task.began and task.over and task.was_cut_short:
                    log.warning(f"{task.title} was cut short, as the program ended its event loop")
                    return False
                if task.began or not task.over:
                    return task.over and not task.problem
