"""Lists the metered calls that have begun and not ended, in the whole process.

The proxies write `RUNNING`, and any thread reads it. Each step is one operation on the dict, so
there is no lock.
"""

from __future__ import annotations

import os
from time import perf_counter_ns
from typing import Any, NamedTuple

from hotplug.metrics.meters import Meter

RUNNING: dict[int, tuple[Any, ...]] = {}
"""Each call's fields, by their `id`. A plain tuple is much quicker to make than a `Call`."""

# A forked child has none of the other threads, so their calls would never end there.
os.register_at_fork(after_in_child=RUNNING.clear)


class Call(NamedTuple):
    """A call that is under way. It refers to plugin code and its arguments, so do not keep it."""

    impl: Any
    """This is the `Impl` that was given to `metered`."""
    meter: Meter
    began: int
    """This is by `time.perf_counter_ns`."""
    thread: int
    runner: Any
    """This is the coroutine or generator that runs it, or else its greenlet, or else `None`."""

    @property
    def age(self) -> float:
        """The seconds since it began."""
        return (perf_counter_ns() - self.began) / 1e9


def calls(meter: Meter | None = None) -> list[Call]:
    """Return the calls under way on one meter, or on all, oldest first."""
    found = map(Call._make, RUNNING.copy().values())
    return [call for call in found if meter is None or call.meter is meter]
