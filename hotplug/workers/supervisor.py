"""Tells whether this process is the worker of a server that has no host, and of which one."""

from __future__ import annotations

import os
import sys

from hotplug.control.supervisors import FLAGS, START_TIME, stat_field
from hotplug.control.supervisors import Supervisor as Supervisor

_FORKED_WITHOUT_EXEC = 0x40

declared: int | None = None
"""The pid, where an engine starts its workers as ordinary commands."""


def find() -> Supervisor | None:
    from hotplug.host.shutdown.exit_handlers import (
        is_multiprocessing_child,  # commands import this module too
    )

    pid = declared or os.getppid()
    is_worker = declared or is_multiprocessing_child() or _is_fork_of(pid)
    return Supervisor(pid, stat_field(pid, START_TIME)) if is_worker else None


def _is_fork_of(parent: int) -> bool:
    """A daemon is a fork too, but its parent is a stranger in another session."""
    try:
        if os.getsid(parent) != os.getsid(0):
            return False
    except OSError:
        return False
    if stat_field(os.getpid(), FLAGS) & _FORKED_WITHOUT_EXEC:
        return True
    import traceback

    frames = traceback.walk_stack(sys._getframe())  # without /proc, know the commonest server
    return any(frame.f_globals.get("__name__") == "gunicorn.workers.base" for frame, _ in frames)
