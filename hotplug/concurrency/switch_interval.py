"""The one owner of the interpreter's switch interval.

A thread that wants the GIL waits a whole interval, 5 ms by default, after each system call. So
beside busy threads a reload or a sample takes many times longer unless the interval is lowered.
"""

from __future__ import annotations

import sys

from hotplug.concurrency import locks

_lock = locks.native_rlock()
_requests: dict[object, float] = {}
_program = 0.0  # the interval that the program chose
_applied = 0.0  # the interval that we last set, as the interpreter reports it


def lower(owner: object, seconds: float) -> None:
    """Keep the interval at or below `seconds` until `restore(owner)`."""
    with _lock:
        _notice_program()
        _requests[owner] = seconds
        _apply()


def restore(owner: object) -> None:
    """Withdraw `owner`'s request, if it has one."""
    with _lock:
        if owner in _requests:
            _notice_program()
            del _requests[owner]
            _apply()


def after_fork() -> None:
    """In a forked child: the threads that made the requests have not come along."""
    global _lock
    _lock = locks.native_rlock()
    for owner in list(_requests):
        restore(owner)


def _notice_program() -> None:
    global _program
    current = sys.getswitchinterval()
    if not _requests or current != _applied:
        _program = current


def _apply() -> None:
    global _applied
    # The interpreter truncates to microseconds; the nanosecond keeps a round trip exact.
    sys.setswitchinterval(min([_program, *_requests.values()]) + 1e-9)
    _applied = sys.getswitchinterval()
