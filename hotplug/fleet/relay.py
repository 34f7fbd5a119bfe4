"""The far end of `--on`: joins standard input and output to this machine's control sockets."""

from __future__ import annotations

import contextlib
import os

from hotplug.base.errors import HotplugError
from hotplug.control import discovery, protocol
from hotplug.control.discovery import ProcessInfo
from hotplug.control.reach import THIS_MACHINE
from hotplug.fleet import frames
from hotplug.fleet.frames import FrameKind, RelayFrame

SILENCE_TIMEOUT = 30.0
"""A network can fail without closing a connection. After this long, the command counts as gone."""


class Relay:
    """Serves one command. When it ends its sockets close, and so every instrument detaches."""

    def __init__(self, source: int, output: int) -> None:
        self._source, self._channels = source, frames.Channels(output)
        self._listed: dict[str, ProcessInfo] = {}

    def run(self) -> None:
        self._channels.write(b"\n%s%d\n" % (frames.GREETING, frames.VERSION))
        self._send_listing()
        buffer = bytearray()
        try:
            while data := frames.read(self._source, SILENCE_TIMEOUT):
                buffer += data
                for frame in frames.take_frames(buffer):
                    self._obey(frame)
        except EOFError:
            pass
        except ValueError:
            raise HotplugError("the input is not from a hotplug command; use `--on`") from None
        finally:
            self._channels.hang_up()

    def _obey(self, frame: RelayFrame) -> None:
        if frame.kind is FrameKind.LIST:
            self._send_listing()
        elif frame.kind is FrameKind.OPEN:
            self._open(frame.channel, frame.data.decode())
        elif frame.kind is not FrameKind.PING:
            self._channels.deliver(frame)

    def _send_listing(self) -> None:
        listing: dict[str, object]
        try:
            self._listed = {os.path.basename(each.socket): each for each in discovery.running()}
        except HotplugError as error:
            listing = {"error": str(error)}
        else:
            listing = {"processes": [_described(*each) for each in self._listed.items()]}
        self._channels.send(RelayFrame(FrameKind.LIST, data=protocol.encode(listing)))

    def _open(self, channel: int, name: str) -> None:
        """Connect only to a socket that was listed. A CLOSE alone says that its host has ended."""
        try:
            with contextlib.suppress(KeyError, ConnectionError, FileNotFoundError):
                self._channels.add(channel, THIS_MACHINE.connect(self._listed[name]))
                return
        except (OSError, HotplugError) as error:
            refusal = {"error": f"the relay cannot connect to the process ({error})"}
            self._channels.send(RelayFrame(FrameKind.DATA, channel, protocol.encode(refusal)))
        self._channels.send(RelayFrame(FrameKind.CLOSE, channel))


def _described(socket: str, worker: ProcessInfo) -> dict[str, object]:
    """Other releases read this, so its keys must stay as they are."""
    return {
        "pid": worker.pid,
        "name": worker.name,
        "program": worker.program,
        "cwd": worker.cwd,
        "started": worker.started,
        "socket": socket,
    }
