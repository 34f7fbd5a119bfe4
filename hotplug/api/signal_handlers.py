"""Makes it safe for a signal handler to give a host a command, as in a reload on SIGHUP.

A handler interrupts the main thread anywhere, perhaps while that holds a lock which the command
needs: one of hotplug's, of `logging` or of an import. So the command runs on another thread, and
the handler waits for it only briefly.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import contextlib
import functools
import os
import sys
import traceback
from collections import OrderedDict
from collections.abc import Callable, Hashable
from types import CodeType, FrameType
from typing import TypeVar

from hotplug.base import log
from hotplug.base.errors import HotplugError
from hotplug.concurrency import locks, threads
from hotplug.host.engine import Engine

T = TypeVar("T")
_TIMEOUT = 2.0


class _Backlog:
    """The commands for which no handler waits. They run in order, and share one thread."""

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self._waiting: OrderedDict[Hashable, threads.Work] = OrderedDict()
        self._draining = locks.native_lock()

    def add(self, engine: Engine, key: Hashable, work: threads.Work) -> None:
        """Queue `work`, in place of any with the same key that has not begun."""
        self._waiting.pop(key, None)
        self._waiting[key] = work
        self._start(engine)

    def _start(self, engine: Engine) -> None:
        if self._waiting and self._draining.acquire(blocking=False):
            engine.runtime.pool.submit(lambda: self._drain(engine))

    def _drain(self, engine: Engine) -> None:
        try:
            with contextlib.suppress(KeyError):  # Nothing is left.
                while True:
                    self._waiting.popitem(last=False)[1]()
        finally:
            self._draining.release()
            self._start(engine)


_backlog = _Backlog()
os.register_at_fork(after_in_child=_backlog.clear)


def run_command(
    engine: Engine, command: Callable[[], T], if_unfinished: T, merge_as: Hashable = None
) -> T:
    """Run a command that waits for the host, and return its result.

    In a burst of signals, one run serves all the waiting commands that have the same `merge_as`.
    """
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
        _backlog.add(engine, (engine, merge_as or run), run)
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
