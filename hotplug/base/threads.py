"""Every thread that hotplug starts, starts here. Their names begin with `hotplug-`."""

from __future__ import annotations

import contextvars
import sys
import threading
from collections.abc import Callable
from queue import SimpleQueue

from hotplug.base import log

Job = Callable[[], object]


def spawn(name: str, target: Job) -> threading.Thread:
    """Start a daemon thread that inherits no context variables, and so no pin."""
    run = contextvars.Context().run
    thread = threading.Thread(target=run, args=(target,), name=f"hotplug-{name}", daemon=True)
    thread.start()
    return thread


def report_bug(doing: str) -> None:
    """Log the exception being handled as a fault of hotplug's own."""
    import traceback

    log.error(f"internal error while {doing}; carrying on\n{traceback.format_exc().rstrip()}")


def interrupt(thread_id: int, error: type[BaseException]) -> None:
    """Raise `error` in another thread, as soon as it next runs Python code."""
    if sys.implementation.name == "cpython":
        import ctypes

        raise_in = ctypes.pythonapi.PyThreadState_SetAsyncExc
        raise_in(ctypes.c_ulong(thread_id), ctypes.py_object(error))


class Pool:
    """Runs each job at once, on a resident thread if one is free, or else on an extra one.

    Jobs run plugin code, which may never return, so no job ever queues behind another.
    """

    RESIDENTS = 2

    def __init__(self) -> None:
        self._closed = False
        self._idle: list[SimpleQueue[Job | None]] = []
        self._residents: list[tuple[SimpleQueue[Job | None], threading.Thread]] = []
        for _ in range(self.RESIDENTS):
            self._add_resident()

    def _add_resident(self) -> None:
        inbox: SimpleQueue[Job | None] = SimpleQueue()
        self._idle.append(inbox)
        self._residents.append((inbox, spawn("worker", lambda: self._serve(inbox))))

    def submit(self, job: Job) -> None:
        try:
            self._idle.pop().put(job)
        except IndexError:
            spawn("worker", lambda: _run(job))

    def close(self) -> None:
        """End the residents, and wait a moment for those that are finishing a job."""
        self._closed = True
        self._idle.clear()
        for inbox, _ in self._residents:
            inbox.put(None)
        for _, thread in self._residents:
            if thread is not threading.current_thread():
                thread.join(0.2)

    def _serve(self, inbox: SimpleQueue[Job | None]) -> None:
        while job := inbox.get():
            _run(job)
            del job  # an idle thread must not keep a generation alive
            if not self._closed:
                self._idle.append(inbox)


def _run(job: Job) -> None:
    try:
        contextvars.Context().run(job)
    except Exception:
        report_bug("running a job")
    except BaseException:
        pass  # an `interrupt` that arrived after its load had ended
