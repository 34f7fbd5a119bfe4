"""Tells whether a supervisor is still running, and clears its workers' files once it is not."""

from __future__ import annotations

import contextlib
import os
import re
from typing import NamedTuple

from hotplug.base.processes import START_TIME, stat_field

_SHARED_FILE = r"(\d{1,9})-(\d+)-[0-9a-f]{16}\.(?:first|orders|counts(?:-lock|-draft)?|draft-\d+)"
"""The names of the files that sibling workers share in the runtime folder."""


class Supervisor(NamedTuple):
    """A process that has no host itself, and whose workers each start one."""

    pid: int
    started: int
    """The start time tells it from an earlier process with the same pid. It is 0 if unknown."""

    def is_running(self) -> bool:
        try:
            os.kill(self.pid, 0)
        except PermissionError:
            pass
        except OSError:
            return False
        return stat_field(self.pid, START_TIME) == self.started


def of_pid(pid: int) -> Supervisor:
    return Supervisor(pid, stat_field(pid, START_TIME))


def sweep(folder: str) -> None:
    """Clear the files that workers have shared, once their supervisor has ended."""
    for name in os.listdir(folder):
        file = re.fullmatch(_SHARED_FILE, name)
        if file and not Supervisor(int(file[1]), int(file[2])).is_running():
            with contextlib.suppress(OSError):
                _clear(os.path.join(folder, name))


def _clear(path: str) -> None:
    """Raise `OSError` while a first process holds its lock: it may live in another container."""
    import fcntl

    first = f"{os.path.splitext(path)[0]}.first"
    with contextlib.suppress(FileNotFoundError), open(first, "r+b") as file:
        fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    os.unlink(path)
