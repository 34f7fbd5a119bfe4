"""The command's end of one machine's relay. All that comes from there is bounded, and only data."""

from __future__ import annotations

import _socket
import itertools
import json
import time
from typing import Any

from hotplug.base.errors import HotplugError
from hotplug.concurrency import locks, threads
from hotplug.control import sockets
from hotplug.control.discovery import ProcessInfo
from hotplug.control.reach import Reach
from hotplug.fleet import frames, shapes
from hotplug.fleet.frames import FrameKind, RelayFrame
from hotplug.fleet.transports.machine import Machine

CONNECT_TIMEOUT = 15.0
_LIST_TIMEOUT = 5.0
_MAX_BANNER_BYTES = 1 << 16
_MAX_PROCESSES = 2000
_MAX_QUOTED = 300
_NOT_PROTOCOL = "what it sends is not in the relay's protocol"


class FarReach(Reach):
    """Reaches processes on other machines, and so checks what they answer."""

    max_message_bytes = 64 << 20

    def check_result(self, op: str, result: object) -> None:
        if not shapes.fits(result, shapes.RESULTS.get(op, object)):
            raise HotplugError(
                f"this hotplug cannot read its answer to {op!r}; use the same release at both ends"
            )


class Connection(FarReach):
    """One machine's relay. A thread of its own reads it, from the greeting until it is lost."""

    def __init__(self, machine: Machine, max_bytes: int | None) -> None:
        self.machine = machine
        self.banner = ""
        """This is the start of what the login printed before the relay began."""
        self.processes: list[ProcessInfo] = []
        """These are as the relay last listed them."""
        self.error: HotplugError | None = None
        """This is set once the connection is lost, before any socket is told."""
        self._max_bytes, self._numbers = max_bytes, itertools.count(1)
        self._listed, self._is_closing = locks.Flag(), False
        self._link = machine.open()
        self._channels = frames.Channels(self._link.input)
        self._reader = threads.spawn("relay", self._read)

    def wait(self) -> None:
        """Wait for the first listing. Raises `HotplugError` if the machine does not give one."""
        self._await_listing(CONNECT_TIMEOUT + self.machine.start_seconds)
        if self.error:
            raise self.error

    def running(self) -> list[ProcessInfo]:
        self._listed.clear()
        if not self.error:
            self.ask_for_listing()
            self._await_listing(_LIST_TIMEOUT)
        return self.processes

    def ask_for_listing(self) -> None:
        self._channels.send(RelayFrame(FrameKind.LIST))

    def connect(self, worker: ProcessInfo) -> sockets.Socket:
        near, far = _socket.socketpair()
        near.setblocking(False)
        channel = next(self._numbers)
        # Add it first, since a refusal may come at once. It sends nothing until it is returned.
        self._channels.add(channel, far)
        self._channels.send(
            RelayFrame(FrameKind.OPEN, channel, worker.socket.encode(errors="replace"))
        )
        if self.error:
            near.close()
            raise self.error
        return near

    def loss(self, worker: ProcessInfo) -> HotplugError | None:
        return self.error

    def close(self) -> None:
        """End the relay. Only the first call does anything."""
        if self._is_closing:
            return
        self._is_closing = True
        self._channels.hang_up()
        if self.error:
            self._link.abort()  # This also frees any thread that is stuck in a write.
        self._channels.stop_writing()
        self._link.end()
        self._reader.join()
        self._link.close()

    def _await_listing(self, timeout: float) -> None:
        if not self._listed.wait(timeout):
            said = self._link.last_words()
            self._lose(f"no answer within {timeout:g} s{f' ({said})' if said else ''}")

    def _lose(self, why: str) -> None:
        self.error = self.error or HotplugError(why)
        self._channels.hang_up()
        self._listed.set()

    def _read(self) -> None:
        has_greeted = False
        try:
            buffer = self._read_greeting()
            has_greeted = True
            self._read_frames(buffer)
        except EOFError:
            if not self._is_closing:
                self._lose(_why_ended(*self._link.ending(), has_greeted, self.machine.command))
        except (ValueError, RecursionError, OverflowError):
            self._lose(_NOT_PROTOCOL)
        except HotplugError as error:
            self._lose(str(error))
        finally:
            self._channels.hang_up()
            self._listed.set()

    def _receive(self) -> bytes:
        if self._is_closing:
            raise EOFError
        return frames.read(self._link.output, 0.5) or b""

    def _read_greeting(self) -> bytearray:
        """Skip what the login prints, and return the bytes that follow the greeting."""
        buffer = bytearray()
        while True:
            banner, found, rest = buffer.partition(b"\n" + frames.GREETING)
            version, is_whole, rest = rest.partition(b"\n")
            if found and is_whole:
                break
            if len(buffer) > _MAX_BANNER_BYTES:
                raise HotplugError(f"it prints text, and no relay begins: {_quoted(buffer)}")
            buffer += self._receive()
        if version != b"%d" % frames.VERSION:
            raise HotplugError(
                f"its relay speaks version {_quoted(version)}, and this hotplug speaks "
                f"{frames.VERSION}; use the same release at both ends"
            )
        self.banner = _quoted(banner) if banner.strip() else ""
        return rest

    def _read_frames(self, buffer: bytearray) -> None:
        received, due = 0, time.monotonic() + frames.PING_EVERY
        while True:
            for frame in frames.take_frames(buffer):
                if frame.kind is FrameKind.LIST:
                    self._take_listing(json.loads(frame.data))
                elif frame.kind in (FrameKind.DATA, FrameKind.CLOSE):
                    self._channels.deliver(frame)
            if time.monotonic() > due:
                due = time.monotonic() + frames.PING_EVERY
                self._channels.send(RelayFrame(FrameKind.PING))
            buffer += (data := self._receive())
            received += len(data)
            if self._max_bytes and received > self._max_bytes:
                raise HotplugError(
                    f"it has sent over {self._max_bytes >> 20} MiB, which is too much"
                )

    def _take_listing(self, listing: dict[str, Any]) -> None:
        if shapes.fits(listing, {"error": str}):
            raise HotplugError(listing["error"][:_MAX_QUOTED])
        if not shapes.fits(listing, shapes.LISTING):
            raise ValueError
        if len(listing["processes"]) > _MAX_PROCESSES:
            raise HotplugError(f"it lists over {_MAX_PROCESSES:,} processes, which is too many")
        self.processes = [
            ProcessInfo(
                pid=each["pid"],
                name=each["name"][:_MAX_QUOTED],
                program=each["program"],
                cwd=each["cwd"][:_MAX_QUOTED],
                started=float(each["started"]),
                socket=each["socket"][:_MAX_QUOTED],
                machine=self.machine.name,
            )
            for each in listing["processes"]
        ]
        self._listed.set()


def _quoted(data: bytes | bytearray) -> str:
    return repr(data.strip()[:60].decode(errors="replace"))


def _why_ended(code: int | None, said: str, has_greeted: bool, command: str) -> str:
    said = said or ("no reason given" if code is None else f"exit code {code}")
    if has_greeted:
        return f"the connection was lost ({said})"
    if "'relay'" in said:
        return "its hotplug is too old to have `hotplug relay`; upgrade it there"
    if (
        code in (126, 127)
        or "unable to start container process" in said
        or "executable file not found" in said
    ):
        return f"cannot run {command} there ({said}); install it, or give --remote-command its path"
    return f"cannot be reached ({said})"
