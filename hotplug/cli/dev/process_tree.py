"""Ends all the processes that this one has started, and those that they have started."""

from __future__ import annotations

import contextlib
import ctypes
import os
import signal
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Iterator

from hotplug.base.processes import PARENT, all_pids, stat_field

_SET_PARENT_DEATH_SIGNAL, _SET_CHILD_SUBREAPER = 1, 36
_STEP = 0.005


def adopt_orphans() -> None:
    """On Linux, become the parent of each descendant whose own parent ends, even a daemon."""
    _prctl(_SET_CHILD_SUBREAPER, 1)


def end_with_parent() -> None:
    """On Linux, get SIGTERM if the parent is killed."""
    _prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGTERM)


def descendants() -> set[int]:
    children = defaultdict(list)
    for pid, parent in _parents():
        children[parent].append(pid)
    found = list(children[os.getpid()])
    for pid in found:
        found += children[pid]
    return set(found)


def end_descendants(known: set[int], timeout: float) -> None:
    """Send each one SIGTERM, and SIGKILL after the timeout. `known` may have lost their parent."""
    deadline, signalled = time.monotonic() + timeout, set[int]()
    while _reap() or known:
        known &= {pid for pid, _ in _parents()} if known else set()
        is_late = time.monotonic() > deadline
        remaining = known | descendants()
        for pid in remaining if is_late else remaining - signalled:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.kill(pid, signal.SIGKILL if is_late else signal.SIGTERM)
        signalled |= remaining
        if time.monotonic() > deadline + timeout:  # It belongs to another user, as under sudo.
            return
        time.sleep(_STEP)


def _reap() -> bool:
    """Collect the children that have ended, and say whether any is left."""
    try:
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
    except ChildProcessError:
        return False
    return True


def _parents() -> Iterator[tuple[int, int]]:
    """Yield the id of each process on this machine, with its parent's."""
    if sys.platform != "linux":
        with subprocess.Popen(["ps", "-A", "-o", "pid=,ppid="], stdout=subprocess.PIPE) as ps:
            rows = [tuple(map(int, line.split())) for line in ps.communicate()[0].splitlines()]
        yield from ((pid, parent) for pid, parent in rows if pid != ps.pid)
        return
    for pid in all_pids():
        yield pid, stat_field(pid, PARENT)


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, ctypes.c_ulong(value), 0, 0, 0)
