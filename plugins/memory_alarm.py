"""Warns each time the process's peak memory has grown by half. Works in any program."""

import logging
import resource
import sys

from hotplug import background, keep

GROWTH = 1.5
FLOOR_MB = 200
EVERY = 5.0

log = logging.getLogger("memory_alarm")
alarm = keep("alarm", lambda: {"last_mb": 0.0})


def peak_mb():
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak / (1e6 if sys.platform == "darwin" else 1e3)


@background
def watch(stop):
    while not stop.wait(EVERY):
        if (now := peak_mb()) > max(FLOOR_MB, alarm["last_mb"] * GROWTH):
            alarm["last_mb"] = now
            log.warning("peak memory is %.0f MB; `hotplug memory` shows what is growing", now)
