"""Runs a short command with pipes on its descriptors, from any thread of any program.

`subprocess` will not do. Under gevent it works only on the main thread, and a command that ends
before it has read its input would kill a program that has SIGPIPE at its default. The functions
of `posix` are those of `os` that no library replaces.
"""

from __future__ import annotations

import contextlib
import os
import posix
import signal
import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from hotplug.concurrency import threads

_CHUNK = 64 * 1024
_PAUSE = 0.001


class CommandResult(NamedTuple):
    """How a command ended, and what it printed."""

    failed: bool
    """This is False also if the exit code is lost: a program may reap or ignore its children."""
    stdout: bytes
    stderr: bytes


def run(command: Sequence[str], inputs: Mapping[int, bytes], timeout: float) -> CommandResult:
    """Run a command, giving it `inputs` by descriptor. Raises `OSError` or `TimeoutError`."""
    ends: list[int] = []
    try:
        ours, actions = {}, []
        # In rising order, no `dup2` overwrites a pipe that is still needed, even with no stdin.
        for number in sorted({1, 2, *inputs}):
            ends += posix.pipe()
            theirs, ours[number] = ends[-2:] if number in inputs else ends[:-3:-1]
            posix.set_blocking(ours[number], False)
            actions.append((os.POSIX_SPAWN_DUP2, theirs, number))
        pid = posix.posix_spawn(command[0], list(command), os.environ, file_actions=actions)
        unsent = {ours[number]: memoryview(data) for number, data in inputs.items()}
        stdout, stderr, deadline = bytearray(), bytearray(), time.monotonic() + timeout
        while True:
            status = _status(pid, os.WNOHANG)
            stdout += _drain(ours[1])
            stderr += _drain(ours[2])
            if status is not None:
                return CommandResult(status != 0, bytes(stdout), bytes(stderr))
            if time.monotonic() > deadline:
                posix.kill(pid, signal.SIGKILL)
                _status(pid, 0)
                raise TimeoutError
            for end in _feed(unsent):
                ends.remove(end)
                posix.close(end)
            threads.sleep(_PAUSE)
    finally:
        for end in ends:
            posix.close(end)


def _status(pid: int, options: int) -> int | None:
    """Return the command's wait status, or `None` while it still runs."""
    try:
        ended, status = posix.waitpid(pid, options)
    except ChildProcessError:
        return 0
    return status if ended else None


def _drain(end: int) -> bytes:
    chunks = []
    with contextlib.suppress(BlockingIOError):
        while chunk := posix.read(end, _CHUNK):
            chunks.append(chunk)
    return b"".join(chunks)


def _feed(unsent: dict[int, memoryview]) -> list[int]:
    """Write what fits, and return the pipes that have had all of their input."""
    for end, data in unsent.items():
        with contextlib.suppress(BlockingIOError):
            unsent[end] = data[posix.write(end, data) :]
    done = [end for end, data in unsent.items() if not data]
    for end in done:
        del unsent[end]
    return done
