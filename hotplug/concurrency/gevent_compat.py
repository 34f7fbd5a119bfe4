"""Everything that hotplug does differently in a process that gevent has patched.

gevent replaces threads, locks, `time.sleep` and `select.poll` with versions made for greenlets.
hotplug needs the real ones. A greenlet would stand still while the program computes, and would
hold the program up while a plugin loads. gevent's locks also lose wake-ups between real threads.
This module never imports gevent: it only looks whether the program has.
"""

from __future__ import annotations

import _thread
import sys
import threading
from collections.abc import Callable
from types import FrameType, ModuleType
from typing import Any

unlisted_threads: dict[int, threading.Thread] = {}
"""By their real ids, the threads that gevent makes `threading` list under a greenlet's id."""


def original(name: str, module: ModuleType = _thread) -> Any:
    """Return a module's attribute as it was before gevent replaced it."""
    now = getattr(module, name)  # Read it first: gevent saves the original before it replaces it.
    saved = getattr(sys.modules.get("gevent.monkey"), "saved", {})
    return saved.get(module.__name__, {}).get(name, now)


def greenlet_finder() -> Callable[[], object] | None:
    """Return `greenlet.getcurrent`, if the program has imported it and it is safe to call.

    A call gives the thread a main greenlet. On a free-threaded build, greenlet can crash when it
    frees that of an ended thread, so there only a program that has imported gevent is asked.
    """
    if "t" in sys.abiflags and "gevent" not in sys.modules:
        return None
    if find := getattr(sys.modules.get("greenlet"), "getcurrent", None):
        make_greenlets_safe_to_hold()
    return find


def make_greenlets_safe_to_hold() -> None:
    """Turn off greenlet's search for what still holds the main greenlet of an ended thread.

    That search has no reference of its own. If another thread lets go meanwhile, Python crashes.
    """
    getattr(sys.modules.get("greenlet._greenlet"), "enable_optional_cleanup", bool)(False)


def current_greenlet() -> object:
    """Return the running greenlet, or `None` if `greenlet_finder` has no way to it."""
    find = greenlet_finder()
    return find() if find else None


def cooperative_sleep() -> Callable[[float], None] | None:
    """Return gevent's `sleep` if this thread runs greenlets, which must go on while it waits."""
    find_hub = getattr(sys.modules.get("gevent._hub_local"), "get_hub_if_exists", None)
    return sys.modules["gevent"].sleep if find_hub and find_hub() else None


def is_fork_wrapper(frame: FrameType) -> bool:
    """Whether a frame belongs to the function that gevent puts in the place of `os.fork`."""
    return frame.f_globals.get("__name__") == "gevent.os"


def listed_threads() -> dict[int, threading.Thread]:
    """Return the table of `threading` without its lock, which an interrupted thread may hold."""
    active: dict[int, threading.Thread] = vars(threading)["_active"]
    return active


def thread_class() -> type[threading.Thread]:
    """Return a class that makes real threads.

    Once gevent is imported it may patch the process at any moment, as in a server's new worker.
    """
    return _ThreadBesideGevent if "gevent.monkey" in sys.modules else _ThreadBeforeGevent


class _ThreadBeforeGevent(threading.Thread):
    """A thread that unlists itself at its end, even if gevent has replaced `get_ident` by then."""

    def _delete(self) -> None:
        listed_threads().pop(original("get_ident")(), None)


class _ThreadBesideGevent(threading.Thread):
    """A real thread, in a process where `Thread.start` would make a greenlet."""

    def start(self) -> None:
        make_greenlets_safe_to_hold()
        self._running: _thread.LockType = original("allocate_lock")()
        self._running.acquire()
        self._ident = original("start_new_thread")(self._run_listed, ())

    def _run_listed(self) -> None:
        self._ident, self._native_id = original("get_ident")(), threading.get_native_id()
        try:
            unlisted_threads[self._ident] = self
            listed = threading.current_thread()
            listed.name = self.name
            # gevent's callback to unlist it would raise if the thread ended during Python's exit.
            vars(listed).pop("_DummyThread__raw_ref", None)
            self.run()
        finally:
            unlisted_threads.pop(self._ident, None)
            listed_threads().pop(threading.get_ident(), None)
            self._running.release()

    def join(self, timeout: float | None = None) -> None:
        if self._running.acquire(timeout=-1 if timeout is None else timeout):
            self._running.release()

    def is_alive(self) -> bool:
        return self._running.locked()
