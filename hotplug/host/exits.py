"""Runs clean-ups when the process ends: at exit, after Ctrl-C, and on SIGTERM."""

from __future__ import annotations

import atexit
import contextlib
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from types import FrameType
from typing import Any

from hotplug.base import reports, threads
from hotplug.base.loops import running_loop
from hotplug.host.engine import is_inside_call

_SPARE = 5.0
_BEFORE_QUEUES_CLOSE = 100
_closers: dict[Callable[[], None], float] = {}
"""What to call, and the seconds that it may need."""
_terminating: threading.Thread | None = None


def register(close: Callable[[], None], seconds: float) -> None:
    _closers[close] = seconds
    atexit.unregister(close_all)
    atexit.register(close_all)
    with contextlib.suppress(ValueError):  # only the main thread may set a handler
        if signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
            signal.signal(signal.SIGTERM, _on_sigterm)
    if (multiprocessing := sys.modules.get("multiprocessing.util")) and _is_child():
        _close_with_child(multiprocessing)
        multiprocessing.register_after_fork(multiprocessing, _close_with_child)


def after_fork() -> None:
    global _terminating
    _terminating = None
    if multiprocessing := sys.modules.get("multiprocessing.util"):
        multiprocessing.register_after_fork(multiprocessing, _close_with_child)


def _is_child() -> bool:
    process = sys.modules["multiprocessing.process"]
    return bool(process.parent_process()) or hasattr(process.current_process(), "_inheriting")


def _close_with_child(multiprocessing: Any) -> None:
    """Its children end with `os._exit`, which runs no `atexit` function."""
    multiprocessing.Finalize(None, close_all, exitpriority=_BEFORE_QUEUES_CLOSE)


def unregister(close: Callable[[], None]) -> None:
    _closers.pop(close, None)
    with contextlib.suppress(ValueError):
        if not _closers and signal.getsignal(signal.SIGTERM) is _on_sigterm:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)


def close_all() -> None:
    if _terminating and _terminating is not threading.current_thread():
        _terminating.join()  # it ends the process
    for close in reversed(list(_closers)):
        close()


def _on_sigterm(number: int, frame: FrameType | None) -> None:
    global _terminating
    if signal.getsignal(signal.SIGTERM) is not _on_sigterm:
        return  # the program has its own handler, which calls the one before it
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    limit = min(max(_closers.values(), default=0) + _SPARE, threading.TIMEOUT_MAX / 2)
    threads.spawn("terminator", lambda: _die(after=limit))
    # This thread must go on if a call has to return on it, if it runs the loop, or if it is in
    # the middle of something that the clean-ups will need.
    if is_inside_call() or running_loop() or _is_entangled(frame):
        _terminating = threads.spawn("shutdown", _close_and_die)
    else:
        _close_and_die()


def _is_entangled(frame: FrameType | None) -> bool:
    for each, _ in traceback.walk_stack(frame) if frame else ():
        module = each.f_globals.get("__name__", "")
        if module.startswith("hotplug.cli"):
            return False  # from here on it is only `hotplug serve` that started the program
        if module.startswith("logging") or reports.is_machinery(each.f_code.co_filename):
            return True
    return False


def _close_and_die() -> None:
    try:
        close_all()
        for stream in (sys.stdout, sys.stderr):
            stream.flush()
    finally:
        _die()


def _die(after: float = 0) -> None:
    time.sleep(after)
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(0.5)
    os._exit(128 + signal.SIGTERM)  # process 1 of a container ignores the signal's default
