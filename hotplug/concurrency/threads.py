"""Every thread that hotplug starts, starts here. Their names begin with `hotplug-`.

They are real threads under gevent too: a greenlet would stand still while the program computes,
and hold the program up while a plugin loads. gevent's locks lose wake-ups between real threads, so
every lock and event is made here too. `_queue.SimpleQueue` is the queue that gevent spares.
"""

from __future__ import annotations

import _thread
import contextlib
import contextvars
import os
import sys
import threading
import time
from _queue import SimpleQueue
from collections import defaultdict
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import TYPE_CHECKING, Any

from hotplug.base import log

if TYPE_CHECKING:
    import select

Work = Callable[[], object]
_FOR_PLUGINS = ("hotplug-worker", "hotplug-background", "hotplug-shutdown")
_ours: set[int] = set()
_hidden: dict[int, threading.Thread] = {}
"""By `thread_id`, the threads that gevent makes `threading` list under a greenlet's id."""


def spawn(name: str, target: Work) -> threading.Thread:
    """Start a daemon thread that inherits no context variables, and so no pin."""
    run, main = contextvars.Context().run, threading.main_thread()
    if threading.get_native_id() in (os.getpid(), main.native_id):
        _hidden[thread_id()] = main
    kind = _BesideGevent if _is_green() else _BeforeGevent
    thread = kind(target=_run_marked, args=(run, target), name=f"hotplug-{name}", daemon=True)
    thread.start()
    return thread


def _run_marked(run: Callable[[Work], object], target: Work) -> None:
    _ours.add(me := thread_id())
    try:
        run(target)
    finally:
        _ours.discard(me)


FIRST_CODE = _run_marked.__code__
"""Among the outermost frames of every thread that hotplug has started."""


def join(thread: threading.Thread | None, timeout: float | None = None) -> None:
    """Wait for a thread from `spawn`, if it is another. Under gevent, `current_thread` errs."""
    if thread and thread.ident != thread_id():
        thread.join(timeout)


def is_ours() -> bool:
    """Whether hotplug started the calling thread."""
    return thread_id() in _ours


def runs_no_plugins(name: str) -> bool:
    """Whether a thread of this name does only hotplug's own work."""
    return name.startswith("hotplug-") and not name.startswith(_FOR_PLUGINS)


def listings() -> tuple[dict[int, threading.Thread], ...]:
    """The very tables that between them have each listed thread under its `thread_id`."""
    return _hidden, _listed()


def known() -> dict[int, threading.Thread]:
    return _hidden | _listed()


def _listed() -> dict[int, threading.Thread]:
    """The table of `threading`, without its lock, which an interrupted thread may hold."""
    active: dict[int, threading.Thread] = vars(threading)["_active"]
    return active


def current_name() -> str:
    """Unlike `current_thread`, this leaves no dummy behind for a thread that C code started."""
    thread = _listed().get(threading.get_ident())
    if thread is None or thread.name.startswith("Dummy-"):  # as a greenlet that has logged is
        thread = _hidden.get(thread_id(), thread)
    return str(thread.name) if thread else f"thread {thread_id()}"


def mend_main_id() -> None:
    """Older Pythons leave the main thread of a forked child with its parent's `native_id`."""
    main = threading.main_thread()
    if sys.platform == "linux" and not os.path.isdir(f"/proc/self/task/{main.native_id}"):
        vars(main)["_native_id"] = os.getpid()


def after_fork() -> None:
    _ours.clear()  # the system gives the numbers of the parent's threads to new ones
    _hidden.clear()


def sleep(seconds: float) -> None:
    """For our own threads, on each of which gevent's `time.sleep` would set up an event loop."""
    _unpatched("sleep", time)(seconds)


def native_lock() -> _thread.LockType:
    """A lock that blocks the whole thread, whatever gevent has patched."""
    lock: _thread.LockType = _unpatched("allocate_lock")()
    return lock


def native_rlock() -> _thread.RLock:
    return _thread.RLock()  # gevent replaces only that of `threading`


def native_local() -> Any:
    """gevent's own `local` can raise at exit once another real thread has used it."""
    return _unpatched("_local")()


def rlocks_by_pid() -> Mapping[int, _thread.RLock]:
    """For code that a forked child may run before any fork handler could renew a lock."""
    return defaultdict(_thread.RLock)


def native_poll() -> select.poll:
    """gevent's own `poll` runs an event loop, which crashes the process from a second thread."""
    import select

    poll: select.poll = _unpatched("poll", select)()
    return poll


def thread_id() -> int:
    """This thread's key in `sys._current_frames()`. Under gevent, `get_ident` is a greenlet's."""
    ident: int = _unpatched("get_ident")()
    return ident


def current_greenlet() -> object:
    """`None` in a process that has not imported greenlet."""
    find = getattr(sys.modules.get("greenlet"), "getcurrent", None)
    return find() if find else None


def _is_green() -> bool:
    """Whether gevent has patched the process, or may at any moment, as in a server's new worker."""
    return "gevent.monkey" in sys.modules


def _unpatched(name: str, module: ModuleType = _thread) -> Any:
    now = getattr(module, name)  # read first: gevent saves the original before it replaces it
    saved = getattr(sys.modules.get("gevent.monkey"), "saved", {})
    return saved.get(module.__name__, {}).get(name, now)


if TYPE_CHECKING:
    from threading import Event as _Event
else:
    _Event = _unpatched("Event", threading)


class Event(_Event):
    """Waits on native locks, even if gevent patches the process after it was made."""

    def __init__(self) -> None:
        self._flag = False
        self._waiters: set[_thread.LockType] = set()

    def set(self) -> None:
        self._flag = True
        with contextlib.suppress(KeyError):
            while True:
                self._waiters.pop().release()

    def clear(self) -> None:
        self._flag = False

    def wait(self, timeout: float | None = None) -> bool:
        if self._flag:
            return True
        waiter = native_lock()
        waiter.acquire()
        self._waiters.add(waiter)
        try:
            seconds = -1 if timeout is None else max(timeout, 0)
            return self._flag or waiter.acquire(timeout=seconds) or self._flag
        finally:
            self._waiters.discard(waiter)


class _BeforeGevent(threading.Thread):
    """gevent may replace `get_ident` while it runs, and `Thread` would then fail to unlist it."""

    def _delete(self) -> None:
        _listed().pop(thread_id(), None)


class _BesideGevent(threading.Thread):
    """A real thread, where `Thread.start` would make a greenlet."""

    def start(self) -> None:
        if "t" in sys.abiflags:  # there, greenlet's search for an ended thread's leaks can crash
            greenlet = sys.modules.get("greenlet._greenlet")
            getattr(greenlet, "enable_optional_cleanup", bool)(False)
        self._running = native_lock()
        self._running.acquire()
        self._ident = _unpatched("start_new_thread")(self._carry, ())

    def _carry(self) -> None:
        self._ident, self._native_id = thread_id(), threading.get_native_id()
        try:
            _hidden[self._ident] = self
            threading.current_thread().name = self.name
            self.run()
        finally:
            _hidden.pop(self._ident, None)
            _listed().pop(threading.get_ident(), None)
            self._running.release()

    def join(self, timeout: float | None = None) -> None:
        if self._running.acquire(timeout=-1 if timeout is None else timeout):
            self._running.release()

    def is_alive(self) -> bool:
        return self._running.locked()


def free_after_fork(lock: Any) -> None:
    """In a forked child: release a lock whose holder did not come along."""
    if lock.acquire(blocking=False):
        lock.release()
    else:
        lock._at_fork_reinit()


def report_bug(doing: str) -> None:
    """Log the exception being handled as a fault of hotplug's own."""
    import traceback

    log.error(f"internal error while {doing}; carrying on\n{traceback.format_exc().rstrip()}")


def interrupt(thread: int, error: type[BaseException]) -> None:
    """Raise `error` in another thread, as soon as it next runs Python code."""
    if sys.implementation.name == "cpython":
        import ctypes

        raise_in = ctypes.pythonapi.PyThreadState_SetAsyncExc
        raise_in(ctypes.c_ulong(thread), ctypes.py_object(error))


class Pool:
    """Runs each job at once, on a resident thread if one is free, or else on an extra one.

    Jobs run plugin code, which may never return, so no job ever queues behind another.
    """

    RESIDENTS = 2

    def __init__(self) -> None:
        self._closed = False
        self._idle: list[SimpleQueue[Work | None]] = []
        self._residents: list[tuple[SimpleQueue[Work | None], threading.Thread]] = []

    def open(self) -> None:
        while len(self._residents) < self.RESIDENTS:
            self._add_resident()

    def _add_resident(self) -> None:
        inbox: SimpleQueue[Work | None] = SimpleQueue()
        self._idle.append(inbox)
        self._residents.append((inbox, spawn("worker", lambda: self._serve(inbox))))

    def submit(self, work: Work) -> None:
        try:
            self._idle.pop().put(work)
        except IndexError:
            spawn("worker", lambda: _run(work))

    def close(self) -> None:
        """End the residents, and wait a moment for those that are finishing a job."""
        self._closed = True
        self._idle.clear()
        for inbox, _ in self._residents:
            inbox.put(None)
        for _, thread in self._residents:
            join(thread, 0.2)

    def _serve(self, inbox: SimpleQueue[Work | None]) -> None:
        while work := inbox.get():
            _run(work)
            del work  # an idle thread must not keep a generation alive
            if not self._closed:
                self._idle.append(inbox)


def _run(work: Work) -> None:
    try:
        contextvars.Context().run(work)
    except Exception:
        report_bug("running a job")
    except BaseException:
        pass  # an `interrupt` that arrived after its load had ended
