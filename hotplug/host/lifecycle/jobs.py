"""What runs for as long as a generation is live: `while_live` generators and `background` jobs."""

from __future__ import annotations

import functools
import inspect
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator
from typing import Any, Protocol

from hotplug.base import log, reports
from hotplug.base.errors import Problem, UsageError
from hotplug.concurrency import locks, threads
from hotplug.concurrency.scheduler import Scheduler, Task, Wait
from hotplug.hooks.model.params import innermost
from hotplug.host.lifecycle.callbacks import NO_LOOP, AsyncCallbackRun, CallbackRun, Callbacks
from hotplug.loading.generation import Generation
from hotplug.loading.lifetime import Callback, JobRequest

_ONE_YIELD = "a @while_live generator must yield exactly once"
_DONE = object()
_RETRY_PAUSE = 0.1
_FIRST_RESTART_PAUSE, _LONGEST_RESTART_PAUSE = 0.25, 60.0


class Vitals:
    """Whether a job has died, and when it starts again. Tasks write it, and any thread reads it."""

    def __init__(self, owner: Generation, what: str, callbacks: Callbacks, restarts: bool) -> None:
        self.owner, self.what = owner, what
        self.death: Problem | None = None
        """This says how the job ended, from when it raises until it starts again."""
        self._callbacks, self._restarts = callbacks, restarts
        self._pause, self._started = 0.0, time.monotonic()

    def die(self, problem: Problem, outlook: str = "") -> None:
        self.death = problem._replace(message=f"{self.what} has died{outlook}: {problem.message}")
        self._callbacks.on_job_death(self.owner, self.death)

    def revive(
        self, problem: Problem, is_ending: Callable[[], bool]
    ) -> Generator[Wait, None, bool]:
        """Record that the job has raised, and return whether it is to start again now."""
        if is_ending():
            return False
        if not self._restarts:
            self.die(problem)
            return False
        if time.monotonic() - self._started > _LONGEST_RESTART_PAUSE:
            self._pause = 0.0  # It had recovered, so this is a new trouble.
        self._pause = min(self._pause * 2 or _FIRST_RESTART_PAUSE, _LONGEST_RESTART_PAUSE)
        self.die(problem, f", and starts again after {self._pause:g} s")
        yield Wait(is_ending, time.monotonic() + self._pause)
        self.death, self._started = None, time.monotonic()
        return not is_ending()


class Job(Protocol):
    """A `while_live` generator or a `background` function of one generation."""

    function: Callback
    vitals: Vitals

    @property
    def over(self) -> bool: ...

    def begin(self) -> Task: ...

    def end(self) -> Task: ...


def while_live(
    owner: Generation, function: Callback, callbacks: Callbacks, scheduler: Scheduler
) -> Job:
    vitals = Vitals(owner, f"@while_live {_name(function)}", callbacks, restarts=False)
    if not inspect.isasyncgenfunction(innermost(function)):
        return _WhileLive(vitals, function, callbacks)
    return _LoopJob(vitals, _while_live_async, function, callbacks, scheduler)


def background(
    owner: Generation, request: JobRequest, callbacks: Callbacks, scheduler: Scheduler
) -> Job:
    function = request.function
    vitals = Vitals(owner, f"@background {_name(function)}", callbacks, request.restart)
    if not inspect.iscoroutinefunction(innermost(function)):
        return _ThreadJob(vitals, function, callbacks)
    return _LoopJob(vitals, _job_async, function, callbacks, scheduler)


def inherit(owner: Generation, parents: Job, callbacks: Callbacks) -> Job | None:
    """In a forked child, carry on with a job if it is a plain generator at its `yield`."""
    if not isinstance(parents, _WhileLive) or parents.generator is None:
        return None
    vitals = Vitals(owner, parents.vitals.what, callbacks, restarts=False)
    carried = _WhileLive(vitals, parents.function, callbacks)
    carried.generator = parents.generator
    return carried


def _name(function: Callback) -> str:
    return str(getattr(function, "__name__", "function"))


class _WhileLive:
    """A plain `while_live` generator, whose two parts run as two callbacks."""

    def __init__(self, vitals: Vitals, function: Callback, callbacks: Callbacks) -> None:
        self._call = functools.partial(callbacks.call, vitals.owner, vitals.what)
        self.vitals, self.function = vitals, function
        self._problem: Problem | None = None
        self.generator: Generator[Any, None, Any] | None = None
        self._lock = locks.native_lock()
        self.over = False

    def begin(self) -> Task:
        yield from self._call(self._enter)
        if self._problem:
            self.vitals.die(self._problem)

    def end(self) -> Task:
        yield from self._call(self._leave)
        self.over = True

    def _enter(self) -> None:
        with self._lock:  # If this part is slow, the other still comes after it.
            try:
                generator = self.function()
                if next(generator, _DONE) is _DONE:
                    raise UsageError(_ONE_YIELD)
            except BaseException as error:
                self._problem = reports.from_error(error)
                raise
            self.generator = generator

    def _leave(self) -> None:
        with self._lock:
            generator, self.generator = self.generator, None
            if generator and next(generator, _DONE) is not _DONE:
                generator.close()
                raise UsageError(_ONE_YIELD)


class _ThreadJob:
    """A plain `background` function, on a thread of its own."""

    def __init__(self, vitals: Vitals, function: Callback, callbacks: Callbacks) -> None:
        self.vitals, self.function, self._callbacks = vitals, function, callbacks
        self._run = self._new_run()
        self._stop = locks.Flag()

    @property
    def over(self) -> bool:
        return self._run.over

    def begin(self) -> Task:
        while True:
            yield from self._start_thread()
            self._callbacks.pending.pop(self._run, None)
            yield Wait(lambda: self._run.over or self._stop.is_set())
            problem = self._run.problem
            if not (problem and (yield from self.vitals.revive(problem, self._stop.is_set))):
                return
            self._run = self._new_run()

    def _new_run(self) -> CallbackRun:
        return CallbackRun(self.vitals.owner, self.vitals.what, self._callbacks.wake)

    def _start_thread(self) -> Task:
        run = self._run
        work = functools.partial(run.execute, functools.partial(self.function, self._stop))
        while not self._stop.is_set():
            try:
                threads.spawn(f"background-{run.owner and run.owner.label}", work)
                return
            except RuntimeError as error:
                if run not in self._callbacks.pending:
                    self._callbacks.pending[run] = "is waiting for a thread"
                    log.warning(f"{run.title} is waiting for a thread ({error})")
            yield Wait(self._stop.is_set, time.monotonic() + _RETRY_PAUSE)
        run.finish()

    def end(self) -> Task:
        self._stop.set()
        yield from self._callbacks.await_end(self._run)


class _LoopJob:
    """A task that waits for a loop, and begins again on a new one if the program replaces it."""

    def __init__(
        self,
        vitals: Vitals,
        work: Callable[[Callback, Callable[[], None]], Awaitable[None]],
        function: Callback,
        callbacks: Callbacks,
        scheduler: Scheduler,
    ) -> None:
        self.vitals, self._work, self.function = vitals, work, function
        self._callbacks, self._scheduler = callbacks, scheduler
        self._task: AsyncCallbackRun | None = None
        self._ready = self._ending = False

    @property
    def over(self) -> bool:
        return self._ending and (self._task is None or self._task.over)

    def begin(self) -> Task:
        self._scheduler.add(self._supervise())
        loop = self._callbacks.loop.get()
        if loop is not None and (loop.is_running() or self._callbacks.loop.driver):
            yield self._until_ready()

    def end(self) -> Task:
        if self._task and self._task.began:
            yield self._until_ready()  # Cancelling it halfway would skip the part after `yield`.
        self._ending = True
        if self._task:
            self._task.cancel()
            yield from self._callbacks.await_end(self._task)

    def _until_ready(self) -> Wait:
        deadline = time.monotonic() + self._callbacks.timeout
        return Wait(lambda: self._ready or (self._task and self._task.over), deadline, "loop")

    def _supervise(self) -> Task:
        callbacks, vitals = self._callbacks, self.vitals
        used: AsyncCallbackRun | None = None  # The program cut this run short: avoid its loop.
        while True:
            task = AsyncCallbackRun(vitals.owner, vitals.what, callbacks.wake)
            yield from callbacks.wait_for(task, NO_LOOP, functools.partial(self._can_go, used))
            if self._ending:
                return
            if not (loop := callbacks.loop.get()):
                continue
            self._ready = False
            task.start(loop, functools.partial(self._work, self.function, self._set_ready))
            self._task = task
            yield Wait(functools.partial(self._is_done, task))
            if problem := task.problem:
                goes_on, used = (yield from vitals.revive(problem, lambda: self._ending)), None
            else:
                goes_on, used = task.was_cut_short, task
            if not goes_on:
                return

    def _can_go(self, used: AsyncCallbackRun | None) -> bool:
        return self._ending or self._callbacks.loop.get() not in (None, used and used.loop)

    def _is_done(self, task: AsyncCallbackRun) -> bool:
        return self._ending or task.over

    def _set_ready(self) -> None:
        self._ready = True
        self._callbacks.wake()


async def _job_async(function: Callback, ready: Callable[[], None]) -> None:
    ready()
    await function()


async def _while_live_async(function: Callback, ready: Callable[[], None]) -> None:
    """Run both parts in one task, as `async with` blocks round the `yield` expect."""
    import asyncio

    generator: AsyncGenerator[Any, None] = function()
    if await anext(generator, _DONE) is _DONE:
        raise UsageError(_ONE_YIELD)
    ready()
    try:
        await asyncio.get_running_loop().create_future()
    except asyncio.CancelledError as cancellation:
        ending = cancellation
    if task := asyncio.current_task():
        task.uncancel()
    if await anext(generator, _DONE) is not _DONE:
        await generator.aclose()
        raise UsageError(_ONE_YIELD)
    raise ending
