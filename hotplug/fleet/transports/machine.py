"""What a transport provides: machines, and for each a link to its relay."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
from collections.abc import Callable
from typing import NamedTuple, Protocol

from hotplug.base.errors import HotplugError
from hotplug.concurrency import threads

_END_TIMEOUT = 1.0
_KEPT_ERROR_BYTES = 2000
_MAX_LAST_WORDS = 160


class Options(NamedTuple):
    """The flags that go with `--on`."""

    remote_command: str | None = None
    namespace: str | None = None
    container: str | None = None


class Link(Protocol):
    """The standard input and output of one relay, as descriptors of this process."""

    input: int
    output: int

    def last_words(self) -> str:
        """Return the end of the far side's error output so far, as one short line."""

    def ending(self) -> tuple[int | None, str]:
        """Once the output has ended, return the exit code, if it is known, and the last words."""

    def abort(self) -> None:
        """Break the link at once."""

    def end(self) -> None:
        """Close the input, and break the link if it does not then end by itself."""

    def close(self) -> None:
        """Close the output, which nothing may be reading any more."""


class Machine(NamedTuple):
    """One machine of a fleet, and the way to start its relay."""

    name: str
    command: str
    """This is the program that runs there, for messages."""
    open: Callable[[], Link]
    may_be_idle: bool = False
    """If this is true, it is no failure that the program has no process there."""
    start_seconds: float = 0.0
    """The transport may take this much longer than a login does to start the relay."""


def last_line(errors: bytes) -> str:
    """Pick the line of an error output that says why. kubectl follows it with the exit code."""
    lines = [line.strip() for line in errors.decode(errors="replace").splitlines()]
    telling = [line for line in lines if line and not line.startswith("command terminated with")]
    return _end_of(telling[-1]) if telling else ""


def _end_of(line: str) -> str:
    """Programs put their own words before an error that they pass on, so the cause comes last."""
    return line if len(line) <= _MAX_LAST_WORDS else f"...{line[-_MAX_LAST_WORDS:]}"


class ProcessLink:
    """A link through a program of the user's, such as ssh. No shell runs at this end."""

    def __init__(self, arguments: list[str]) -> None:
        pipe = subprocess.PIPE
        try:
            # In a session of its own it gets no Ctrl-C, after which results are still to come.
            self._process = subprocess.Popen(
                arguments, bufsize=0, stdin=pipe, stdout=pipe, stderr=pipe, start_new_session=True
            )
        except OSError as error:
            raise HotplugError(f"cannot run {arguments[0]} here ({error.strerror})") from None
        assert self._process.stdin and self._process.stdout
        self._stdin, self._stdout = self._process.stdin, self._process.stdout
        self.input, self.output = self._stdin.fileno(), self._stdout.fileno()
        self._errors = b""
        self._error_reader = threads.spawn("link-errors", self._read_errors)

    def last_words(self) -> str:
        return last_line(self._errors)

    def ending(self) -> tuple[int | None, str]:
        self._error_reader.join(_END_TIMEOUT)
        return self._wait(), self.last_words()

    def abort(self) -> None:
        if self._process.poll() is None:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)

    def end(self) -> None:
        self._stdin.close()
        if self._wait() is None:
            self.abort()
            self._wait()

    def close(self) -> None:
        self._stdout.close()

    def _wait(self) -> int | None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            return self._process.wait(_END_TIMEOUT)
        return None

    def _read_errors(self) -> None:
        assert self._process.stderr
        with self._process.stderr as stream:
            while data := stream.read(1 << 16):
                self._errors = (self._errors + data)[-_KEPT_ERROR_BYTES:]
