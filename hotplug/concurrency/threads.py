"""Starts and identifies hotplug's threads, whose names begin with `hotplug-`.

They are real threads under gevent too. Code tells callers apart by `thread_id` or `task_id`, and
not by `threading.get_ident`, whose answer changes when gevent patches the process.
"""

from __future__ import annotations

import contextvars
import os
import sys
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from hotplug.concurrency import gevent_compat
from hotplug.concurrency.gevent_compat import listed_threads, original, unlisted_threads

if TYPE_CHECKING:
    import select

Work = Callable[[], object]
TaskId = tuple[int, int]
_RUN_PLUGIN_CODE = ("hotplug-worker", "hotplug-background", "hotplug-shutdown")
_ours: set[int] = set()


def spawn(name: str, target: Work) -> threading.Thread:
    """Start a daemon thread that inherits no context variables, and so no pin.

    Raises `RuntimeError` if the process cannot have another thread.
    """
    run = contextvars.Context().run
    if is_main():
        unlisted_threads[thread_id()] = threading.main_thread()
    kind = gevent_compat.thread_class()
    thread = kind(target=_run_marked, args=(run, target), name=f"hotplug-{name}", daemon=True)
    thread.start()
    return thread


def can_start() -> bool:
    """Whether the process can have another thread."""
    try:
        spawn("probe", lambda: None)
    except RuntimeError:
        return False
    return True


def _run_marked(run: Callable[[Work], object], target: Work) -> None:
    _ours.add(me := thread_id())
    try:
        run(target)
    finally:
        _ours.discard(me)


FIRST_CODE = _run_marked.__code__
"""This code is among the outermost frames of every thread that hotplug has started."""


def join(thread: threading.Thread | None, timeout: float | None = None) -> None:
    """Wait for a thread from `spawn`, unless it is the calling one."""
    if thread and thread.ident != thread_id():
        thread.join(timeout)


def thread_id() -> int:
    """Return the id of the real thread, which is its key in `sys._current_frames()`."""
    ident: int = original("get_ident")()
    return ident


def task_id() -> TaskId:
    """Return an id of the calling thread that also differs between its greenlets."""
    greenlet = gevent_compat.current_greenlet()
    is_spawned = getattr(greenlet, "parent", None) is not None
    return thread_id(), id(greenlet) if is_spawned else 0


def is_main() -> bool:
    """Whether this is the thread that runs signal handlers, in whichever of its greenlets."""
    return threading.get_native_id() in (os.getpid(), threading.main_thread().native_id)


def has_gil() -> bool:
    return bool(getattr(sys, "_is_gil_enabled", lambda: True)())


def is_ours() -> bool:
    """Whether hotplug started the calling thread."""
    return thread_id() in _ours


def runs_no_plugins(name: str) -> bool:
    """Whether a thread of this name does only hotplug's own work."""
    return name.startswith("hotplug-") and not name.startswith(_RUN_PLUGIN_CODE)


def listings() -> tuple[dict[int, threading.Thread], ...]:
    """Return the live tables that between them have each listed thread under its `thread_id`."""
    return unlisted_threads, listed_threads()


def known() -> dict[int, threading.Thread]:
    """Return the threads that `threading` knows, by `thread_id`."""
    return unlisted_threads | listed_threads()


def current_name() -> str:
    """Return this thread's name, and leave no dummy behind for a thread that C code started."""
    thread = listed_threads().get(threading.get_ident())
    if thread is None or thread.name.startswith("Dummy-"):  # A greenlet that has logged is one.
        thread = unlisted_threads.get(thread_id(), thread)
    return str(thread.name) if thread else f"thread {thread_id()}"


def mend_main_id() -> None:
    """Correct the main thread's `native_id`: older Pythons leave a forked child its parent's."""
    main = threading.main_thread()
    if sys.platform == "linux" and not os.path.isdir(f"/proc/self/task/{main.native_id}"):
        vars(main)["_native_id"] = os.getpid()


def after_fork() -> None:
    """Forget the parent's threads in a forked child, where new threads get their ids."""
    _ours.clear()
    unlisted_threads.clear()


def sleep(seconds: float) -> None:
    """Block the real thread. gevent's `time.sleep` would set up an event loop on each of ours."""
    original("sleep", time)(seconds)


def native_local() -> Any:
    """Return real thread-local storage. gevent's can raise at exit once two threads use it."""
    return original("_local")()


def native_poll() -> select.poll:
    """Return a real `poll`. gevent's runs an event loop, which crashes on a second thread."""
    import select

    poll: select.poll = original("poll", select)()
    return poll


def interrupt(thread: int, error: type[BaseException]) -> None:
    """Raise `error` in another thread, as soon as it next runs Python code."""
    if sys.implementation.name == "cpython":
        import ctypes

        raise_in = ctypes.pythonapi.PyThreadState_SetAsyncExc
        raise_in(ctypes.c_ulong(thread), ctypes.py_object(error))
