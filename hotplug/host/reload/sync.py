"""Lets other threads wait until the loader has applied what is on disk."""

from __future__ import annotations

import math
import time
from collections import deque
from collections.abc import Callable

from hotplug.concurrency import locks
from hotplug.host.reload.queue import ReloadQueue
from hotplug.host.reload.retries import Retries
from hotplug.sources.catalog import Catalog

_CALLBACK_TIMEOUT = 2.0
"""Once everything is live, a request waits this long for callbacks and for the log."""


class SyncRequest:
    """One wait: first the files settle, then their reloads end, then their callbacks return."""

    def __init__(
        self,
        forced: set[str] | None = None,
        *,
        scans: bool = True,
        only: str | None = None,
        blocks_loop: bool = False,
    ) -> None:
        self.done = locks.Flag()
        self.forced = forced or set()
        self.scans = scans
        """If this is false, it waits for what is queued, and leaves the disk alone."""
        self.only = only
        """If this names a plugin, it waits for no reload that leaves that plugin as it is."""
        self.blocks_loop = blocks_loop
        """If the program's loop is waiting too, it cannot wait for async callbacks."""
        self.made = time.monotonic()
        self.unsettled: set[str] | None = None
        self.ticket: int | None = None
        self.callbacks_until = math.inf


class SyncRequests:
    """The requests that the loader has yet to answer. Any thread may `add` one."""

    def __init__(
        self, catalog: Catalog, queue: ReloadQueue, retries: Retries, load_timeout: float
    ) -> None:
        self._catalog, self._queue, self._retries = catalog, queue, retries
        self._settle_timeout = max(min(load_timeout, 60), 5)
        """A file that never stops changing holds a request for only this long."""
        self._incoming: deque[SyncRequest] = deque()
        self._open: list[SyncRequest] = []

    @property
    def await_files(self) -> bool:
        return any(request.scans and request.ticket is None for request in self._open)

    @property
    def next_deadline(self) -> float:
        return min((request.callbacks_until for request in self._open), default=math.inf)

    def add(self, request: SyncRequest) -> None:
        self._incoming.append(request)

    def take_new(self) -> list[SyncRequest]:
        new = [self._incoming.popleft() for _ in range(len(self._incoming))]
        self._open += new
        return new

    def queue_settled(self) -> None:
        """Give a ticket to each request whose files have settled since it was made."""
        for request in (each for each in self._open if each.ticket is None):
            unsettled = set(self._catalog.unsettled) if request.scans else set()
            if request.unsettled is not None:
                unsettled &= request.unsettled
            request.unsettled, age = unsettled, time.monotonic() - request.made
            if not unsettled or age > self._settle_timeout:
                self._retries.poll(asked=age > 0.05)
                request.ticket = self._queue.add(request.forced, request.forced)

    def answer(self, has_callbacks: Callable[[SyncRequest], bool]) -> None:
        """Release each request that has nothing left to wait for."""
        for request in self._open:
            if request.ticket is not None and self._queue.is_done(request.ticket, request.only):
                now = time.monotonic()
                request.callbacks_until = min(request.callbacks_until, now + _CALLBACK_TIMEOUT)
                if now >= request.callbacks_until or not has_callbacks(request):
                    request.done.set()
        self._open = [request for request in self._open if not request.done.is_set()]

    def release_all(self) -> None:
        requests, self._open = [*self._open, *self._incoming], []
        for request in requests:
            request.done.set()
