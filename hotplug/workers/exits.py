"""Tells whether this process's workers keep dying.

Only the code that waits for a worker learns how it ended, and that is the program's. So `os.wait`
and `os.waitpid` are wrapped, once the process has made its first worker.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import signal
import sys
import time
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

from hotplug.base.errors import Problem
from hotplug.base.pid_table import PidTable
from hotplug.workers.os_functions import replace_in_os

_MIN_DEATHS = 3
_HISTORY = 60.0
_SHORTEST_CALM = 10.0
_ORDERLY = (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM)
_RECYCLED = 155
"""Celery's workers exit with this code when they have done their share of tasks."""
_NORMAL_CODES = {0, _RECYCLED, *(-each for each in _ORDERLY), *(128 + each for each in _ORDERLY)}
_SPAWNERS = (".popen_fork", ".popen_loky_posix")
"""multiprocessing and its copies wait for their workers in modules whose names end so."""


class Death(NamedTuple):
    """The abnormal end of a worker."""

    time: float
    pid: int
    code: int
    starts: int
    """This many workers had been started by then."""


forked = PidTable(16384)
"""These processes were forked by Python. Any other fork was made from C."""
_deaths: deque[Death] = deque(maxlen=256)
_starts = 0


def note_start() -> None:
    global _starts
    if not _starts:
        replace_in_os(_noting_deaths(os.wait))
        replace_in_os(_noting_deaths(os.waitpid))
    _starts += 1


def after_fork() -> None:
    forked.enter()
    _deaths.clear()


def recent_deaths() -> list[Death]:
    """Return the deaths of the last minute, unless there has been calm since."""
    now = time.time()
    deaths = [death for death in _deaths.copy() if death.time > now - _HISTORY]
    return deaths if deaths and now < deaths[-1].time + calm_after(deaths) else []


def calm_after(deaths: list[Death]) -> float:
    """Return for how long no worker must die, for these deaths to count as past."""
    gaps = (later.time - earlier.time for earlier, later in itertools.pairwise(deaths[-8:]))
    return max(_SHORTEST_CALM, 2 * max(gaps, default=0))


def problem_of(deaths: list[Death]) -> Problem | None:
    """Return a problem if workers go on dying although new ones are started."""
    if len(deaths) < _MIN_DEATHS or deaths[0].starts == deaths[-1].starts:
        return None
    last = deaths[-1]
    how = f"exit code {last.code}"
    if last.code < 0:
        how = f"signal {-last.code} ({signal.strsignal(-last.code)})"
    return Problem(
        "exception",
        f"its workers keep dying: {len(deaths)} in the last minute, the latest (pid {last.pid}) "
        f"with {how}; the program's log has their last words, and `hotplug check` tries the "
        "plugins against the app",
    )


def _noting_deaths(original: Callable[..., tuple[int, int]]) -> Callable[..., tuple[int, int]]:
    @functools.wraps(original)
    def wait(*arguments: Any) -> tuple[int, int]:
        pid, status = original(*arguments)
        if status:
            # This may run in a signal handler, or in a finalizer while Python shuts down.
            with contextlib.suppress(Exception):
                _note_exit(pid, status, sys._getframe(1).f_globals["__name__"])
        return pid, status

    return wait


def _note_exit(pid: int, status: int, waiter: str) -> None:
    code = os.waitstatus_to_exitcode(status)
    if code not in _NORMAL_CODES and (pid in forked or waiter.endswith(_SPAWNERS)):
        _deaths.append(Death(time.time(), pid, code, _starts))
