"""A small set of pids, in memory that a process shares with all that it forks."""

from __future__ import annotations

import mmap
import os


class PidTable:
    """Each process enters only itself. That takes no descriptor, thread or lock, so it cannot fail.

    A pid has one fixed slot, and displaces any other that has the same.
    """

    def __init__(self, slots: int) -> None:
        self._slots = memoryview(mmap.mmap(-1, slots * 4)).cast("i")

    def __contains__(self, pid: int) -> bool:
        return self._slots[pid % len(self._slots)] == pid

    def pids(self) -> list[int]:
        return sorted(filter(None, self._slots.tolist()))

    def enter(self) -> None:
        self._slots[os.getpid() % len(self._slots)] = os.getpid()

    def leave(self) -> None:
        if os.getpid() in self:
            self._slots[os.getpid() % len(self._slots)] = 0
