"""Finds running programs, and sends one request to all the processes of one."""

from __future__ import annotations

import contextlib
import json
import os
import select
import time
from collections.abc import Container, Iterator, Mapping
from typing import Any, NamedTuple, Self

from hotplug.base.errors import HotplugError, UsageError, did_you_mean
from hotplug.concurrency import threads
from hotplug.control import protocol, sockets
from hotplug.control.answers import Answers, Reader
from hotplug.control.discovery import ProcessInfo
from hotplug.control.reach import THIS_MACHINE, Reach

ACCEPT_TIMEOUT = 5.0
"""Seconds after which a host that has not taken up a request counts as frozen."""
SILENCE_TIMEOUT = 30.0
"""The same limit for a host that has. It is longer, as a C call may hold up the heartbeat."""
_MAX_ERROR_LENGTH = 20_000


class Program(NamedTuple):
    """A running program, as a command sees it."""

    workers: list[ProcessInfo]
    """All its processes, oldest first."""
    reach: Reach = THIS_MACHINE

    @property
    def name(self) -> str:
        return self.workers[0].name

    @property
    def pid(self) -> int:
        return self.workers[0].pid

    @property
    def cwd(self) -> str:
        return self.workers[0].cwd

    def only(self, workers: list[ProcessInfo]) -> Program:
        return Program(workers, self.reach)


def programs(reach: Reach = THIS_MACHINE) -> list[Program]:
    return grouped(reach.running(), reach)


def grouped(workers: list[ProcessInfo], reach: Reach) -> list[Program]:
    found: dict[object, Program] = {}
    for worker in workers:
        found.setdefault((worker.machine, worker.program), Program([], reach)).workers.append(
            worker
        )
    return list(found.values())


def new_processes(program: Program, known: Container[ProcessInfo]) -> list[ProcessInfo]:
    """The program's processes that are running now and are not in `known`."""
    own = {(each.machine, each.program) for each in program.workers}
    running = program.reach.running()
    return [each for each in running if (each.machine, each.program) in own and each not in known]


def choose(wanted: str | None) -> Program:
    """The program with this name or process, or the only one, or the one started from here."""
    return choose_among(programs(), wanted)


def choose_among(running: list[Program], wanted: str | None) -> Program:
    if not running:
        raise HotplugError(
            "no program is running; start one with `hotplug serve`, "
            "or give this command the same user and HOTPLUG_RUNTIME_DIR as the program"
        )
    fitting = [each for each in running if wanted is None or is_called(each, wanted)]
    if not fitting:
        advice = did_you_mean(wanted or "", (program.name for program in running))
        raise HotplugError(
            f"no running program has the name or pid {wanted!r}{advice}{_listing(running)}"
        )
    chosen = fitting if len(fitting) == 1 else [each for each in fitting if _began_here(each)]
    if len(chosen) != 1:
        raise UsageError(
            f"several programs are running; choose one with --host NAME|PID{_listing(fitting)}"
        )
    return chosen[0]


def is_called(program: Program, wanted: str) -> bool:
    return wanted == program.name or any(wanted == str(each.pid) for each in program.workers)


def _began_here(program: Program) -> bool:
    try:
        return not program.workers[0].machine and os.path.samefile(program.cwd, ".")
    except OSError:
        return False


def _listing(found: list[Program]) -> str:
    return "".join(f"\n  {each.pid}  {each.name}  (in {each.cwd})" for each in found)


class _Channel:
    """The connection to one process, with what is still to be sent or parsed."""

    def __init__(self, worker: ProcessInfo, reach: Reach, request: bytes, timeout: float) -> None:
        self.worker, self.unsent = worker, request
        self.connection = reach.connect(worker)
        self.deadline = time.monotonic() + timeout
        self._pieces: list[bytes] = []
        self._size, self._max_size = 0, reach.max_message_bytes

    def write(self) -> None:
        try:
            self.unsent = self.unsent[self.connection.send(self.unsent, sockets.NO_SIGPIPE) :]
        except BlockingIOError:
            pass
        except OSError:
            # The host has hung up. Its last message, or the end of the stream, is read next.
            self.unsent = b""

    def read(self) -> list[dict[str, Any]]:
        """Return the whole messages so far. Raises `OSError`, `ValueError` or `HotplugError`."""
        data = self.connection.recv(1 << 18)
        if not data:
            raise ConnectionResetError
        self._pieces.append(data)
        self._size += len(data)
        if self._max_size and self._size > self._max_size:
            raise HotplugError(f"its answer is over {self._max_size >> 20} MiB, so it is not read")
        if b"\n" not in data:
            return []
        *lines, rest = b"".join(self._pieces).split(b"\n")
        self._pieces, self._size = [rest], len(rest)
        messages = [json.loads(line) for line in lines if line]
        if not all(isinstance(message, dict) for message in messages):
            raise ValueError
        return messages


class Exchange(Answers):
    """One request to every process of a program. Iterate to get `(worker, data)` as it streams."""

    def __init__(
        self,
        program: Program,
        op: str,
        args: Mapping[str, Any] | None = None,
        *,
        silence: float = SILENCE_TIMEOUT,
        data_reader: Reader = lambda data: None,
    ) -> None:
        super().__init__()
        self.program, self._op, self._data_reader = program, op, data_reader
        self.is_ending = False
        self._request = protocol.encode({"version": protocol.VERSION, "op": op, "args": args or {}})
        if len(self._request) > protocol.MAX_BYTES:
            raise UsageError(protocol.TOO_LARGE)
        self._silence = silence
        self._channels: dict[int, _Channel] = {}
        self._asked_to_end: set[ProcessInfo] = set()
        self._added: set[ProcessInfo] = set()
        self._may_grow = True

    def __enter__(self) -> Self:
        for worker in self.program.workers:
            self.add(worker)
        self._add_arrivals()
        return self

    def __exit__(self, *_: object) -> None:
        for channel in list(self._channels.values()):
            self._close(channel)
        order = {worker: index for index, worker in enumerate(self.program.workers)}
        self.results = dict(sorted(self.results.items(), key=lambda r: order.get(r[0], len(order))))

    def __iter__(self) -> Iterator[tuple[ProcessInfo, Any]]:
        while not self.is_over:
            yield from self.read(0.1)

    @property
    def is_over(self) -> bool:
        return not self._channels and not self._may_grow

    def add(self, worker: ProcessInfo) -> None:
        """Send the request to one more process, unless it has had it."""
        if worker in self._added:
            return
        self._added.add(worker)
        timeout = min(ACCEPT_TIMEOUT, self._silence)
        try:
            channel = _Channel(worker, self.program.reach, self._request, timeout)
        except HotplugError as error:
            self.failures[worker] = error
        except BlockingIOError:
            self.failures[worker] = _frozen(worker)
        except (ConnectionError, FileNotFoundError):
            self._lose(worker)
        except OSError as error:
            self.failures[worker] = HotplugError(f"cannot reach {worker.socket} ({error.strerror})")
        else:
            self._channels[channel.connection.fileno()] = channel
            channel.write()

    def end(self) -> None:
        """Ask every process to finish now and send what it has. Safe in a signal handler."""
        self.is_ending = True

    def read(self, timeout: float) -> list[tuple[ProcessInfo, Any]]:
        """Wait once, for no longer than `timeout`, and return the data that has come."""
        self._add_arrivals()
        waiting = threads.native_poll()
        for descriptor, channel in self._channels.items():
            if self.is_ending and channel.worker not in self._asked_to_end:
                self._asked_to_end.add(channel.worker)
                channel.unsent += b"\n"
            waiting.register(descriptor, select.POLLIN | (select.POLLOUT if channel.unsent else 0))
        ready = dict(waiting.poll(timeout * 1000))
        now, found = time.monotonic(), []
        for descriptor, channel in list(self._channels.items()):
            if channel.unsent:
                channel.write()
            if ready.get(descriptor, 0) & ~select.POLLOUT:
                channel.deadline = now + self._silence
                found += [(channel.worker, data) for data in self._take(channel)]
            elif now > channel.deadline:
                self._fail(channel, _frozen(channel.worker))
        return found

    def _add_arrivals(self) -> None:
        """Add the processes of the machines that have answered since the request began."""
        arrivals = self.program.reach.arrivals()
        self._may_grow = arrivals is not None
        for worker in arrivals or ():
            self.program.workers.append(worker)
            self.add(worker)

    def _take(self, channel: _Channel) -> list[Any]:
        messages = []
        try:
            with contextlib.suppress(BlockingIOError):
                messages = channel.read()
            for result in (message["done"] for message in messages if "done" in message):
                self.program.reach.check_result(self._op, result)
        except HotplugError as error:
            self._fail(channel, error)
            return []
        except OSError:
            self._close(channel)
            self._lose(channel.worker)
        except (ValueError, RecursionError):
            self._fail(channel, HotplugError("its answer is not in hotplug's control protocol"))
        found = []
        for message in messages:
            if "done" in message:
                self.results[channel.worker] = message["done"]
            elif "error" in message:
                kind = UsageError if message.get("usage") else HotplugError
                self.fail(channel.worker, kind(str(message["error"])[:_MAX_ERROR_LENGTH]))
            elif "data" not in message:
                continue
            elif self.can_read(channel.worker, message["data"], self._data_reader):
                found.append(message["data"])
                continue
            self._close(channel)
            break
        return found

    def _lose(self, worker: ProcessInfo) -> None:
        if loss := self.program.reach.loss(worker):
            self.failures[worker] = loss
            return
        self.ended.add(worker)
        self.failures[worker] = HotplugError("the process ended before it had answered")

    def _fail(self, channel: _Channel, error: HotplugError) -> None:
        self.fail(channel.worker, error)
        self._close(channel)

    def _close(self, channel: _Channel) -> None:
        self._channels.pop(channel.connection.fileno(), None)
        channel.connection.close()


def ask(
    program: Program,
    op: str,
    args: Mapping[str, Any] | None = None,
    *,
    silence: float = SILENCE_TIMEOUT,
) -> Exchange:
    """Send a request that streams nothing, and wait for every process's result or failure."""
    with Exchange(program, op, args, silence=silence) as exchange:
        while not exchange.is_over:
            exchange.read(0.1)
    return exchange


def _frozen(worker: ProcessInfo) -> HotplugError:
    stall = "its connection has stalled, or " if worker.machine else ""
    return HotplugError(
        f"the process does not answer: {stall}it is stopped, or in a C call that holds the GIL; "
        "try again, or look at it from outside with `py-spy dump`"
    )
