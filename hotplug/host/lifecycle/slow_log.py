"""Names the plugin code that holds up a start or a stop, where no time limit applies."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterator

from hotplug.base import log, reports
from hotplug.concurrency import locks
from hotplug.concurrency.pool import Pool
from hotplug.concurrency.thread_handle import ThreadHandle

SLOW = 2.0
Current = Callable[[], tuple[str, float]]
"""Such a function says what is running now, and since when."""


@contextlib.contextmanager
def naming(pool: Pool, current: Current, remark: str, after: float) -> Iterator[None]:
    """While this thread is in the block, log each thing that runs for longer than `after`."""
    done, where = locks.Flag(), ThreadHandle()

    def watch() -> None:
        named = None
        while not done.wait(after / 4):
            name, since = current()
            if name != named and time.monotonic() > since + after:
                named = name
                log.warning(f"{name}{remark.format(after)}{where_is(where)}")

    pool.submit(watch, urgent=True)
    try:
        yield
    finally:
        done.set()


def where_is(where: ThreadHandle) -> str:
    """Return the line of plugin code that a thread is in, to append to a message."""
    place = reports.culprit(where.places())
    return "".join(f"\n  {line}" for line in str(place).split("\n")) if place else ""
