"""A host's place in its program: which program that is, and the socket at which it is reached."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from hotplug.base import log
from hotplug.base.errors import HotplugError
from hotplug.base.exhaustion import is_shortage
from hotplug.base.pid_table import PidTable
from hotplug.concurrency.scheduler import Task, Wait
from hotplug.control import discovery
from hotplug.host.engine import Engine, Service

if TYPE_CHECKING:
    from hotplug.control.server.server import Server

_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 2.0
_BYTES_PER_PROCESS = 64
"""The two files of a process add about this much to the size of the runtime folder."""


class Endpoint(Service):
    """A service that keeps a host's control socket open."""

    def __init__(self, engine: Engine) -> None:
        self.program = discovery.new_id()
        self.pid = os.getpid()
        """This is the process that runs the host. A fork that is about to `exec` leaves it."""
        self.cwd = ""
        with contextlib.suppress(OSError):
            self.cwd = os.getcwd()
        self.folder: str | None = None
        self.socket: str | None = None
        self.parent: str | None = None
        """This is the socket of the process that started this worker."""
        self.inherited: dict[str, str] = {}
        """These are the parent's standing overrides, as this worker last knew them."""
        self.forked_at = 0.0
        self.on_command: Callable[[], None] = lambda: None
        """It is called after each command that may have changed the overrides."""
        self.catch_up: Callable[[], None] = lambda: None
        """In a worker, this applies the commands that it has missed."""
        self.has_reached_workers: Callable[[bool], bool] = lambda is_reload: True
        """It says whether a command may succeed, given the workers that cannot answer it."""
        self.unreachable = PidTable(1024)
        """These processes, of this one and its forks, have failed to open their socket."""
        self.warns = True
        self._engine = engine
        self._server: Server | None = None
        self._listed_as: tuple[str, float] | None = None
        """These are the socket's name and the time of its first opening, which a second keeps."""
        self._is_stopped = False

    def open(self) -> None:
        """Begin to listen. A program that cannot do so still runs, and tries again now and then."""
        if self._engine.settings.control and (why := self._try_to_listen()):
            if self.warns:
                log.warning(f"no control socket, so commands cannot reach this program: {why}")
            self.unreachable.enter()
            self._engine.runtime.scheduler.add(self._keep_trying())

    def ask_parent(self, op: str, args: dict[str, Any] | None = None) -> Any:
        """Return the parent's result for an operation, or `None` if it gives none."""
        from hotplug.control import client

        assert self.parent is not None
        name = self._engine.name
        parent = discovery.ProcessInfo(0, name, self.program, self.cwd, 0.0, self.parent)
        return client.ask(client.Program([parent]), op, args).results.get(parent)

    def stop(self) -> None:
        self._is_stopped = True
        self.unreachable.leave()
        while server := self._server:  # One that was opening its successor leaves that here.
            self._server = None
            server.stop()
        if self._engine.role.is_first:
            self.sweep()  # Workers with nothing to clean up end at once.

    def after_fork(self) -> None:
        server, self._server, self.pid = self._server, None, os.getpid()
        self.warns = self.socket is not None  # If the parent has no socket, it has said so.
        self.parent, self.socket, self._listed_as = self.socket, None, None
        self.forked_at, self.inherited = time.time(), self._engine.state.overrides.standing()
        if server:
            server.disown()

    def sweep(self) -> None:
        """Clear the files of the processes that have ended without removing them."""
        if self.folder:
            with contextlib.suppress(OSError):
                discovery.sweep(self.folder)

    def _is_sweep_due(self) -> bool:
        """Whether this worker is to sweep. If all did, N workers would cost N squared.

        Its chance is one in the number of processes that the folder has had room for, which the
        folder's size tells without a listing. A sweep then costs each worker the same on average.
        """
        assert self.folder is not None
        processes = os.stat(self.folder).st_size // _BYTES_PER_PROCESS
        return int.from_bytes(os.urandom(4)) % max(processes, 1) == 0

    def _keep_trying(self) -> Task:
        pause = _FIRST_PAUSE
        while True:
            yield Wait(lambda: self._is_stopped, time.monotonic() + pause)
            if self._is_stopped or self._try_to_listen() is None:
                break
            self.unreachable.enter()  # Another process may have taken its slot.
            pause = min(pause * 2, _LONGEST_PAUSE)
        if self._is_stopped:
            self.stop()  # It may have been opened at the very moment of the stop.
        else:
            log.info("the control socket is open now")
            self._engine.runtime.pool.submit(self.catch_up, urgent=True)

    def _try_to_listen(self) -> str | None:
        """Open the socket, or return why that failed."""
        try:
            self._listen()
        except RuntimeError as error:  # It is a `HotplugError`, or no thread can start.
            return str(error) if isinstance(error, HotplugError) else f"{error}; trying again"
        except OSError as error:
            advice = "set HOTPLUG_RUNTIME_DIR to a writable folder, or pass --no-control"
            advice = "trying again" if is_shortage(error) else advice
            return f"{error.filename or self.folder}: {error.strerror or error}; {advice}"
        return None

    def _listen(self) -> None:
        from hotplug.control.server.server import Server

        name, started = self._listed_as = self._listed_as or (discovery.new_id(), time.time())
        self.folder = discovery.make_folder(self.folder)
        if self._engine.role.is_first or self._is_sweep_due():
            self.sweep()
        path, engine = os.path.join(self.folder, f"{name}.sock"), self._engine
        info = discovery.ProcessInfo(
            os.getpid(), engine.name, self.program, self.cwd, started, path
        )
        self._server, self.socket = Server(engine, info, self.open), path
        if self.parent and os.path.dirname(self.parent) != self.folder:
            self.unreachable.enter()  # It runs as another user, whose folder commands do not read.
        else:
            self.unreachable.leave()
