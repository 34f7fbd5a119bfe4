"""What runs for as long as a generation is live: `while_live` generators and `background` jobs."""

from __future__ import annotations

import functools
import inspect
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator
from typing import Any, Protocol

from hotplug.base import log
from hotplug.base.errors import UsageError
from hotplug.concurrency import locks, threads
from hotplug.concurrency.scheduler import Scheduler, Task, Wait
from hotplug.hooks.model.params import innermost
from hotplug.host.lifecycle.callbacks import NO_LOOP, AsyncCallbackRun, CallbackRun, Callbacks
from hotplug.loading.generation import Generation
from hotplug.loading.lifetime import Callback

_ONE_YIELD = "a @while_live generator must yield exactly once"
_DONE = object()
_RETRY_PAUSE = 0.1


class Job(Protocol):
    """A `while_live` generator or a `background` function of one generation."""

    function: Callback

    @property
    def over(self) -> bool: ...

    def begin(self) -> Task: ...

    def end(self) -> Task: ...


def while_live(
    owner: Generation, function: Callback, callbacks: Callbacks, scheduler: Scheduler
) -> Job:
    what = f"@while_live {_name(function)}"
    if not inspect.isasyncgenfunction(innermost(function)):
        return _WhileLive(owner, what, function, callbacks)
    return _LoopJob(owner, what, _while_live_async, function, callbacks, scheduler)


def background(
    owner: Generation, function: Callback, callbacks: Callbacks, scheduler: Scheduler
) -> Job:
    what = f"@background {_name(function)}"
    if not inspect.iscoroutinefunction(innermost(function)):
        return _ThreadJob(CallbackRun(owner, what, callbacks.wake), function, callbacks)
    return _LoopJob(owner, what, _job_async, function, callbacks, scheduler)


def inherit(owner: Generation, parents: Job, callbacks: Callbacks) -> Job | None:
    """In a forked child, carry on with a job if it is a plain generator at its `yield`."""
    if not isinstance(parents, _WhileLive) or parents.generator is None:
        return None
    carried = _WhileLive(
        owner, f"@while_live {_name(parents.function)}", parents.function, callbacks
    )
    carried.generator = parents.generator
    return carried


def _name(function: Callback) -> str:
    return str(getattr(function, "__name__", "function"))


class _WhileLive:
    """A plain `while_live` generator, whose two parts run as two callbacks."""

    def __init__(self, owner: Generation, what: str, function: Callback, callbacks: Callbacks):
        self._call = functools.partial(callbacks.call, owner, what)
        self.function = function
        self.generator: Generator[Any, None, Any] | None = None
        self._lock = locks.native_lock()
        self.over = False

    def begin(self) -> Task:
        yield from self._call(self._enter)

    def end(self) -> Task:
        yield from self._call(self._leave)
        self.over = True

    def _enter(self) -> None:
        with self._lock:  # If this part is slow, the other still comes after it.
            generator = self.function()
            if next(generator, _DONE) is _DONE:
                raise UsageError(_ONE_YIELD)
            self.generator = generator

    def _leave(self) -> None:
        with self._lock:
            generator, self.generator = self.generator, None
            if generator and next(generator, _DONE) is not _DONE:
                generator.close()
                raise UsageError(_ONE_YIELD)


class _ThreadJob:
    """A plain `background` function, on a thread of its own."""

    def __init__(self, run: CallbackRun, function: Callback, callbacks: Callbacks) -> None:
        self._run, self.function, self._callbacks = run, function, callbacks
        self._stop = locks.Flag()

    @property
    def over(self) -> bool:
        return self._run.over

    def begin(self) -> Task:
        yield from self._start_thread()
        self._callbacks.pending.pop(self._run, None)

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
        owner: Generation,
        what: str,
        work: Callable[[Callback, Callable[[], None]], Awaitable[None]],
        function: Callback,
        callbacks: Callbacks,
        scheduler: Scheduler,
    ) -> None:
        self._owner, self._what, self._work, self.function = owner, what, work, function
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
        callbacks = self._callbacks
        while self._task is None or self._task.was_cut_short:
            task, used = AsyncCallbackRun(self._owner, self._what, callbacks.wake), self._task
            yield from callbacks.wait_for(task, NO_LOOP, functools.partial(self._can_go, used))
            if self._ending:
                return
            if loop := callbacks.loop.get():
                self._ready = False
                task.start(loop, functools.partial(self._work, self.function, self._set_ready))
                self._task = task
                yield Wait(functools.partial(self._is_done, task))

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
