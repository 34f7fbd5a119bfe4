"""How a command finds processes and connects to them."""

from __future__ import annotations

import os

from hotplug.base.errors import HotplugError
from hotplug.control import discovery, sockets
from hotplug.control.discovery import ProcessInfo


class Reach:
    """Reaches the processes of this machine. Subclasses reach those of other machines."""

    max_message_bytes: int | None = None

    def running(self) -> list[ProcessInfo]:
        """Return the processes of every program, oldest first."""
        return discovery.running()

    def connect(self, worker: ProcessInfo) -> sockets.Socket:
        """Return a socket that does not block. Raises `OSError` or `HotplugError`."""
        connection = sockets.connect(worker.socket)
        if sockets.peer_user(connection) != os.geteuid():
            connection.close()
            raise HotplugError(f"{worker.socket} belongs to another user")
        return connection

    def loss(self, worker: ProcessInfo) -> HotplugError | None:
        """Return why a process is out of reach, if it may well be running still."""
        return None

    def check_result(self, op: str, result: object) -> None:
        """Raise `HotplugError` if a command could not make sense of this result."""

    def arrivals(self) -> list[ProcessInfo] | None:
        """Return the processes that have been found since the last call, or `None` at the end."""
        return None


THIS_MACHINE = Reach()
