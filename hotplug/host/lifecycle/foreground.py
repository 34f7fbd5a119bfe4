"""Steps the chores where there is no loader: on the thread that starts or stops a host."""

from __future__ import annotations

import contextlib
import sys
import threading
import time
from _queue import Empty, SimpleQueue
from typing import TYPE_CHECKING, Any

from hotplug.concurrency.event_loop import ProgramLoop, last_loop, running_loop
from hotplug.concurrency.scheduler import Scheduler
from hotplug.hooks.dispatch import call_sites
from hotplug.host.lifecycle.callbacks import Callbacks

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

_ABANDONED = 1.0
"""Seconds for which another thread's loop must stand still. `asyncio.run` ends in several runs."""


def drive(scheduler: Scheduler, callbacks: Callbacks, until_idle: bool) -> None:
    """Also turns the program's loop, if nobody else does."""
    woken: SimpleQueue[None] = SimpleQueue()
    usual, scheduler.wake = scheduler.wake, lambda: woken.put(None)
    program, temporary = callbacks.loop, None
    is_owner = threading.get_ident() in (program.driver, threading.main_thread().ident)
    ran_at = time.monotonic()
    try:
        scheduler.step()
        while scheduler if until_idle else _idle(program) and scheduler.is_busy("loop"):
            if program.get() is None and callbacks.pending:
                program.use(temporary := last_loop())
            if (loop := _idle(program)) is None:
                ran_at = time.monotonic()
            if loop and (is_owner or loop is temporary or time.monotonic() > ran_at + _ABANDONED):
                with contextlib.suppress(RuntimeError):  # another thread has started or closed it
                    loop.call_later(0.002, loop.stop)
                    loop.run_forever()
            else:
                with contextlib.suppress(Empty):
                    woken.get(timeout=0.05)
            scheduler.step()
    finally:
        scheduler.wake = usual
        if temporary:
            temporary.close()


def cancel_calls(program: ProgramLoop) -> None:
    """At exit: a task that the program has left inside a hook call would never return."""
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
