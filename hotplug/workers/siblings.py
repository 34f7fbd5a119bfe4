"""Makes one program of the workers of a supervisor that has no host.

No process outlives the others to tell a new worker the overrides, or to run the `once` jobs. So two
files in the runtime folder stand in for it: one has the overrides, and the first process locks the
other.
"""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import os

from hotplug.base import log
from hotplug.base.errors import HotplugError
from hotplug.concurrency import locks
from hotplug.concurrency.scheduler import Task, Wait
from hotplug.control import discovery
from hotplug.control.server.endpoint import Endpoint
from hotplug.host.engine import Engine, Service
from hotplug.host.state import snapshot
from hotplug.workers import hosts, overrides_file
from hotplug.workers.overrides_file import StoredOverrides
from hotplug.workers.supervisor import Supervisor

_TRY_EVERY = 1.0


class Siblings(Service):
    """A service that joins this worker to the others of its supervisor."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._stem: str | None = None
        self._first: int | None = None
        """This descriptor holds the lock. A forked child does not inherit such a lock."""
        self._writing = locks.native_lock()
        self._written: object = None

    def join(self, supervisor: Supervisor) -> None:
        """Join before the first load. Without a runtime folder, the worker stays on its own."""
        endpoint = self._engine.service(Endpoint)
        alike = ascii((self._engine.name, endpoint.cwd, self._engine.settings.plugins)).encode()
        program = f"{supervisor.pid}-{supervisor.started}-{hashlib.sha256(alike).hexdigest()[:16]}"
        with contextlib.suppress(OSError, HotplugError):  # Opening the socket reports it.
            folder = discovery.make_folder(None)
            endpoint.program, self._stem = program, os.path.join(folder, program)
            self._engine.role.is_first = self._claim()

    def read(self) -> StoredOverrides | None:
        if self._stem is None:
            return None
        return overrides_file.read(f"{self._stem}.orders", self._engine.settings)

    def follow(self) -> None:
        """After the first load: keep the overrides up to date, and stand by to become the first."""
        if self._stem:
            engine = self._engine
            engine.service(Endpoint).on_command = self._write
            engine.event_log.subscribers = [*engine.event_log.subscribers, self._on_event]
            engine.runtime.scheduler.add(self._stand_by())
            self._on_event(None)

    def stop(self) -> None:
        self._stem, event_log = None, self._engine.event_log
        event_log.subscribers = [each for each in event_log.subscribers if each != self._on_event]

    def after_fork(self) -> None:
        """Leave the siblings, since this process has a parent to ask."""
        self._writing = locks.native_lock()
        self.stop()
        self._resign()

    def _on_event(self, event: object) -> None:
        if self._first is not None:
            self._write()

    def _write(self) -> None:
        with self._writing:
            now = snapshot.take(self._engine.state)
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
        engine = self._engine
        yield from engine.runtime.scheduler.every(
            _TRY_EVERY,
            self._take_over,
            until=lambda: self._first is not None or engine.is_stopping(),
        )
        yield Wait(lambda: engine.is_stopping() and not engine.runtime.handover.draining())
        self._resign()

    def _take_over(self) -> None:
        with contextlib.suppress(OSError):
            if self._stem and self._claim():
                hosts.become_first(self._engine)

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
