"""Runs users' code for a tuning, on a thread that can be left behind if that code hangs."""

from __future__ import annotations

import time
from _queue import Empty, SimpleQueue
from collections.abc import Callable, Coroutine
from typing import TYPE_CHECKING, Any, TypeVar, cast

from hotplug.base import log, reports
from hotplug.concurrency import threads
from hotplug.concurrency.thread_handle import ThreadHandle

if TYPE_CHECKING:
    import asyncio

T = TypeVar("T")
_POLL_INTERVAL = 0.1


class Failed(Exception):
    """A job raised. This holds only text, so it keeps none of the job's objects alive."""


class Hung(Failed):
    """A job did not return in time."""


class Cancelled(Exception):
    """The tuning is no longer wanted."""


class _Abandoned(BaseException):
    """Raised inside a job that has been given up."""


class Runner:
    """Runs one job at a time with a time limit, and replaces its thread if a job hangs."""

    def __init__(self, is_cancelled: Callable[[], bool]) -> None:
        self._is_cancelled = is_cancelled
        self._worker: _JobThread | None = None

    def run(self, job: Callable[[], T | Coroutine[Any, Any, T]], limit: float, awaited: bool) -> T:
        """Wait for a job's result. Raises `Failed`, `Hung` or `Cancelled`."""
        if self._is_cancelled():
            raise Cancelled
        worker = self._worker = self._worker or _JobThread()
        worker.inbox.put((job, awaited))
        try:
            result, failure = self._wait(worker, limit)
        except BaseException:
            self._worker = None
            worker.abandon()
            raise
        if failure:
            raise Failed(failure)
        return cast(T, result)

    def close(self) -> None:
        if worker := self._worker:
            self._worker = None
            worker.inbox.put(None)
            worker.thread.join(1)

    def _wait(self, worker: _JobThread, limit: float) -> tuple[Any, str | None]:
        deadline = time.monotonic() + limit
        while (left := deadline - time.monotonic()) > 0:
            try:
                return worker.outbox.get(timeout=min(left, _POLL_INTERVAL))
            except Empty:
                if self._is_cancelled():
                    raise Cancelled from None
        stack = worker.where.places() if worker.where else []
        raise Hung(f"gave no answer in {limit:.3g} s{_at([p for p in stack if p.origin])}")


class _JobThread:
    """The thread that runs the jobs, with an event loop of its own for async ones."""

    def __init__(self) -> None:
        self.inbox: SimpleQueue[tuple[Callable[[], Any], bool] | None] = SimpleQueue()
        self.outbox: SimpleQueue[tuple[Any, str | None]] = SimpleQueue()
        self._loop: asyncio.Runner | None = None
        self.where: ThreadHandle | None = None
        self.thread = threads.spawn("tuning", self._serve)

    def abandon(self) -> None:
        """End the thread: at once in Python code, or when the C call that it is in returns."""
        # The thread cannot end before it is told to, so its id is still its own.
        threads.interrupt(self.thread.ident or 0, _Abandoned)
        self.inbox.put(None)
        if self._loop:
            try:
                self._loop.get_loop().call_soon_threadsafe(bool)
            except RuntimeError:
                return  # The loop has been closed.

    def _serve(self) -> None:
        try:
            try:
                self.where = ThreadHandle()
                while work := self.inbox.get():
                    self.outbox.put(self._do(*work))
            finally:
                if self._loop:
                    self._loop.close()
        except _Abandoned:
            pass

    def _do(self, job: Callable[[], Any], awaited: bool) -> tuple[Any, str | None]:
        try:
            if not awaited:
                return job(), None
            if self._loop is None:
                import asyncio

                self._loop = asyncio.Runner()
                self._loop.get_loop()
            return self._loop.run(_guarded(job))
        except _Abandoned:
            raise
        except BaseException as error:
            return None, _describe(error)


async def _guarded(job: Callable[[], Any]) -> tuple[Any, str | None]:
    """Return a job's error as text. asyncio would log one that nobody collects."""
    try:
        return await job(), None
    except BaseException as error:
        return None, _describe(error)


def _describe(error: BaseException) -> str:
    return f"raised {reports.summary(error)}{_at(reports.places_of(error))}"


def _at(stack: list[reports.Place]) -> str:
    place = reports.culprit(stack)
    return f" at {log.short_path(place.file)}:{place.line}" if place else ""
