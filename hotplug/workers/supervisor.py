"""Tells whether this process is the worker of a server that has no host, and of which one."""

from __future__ import annotations

import contextlib
import os
import re
import sys
from typing import NamedTuple

_FILE = r"(\d{1,9})-(\d+)-[0-9a-f]{16}\.(?:first|orders|draft-\d+)"
"""Those of `siblings.py`."""
_FORKED_WITHOUT_EXEC = 0x40
_FLAGS, _START_TIME = 6, 19
"""Fields of /proc/PID/stat, counted from the one after the command's name."""

declared: int | None = None
"""The pid, where an engine starts its workers as ordinary commands."""


class Supervisor(NamedTuple):
    pid: int
    started: int
    """Tells it from an earlier process with the same pid. 0 where the system does not say."""

    def is_running(self) -> bool:
        try:
            os.kill(self.pid, 0)
        except PermissionError:
            pass
        except OSError:
            return False
        return _stat(self.pid, _START_TIME) == self.started


def find() -> Supervisor | None:
    from hotplug.host.shutdown.exit_handlers import (
        is_multiprocessing_child,  # commands import this module too
    )

    pid = declared or os.getppid()
    is_worker = declared or is_multiprocessing_child() or _is_fork_of(pid)
    return Supervisor(pid, _stat(pid, _START_TIME)) if is_worker else None


def sweep(folder: str) -> None:
    """Clear the files that workers have shared, once their supervisor has ended."""
    for name in os.listdir(folder):
        file = re.fullmatch(_FILE, name)
        if file and not Supervisor(int(file[1]), int(file[2])).is_running():
            with contextlib.suppress(OSError):
                _clear(os.path.join(folder, name))


def _clear(path: str) -> None:
    """Raises while a first process holds its lock: it may be alive in another container."""
    import fcntl

    first = f"{os.path.splitext(path)[0]}.first"
    with contextlib.suppress(FileNotFoundError), open(first, "r+b") as file:
        fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    os.unlink(path)


def _is_fork_of(parent: int) -> bool:
    """A daemon is a fork too, but its parent is a stranger in another session."""
    try:
        if os.getsid(parent) != os.getsid(0):
            return False
    except OSError:
        return False
    if _stat(os.getpid(), _FLAGS) & _FORKED_WITHOUT_EXEC:
        return True
    import traceback

    frames = traceback.walk_stack(sys._getframe())  # without /proc, know the commonest server
    return any(frame.f_globals.get("__name__") == "gunicorn.workers.base" for frame, _ in frames)


def _stat(pid: int, field: int) -> int:
    try:
        with open(f"/proc/{pid}/stat", "rb") as file:
            return int(file.read().rpartition(b")")[2].split()[field])
    except (OSError, ValueError, IndexError):
        return 0
