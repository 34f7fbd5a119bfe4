"""Worker threads."""

import contextvars
import threading
from _queue import SimpleQueue

from hotplug.base import log
from hotplug.concurrency.threads import Work, join, spawn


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
        log.internal_error("running a job")
    except BaseException:
        pass  # an `interrupt` that arrived after its load had ended
