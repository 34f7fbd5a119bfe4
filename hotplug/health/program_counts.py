"""Adds up the counters of a program's processes in one file, so that they outlast each worker.

A process adds what it has counted since its last turn: before it answers a command, each second
and, if it is a worker, as it ends. So whatever a command was told is in the file, and even a
killed worker makes no counter fall. The file lies in the runtime folder and ends with the program.
"""

from __future__ import annotations

import contextlib
import json
import os

from hotplug.base import files
from hotplug.concurrency import file_lock, locks, sigterm
from hotplug.control.server.endpoint import Endpoint
from hotplug.health import series
from hotplug.health.series import Series
from hotplug.host.engine import Engine, Service

_VERSION = 1
_SAVE_EVERY = 1.0
_LOCK_TIMEOUT = 1.0
_MALFORMED = (ValueError, KeyError, TypeError, OverflowError, RecursionError)


class ProgramCounts(Service):
    """A service that keeps one process's share of its program's counters in their file."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._lock = locks.native_lock()
        self._saved: Series = {}
        """This much of what the process has counted is in the file, or was its parent's."""
        self._stored: Series = {}
        """This is the file as the process last wrote it."""
        self._saved_version: object = None
        self._is_stopped = False

    def begin(self) -> None:
        if self._engine.settings.metrics:
            sigterm.catch()  # A pool ends its workers with SIGTERM, as soon as the work is done.
        self._engine.every(_SAVE_EVERY, lambda: self._save_if_changed(timeout=0))

    def stop(self) -> None:
        if self._engine.role.is_worker:
            self._save_if_changed(_LOCK_TIMEOUT)
        # The file is removed next. A save that is under way, or began later, would bring it back.
        self._is_stopped = True
        if self._lock.acquire(timeout=_LOCK_TIMEOUT):
            self._lock.release()

    def after_fork(self) -> None:
        self._lock = locks.native_lock()
        self._saved, self._stored = series.read(self._engine.registry.totals), {}
        if self._engine.settings.workers and self._engine.settings.control:
            self.begin()

    def share(self) -> tuple[Series, Series]:
        """Return the program's counters, and what of this process's could not be added to them."""
        with self._lock:
            now = series.read(self._engine.registry.totals)
            self._save(now, _LOCK_TIMEOUT)
            return self._stored, series.growth(now, self._saved)

    def _save_if_changed(self, timeout: float) -> None:
        totals = self._engine.registry.totals
        if (version := totals.version) is self._saved_version and not totals.counts_calls:
            return  # Reading takes time in proportion to the plugins, which an idle host must not.
        if self._lock.acquire(timeout=timeout):
            try:
                if (now := series.read(totals)) != self._saved and not self._is_stopped:
                    self._save(now, timeout)
                if now == self._saved:
                    self._saved_version = version
            finally:
                self._lock.release()

    def _save(self, now: Series, timeout: float) -> None:
        """If the file is locked or the disk is full, the counts wait for the next turn."""
        endpoint = self._engine.service(Endpoint)
        if not (endpoint.folder and endpoint.socket):
            return
        path = os.path.join(endpoint.folder, f"{endpoint.program}.counts")
        with contextlib.suppress(OSError), file_lock.locked(f"{path}-lock", timeout):
            stored = self._stored = _read(path)
            if new := series.growth(now, self._saved):
                stored = series.add(stored, new)
                data = json.dumps({"version": _VERSION, "counts": series.to_rows(stored)})
                files.replace(path, data.encode(), f"{path}-draft", mode=0o600, durable=False)
            self._stored, self._saved = stored, now


def _read(path: str) -> Series:
    """Begin at 0 if the file is missing or damaged. Prometheus takes that for a restart."""
    with contextlib.suppress(FileNotFoundError, *_MALFORMED):
        with open(path, "rb") as file:
            stored = json.load(file)
        if stored["version"] != _VERSION:
            raise OSError(f"{path} was written by a later release")
        return series.from_rows(stored["counts"])
    return {}
