"""The one owner of the interpreter's switch interval.

A thread that wants the GIL waits a whole interval, 5 ms by default, after each system call. So
beside busy threads a reload or a sample takes many times longer unless the interval is lowered.

A short interval is dangerous in a program with many threads, because every thread that waits for
the GIL wakes up once in each interval. When hundreds queue up behind one long C call, those
wake-ups take all the CPU, and the queue never drains. Restoring the interval at that point is no
way out: that needs the GIL too. So the interval is never set lower than is safe with all awake
threads in the queue, and a request for less gets that floor.
"""

from __future__ import annotations

import operator
import sys
from collections.abc import Iterator
from itertools import chain, compress
from typing import NamedTuple

from hotplug.concurrency import locks, threads
from hotplug.concurrency.thread_activity import ThreadCounter

_SECONDS_PER_THREAD = 20e-6
"""What each thread adds to the floor. A wake-up costs 2 to 4 µs, so all take under 20% of a CPU."""
_HARMLESS_THREADS = 4
"""So few threads are safe at any interval, since the system's timers are at least 50 µs apart."""
_DORMANT_WEIGHT = 1 / 8
"""What a thread that has not run lately counts for. Such threads seldom all wake at once."""

_lock = locks.native_rlock()
_counter = ThreadCounter()
_requests: dict[object, float] = {}
_dips: dict[object, Dip] = {}
"""Dips take no lock, so either interval of each may be in force at any moment."""
_program = 0.0  # This is the interval that the program chose.
_applied = 0.0  # This is the interval that we last set, as the interpreter reports it.


def lower(owner: object, seconds: float) -> float:
    """Lower the interval towards `seconds` until `restore(owner)`, and return what it is now.

    The floor is worked out anew at each call, so call it again and again during a long request.
    """
    with _lock:
        floor = _floor()
        _notice_program()
        _requests[owner] = seconds
        _dips.pop(owner, None)
        _apply(floor)
        return _applied


class Dip(NamedTuple):
    """Two intervals, and steps that change between them without running any bytecode.

    A step does nothing if the program or another request has changed the interval meanwhile.
    """

    usual: float
    short: float

    def down(self) -> Iterator[None]:
        return _replace(self.usual, self.short)

    def up(self) -> Iterator[None]:
        return _replace(self.short, self.usual)


def lower_with_dips(owner: object, seconds: float, briefly: float) -> Dip:
    """Do as `lower`, and let `owner` go down towards `briefly` for moments of its own choosing."""
    with _lock:
        usual = lower(owner, seconds)
        # This is the very number that the interpreter will report.
        _dips[owner] = Dip(usual, min(usual, 1e-6 * round(max(briefly, _floor()) * 1e6)))
        return _dips[owner]


def _replace(old: float, new: float) -> Iterator[None]:
    is_old = map(old.__eq__, map(operator.call, [sys.getswitchinterval]))
    return map(sys.setswitchinterval, compress([new + 1e-9], is_old))


def restore(owner: object) -> None:
    """Withdraw `owner`'s request, if it has one."""
    with _lock:
        if owner in _requests:
            _notice_program()
            del _requests[owner]
            _dips.pop(owner, None)
            _apply(_floor() if _requests else 0.0)


def after_fork() -> None:
    """In a forked child, drop the requests: the threads that made them have not come along."""
    global _lock, _counter
    _lock, _counter = locks.native_rlock(), ThreadCounter()
    if _requests:
        _notice_program()
        _requests.clear()
        _dips.clear()
        _apply(0.0)


def _floor() -> float:
    if not threads.has_gil():
        return 0.0  # Nobody waits for a GIL, and counting the threads would stop them all.
    awake, dormant = _counter.count()
    return (awake + dormant * _DORMANT_WEIGHT - _HARMLESS_THREADS) * _SECONDS_PER_THREAD


def _notice_program() -> None:
    global _program
    current = sys.getswitchinterval()
    if not _requests or current not in chain([_applied], *_dips.values()):
        _program = current


def _apply(floor: float) -> None:
    global _applied
    wanted = min([_program, *(max(seconds, floor) for seconds in _requests.values())])
    # The interpreter truncates to microseconds. The nanosecond keeps a round trip exact.
    sys.setswitchinterval(wanted + 1e-9)
    _applied = sys.getswitchinterval()
