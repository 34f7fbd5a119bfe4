"""Writes what has changed on a worker thread, so that no commit or call waits for a disk."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable

from hotplug.base import log
from hotplug.concurrency import locks
from hotplug.concurrency.scheduler import Task, Wait
from hotplug.host.engine import Engine, HostPhase

_FIRST_PAUSE, _LONGEST_PAUSE = 1.0, 60.0
_WRITE_TIMEOUT = 10.0
"""Nobody waits any longer for a write that has taken this long."""


class Saver:
    """Calls `save` once names have changed, and again later if it fails.

    `save` returns a message for each name that has failed. One is logged, until all is stored. The
    state's lock guards the fields, and one round of saving runs at a time.
    """

    def __init__(self, engine: Engine, save: Callable[[], dict[str, str]]) -> None:
        self._engine, self._save, self._lock = engine, save, engine.state.lock
        self._changed: set[str] = set()
        self._current: set[str] = set()
        self._failed: dict[str, str] = {}
        """This has the message for each name that the next round is to try again."""
        self._busy_since: float | None = None
        """While a round runs, this is when its latest write began."""
        self._is_scheduled = self._has_retry = self._has_warned = self._is_stopped = False
        self._pause = _FIRST_PAUSE

    def note(self, names: Iterable[str]) -> None:
        with self._lock:
            self._changed.update(names)
            if self._changed and not self._is_scheduled:
                self._is_scheduled = True
                self._engine.runtime.scheduler.add(self._start_soon())

    def take(self) -> set[str]:
        """Return the names to save. `save` calls this, and reads their state, under one lock."""
        with self._lock:
            self._current, self._changed = self._changed | self._failed.keys(), set()
            return self._current

    def note_progress(self) -> None:
        self._busy_since = time.monotonic()

    def flush(self) -> str | None:
        """Wait until every change so far is stored. If one is not, return why."""
        self._start()
        locks.wait_until(lambda: not (at := self._busy_since) or _is_overdue(at))
        with self._lock:
            if self._busy_since and _is_overdue(self._busy_since):
                return "this is not stored yet, because the disk does not answer"
            return next(iter(self._failed.values()), None)

    def warn(self, message: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            log.warning(message)

    def stop(self) -> None:
        self.flush()
        self._is_stopped = True

    def after_fork(self) -> None:
        """Finish the parent's work, since it may end at once. A daemon first closes its files."""
        self._changed |= self._current
        self._current, self._busy_since = set(), None
        self._is_scheduled = self._has_retry = False
        if self._changed or self._failed:
            self._engine.runtime.scheduler.add(self._start_after(_FIRST_PAUSE))

    def _start_soon(self) -> Task:
        yield Wait(lambda: self._engine.phase is not HostPhase.STARTING)
        self._is_scheduled = False
        self._start()

    def _start_after(self, seconds: float) -> Task:
        yield Wait(self._engine.is_stopping, time.monotonic() + seconds)
        self._has_retry = False
        self._start()

    def _start(self) -> None:
        """Begin a round, unless one runs. A start that fails stores nothing, as nothing served."""
        with self._lock:
            if self._is_stopped or self._engine.phase is HostPhase.STARTING:
                return
            self._changed |= self._failed.keys()  # They alone are reason enough for a round.
            if self._busy_since or not self._changed:
                return
            self._busy_since = time.monotonic()
        self._engine.runtime.pool.submit(self._run_round, urgent=True)

    def _run_round(self) -> None:
        while self._goes_on():
            try:
                failed = self._save()
            except Exception:
                log.internal_error("storing the state")
                failed = dict.fromkeys(self._current, "the state is not stored; the log says why")
            if failed:
                self.warn(next(iter(failed.values())))
            with self._lock:
                self._failed, self._current = failed, set()

    def _goes_on(self) -> bool:
        """Say whether there is more to save, or else end the round."""
        with self._lock:
            if self._changed and not self._is_stopped:
                self.note_progress()
                return True
            self._busy_since = None
            self._plan_retry()
            return False

    def _plan_retry(self) -> None:
        if not self._failed:
            self._has_warned, self._pause = False, _FIRST_PAUSE
        elif not self._has_retry:
            self._has_retry = True
            self._engine.runtime.scheduler.add(self._start_after(self._pause))
            self._pause = min(self._pause * 2, _LONGEST_PAUSE)


def _is_overdue(began: float) -> bool:
    return time.monotonic() > began + _WRITE_TIMEOUT
