"""Sequences of steps with waits between them, written as generators.

One thread steps them all: the loader, or the thread that starts or stops the host. So a chore
needs no lock for what only chores touch, and must never block.
"""

from __future__ import annotations

import math
import time
from collections import deque
from collections.abc import Callable, Generator
from typing import Literal, NamedTuple

from hotplug.base import log


class Wait(NamedTuple):
    until: Callable[[], object]
    deadline: float = math.inf
    on: Literal["thread", "loop"] | None = None
    """Where plugin code is running for it. Such waits are short, and `sync` sits them out."""


Task = Generator[Wait, None, None]


class Scheduler:
    def __init__(self) -> None:
        self.wake: Callable[[], None] = lambda: None
        """Asks the stepping thread for a step. Safe from any thread, and from a finalizer."""
        self._new: deque[Task] = deque()
        self._waiting: dict[Task, Wait] = {}

    def __bool__(self) -> bool:
        return bool(self._new or self._waiting)

    def add(self, task: Task) -> None:
        """Safe from any thread."""
        self._new.append(task)
        self.wake()

    def step(self) -> None:
        """Take every chore as far as it can go now."""
        progress = True
        while progress:
            progress = bool(self._new)
            while self._new:
                self._advance(self._new.popleft())
            for task, wait in list(self._waiting.items()):
                if _is_over(wait):
                    progress = True
                    self._advance(task)

    def next_deadline(self) -> float:
        return min((wait.deadline for wait in self._waiting.values()), default=math.inf)

    def is_busy(self, *places: str) -> bool:
        return bool(self._new) or any(wait.on in places for wait in self._waiting.values())

    def _advance(self, task: Task) -> None:
        self._waiting.pop(task, None)
        try:
            self._waiting[task] = next(wait for wait in task if not _is_over(wait))
        except StopIteration:
            pass
        except Exception:
            log.internal_error("handing over between generations")


def _is_over(wait: Wait) -> bool:
    return bool(wait.until()) or time.monotonic() >= wait.deadline
