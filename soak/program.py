"""The program that the soak serves: three processes whose threads and tasks check every call.

Each process prints a line of JSON five times a second.
"""

import asyncio
import contextlib
import ctypes
import itertools
import json
import multiprocessing
import os
import signal
import sys
import threading
import time
import warnings

import hotplug

_BATCH = 100
_LIBC = ctypes.PyDLL(None)
_MAPPED, _ALLOCATED = 4, 7
_STEADY = ["a", "b", "c"]
wrong: list[str] = []
calls: dict[object, int] = {}
tallies = {"reloads": 0, "forks": 0}
"""Of the first process."""
_serial = itertools.count(1)
_open: set[tuple[int, int]] = set()
_held: set[tuple[int, str]] = set()


@hotplug.hookpoint(errors="raise")
def answer() -> tuple | None: ...


@hotplug.hookpoint(errors="raise")
async def fetch(pause) -> tuple | None: ...


def work(value: int) -> list[int]:
    return [value]


def opened() -> tuple[int, int]:
    _open.add(mark := (os.getpid(), next(_serial)))
    return mark


def closed(mark: tuple[int, int]) -> None:
    if mark not in _open or mark[0] != os.getpid():
        wrong.append(f"a clean-up ran twice, or in another process: {mark}")
    _open.discard(mark)


@contextlib.contextmanager
def alone(what: str):
    if (key := (os.getpid(), what)) in _held:
        wrong.append(f"two generations at once: {what}")
    _held.add(key)
    try:
        yield
    finally:
        _held.discard(key)


async def forever() -> None:
    await asyncio.Event().wait()


class Checker:
    """What one thread or task has seen."""

    def __init__(self) -> None:
        self.stamps: dict[str, int] = {}
        self.kept: dict[str, int] = {}
        self.good: list[tuple] = []
        """The last answers that passed. The same again need no second look."""

    def check(self, answers: list[tuple], others: bool = True) -> None:
        if others and answers and answers == self.good:
            return
        fault = self._fault(answers, others)
        self.good = answers if others and not fault else []
        if fault:
            wrong.append(f"{fault}: {answers}")

    def _fault(self, answers: list[tuple], others: bool) -> str | None:
        names = [each[0] for each in answers]
        if names[:3] != _STEADY or names != sorted(set(names)) or (others and "mover" not in names):
            return "missing, doubled or reordered"
        if len({stamp for each in answers[:3] for stamp in each[2:4]}) > 1:
            return "mixed helpers"
        for name, _, _, _, is_open, kept in answers[:3]:
            if not is_open or self.kept.setdefault(name, kept) != kept:
                return "cleaned up during a call, or lost its kept value"
        if any(each[0] == "package" and each[1] != each[2] for each in answers):
            return "mixed submodules"
        for name, stamp, *_ in [*answers, ("_shared", answers[0][2])]:
            if stamp < self.stamps.get(name, 0):
                return "a bad save went live, or an older one came back"
            self.stamps[name] = stamp
        return None


@contextlib.contextmanager
def _noting_errors():
    try:
        yield
    except Exception as error:
        wrong.append(f"a call raised {error!r}")


def _call_on_thread(key: object) -> None:
    checker = Checker()
    while True:
        with _noting_errors():
            for _ in range(_BATCH):
                checker.check(answer())
            with hotplug.pinned():
                first = answer(), work(7)
                time.sleep(0.008)
                if first != (answer(), work(7)) or len(first[1]) != 2 or first[1][1] < 0:
                    wrong.append(f"a pin did not hold, or the wrapper is amiss: {first}")
        calls[key] = calls.get(key, 0) + _BATCH + 2


async def _call_in_task(key: object) -> None:
    checker = Checker()
    while True:
        with _noting_errors():
            checker.check(await fetch(lambda: asyncio.sleep(0.003)), others=False)
            checker.check(answer())
        calls[key] = calls.get(key, 0) + 2


def _fork_now_and_then() -> None:
    warnings.filterwarnings("ignore", "This process .* is multi-threaded")
    while True:
        time.sleep(0.7)
        if (pid := os.fork()) == 0:
            wrong.clear()
            with _noting_errors():
                Checker().check(answer())
            _say(child=True, wrong=wrong)
            os._exit(0)
        deadline = time.monotonic() + 60
        while not (ended := os.waitpid(pid, os.WNOHANG))[0] and time.monotonic() < deadline:
            time.sleep(0.02)
        if not ended[0]:
            os.kill(pid, signal.SIGKILL)
        if ended != (pid, 0):
            wrong.append(f"a forked child hung or died: {ended}")
        tallies["forks"] += 1


class _Heap(ctypes.Structure):
    _fields_ = [("sizes", ctypes.c_size_t * 10)]


def _in_use() -> tuple[float, int]:
    """The megabytes that glibc has handed out, and Python's blocks. Neither counts free gaps."""
    if not hasattr(_LIBC, "mallinfo2"):
        return 0, sys.getallocatedblocks()
    _LIBC.mallinfo2.restype = _Heap
    sizes = _LIBC.mallinfo2().sizes
    return (sizes[_MAPPED] + sizes[_ALLOCATED]) / 1e6, sys.getallocatedblocks()


def _say(**fields: object) -> None:
    os.write(1, json.dumps({"pid": os.getpid(), **fields}).encode() + b"\n")


async def _serve() -> None:
    for number in range(2):
        threading.Thread(target=_call_on_thread, args=[f"thread {number}"], daemon=True).start()
    async with asyncio.TaskGroup() as tasks:
        for number in range(2):
            tasks.create_task(_call_in_task(f"task {number}"))
        while True:
            answers = answer()
            seen = {name: stamp for name, stamp, *_ in answers}
            seen |= {"_shared": answers[0][2], "wrapper": work(0)[-1]}
            faults = [text[:600] for text in wrong[:3]]
            _say(calls=dict(calls), wrong=faults, seen=seen, in_use=_in_use(), **tallies)
            await asyncio.sleep(0.2)


def worker() -> None:
    asyncio.run(_serve())


def _count(event: hotplug.Event) -> None:
    if event.kind in ("loaded", "reloaded"):
        tallies["reloads"] += 1


def main() -> None:
    sys.setswitchinterval(0.002)
    for method in ("fork", "spawn"):
        multiprocessing.get_context(method).Process(target=worker, daemon=True).start()
    hotplug.start().subscribe(_count)
    threading.Thread(target=_fork_now_and_then, daemon=True).start()
    asyncio.run(_serve())
