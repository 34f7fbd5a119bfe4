"""Controls what the kernel does with SIGTERM, beneath the Python handler that hotplug installs.

Python runs a handler only when the main thread next runs Python code, which in a long C call may
be never. Two measures keep that from making the process immortal:

- While there is nothing to clean up, the kernel's action stays the default, so the process ends at
  once. `catch` switches it to Python's handler, and unlike `signal.signal` works on any thread.
- That action is set with `SA_RESETHAND`, so the kernel resets it when the signal arrives. A thread
  polls for this, and so hears of the signal whatever the main thread does. Python's wake-up
  descriptor would be quicker, but it belongs to the program's event loop.

Both need Linux's `struct sigaction`. Elsewhere the Python handler is all that there is.
"""

from __future__ import annotations

import contextlib
import functools
import signal
import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

from hotplug.concurrency import locks, threads

_POLL_EVERY = 0.2
_ON_STACK, _RESET_ON_DELIVERY = 0x08000000, 0x80000000

_handler: Callable[[int, FrameType | None], None] | None = None
_on_unhandled: Callable[[], None] = lambda: None  # noqa: E731 - `install` replaces it
_pythons_action: Any = None
"""This is the C function that queues a Python handler. It is `None` if we cannot switch to it."""
_is_wanted = False
_watcher: tuple[threading.Thread, locks.Flag] | None = None


def install(
    handler: Callable[[int, FrameType | None], None], unhandled: Callable[[], None]
) -> None:
    """Take SIGTERM, if the program has left it at its default and this is the main thread.

    If the signal arrives and `handler` does not run soon, `unhandled` runs on another thread.
    """
    global _handler, _on_unhandled, _pythons_action
    if hasattr(sys.modules.get("uwsgi"), "worker_id"):
        return  # uWSGI sets its handlers from C, so Python takes them for the default.
    with contextlib.suppress(ValueError):
        if signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
            signal.signal(signal.SIGTERM, handler)
            _handler, _on_unhandled = handler, unhandled
            action = _read_action()
            is_understood = action is not None and action.flags & _ON_STACK  # Python sets this.
            _pythons_action = action.function if is_understood else None
            _apply()


def uninstall() -> None:
    global _is_wanted, _watcher
    _is_wanted, watcher, _watcher = False, _watcher, None
    if watcher:
        watcher[1].set()
        threads.join(watcher[0], _POLL_EVERY)
    with contextlib.suppress(ValueError):
        if is_installed():
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
    _apply()  # Off the main thread, only the kernel's action can be put back.


def is_installed() -> bool:
    return _handler is not None and signal.getsignal(signal.SIGTERM) is _handler


def catch() -> None:
    """Have SIGTERM reach the handler from now on, because there is something to clean up."""
    global _is_wanted
    if not _is_wanted:
        _is_wanted = True
        _apply()


def after_fork() -> None:
    """Begin a forked child with nothing to clean up: it never runs its parent's clean-ups."""
    global _is_wanted, _watcher
    _is_wanted, _watcher = False, None
    _apply()


def _apply() -> None:
    global _watcher
    if not (_pythons_action and is_installed()):
        return
    if _read_action().function not in (None, _pythons_action):
        return  # C code has set a handler of its own, which Python does not know of.
    if _is_wanted:
        _write_action(_pythons_action, _ON_STACK | _RESET_ON_DELIVERY)
    else:
        _write_action(None, 0)
    if not is_installed():  # The main thread has set a handler of its own at this very moment.
        now = signal.getsignal(signal.SIGTERM)
        _write_action(_pythons_action if callable(now) else int(now or 0), _ON_STACK)
    elif _is_wanted and _watcher is None:
        stopped = locks.Flag()
        with contextlib.suppress(RuntimeError):  # The Python handler still works with no thread.
            _watcher = threads.spawn("sigterm-watch", functools.partial(_watch, stopped)), stopped


def _watch(stopped: locks.Flag) -> None:
    while not stopped.wait(_POLL_EVERY):
        if not is_installed():
            continue  # The program may have taken the signal only for a while.
        action = _read_action()
        if not action.flags & _RESET_ON_DELIVERY:
            _apply()  # It has put our handler back with `signal.signal`, which drops the flag.
        elif action.function is None:
            _on_unhandled()
            return


def _read_action() -> Any:
    if (found := _sigaction()) is None:
        return None
    call, action = found[0], found[1]()
    call(signal.SIGTERM, None, action)
    return action


def _write_action(function: int | None, flags: int) -> None:
    if found := _sigaction():
        call, kind = found
        call(signal.SIGTERM, kind(function=function, flags=flags), None)


@functools.cache
def _sigaction() -> tuple[Any, Any] | None:
    """Return the C library's `sigaction` and the class of its arguments, if we know them."""
    try:
        import ctypes

        call = ctypes.PyDLL(None).sigaction
    except (ImportError, OSError, AttributeError):
        return None

    class Action(ctypes.Structure):
        """Linux's `struct sigaction`, as glibc and musl have it."""

        _fields_ = (
            ("function", ctypes.c_void_p),
            ("mask", ctypes.c_ubyte * 128),
            ("flags", ctypes.c_uint),
            ("restorer", ctypes.c_void_p),
        )

    call.argtypes = (ctypes.c_int, ctypes.POINTER(Action), ctypes.POINTER(Action))
    return (call, Action) if sys.platform == "linux" else None
