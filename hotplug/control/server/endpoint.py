"""A host's place in its program: which program that is, and the socket at which it is reached."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from hotplug.base import log
from hotplug.base.errors import HotplugError
from hotplug.concurrency import locks
from hotplug.control import discovery
from hotplug.host.state import overrides

if TYPE_CHECKING:
    from hotplug.control.server.server import Server
    from hotplug.host.engine import Engine
    from hotplug.host.state.status import HostStatus


class Endpoint:
    """A service of the engine."""

    status: Callable[[], HostStatus]

    def __init__(self, engine: Engine) -> None:
        self.program = discovery.new_id()
        self.name = self.cwd = ""
        with contextlib.suppress(OSError):
            self.cwd = os.getcwd()
        self.folder: str | None = None
        self.socket: str | None = None
        self.parent: str | None = None
        """The socket of the process that started this worker."""
        self.inherited: dict[str, str] = {}
        """The parent's standing orders, as this worker last knew them."""
        self.forked_at = 0.0
        self.steering = locks.native_lock()
        """Held by a command that changes the host, so that two cannot undo each other's work."""
        self.on_steered: Callable[[], None] = lambda: None
        self.warns = True
        self._engine = engine
        self._server: Server | None = None
        self._listed_as: tuple[str, float] | None = None
        """The socket's name and the time of its first opening, which a second one keeps."""

    def open(self) -> None:
        """Begin to listen. A program that cannot do so still runs."""
        if not self._engine.settings.control:
            return
        from hotplug.control.server.server import Server

        name, started = self._listed_as = self._listed_as or (discovery.new_id(), time.time())
        try:
            self.folder = discovery.make_folder(self.folder)
            discovery.sweep(self.folder)
            path = os.path.join(self.folder, f"{name}.sock")
            worker = discovery.ProcessInfo(
                os.getpid(), self.name, self.program, self.cwd, started, path
            )
            self._server, self.socket = Server(self._engine, worker, self.open), path
        except HotplugError as error:
            self._warn(str(error))
        except OSError as error:
            place = error.filename or self.folder
            self._warn(
                f"{place}: {error.strerror or error}; "
                "set HOTPLUG_RUNTIME_DIR to a writable folder, or pass --no-control"
            )

    def stop(self) -> None:
        while server := self._server:  # one that was opening its successor leaves that here
            self._server = None
            server.stop()

    def after_fork(self) -> None:
        server, self._server = self._server, None
        self.parent, self.socket, self._listed_as = self.socket, None, None
        self.forked_at, self.steering = time.time(), locks.native_lock()
        self.inherited = overrides.of(self._engine.state).standing
        if server:
            server.disown()

    def _warn(self, why: str) -> None:
        if self.warns:
            log.warning(f"no control socket, so commands cannot reach this program: {why}")
        self.warns = False  # nor do its workers
