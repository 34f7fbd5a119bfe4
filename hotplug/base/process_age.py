"""When this process began, which tells whether a file can have changed since it was imported."""

from __future__ import annotations

import math
import os
import sys
import time

_FORKED_WITHOUT_EXEC = 0x40


def process_start() -> float:
    """Return a time before which this process had imported nothing, if the system tells one."""
    if sys.platform != "linux":
        return -math.inf
    try:
        with open("/proc/self/stat", "rb") as file:
            fields = file.read().rpartition(b")")[2].split()
    except OSError:
        return -math.inf
    if int(fields[6]) & _FORKED_WITHOUT_EXEC:  # Its parent may have imported the module long ago.
        return -math.inf
    started = int(fields[19]) / os.sysconf("SC_CLK_TCK")
    return time.time() - (time.clock_gettime(time.CLOCK_BOOTTIME) - started)
