"""The model of what may answer. It runs inside the soak's program, and plugins report to it.

Every file that the soak saves has a stamp, which only grows and is negative in a bad save. An
answer lists the stamp of each file that went into it. During a trial either side may answer, so
one call may well see older stamps than the call before. But `while_live` begins only on code that
serves, so no call that begins after that may see anything older.
"""

import asyncio
import contextlib
import itertools
import os
import threading
from collections import deque

Parts = tuple[tuple[str, int], ...]
"""Files, each with its stamp."""
FOLLOWERS = [f"follower{number:02}" for number in range(40)]
"""These small plugins import the helper, so that each save of it is a large commit."""
always = {"a", "b", "c", "configured", "mover"}
"""These plugins answer every call."""
wrong: list[str] = []
serving: dict[str, int] = {}
"""The newest stamp of each file that is known to have served. It is replaced, never edited."""
_serving_lock = threading.Lock()
_serial = itertools.count(1)
_open: set[tuple[int, int]] = set()
_held: set[tuple[int, str]] = set()
os.register_at_fork(after_in_child=_serving_lock._at_fork_reinit)


def opened() -> tuple[int, int]:
    _open.add(mark := (os.getpid(), next(_serial)))
    return mark


def closed(mark: tuple[int, int]) -> None:
    if mark not in _open or mark[0] != os.getpid():
        wrong.append(f"a clean-up ran twice, or in another process: {mark}")
    _open.discard(mark)


def went_live(parts: Parts) -> None:
    global serving
    if any(stamp < 0 for _, stamp in parts):
        wrong.append(f"a bad save went live: {parts}")
    with _serving_lock:
        serving = serving | {file: max(stamp, serving.get(file, 0)) for file, stamp in parts}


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


@contextlib.contextmanager
def noting_errors():
    try:
        yield
    except Exception as error:
        wrong.append(f"a call raised {type(error).__name__}: {error.args}")


class Checker:
    """What one thread or task has seen."""

    def __init__(self, expected: set[str] = always) -> None:
        self._expected = expected
        self._kept: dict[str, int] = {}
        self._passed: deque[tuple] = deque(maxlen=3)
        """The same answers again need no second look."""
        self._patch = 0

    def check(self, served: dict[str, int], answers: list[tuple]) -> None:
        """`served` is `serving` as it was before the call."""
        if (served, answers) in self._passed:
            return
        if fault := self._fault(served, answers):
            wrong.append(f"{fault}: {answers}")
        else:
            self._passed.append((served, answers))

    def check_patch(self, stamp: int) -> None:
        """Patches have no trial, so they never go back."""
        if stamp < self._patch:
            wrong.append(f"a bad patch went live, or an older one came back: {stamp}")
        self._patch = stamp

    def _fault(self, served: dict[str, int], answers: list[tuple]) -> str | None:
        names = [each[0] for each in answers]
        if missing := self._expected - set(names):
            return f"{sorted(missing)} missing"
        if names != sorted(set(names)):
            return "doubled or reordered"
        stamps: dict[str, int] = {}
        for name, parts, *lifetime in answers:
            for file, stamp in parts:
                if stamps.setdefault(file, stamp) != stamp:
                    return f"two versions of {file} in one call"
                if stamp < served.get(file, 0):
                    return f"a bad save of {file} answered, or one older than {served.get(file)}"
            if lifetime:
                is_open, kept = lifetime
                if not is_open or self._kept.setdefault(name, kept) != kept:
                    return "cleaned up during a call, or lost its kept value"
        return None
