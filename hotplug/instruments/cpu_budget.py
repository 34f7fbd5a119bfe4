"""Limits the share of a CPU, and so of the GIL, that an instrument takes from the program."""

from __future__ import annotations

import time

from hotplug.concurrency import threads

SHARE = 0.12
_LONGEST_BURST = 0.01
"""CPU seconds after which `pause` rests. A job that needs less is never delayed."""


class CpuBudget:
    """Tells one thread how long to rest, given the CPU time that it has used.

    Make it and use it on that thread.
    """

    def __init__(self, share: float = SHARE) -> None:
        self._share = share
        self._used = time.thread_time()
        self._asked_at = self._paid_at = time.perf_counter()

    def rest_needed(self) -> float:
        """Return the seconds of rest that bring the thread back within its share."""
        used, now = time.thread_time(), time.perf_counter()
        self._paid_at = max(self._paid_at, self._asked_at) + (used - self._used) / self._share
        self._used, self._asked_at = used, now
        return max(self._paid_at - now, 0.0)

    def pause(self) -> None:
        """Rest if a burst of work has been done. Call this between the small steps of a job."""
        if time.thread_time() - self._used > _LONGEST_BURST:
            threads.sleep(self.rest_needed())
