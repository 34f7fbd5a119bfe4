"""Runs tasks: sequences of steps with waits between them, written as generators.

One thread steps them all: the loader, or the thread that starts or stops the host. So a task needs
no lock for what only tasks touch, and must never block. asyncio would not do here, because the
stepping thread may itself be running a loop, and the scheduler is made anew after a fork.
"""

from __future__ import annotations

import contextlib
import math
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator
from typing import Literal, NamedTuple

from hotplug.base import log


class Wait(NamedTuple):
    """What a task yields. It goes on once `until()` is true or the deadline has passed."""

    until: Callable[[], object]
    deadline: float = math.inf
    on: Literal["thread", "loop"] | None = None
    """Where plugin code is running for the task. Such waits are short, so `sync` awaits them."""


Task = Generator[Wait, None, None]


class Wakeup:
    """Call it to ask the stepping thread for a step. That is safe in any thread or finalizer."""

    def __init__(self, wake: Callable[[], None]) -> None:
        self._wake = wake

    def __call__(self) -> None:
        self._wake()

    @contextlib.contextmanager
    def redirected(self, wake: Callable[[], None]) -> Iterator[None]:
        """Call `wake` instead for the length of the block, while another thread does the steps."""
        usual, self._wake = self._wake, wake
        try:
            yield
        finally:
            self._wake = usual

    def disconnect(self) -> None:
        """Do nothing from now on. In a forked child, a call would wake the parent's thread."""
        self._wake = lambda: None


class Scheduler:
    """The tasks of one host. It is true while it has any."""

    def __init__(self, wake: Wakeup, clock: Callable[[], float] = time.monotonic) -> None:
        self.wake, self._clock = wake, clock
        self._new: deque[Task] = deque()
        self._waiting: dict[Task, Wait] = {}

    def __bool__(self) -> bool:
        return bool(self._new or self._waiting)

    def add(self, task: Task) -> None:
        """Have a task begin at the next step. Any thread may call this."""
        self._new.append(task)
        self.wake()

    def begin(self, task: Task) -> None:
        """Take a new task as far as it can go now. Only another task may call this."""
        self._advance(task)

    def every(
        self, seconds: float, action: Callable[[], object], until: Callable[[], object]
    ) -> Task:
        """Return a task that runs `action` after each pause, even if an earlier run has raised."""
        while True:
            yield Wait(until, self._clock() + seconds)
            if until():
                return
            try:
                action()
            except Exception:
                log.internal_error("running a periodic check")

    def step(self) -> None:
        """Take every task as far as it can go now."""
        progress = True
        while progress:
            progress = bool(self._new)
            while self._new:
                self._advance(self._new.popleft())
            for task, wait in list(self._waiting.items()):
                if self._is_over(wait):
                    progress = True
                    self._advance(task)

    def next_deadline(self) -> float:
        return min((wait.deadline for wait in self._waiting.values()), default=math.inf)

    def is_busy(self, *places: str) -> bool:
        """Whether any task has yet to begin, or waits for plugin code in one of these places."""
        return bool(self._new) or any(wait.on in places for wait in self._waiting.values())

    def _advance(self, task: Task) -> None:
        self._waiting.pop(task, None)
        try:
            self._waiting[task] = next(wait for wait in task if not self._is_over(wait))
        except StopIteration:
            pass
        except Exception:
            log.internal_error("running a task")

    def _is_over(self, wait: Wait) -> bool:
        return bool(wait.until()) or self._clock() >= wait.deadline
