"""What a host and a relay receive, and the values of `--on`. Nothing here reaches a machine."""

import contextlib
import json
import os
import re
import shlex
import tempfile
from unittest import mock

from hotplug.base.errors import HotplugError, UsageError
from hotplug.control import protocol
from hotplug.fleet import frames, targets
from hotplug.fleet.frames import FrameKind, RelayFrame
from hotplug.fleet.relay import Relay
from hotplug.fleet.transports.machine import Options

from parsers.target import JSON, Parser


def check_control(data: bytes) -> bool:
    try:
        op, args = protocol.read_request(data)
    except UsageError:
        return False
    assert op in protocol.OPERATIONS
    assert _depth(args) < protocol.MAX_DEPTH
    line = protocol.encode({"version": protocol.VERSION, "op": op, "args": args})
    assert line.count(b"\n") == 1
    assert json.dumps(protocol.read_request(line)) == json.dumps((op, args))
    return True


def _depth(value: object) -> int:
    if not isinstance(value, dict | list):
        return 0
    return 1 + max(map(_depth, value.values() if isinstance(value, dict) else value), default=0)


def check_relay(data: bytes) -> bool:
    """The relay has an empty runtime folder, so it has no socket to connect to."""
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        stack.enter_context(mock.patch.dict(os.environ, HOTPLUG_RUNTIME_DIR=folder))
        source, output = (stack.enter_context(tempfile.TemporaryFile(buffering=0)) for _ in "io")
        source.write(data)
        source.seek(0)
        try:
            Relay(source.fileno(), output.fileno()).run()
        except HotplugError:
            return False
        output.seek(0)
        replies = bytearray(output.read().split(b"\n", 2)[2])
    asked, answered = frames.take_frames(bytearray(data)), frames.take_frames(replies)
    wanted = {FrameKind.LIST: FrameKind.LIST, FrameKind.OPEN: FrameKind.CLOSE}
    expected = [FrameKind.LIST, *(wanted[each.kind] for each in asked if each.kind in wanted)]
    assert [each.kind for each in answered] == expected and not replies
    return True


def check_on(data: bytes) -> bool:
    """The first line is `--on`, and the rest `--remote-command`.

    Listing pods or Ray nodes asks a cluster, so those values are left out.
    """
    target, _, command = os.fsdecode(data).partition("\n")
    if target.startswith(("k8s:", "ray:")):
        return False
    try:
        machines = targets.machines([target], Options(remote_command=command or None))
    except UsageError:
        return False
    for machine in machines:
        *_, end_of_options, name, remote = machine.open.args[0]
        assert end_of_options == "--" and re.fullmatch(r"(?!-)[\w@.:+-]+", name, re.ASCII)
        assert shlex.split(remote) == [command or "hotplug", "relay"]
    return True


_FRAMES = [
    RelayFrame(FrameKind.LIST),
    RelayFrame(FrameKind.OPEN, 1, b"12-0123abcd.sock"),
    RelayFrame(FrameKind.DATA, 1, b"{}\n"),
    RelayFrame(FrameKind.PING),
    RelayFrame(FrameKind.CLOSE, 1),
]

PARSERS = {
    "control": Parser(
        check_control,
        [protocol.encode({"version": 1, "op": "reload", "args": {"name": "a\\", "x": [[1.5]]}})],
        JSON,
    ),
    "relay": Parser(
        check_relay,
        [b"".join(frame.encode() for frame in _FRAMES)],
        [*(frame.encode() for frame in _FRAMES), b"\xff" * 4, b"\0" * 4, b"../"],
    ),
    "on": Parser(
        check_on,
        [b"ssh:web1,deploy@web2", b"ssh:::1\n/opt/my env/bin/hotplug"],
        [b"-", b"@", b",", b":", b" ", b"'", b"$(", b";", b"=", b"\n", b"\xff", b"%h"],
    ),
}
