"""Waits for plugin code, which under gevent may be running in another greenlet of this thread.

A native lock would block that greenlet too, and one of gevent's could miss another thread's
release. These waits are rare, so they poll.
"""

from __future__ import annotations

import sys
from collections.abc import Callable

from hotplug.concurrency import threads

_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.0001, 0.01


def wait_until(condition: Callable[[], object]) -> None:
    pause = _SHORTEST_PAUSE
    while not condition():
        find_hub = getattr(sys.modules.get("gevent._hub_local"), "get_hub_if_exists", None)
        (sys.modules["gevent"].sleep if find_hub and find_hub() else threads.sleep)(pause)
        pause = min(pause * 2, _LONGEST_PAUSE)


class PollingLock:
    """A lock to hold round plugin code. The thread or greenlet that has it may take it again."""

    def __init__(self) -> None:
        self._holder: dict[None, object] = {}  # `setdefault` tests and takes in one step
        self._depth = 0

    def __enter__(self) -> None:
        me = task_id()
        wait_until(lambda: self._holder.setdefault(None, me) == me)
        self._depth += 1

    def __exit__(self, *_: object) -> None:
        self._depth -= 1
        if not self._depth:
            self._holder.clear()

    def after_fork(self) -> None:
        """In a forked child: free it, unless its holder is the one that forked."""
        if self._holder.get(None) != task_id():
            self._holder, self._depth = {}, 0


def task_id() -> tuple[int, int]:
    """Unlike `threading.get_ident`, it stays the same when gevent patches the process."""
    greenlet = threads.current_greenlet()
    is_spawned = getattr(greenlet, "parent", None) is not None
    return threads.thread_id(), id(greenlet) if is_spawned else 0
