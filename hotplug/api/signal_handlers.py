"""Makes it safe for a signal handler to give a host a command, as in a reload on SIGHUP.

A handler interrupts the main thread anywhere, perhaps while that holds a lock which the command
needs: one of hotplug's, of `logging` or of an import. So the command runs on another thread, and
the handler waits for it only briefly.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import functools
import sys
import traceback
from collections.abc import Callable
from types import CodeType, FrameType
from typing import TypeVar

from hotplug.base import log
from hotplug.base.errors import HotplugError
from hotplug.concurrency import locks, threads
from hotplug.host.engine import Engine

T = TypeVar("T")
_TIMEOUT = 2.0


def run_command(engine: Engine, command: Callable[[], T], if_unfinished: T) -> T:
    """Run a command that waits for the host, and return its result."""
    if not _is_in_handler(sys._getframe()):
        return command()
    results: list[T] = []
    errors: list[Exception] = []
    done, has_left = locks.Flag(), locks.Flag()

    def run() -> None:
        try:
            results.append(command())
        except Exception as error:
            if has_left.is_set() and isinstance(error, HotplugError):
                log.error(f"a command from a signal handler failed: {error}")
            errors.append(error)
        done.set()

    if _is_nested():  # If each handler waited inside the last, a burst would overflow the stack.
        has_left.set()
        engine.runtime.pool.submit(run)
        return if_unfinished
    with engine.registry.loop.blocking():
        engine.runtime.pool.submit(run, urgent=True)
        if not done.wait(_TIMEOUT):
            has_left.set()
            log.info("a command from a signal handler goes on after the handler has returned")
    if errors:
        raise errors.pop()
    return results[0] if results else if_unfinished


def _is_in_handler(innermost: FrameType) -> bool:
    if not threads.is_main():
        return False
    # `signal.getsignal` converts to enums, which would make each command 100 µs slower.
    codes = {_code_of(_signal.getsignal(number)) for number in range(1, _signal.NSIG)}
    return any(frame.f_code in codes for frame, _ in traceback.walk_stack(innermost))


def _is_nested() -> bool:
    """Whether this handler has interrupted another one's command."""
    frames = traceback.walk_stack(sys._getframe())
    commands = [frame for frame, _ in frames if frame.f_code is run_command.__code__]
    return len(commands) > 1 and _is_in_handler(commands[1])


def _code_of(handler: object) -> CodeType | None:
    while isinstance(handler, functools.partial):
        handler = handler.func
    if callable(handler) and not hasattr(handler, "__code__"):
        handler = type(handler).__call__
    return getattr(handler, "__code__", None)
