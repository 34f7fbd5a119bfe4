"""Measures what a profiler costs as the share of the time in which none of the program runs.

Whole-run timings drift by more than a profiler costs. Here busy threads note the time about once a
microsecond, and the longer gaps between any two such notes are added up.
"""

import array
import contextlib
import itertools
import threading
import time

_GAP = 5e-6
ROUND = 0.4


class BusyThreads:
    """Threads that compute for the length of a `with` block."""

    def __init__(self, count):
        self._stamps, self._is_over = array.array("d"), False
        self._threads = [threading.Thread(target=self._work) for _ in range(count)]

    def __enter__(self):
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *_):
        self._is_over = True
        for thread in self._threads:
            thread.join()

    def _work(self):
        clock = iter(time.perf_counter, None)
        while not self._is_over:
            # One call reads the clock and notes it, so that the notes stay in order.
            self._stamps.extend(itertools.islice(clock, 1))
            for _ in range(50):
                pass

    def record(self):
        self._stamps = stamps = array.array("d")
        time.sleep(ROUND)
        self._stamps = array.array("d")
        return stamps


def paused_share(stamps):
    gaps = (after - before for before, after in itertools.pairwise(stamps))
    return sum(gap for gap in gaps if gap > _GAP) / (stamps[-1] - stamps[0])


def costs(threads, profilers, rounds):
    """Return each profiler's share of pauses, less that of the rounds without a profiler.

    Other processes can only add pauses, so the best round of each counts.
    """
    shares = {name: [] for name in (None, *profilers)}
    for _ in range(rounds):
        for name, found in shares.items():
            with BusyThreads(threads) as busy, profilers.get(name, contextlib.nullcontext)():
                time.sleep(ROUND / 2)
                stamps = busy.record()
            found.append(paused_share(stamps))
    usual = min(shares.pop(None))
    return {name: min(found) - usual for name, found in shares.items()}
