"""Sees to it that SIGTERM ends a worker of `multiprocessing.Pool`, as it would with no handler.

Python runs a handler once the main thread wakes. A signal that arrives while that thread competes
for a semaphore may not wake it, and `Pool.terminate` takes its workers' semaphore for good just
before it sends SIGTERM. It would then wait for ever. So a thread that hears of the signal through
Python's wake-up descriptor repeats it until the handler has run.
"""

from __future__ import annotations

import os
import signal
import sys
import threading

from hotplug.concurrency import threads
from hotplug.host.shutdown import exit_handlers

_REPEAT_AFTER = 0.5
_pipe: tuple[int, int] | None = None


def listen(*_: object) -> None:
    """Does nothing in any other process, nor if the program has a wake-up descriptor of its own."""
    global _pipe
    process = sys.modules.get("multiprocessing.process")
    if _pipe or not process or "PoolWorker" not in process.current_process().name:
        return
    if not _is_unhandled() or threading.current_thread() is not threading.main_thread():
        return
    _pipe = reading, writing = os.pipe()
    os.set_blocking(writing, False)
    if (earlier := signal.set_wakeup_fd(writing, warn_on_full_buffer=False)) != -1:
        signal.set_wakeup_fd(earlier)
        return
    os.register_at_fork(after_in_child=_disown)
    main = threads.thread_id()
    threads.spawn("sigterm-watch", lambda: _repeat(reading, main))


def after_fork() -> None:
    """multiprocessing has yet to say what this process is."""
    if util := sys.modules.get("multiprocessing.util"):
        util.register_after_fork(util, listen)


def _repeat(reading: int, main: int) -> None:
    while signals := os.read(reading, 256):
        if signal.SIGTERM in signals:
            threads.sleep(_REPEAT_AFTER)
            if _is_unhandled():
                signal.pthread_kill(main, signal.SIGTERM)  # which comes through the pipe again


def _is_unhandled() -> bool:
    """The handler takes itself away when it runs."""
    return signal.getsignal(signal.SIGTERM) is exit_handlers._on_sigterm


def _disown() -> None:
    """In a child of the worker, whose signals are not the worker's."""
    global _pipe
    if _pipe:
        if (current := signal.set_wakeup_fd(-1)) != _pipe[1]:
            signal.set_wakeup_fd(current)
        for end in _pipe:
            os.close(end)
        _pipe = None
