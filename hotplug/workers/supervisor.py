"""Tells whether this process is the worker of a server that has no host, and of which one."""

from __future__ import annotations

import os
import sys

from hotplug.base.processes import FLAGS, FORKED_WITHOUT_EXEC, stat_field
from hotplug.control.supervisors import Supervisor as Supervisor
from hotplug.control.supervisors import of_pid
from hotplug.host.shutdown.exit_handlers import is_multiprocessing_child

_EXITING = 0x04

declared: int | None = None
"""This is the supervisor's pid, where one such as Ray starts its workers as ordinary commands."""
restarter: int | None = None
"""This is the pid of `hotplug dev`. Its fork is a whole program, and not a worker."""


def find() -> Supervisor | None:
    pid = declared or os.getppid()
    is_worker = declared or is_multiprocessing_child() or _is_fork_of(pid)
    return of_pid(pid) if is_worker and pid != restarter else None


def is_fork(pid: int) -> bool:
    """Whether a process is running and has made no `exec`. Without /proc, only the first counts."""
    if flags := stat_field(pid, FLAGS):
        return flags & (FORKED_WITHOUT_EXEC | _EXITING) == FORKED_WITHOUT_EXEC
    return sys.platform != "linux" and Supervisor(pid, 0).is_running()


def _is_fork_of(parent: int) -> bool:
    """Whether this process is a fork of its parent. A daemon is not: it has another session."""
    try:
        if os.getsid(parent) != os.getsid(0):
            return False
    except OSError:
        return False
    if stat_field(os.getpid(), FLAGS) & FORKED_WITHOUT_EXEC:
        return True
    import traceback

    frames = traceback.walk_stack(sys._getframe())  # Without /proc, know the commonest server.
    return any(frame.f_globals.get("__name__") == "gunicorn.workers.base" for frame, _ in frames)
