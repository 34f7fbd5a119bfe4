"""What a command and a relay say to each other: many sockets' bytes, over one pair of pipes.

The relay begins with the line `hotplug-relay VERSION`. Whatever a login prints before that is
skipped. The rest is frames, each with a kind, a channel's number and a length, and then the bytes.

    LIST    command: send a listing. It is answered in the order of asking.
            relay: {"processes": [...]} or {"error": "text"}; also sent once at the start
    OPEN    command: connect this channel to the socket of this name in the last listing
    DATA    either: bytes of the control protocol, which the relay does not look at
    CLOSE   either: this channel's socket has ended
    PING    command: I am still here. A relay that hears nothing for long ends.
"""

from __future__ import annotations

import contextlib
import enum
import os
import select
import struct
from typing import NamedTuple

from hotplug.concurrency import locks, threads
from hotplug.control import sockets

VERSION = 1
GREETING = b"hotplug-relay "
MAX_FRAME_BYTES = 4 << 20
PING_EVERY = 3.0
_HEADER = struct.Struct("!BII")
_CHUNK_SIZE = 1 << 16


class FrameKind(enum.IntEnum):
    """What a frame is for."""

    LIST = 1
    OPEN = 2
    DATA = 3
    CLOSE = 4
    PING = 5


class RelayFrame(NamedTuple):
    """One message between a command and a relay."""

    kind: FrameKind
    channel: int = 0
    data: bytes = b""

    def encode(self) -> bytes:
        return _HEADER.pack(self.kind, self.channel, len(self.data)) + self.data


def take_frames(buffer: bytearray) -> list[RelayFrame]:
    """Remove the whole frames from a buffer. Raises `ValueError` for bytes that are no frame."""
    frames = []
    while len(buffer) >= _HEADER.size:
        number, channel, length = _HEADER.unpack_from(buffer)
        kind, end = FrameKind(number), _HEADER.size + length
        if length > MAX_FRAME_BYTES:
            raise ValueError("the frame is too long")
        if len(buffer) < end:
            break
        frames.append(RelayFrame(kind, channel, bytes(buffer[_HEADER.size : end])))
        del buffer[:end]
    return frames


def read(descriptor: int, timeout: float) -> bytes | None:
    """Return some bytes, or `None` if none came in time. Raises `EOFError` at the end."""
    waiting = threads.native_poll()
    waiting.register(descriptor, select.POLLIN)
    if not waiting.poll(max(timeout, 0) * 1000):
        return None
    with contextlib.suppress(OSError):
        if data := os.read(descriptor, _CHUNK_SIZE):
            return data
    raise EOFError


class Channels:
    """Joins sockets to the other end's sockets. Both ends use it in the same way.

    Each socket has a thread that reads it, and closes it at the end. One other thread calls
    `deliver`. All writes block, so a slow reader slows its sender and nothing piles up.
    """

    def __init__(self, output: int) -> None:
        self._output: int | None = output
        self._writing = locks.native_lock()
        self._sockets: dict[int, sockets.Socket] = {}
        self._delivering = locks.native_lock()

    def send(self, frame: RelayFrame) -> None:
        """Send a frame, from any thread. If the other end has gone, the reader finds that out."""
        self.write(frame.encode())

    def write(self, data: bytes) -> None:
        with self._writing, contextlib.suppress(OSError):
            while data and self._output is not None:
                data = data[os.write(self._output, data) :]

    def add(self, channel: int, connection: sockets.Socket) -> None:
        connection.setblocking(True)
        self._sockets[channel] = connection
        threads.spawn("channel", lambda: self._forward(channel, connection))

    def deliver(self, frame: RelayFrame) -> None:
        """Pass a DATA or CLOSE frame on to its socket, if that is still open."""
        with self._delivering, contextlib.suppress(OSError, KeyError):
            connection = self._sockets[frame.channel]
            if frame.kind is FrameKind.CLOSE:
                sockets.hang_up(connection)
            else:
                connection.sendall(frame.data, sockets.NO_SIGPIPE)

    def hang_up(self) -> None:
        for connection in self._sockets.copy().values():
            sockets.hang_up(connection)

    def stop_writing(self) -> None:
        """After this the output may be closed, as no thread will use its descriptor again."""
        with self._writing:
            self._output = None

    def _forward(self, channel: int, connection: sockets.Socket) -> None:
        with contextlib.suppress(OSError):
            while data := connection.recv(_CHUNK_SIZE):
                self.send(RelayFrame(FrameKind.DATA, channel, data))
        self.send(RelayFrame(FrameKind.CLOSE, channel))
        with self._delivering:
            self._sockets.pop(channel).close()
