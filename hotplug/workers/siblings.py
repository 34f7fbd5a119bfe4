"""Makes one program of the workers of a supervisor that has no host.

No process outlives the others to tell a new worker the orders, or to run the `once` jobs. So two
files in the runtime folder stand in for it: the orders, and one that the first process locks.
"""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import os
import time
from typing import TYPE_CHECKING

from hotplug.base import log
from hotplug.base.errors import HotplugError
from hotplug.concurrency import locks
from hotplug.concurrency.scheduler import Task, Wait
from hotplug.control import discovery
from hotplug.control.server.endpoint import Endpoint
from hotplug.host.state import overrides
from hotplug.workers import overrides_file
from hotplug.workers.overrides_file import Written
from hotplug.workers.supervisor import Supervisor

if TYPE_CHECKING:
    from hotplug.host.engine import Engine

_TRY_EVERY = 1.0


class Siblings:
    """A service of the engine."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._stem: str | None = None
        self._first: int | None = None
        """The descriptor that holds the lock. A forked child does not inherit such a lock."""
        self._writing = locks.native_lock()
        self._written: object = None

    def join(self, supervisor: Supervisor) -> None:
        """Before the first load. Without a runtime folder, the worker stays on its own."""
        endpoint, handover = self._engine.service(Endpoint), self._engine.handover
        alike = ascii((endpoint.name, endpoint.cwd, self._engine.settings.plugins)).encode()
        program = f"{supervisor.pid}-{supervisor.started}-{hashlib.sha256(alike).hexdigest()[:16]}"
        with contextlib.suppress(OSError, HotplugError):  # opening the socket will report it
            folder = discovery.make_folder(None)
            endpoint.program, self._stem = program, os.path.join(folder, program)
            handover.is_first_process = self._claim()

    def read(self) -> Written | None:
        if self._stem is None:
            return None
        return overrides_file.read(f"{self._stem}.orders", self._engine.settings)

    def follow(self) -> None:
        """After the first load: keep the orders up to date, and stand by to become the first."""
        if self._stem:
            engine = self._engine
            engine.service(Endpoint).on_steered = self._write
            engine.event_log.subscribers = [*engine.event_log.subscribers, self._on_event]
            engine.scheduler.add(self._stand_by())
            self._on_event(None)

    def stop(self) -> None:
        self._stem, event_log = None, self._engine.event_log
        event_log.subscribers = [each for each in event_log.subscribers if each != self._on_event]

    def after_fork(self) -> None:
        """This process has a parent to ask."""
        self._writing = locks.native_lock()
        self.stop()
        self._resign()

    def _on_event(self, event: object) -> None:
        if self._first is not None:
            self._write()

    def _write(self) -> None:
        with self._writing:
            now = overrides.of(self._engine.state)
            gist = overrides_file.gist(now)
            if self._stem is None or gist == self._written:
                return
            try:
                overrides_file.write(self._stem, now)
            except OSError as error:
                log.warning(
                    f"workers that start later will not get the operator's orders: "
                    f"{error.filename}: {error.strerror}; check the runtime folder"
                )
            self._written = gist

    def _stand_by(self) -> Task:
        handover = self._engine.handover
        while self._first is None and not handover.stopping:
            yield Wait(lambda: handover.stopping, time.monotonic() + _TRY_EVERY)
            with contextlib.suppress(OSError):
                if self._stem and self._claim():
                    self._begin_once_jobs()
        yield Wait(lambda: handover.stopping and not handover.draining())
        self._resign()

    def _claim(self) -> bool:
        descriptor = os.open(f"{self._stem}.first", os.O_WRONLY | os.O_CREAT, 0o600)
        try:
            fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            os.close(descriptor)
            return False
        self._first = descriptor
        return True

    def _resign(self) -> None:
        descriptor, self._first = self._first, None
        if descriptor is not None:
            with contextlib.suppress(OSError):
                os.close(descriptor)

    def _begin_once_jobs(self) -> None:
        engine = self._engine
        engine.handover.is_first_process = True
        with engine.state.lock:
            live = [record.live for record in engine.state.records.values() if record.live]
        for lifetime in (generation.lifetime for generation in live):
            for job in list(lifetime.begun_jobs):
                if job.once:
                    lifetime.begun_jobs.remove(job)
                    lifetime.jobs.append(job)
                    lifetime.on_request()
