"""What Linux's /proc/PID/stat tells about a process."""

from __future__ import annotations

import math
import os
import time

PARENT, FLAGS, START_TIME = 1, 6, 19
"""These index its fields, counting from the one after the command's name."""
FORKED_WITHOUT_EXEC = 0x40
"""This is one of the `FLAGS`."""


def stat_field(pid: int | str, field: int) -> int:
    """Read one number. Return 0 where the system does not say."""
    try:
        with open(f"/proc/{pid}/stat", "rb") as file:
            return int(file.read().rpartition(b")")[2].split()[field])
    except (OSError, ValueError, IndexError):
        return 0


def all_pids() -> list[int]:
    return sorted(map(int, filter(str.isdigit, os.listdir("/proc"))))


def process_age() -> float:
    """Return the seconds since this process began, or 0 where the system does not say."""
    if not (ticks := stat_field("self", START_TIME)):
        return 0.0
    return time.clock_gettime(time.CLOCK_BOOTTIME) - ticks / os.sysconf("SC_CLK_TCK")


def process_start() -> float:
    """Return a time before which this process had imported nothing, if the system tells one."""
    age = process_age()
    # The parent of a forked process may have imported a module long ago.
    if not age or stat_field("self", FLAGS) & FORKED_WITHOUT_EXEC:
        return -math.inf
    return time.time() - age
