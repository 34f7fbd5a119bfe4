"""Runs clean-ups when the process ends: at exit, after Ctrl-C, and on SIGTERM."""

from __future__ import annotations

import atexit
import contextlib
import os
import signal
import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

from hotplug.concurrency import locks, sigterm, threads
from hotplug.concurrency.event_loop import running_loop
from hotplug.host.shutdown import call_gate

_CLEAN_UP_TIMEOUT = 5.0
_BEFORE_QUEUES_CLOSE = 100
_closers: dict[Callable[[], None], float] = {}
"""This has what to call at the end, and the seconds for which its calls may drain."""
_terminating: threading.Thread | None = None
_signalled = False
_closing = locks.native_lock()
"""It is held while the closers run, so that SIGTERM does not end the process half way."""


def register(close: Callable[[], None], seconds: float) -> None:
    _closers[close] = seconds
    atexit.unregister(close_all)
    atexit.register(close_all)
    sigterm.install(_on_sigterm, _begin_terminating)
    if (multiprocessing := sys.modules.get("multiprocessing.util")) and is_multiprocessing_child():
        _close_with_child(multiprocessing)
        multiprocessing.register_after_fork(multiprocessing, _close_with_child)


def after_fork() -> None:
    global _terminating, _signalled, _closing
    _terminating, _signalled, _closing = None, False, locks.native_lock()
    sigterm.after_fork()
    if multiprocessing := sys.modules.get("multiprocessing.util"):
        multiprocessing.register_after_fork(multiprocessing, _close_with_child)


def is_multiprocessing_child() -> bool:
    process = sys.modules.get("multiprocessing.process")
    if process is None:
        return False
    return bool(process.parent_process()) or hasattr(process.current_process(), "_inheriting")


def _close_with_child(multiprocessing: Any) -> None:
    """Hook into the end of a multiprocessing child, whose `os._exit` runs no `atexit` function."""
    multiprocessing.Finalize(None, close_all, exitpriority=_BEFORE_QUEUES_CLOSE)


def unregister(close: Callable[[], None]) -> None:
    _closers.pop(close, None)
    if not _closers:
        sigterm.uninstall()


def close_all() -> None:
    threads.join(_terminating)  # it ends the process
    try:
        with _closing:
            for close in reversed(list(_closers)):
                close()
    finally:
        if _signalled:
            _flush_and_die()


def is_terminating() -> bool:
    return _signalled


def watch_threads(born: set[threading.Thread]) -> None:
    """Run the clean-ups once the only threads left are those that the first load started.

    Python joins threads before `atexit`, so it would wait for ever for one that a plugin stops in
    a clean-up.
    """

    def others() -> list[threading.Thread]:
        return [t for t in threading.enumerate() if t.is_alive() and not (t.daemon or t in born)]

    def close_when_alone() -> None:
        while any(thread.is_alive() for thread in born):
            if not (running := others()):
                close_all()
                return
            running[0].join(0.5)

    if born:
        threads.spawn("exit-watch", close_when_alone)


def _on_sigterm(number: int, frame: FrameType | None) -> None:
    if not sigterm.is_installed() and not _would_end(sys._getframe(1)):
        return
    is_closing = _closing.locked()
    _begin_terminating()
    # Stand still, as a dead program would. Not for long: this thread may hold a lock that a
    # clean-up needs. And not at all if it has a call to return, the loop or the closers to run.
    if _terminating and not (call_gate.is_inside_call() or running_loop() or is_closing):
        _terminating.join(call_gate.WAIT)


def _begin_terminating() -> None:
    global _terminating, _signalled
    has_begun, _signalled = _signalled, True
    with contextlib.suppress(ValueError):  # Off the main thread, the kernel has reset it already.
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
    if has_begun:
        return
    limit = min(max(_closers.values(), default=0) + _CLEAN_UP_TIMEOUT, threading.TIMEOUT_MAX / 2)
    try:
        threads.spawn("terminator", lambda: _die(after=limit))
        _terminating = threads.spawn("shutdown", close_all)
    except RuntimeError:  # No thread is to be had, as during the exit of Python 3.12.
        if not _closing.locked():
            close_all()


def _would_end(handler: FrameType) -> bool:
    """Guess whether the program's own handler, which has called ours, wants the process to end.

    It takes ours for another library's. Had it found the default there, it would either have ended
    the process itself or carried on.
    """
    return not {"kill", "raise_signal", "exit", "_exit"}.isdisjoint(handler.f_code.co_names)


def _flush_and_die() -> None:
    try:
        for stream in (sys.stdout, sys.stderr):
            stream.flush()
    finally:
        _die()


def _die(after: float = 0) -> None:
    threads.sleep(after)
    os.kill(os.getpid(), signal.SIGTERM)
    threads.sleep(0.5)
    os._exit(128 + signal.SIGTERM)  # Process 1 of a container ignores the signal's default.
