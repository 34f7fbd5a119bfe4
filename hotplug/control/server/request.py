"""One client's request, as its handler sees it. `protocol.py` shows how it is used."""

from __future__ import annotations

import contextlib
import importlib
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar, cast

from hotplug.base import log, reports
from hotplug.base.errors import HotplugError, UsageError
from hotplug.concurrency import locks
from hotplug.control import protocol, sockets

if TYPE_CHECKING:
    from hotplug.host.engine import Engine

T = TypeVar("T")
_REQUIRED: Any = object()
_SEND_TIMEOUT = 60.0
"""Seconds after which a client that reads nothing counts as gone."""
_CHUNK_SIZE = 1 << 16


class Request:
    """One client's request: its arguments, and the way to send replies to it."""

    def __init__(self, connection: sockets.Socket) -> None:
        self.args: dict[str, Any] = {}
        self.ending = locks.Flag()
        """Set when the client asks to end early or goes away, and when the host stops."""
        self.gone = False
        self.connection = connection
        self._sending = locks.native_lock()
        connection.settimeout(_SEND_TIMEOUT)

    def get(self, name: str, kind: type[T], default: Any = _REQUIRED) -> T:
        """An argument of this type. One that is absent or null is `default`, if that is given."""
        value = self.args.get(name)
        if value is None and default is not _REQUIRED:
            value = default
        elif kind is float and type(value) is int and abs(value) < 1e300:
            value = float(value)
        elif type(value) is not kind:
            raise UsageError(f"the request's {name!r} must be of type {kind.__name__}")
        return cast(T, value)

    def send(self, data: object) -> bool:
        """Stream one message to the client. Return False if the client has gone."""
        return self._write({"data": data})

    def answer(self, engine: Engine, line: bytes) -> None:
        """Run the handler that `line` asks for, and send the last message."""
        try:
            if len(line) > protocol.MAX_BYTES:
                raise UsageError(protocol.TOO_LARGE)
            op, self.args = protocol.read_request(line)
            self._write({"done": _handler(op)(engine, self)})
        except HotplugError as error:
            self._write({"error": str(error), "usage": isinstance(error, UsageError)})
        except Exception as error:
            log.internal_error("answering a command")
            self._write({"error": f"internal error in the host: {reports.summary(error)}"})
        finally:
            self.drop()

    def refuse(self, why: str) -> None:
        """Send an error in place of an answer. It cannot block, as the buffer is still empty."""
        self._write({"error": why})

    def send_heartbeat(self) -> None:
        """Show the client that this process runs. Call it only if a byte can be sent at once."""
        if self._sending.acquire(blocking=False):
            with contextlib.suppress(OSError):
                self.connection.send(b"\n", sockets.NO_SIGPIPE)
            self._sending.release()

    def drop(self) -> None:
        self.gone = True
        self.ending.set()
        sockets.hang_up(self.connection)

    def close(self) -> None:
        self.drop()
        # Wait for a write that is under way, or it might go to a descriptor that has been reused.
        with self._sending:
            sockets.close(self.connection)

    def _write(self, message: object) -> bool:
        data = memoryview(protocol.encode(message))
        with self._sending:
            try:
                while data and not self.gone:
                    data = data[self.connection.send(data[:_CHUNK_SIZE], sockets.NO_SIGPIPE) :]
            except OSError:
                self.drop()
        return not data


def _handler(op: str) -> Callable[[Engine, Request], object]:
    module, _, name = protocol.OPERATIONS[op].partition(":")
    handler: Callable[[Engine, Request], object] = getattr(importlib.import_module(module), name)
    return handler
