"""Steps the scheduler where there is no loader: on the thread that starts or stops a host."""

from __future__ import annotations

import contextlib
import sys
import time
from _queue import Empty, SimpleQueue
from typing import TYPE_CHECKING, Any

from hotplug.concurrency import threads
from hotplug.concurrency.event_loop import ProgramLoop, last_loop, running_loop
from hotplug.concurrency.pool import Pool
from hotplug.concurrency.scheduler import Scheduler
from hotplug.hooks.dispatch import call_sites
from hotplug.host.lifecycle.callbacks import Callbacks

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

_ABANDONED = 1.0
"""Another thread's loop counts as abandoned once it has stood still for this many seconds. A
shorter stop may be a pause between the several runs in which `asyncio.run` ends."""


def run_tasks(scheduler: Scheduler, callbacks: Callbacks, pool: Pool, to_the_end: bool) -> None:
    """Step the scheduler on this thread, and turn the program's loop if nobody else does.

    Without `to_the_end`, return once no task waits for a loop that only this thread would turn.
    """
    woken: SimpleQueue[None] = SimpleQueue()
    program, temporary = callbacks.loop, None
    is_main = threads.is_main()
    owns_loop, ran_at = is_main or program.driver == threads.task_id(), time.monotonic()
    with scheduler.wake.redirected(lambda: woken.put(None)), contextlib.ExitStack() as closing:
        scheduler.step()
        while scheduler if to_the_end else _idle(program) and scheduler.is_busy("loop"):
            if program.get() is None and callbacks.pending:
                program.use(temporary := last_loop())
                closing.callback(temporary.close)
            if (loop := _idle(program)) is None:
                ran_at = time.monotonic()
            is_ours = owns_loop or loop is temporary or time.monotonic() > ran_at + _ABANDONED
            has_helped = pool.run_waiting_here()
            if loop and is_ours:
                _turn_briefly(loop)
            elif not has_helped:
                with contextlib.suppress(Empty):
                    woken.get(timeout=0.05)
            scheduler.step()


def _turn_briefly(loop: AbstractEventLoop) -> None:
    with contextlib.suppress(RuntimeError):  # Another thread has started or closed it.
        loop.call_later(0.002, loop.stop)
        loop.run_forever()


def cancel_calls(program: ProgramLoop) -> None:
    """At exit, cancel each task that the program has left in a hook call, which would never end."""
    if loop := _idle(program):
        for task in sys.modules["asyncio"].all_tasks(loop):
            if _is_in_call(task.get_coro()):
                task.cancel()


def _idle(program: ProgramLoop) -> AbstractEventLoop | None:
    loop = program.get()
    return loop if loop is not None and not loop.is_running() and running_loop() is None else None


def _is_in_call(coroutine: Any) -> bool:
    while code := getattr(coroutine, "cr_code", None):
        if call_sites.holds_tokens(code):
            return True
        coroutine = coroutine.cr_await
    return False
