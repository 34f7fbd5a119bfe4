"""A host's socket. One thread accepts and reads, and never waits for any one client.

Only that thread touches the table of clients and closes their descriptors. Each complete request
gets a thread of its own, which writes the replies.
"""

from __future__ import annotations

import _socket
import contextlib
import os
import time
from collections.abc import Callable
from select import POLLIN, POLLOUT
from typing import TYPE_CHECKING

from hotplug.base import log
from hotplug.concurrency import locks, threads
from hotplug.control import discovery, protocol, sockets
from hotplug.control.server.request import Request

if TYPE_CHECKING:
    from hotplug.host.engine import Engine

_HEARTBEAT_INTERVAL = 1.0
_IDLE = 2.0
_REQUEST_TIMEOUT = 10.0
"""Seconds that a client has to send its request."""
_MAX_SILENT = 32
_MAX_REQUESTS = 64
_STOP_TIMEOUT = 2.0


class _Client:
    """One accepted connection, as the listening thread keeps track of it."""

    def __init__(self, connection: sockets.Socket) -> None:
        self.request = Request(connection)
        self.received = bytearray()
        self.deadline = time.monotonic() + _REQUEST_TIMEOUT
        self.answered: locks.Flag | None = None
        """This is `None` until the request is whole. The flag is set once it has been answered."""


class Server:
    """Listens on a host's socket, and starts a thread for each request."""

    def __init__(
        self, engine: Engine, worker: discovery.ProcessInfo, reopen: Callable[[], None]
    ) -> None:
        """Listen at once. Raises `OSError`."""
        self._engine, self._path, self._user = engine, worker.socket, os.geteuid()
        self._clients: dict[int, _Client] = {}
        self._leaving = self._stopping = False
        self._reopen = reopen
        self._poll = threads.native_poll()
        with contextlib.ExitStack() as undo:
            undo.callback(discovery.withdraw, self._path)
            self._listener = sockets.listen(self._path)
            undo.callback(self._listener.close)
            self._wake_writer, self._wake_reader = _socket.socketpair()
            undo.callback(self._close_own)
            self._inode = os.fstat(self._wake_reader.fileno()).st_ino
            self._poll.register(self._listener, POLLIN)
            self._poll.register(self._wake_reader, POLLIN)
            discovery.publish(worker)
            self._thread = threads.spawn("control", self._run)
            undo.pop_all()

    def stop(self) -> None:
        """Take no more requests, and give those under way a moment to send what they have."""
        self._leaving = True
        discovery.withdraw(self._path)
        clients, deadline = list(self._clients.values()), time.monotonic() + _STOP_TIMEOUT
        for client in clients:
            client.request.ending.set()
        for answered in filter(None, (client.answered for client in clients)):
            answered.wait(max(deadline - time.monotonic(), 0))
        self._stopping = True
        if self._has_descriptors():
            sockets.hang_up(self._wake_writer)
        self._thread.join(_STOP_TIMEOUT)

    def disown(self) -> None:
        """Close a forked child's copies of the descriptors, without disturbing the parent."""
        for client in self._clients.values():
            client.request.gone = True
            sockets.close(client.request.connection)
        self._close_own()

    def _close_own(self) -> None:
        for each in (self._listener, self._wake_writer, self._wake_reader):
            sockets.close(each)

    def _run(self) -> None:
        self._serve()
        for descriptor in list(self._clients):
            self._drop(descriptor)
        self._close_own()
        if not self._leaving:
            discovery.withdraw(self._path)
            self._reopen()

    def _serve(self) -> None:
        """Serve until the host stops, or commands can no longer reach this socket."""
        due = 0.0
        while not self._stopping:
            try:
                ready = self._poll.poll(1000 * (_HEARTBEAT_INTERVAL if self._clients else _IDLE))
                is_cut = self._wake_reader.fileno() in dict(ready) and not self._stopping
                if is_cut or not self._has_descriptors():
                    self._forget_descriptors()
                    return
                if not (ready or self._clients) and discovery.is_withdrawn(self._path):
                    return
                for descriptor, _ in ready:
                    self._handle_event(descriptor)
                if time.monotonic() >= due:
                    due = time.monotonic() + _HEARTBEAT_INTERVAL / 2
                    self._check_clients()
            except Exception:
                log.internal_error("listening for commands")
                threads.sleep(0.2)

    def _has_descriptors(self) -> bool:
        """Whether our descriptors are still open. A daemon closes them all after its fork."""
        try:
            return os.fstat(self._wake_reader.fileno()).st_ino == self._inode
        except OSError:
            return False

    def _forget_descriptors(self) -> None:
        """Drop our sockets without closing them: the program may have reused their numbers."""
        connections = [client.request.connection for client in self._clients.values()]
        for each in (self._listener, self._wake_writer, self._wake_reader, *connections):
            each.detach()

    def _handle_event(self, descriptor: int) -> None:
        if descriptor == self._listener.fileno():
            self._accept()
        elif descriptor in self._clients:
            self._read(descriptor)

    def _accept(self) -> None:
        try:
            connection = sockets.accept(self._listener)
        except OSError:
            threads.sleep(0.05)  # The process is probably out of descriptors.
            return
        with contextlib.suppress(OSError):
            if sockets.peer_user(connection) == self._user:
                self._admit(connection)
                return
        connection.close()

    def _admit(self, connection: sockets.Socket) -> None:
        silent = [key for key, client in self._clients.items() if not client.answered]
        if len(silent) >= _MAX_SILENT:
            self._drop(silent[0])
        self._clients[connection.fileno()] = _Client(connection)
        self._poll.register(connection, POLLIN)

    def _read(self, descriptor: int) -> None:
        client = self._clients[descriptor]
        if not _is_ready(client.request.connection, POLLIN):
            return  # The event was for an earlier client with the same descriptor.
        try:
            data = client.request.connection.recv(1 << 16)
        except OSError:
            data = b""
        if not data:
            self._drop(descriptor)
        elif client.answered:
            client.request.ending.set()
        else:
            client.received += data
            if b"\n" in data or len(client.received) > protocol.MAX_BYTES:
                self._begin(descriptor, client)

    def _begin(self, descriptor: int, client: _Client) -> None:
        line, _, rest = bytes(client.received).partition(b"\n")
        client.received.clear()
        request = client.request
        if rest:
            request.ending.set()
        # A command that gave up on a frozen host must not take effect when the host thaws.
        if _has_left(request.connection):
            self._drop(descriptor)
        elif refusal := self._start_thread(client, line):
            request.refuse(refusal)
            self._drop(descriptor)

    def _start_thread(self, client: _Client, line: bytes) -> str | None:
        """Start the request's thread. If that is not possible, return the reason."""
        if sum(bool(each.answered) for each in self._clients.values()) >= _MAX_REQUESTS:
            return f"the process is already serving {_MAX_REQUESTS} commands; end some of them"
        client.answered = answered = locks.Flag()

        def answer() -> None:
            try:
                client.request.answer(self._engine, line)
            finally:
                answered.set()

        client.request.send_heartbeat()
        try:
            threads.spawn("request", answer)
        except RuntimeError as error:
            return f"the process cannot start a thread for this command ({error})"
        return None

    def _check_clients(self) -> None:
        for descriptor, client in list(self._clients.items()):
            if client.answered is None and time.monotonic() > client.deadline:
                self._drop(descriptor)
            elif client.answered and _is_ready(client.request.connection, POLLOUT):
                client.request.send_heartbeat()

    def _drop(self, descriptor: int) -> None:
        self._poll.unregister(descriptor)
        self._clients.pop(descriptor).request.close()


def _is_ready(connection: sockets.Socket, event: int) -> bool:
    asking = threads.native_poll()
    asking.register(connection, event)
    return bool(asking.poll(0))


def _has_left(connection: sockets.Socket) -> bool:
    try:
        return _is_ready(connection, POLLIN) and not connection.recv(1, _socket.MSG_PEEK)
    except OSError:
        return True
