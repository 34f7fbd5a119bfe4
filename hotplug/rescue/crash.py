"""`--hold-on-error`: the process stays after an uncaught exception, so its work can be saved."""

from __future__ import annotations

import contextlib
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from types import TracebackType

from hotplug.base import exceptions, log, reports
from hotplug.concurrency import threads
from hotplug.hooks.model.spec import describe
from hotplug.host.engine import Engine, Service
from hotplug.host.shutdown import exit_handlers

_POLL_EVERY = 0.05
_THREADS_TIMEOUT = 2.0


def hotplug_crashed(error: BaseException) -> None:
    """The program has crashed, and is held. The frames of `error.__traceback__` have its state."""


class CrashService(Service):
    """A service that declares `hotplug_crashed` and, if the host is to, holds a crashed program."""

    def __init__(self, engine: Engine) -> None:
        self._engine, self._is_armed = engine, engine.settings.hold_on_error
        self._tell_plugins = engine.registry.declare(
            describe(hotplug_crashed, None, False, True, None), None
        )
        if self._is_armed:
            self._previous_hook, sys.excepthook = sys.excepthook, self._on_uncaught

    def stop(self) -> None:
        self._is_armed = False
        if sys.excepthook == self._on_uncaught:
            sys.excepthook = self._previous_hook

    def hold_if_asked(self, error: Exception) -> None:
        """Print the error, hold, and exit. The program may have replaced `sys.excepthook`."""
        if self._should_hold():
            self._is_armed = False
            sys.excepthook(type(error), error, exceptions.traceback_of(error))
            self._hold(error)
            raise SystemExit(1)

    def _on_uncaught(
        self, kind: type[BaseException], error: BaseException, frames: TracebackType | None
    ) -> None:
        self._previous_hook(kind, error, frames)
        if issubclass(kind, Exception) and self._should_hold():
            self._is_armed = False
            self._hold(error)

    def _should_hold(self) -> bool:
        """Only the first process holds: a worker's parent would wait for it for ever."""
        role, is_interactive = self._engine.role, hasattr(sys, "ps1")
        return self._is_armed and not (role.is_worker or is_interactive) and threads.is_main()

    def _hold(self, error: BaseException) -> None:
        from hotplug.instruments.stack import crashed

        self._engine.crash = reports.from_error(error)
        with crashed.showing(exceptions.traceback_of(error)), _ending_signals() as received:
            log.error(
                f"the program has crashed, and process {os.getpid()} is held until Ctrl-C or "
                "SIGTERM\n  `hotplug stacks --locals` shows its frames, and a plugin that answers "
                "hotplug_crashed(error) can save its work"
            )
            self._tell_plugins(error)
            while not received:
                time.sleep(_POLL_EVERY)
        with contextlib.suppress(RuntimeError):
            threads.spawn("shutdown", _exit_despite_threads)


@contextlib.contextmanager
def _ending_signals() -> Iterator[list[int]]:
    """Note Ctrl-C and SIGTERM in a list. A second one acts as it usually does."""
    received: list[int] = []
    usual = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}

    def restore() -> None:
        for number, handler in usual.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def note(number: int, _: object) -> None:
        received.append(number)
        restore()

    for number in usual:
        signal.signal(number, note)
    try:
        yield received
    finally:
        restore()


def _exit_despite_threads() -> None:
    """End the process if Python is waiting for threads of the program that go on running."""
    threads.sleep(_THREADS_TIMEOUT)
    main = threading.main_thread()
    if any(not each.daemon and each is not main for each in threading.enumerate()):
        try:
            exit_handlers.close_all()
            sys.stdout.flush()
        finally:
            os._exit(1)
