"""Runs a command's work on many machines, so that no machine waits for another."""

from __future__ import annotations

import contextlib
import functools
import queue
import resource
import threading
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from hotplug.base.errors import HotplugError, UsageError
from hotplug.concurrency import locks, threads
from hotplug.control import client, sockets
from hotplug.control.answers import MALFORMED, Answers, unreadable
from hotplug.control.client import Program
from hotplug.control.discovery import ProcessInfo
from hotplug.fleet.connection import Connection, FarReach
from hotplug.fleet.transports.machine import Machine

T = TypeVar("T")
MAX_CONNECTIONS = 64
MAX_STREAMS = 256
"""A stream cannot take machines in turns, so it has a limit on their number instead."""
_MAX_BYTES = 128 << 20
"""A machine may send this much to a command that keeps it all. A stream has no such limit."""
_MAX_DESCRIPTORS = 10_240


class _SkipError(Exception):
    """Says that a machine is left out, and that this is no failure."""


class Fleet:
    """The machines of one command. Close it, so that no relay is left running."""

    def __init__(self, find: Callable[[], list[Machine]], wanted: str | None) -> None:
        self.machines, self._find, self._wanted = find(), find, wanted
        self._one_at_a_time = locks.native_lock()
        self.notes: dict[str, dict[str, None]] = {}
        """For each remark to the user, this has the names of the machines that it is about."""
        self._owners: dict[str, str] = {}
        """This has the machine through which each program was first reached, by its socket."""
        self._open: set[Connection] = set()
        self._lock, self._is_closed = locks.native_lock(), False
        _allow_many_descriptors()

    def gather(
        self,
        work: Callable[[Program], Answers],
        machines: Sequence[Machine] | None = None,
        on_failure: Callable[[], None] = lambda: None,
    ) -> Answers:
        """Do some work with each machine's program, and put the answers together.

        Machines that are given have had the program before, so none of them may be left out.
        `on_failure` is called as soon as one fails, on that machine's thread.
        """

        def visit(connection: Connection) -> Answers:
            answers = work(self._choose(connection, is_optional=machines is None))
            if not answers.results and not answers.faults:
                # Its processes have all ended, which the answers of other machines must not hide.
                raise HotplugError("the program ended before it had answered")
            if connection.error and not answers.faults:
                answers.failures[_whole(connection.machine)] = connection.error
            return answers

        return self._visit_all(visit, self.machines if machines is None else machines, on_failure)

    def gather_anew(self, work: Callable[[Program], Answers]) -> Answers:
        """List the machines again first, as pods come and go. Callers on other threads wait."""
        with self._one_at_a_time:
            self.machines, self._owners = self._find(), {}
            return self.gather(work)

    def processes(self) -> Answers:
        """List the processes of every program, as the keys of the results."""

        def visit(connection: Connection) -> Answers:
            answers = Answers()
            answers.results = dict.fromkeys(connection.processes)
            return answers

        return self._visit_all(visit, self.machines, lambda: None)

    def stream(self) -> Program:
        """Connect to every machine, and return a program that grows as they answer.

        It waits for only the first. All stay connected, since an instrument measures them together.
        """
        if len(self.machines) > MAX_STREAMS:
            raise UsageError(
                f"this command stays connected to every machine, and so takes at most "
                f"{MAX_STREAMS}, not {len(self.machines):,}; give --on fewer"
            )
        reach = _AllMachines(len(self.machines))
        self._in_parallel(self.machines, functools.partial(self._join, reach))
        workers: list[ProcessInfo] = []
        while not any(worker.pid for worker in workers):
            if (arrivals := reach.arrivals(wait=True)) is None:
                answers = Answers()
                answers.failures = dict(reach.failures)
                answers.check()
                raise _nothing_runs()
            workers += arrivals
        return Program(sorted(workers, key=lambda worker: not worker.pid), reach)

    def close(self) -> None:
        with self._lock:
            self._is_closed, left = True, list(self._open)
        for thread in self._in_parallel(left, self._disconnect):
            thread.join()

    def _visit_all(
        self,
        visit: Callable[[Connection], Answers],
        machines: Sequence[Machine],
        on_failure: Callable[[], None],
    ) -> Answers:
        done: queue.SimpleQueue[tuple[str, Answers | Exception]] = queue.SimpleQueue()

        def run(machine: Machine) -> None:
            try:
                if (answers := self._visit(visit, machine)).faults:
                    on_failure()
                done.put((machine.name, answers))
            except Exception as error:
                done.put((machine.name, error))

        self._in_parallel(machines, run)
        found, merged = dict(done.get() for _ in machines), Answers()
        for machine in machines:
            if isinstance(answers := found[machine.name], Exception):
                raise answers
            merged.update(answers)
        if machines and not merged.results and not merged.failures:
            raise _nothing_runs()
        return merged

    def _visit(self, visit: Callable[[Connection], Answers], machine: Machine) -> Answers:
        answers = Answers()
        try:
            connection = self._connect(machine, _MAX_BYTES)
            try:
                return visit(connection)
            finally:
                self._disconnect(connection)
        except _SkipError as skip:
            self._note(str(skip), machine)
        except HotplugError as error:
            answers.failures[_whole(machine)] = error
        except MALFORMED as error:
            answers.failures[_whole(machine)] = unreadable(error)
        return answers

    def _join(self, reach: _AllMachines, machine: Machine) -> None:
        workers = []
        try:
            reach.connections[machine.name] = connection = self._connect(machine, None)
            workers = self._choose(connection, is_optional=True).workers
        except _SkipError as skip:
            self._note(str(skip), machine)
        except HotplugError as error:
            workers = [_whole(machine)]
            reach.failures[workers[0]] = error
        finally:
            reach.arrived.put(workers)

    def _connect(self, machine: Machine, max_bytes: int | None) -> Connection:
        if self._is_closed:
            raise HotplugError("the command has ended")
        connection = Connection(machine, max_bytes)
        with self._lock:
            self._open.add(connection)
        try:
            connection.wait()
        except HotplugError:
            self._disconnect(connection)
            raise
        if connection.banner:
            self._note(f"ignored what the login printed: {connection.banner}", machine)
        return connection

    def _disconnect(self, connection: Connection) -> None:
        with self._lock:
            is_open = connection in self._open
            self._open.discard(connection)
        if is_open:
            connection.close()

    def _choose(self, connection: Connection, is_optional: bool) -> Program:
        machine, running = connection.machine, client.grouped(connection.processes, connection)
        if is_optional and machine.may_be_idle and not any(map(self._may_be_wanted, running)):
            raise _SkipError("left out, as the program has no process there")
        program = client.choose_among(running, self._wanted)
        # Two names may lead to one machine, where a second rollback would undo the first.
        owner = self._owners.setdefault(program.workers[0].socket, machine.name)
        if owner != machine.name:
            raise _SkipError(f"left out, as it is the same machine as {owner}")
        return program

    def _may_be_wanted(self, program: Program) -> bool:
        return self._wanted is None or client.is_called(program, self._wanted)

    def _note(self, text: str, machine: Machine) -> None:
        with self._lock:
            self.notes.setdefault(text, {})[machine.name] = None

    @staticmethod
    def _in_parallel(items: Iterable[T], work: Callable[[T], None]) -> list[threading.Thread]:
        """Start the work on a bounded number of threads."""
        left = deque(items)

        def run() -> None:
            while True:
                try:
                    item = left.popleft()
                except IndexError:
                    return
                work(item)

        return [threads.spawn("fleet", run) for _ in range(min(len(left), MAX_CONNECTIONS))]


class _AllMachines(FarReach):
    """Reaches every machine at once. The fleet's threads add each as it answers or fails."""

    def __init__(self, count: int) -> None:
        self.connections: dict[str | None, Connection] = {}
        self.failures: dict[ProcessInfo, HotplugError] = {}
        self.arrived: queue.SimpleQueue[list[ProcessInfo]] = queue.SimpleQueue()
        self._awaited = count

    def running(self) -> list[ProcessInfo]:
        """Return the last listings, and ask for new ones. To wait would delay the whole stream."""
        connections = [each for each in self.connections.copy().values() if not each.error]
        for connection in connections:
            connection.ask_for_listing()
        return [worker for connection in connections for worker in connection.processes]

    def connect(self, worker: ProcessInfo) -> sockets.Socket:
        if worker in self.failures:
            raise self.failures[worker]
        return self.connections[worker.machine].connect(worker)

    def loss(self, worker: ProcessInfo) -> HotplugError | None:
        return self.connections[worker.machine].error

    def arrivals(self, wait: bool = False) -> list[ProcessInfo] | None:
        if not self._awaited:
            return None
        batches = [self.arrived.get() for _ in range(max(self.arrived.qsize(), wait))]
        self._awaited -= len(batches)
        return [worker for batch in batches for worker in batch]


def _whole(machine: Machine) -> ProcessInfo:
    return ProcessInfo(0, "", "", "", 0.0, "", machine.name)


def _nothing_runs() -> HotplugError:
    return HotplugError("the program is running on none of these machines")


def _allow_many_descriptors() -> None:
    """A machine takes three, and each of its processes two, so the usual 1,024 are soon used."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _MAX_DESCRIPTORS if hard == resource.RLIM_INFINITY else min(hard, _MAX_DESCRIPTORS)
    if 0 <= soft < wanted:
        with contextlib.suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
