"""The program that the soak serves: processes whose threads and tasks check every call.

Each process prints a line of JSON ten times a second.
"""

import _thread
import asyncio
import ctypes
import itertools
import json
import multiprocessing
import os
import random
import signal
import sys
import threading
import time
import warnings
from collections import Counter

import checker
from checker import Checker, noting_errors, wrong
from own import patched

import hotplug

_BATCH = 6
_SLEEPERS = 300
_LIBC = ctypes.PyDLL(None)
_MAPPED, _ALLOCATED = 4, 7
_STACK_TOO_LARGE = 2**60
calls: Counter[str] = Counter()
events: Counter[str] = Counter()


@hotplug.hookpoint(errors="raise", pure=True)
def answer() -> tuple | None: ...


@hotplug.hookpoint(errors="raise", pure=True)
async def fetch(pause) -> tuple | None: ...


@hotplug.hookpoint(errors="raise")
def follow() -> tuple | None: ...


def work(value: int) -> list[int]:
    return [value]


def _call_on_thread(key: str) -> None:
    seen, followed = Checker(), Checker({"a", *checker.FOLLOWERS})
    while True:
        with noting_errors():
            for _ in range(_BATCH):
                seen.check(checker.serving, answer())
            seen.check_patch(patched.stamp())
            served = checker.serving
            with hotplug.pinned(key=random.choice([None, random.randrange(1000)])):
                first = answer(), work(7)
                time.sleep(0.08)
                followed.check(served, [first[0][0], *follow()])
                if first != (answer(), work(7)) or len(first[1]) != 2 or first[1][1] < 0:
                    wrong.append(f"a pin did not hold, or the wrapper is amiss: {first}")
        calls[key] += _BATCH + 3


def _call_seldom(counting: threading.Lock) -> None:
    while True:
        time.sleep(random.uniform(0, 30))
        with noting_errors():
            Checker().check(checker.serving, answer())
        with counting:
            calls["sleepers"] += 1


async def _call_in_task(key: str) -> None:
    fetched, answered = Checker({"a", "b", "c"}), Checker()
    while True:
        with noting_errors():
            fetched.check(checker.serving, await fetch(lambda: asyncio.sleep(0.04)))
            answered.check(checker.serving, answer())
        calls[key] += 2


def _fork_now_and_then() -> None:
    warnings.filterwarnings("ignore", "This process .* is multi-threaded")
    while True:
        time.sleep(5)
        if (pid := os.fork()) == 0:
            wrong.clear()
            with noting_errors():
                Checker().check(checker.serving, answer())
            _say(child=True)
            os._exit(0)
        deadline = time.monotonic() + 60
        while not (ended := os.waitpid(pid, os.WNOHANG))[0] and time.monotonic() < deadline:
            time.sleep(0.08)
        if not ended[0]:
            os.kill(pid, signal.SIGKILL)
        if ended != (pid, 0):
            wrong.append(f"a forked child hung or died: {ended}")
        events["fork"] += 1


class _Heap(ctypes.Structure):
    """The C library's `struct mallinfo2`."""

    _fields_ = [("sizes", ctypes.c_size_t * 10)]


def _in_use() -> tuple[float, int]:
    """The megabytes that glibc has handed out, and Python's blocks. Neither counts free gaps."""
    if not hasattr(_LIBC, "mallinfo2"):
        return 0, sys.getallocatedblocks()
    _LIBC.mallinfo2.restype = _Heap
    sizes = _LIBC.mallinfo2().sizes
    return (sizes[_MAPPED] + sizes[_ALLOCATED]) / 1e6, sys.getallocatedblocks()


def _say(**fields: object) -> None:
    report = {"pid": os.getpid(), "wrong": [text[:900] for text in wrong[:3]], **fields}
    os.write(1, json.dumps(report).encode() + b"\n")


def _start_thread(target, *arguments: object) -> None:
    threading.Thread(target=target, args=arguments, daemon=True).start()


def _count_events(recent: list[hotplug.Event], counted: hotplug.Event | None) -> hotplug.Event:
    """Count those after `counted`. A subscriber would fall behind on a busy machine."""
    new = itertools.takewhile(lambda event: event is not counted, reversed(recent))
    events.update(event.kind for event in new)
    return recent[-1]


async def _serve() -> None:
    host, counted = hotplug.start(), None
    for number in range(2):
        _start_thread(_call_on_thread, f"thread {number}")
    async with asyncio.TaskGroup() as tasks:
        for number in range(2):
            tasks.create_task(_call_in_task(f"task {number}"))
        while True:
            counted = _count_events(host.events, counted)
            seen = {file: stamp for each in answer() for file, stamp in each[1]}
            seen |= {"wrapper": work(0)[-1], "patched": patched.stamp()}
            _say(calls=dict(calls), events=dict(events), seen=seen, in_use=_in_use())
            threading.stack_size(_STACK_TOO_LARGE if os.path.exists("no-threads") else 0)
            await asyncio.sleep(0.1)


def worker() -> None:
    asyncio.run(_serve())


def restarted() -> None:
    """A plugin that was renamed between two runs is new, and so begins on trial."""
    checker.always.remove("mover")
    worker()


def main() -> None:
    for method in ("fork", "spawn"):
        multiprocessing.get_context(method).Process(target=worker, daemon=True).start()
    host, counting = hotplug.start(), threading.Lock()
    signal.signal(signal.SIGHUP, lambda *_: (host.reload(), events.update(["SIGHUP"])))
    for _ in range(_SLEEPERS):
        _thread.start_new_thread(_call_seldom, (counting,))  # `Thread.start` waits for each one.
    _start_thread(_fork_now_and_then)
    worker()
