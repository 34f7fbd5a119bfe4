"""Frees retired generations, and counts those that something else still holds.

A module and its functions form a cycle, so only the garbage collector can free a generation, and
left to itself it lets hundreds pile up. A full collection pauses the program, so it is rationed.
A collection runs plugins' `__del__` methods, which may block, so it gets a worker thread.
"""

from __future__ import annotations

import functools
import gc
import math
import time
import weakref
from collections import Counter
from collections.abc import Callable
from types import FunctionType

from hotplug.base import log
from hotplug.concurrency import locks, threads
from hotplug.concurrency.pool import Pool
from hotplug.concurrency.thread_handle import ThreadHandle
from hotplug.host.holders.reporter import HolderReporter, Survivors
from hotplug.host.lifecycle import slow_log
from hotplug.loading import caches
from hotplug.loading.generation import Generation

_YOUNG_EVERY = 4
_FULL_AT = 8
_QUIET = 2.0
_CHEAP = 0.05
_LETTING_GO = 0.2
_LONGEST_PAUSE = 3600.0
_REST = 50
"""Survivors are tested again only after this many times the last collection's length, and at
widening intervals: a health check that polls `status` must not keep pausing the program."""


class Collector:
    """Runs the garbage collector for one host, one collection at a time."""

    def __init__(self, pool: Pool) -> None:
        self.lock = locks.native_rlock()
        """It is held during a collection. A child that was forked then could never collect."""
        self.inherited: weakref.WeakSet[Generation] = weakref.WeakSet()
        """These are never counted: frames of threads that a fork left behind hold them for good."""
        self.holders = HolderReporter(self._test_again)
        self.has_stuck_calls: Callable[[Generation], bool] = lambda generation: False
        """Stuck calls have a report of their own, so no other holder is sought while they last."""
        self.is_reporting: Callable[[], bool] = lambda: False
        """A reload that waits for a log handler holds what it retired, so no holder is sought."""
        self._pool = pool
        self._due = math.inf
        self._retired: set[weakref.ref[Generation]] = set()
        self._untested: set[weakref.ref[Generation]] = set()
        self._since_young = 0
        self._cost = self._added = self._collected = self._pause = 0.0
        self._collecting: tuple[ThreadHandle, float] | None = None
        self._has_warned = False

    @property
    def is_stuck(self) -> bool:
        """Whether a collection has been running for so long that a finalizer must be blocking."""
        collecting = self._collecting
        return collecting is not None and time.monotonic() > collecting[1] + slow_log.SLOW

    def add(self, generation: Generation) -> None:
        if generation in self.inherited:
            return
        self._retired.add(weakref.ref(generation, self._retired.discard))
        self._untested.add(weakref.ref(generation))
        self._since_young, self._pause = self._since_young + 1, 0.0
        self._added = time.monotonic()
        self._due = self._added + (0 if self._since_young >= _YOUNG_EVERY else _QUIET)

    def tick(self) -> float:
        """Begin a collection if one is due, and return when the loader is to call again."""
        now = time.monotonic()
        if collecting := self._collecting:
            if self.is_stuck and not self._has_warned:
                self._has_warned = True
                log.warning(
                    f"a finalizer has not returned after {slow_log.SLOW:g} s, and until it does "
                    "Python collects no garbage; clean up in on_unload, not in __del__"
                    + slow_log.where_is(collecting[0])
                )
            return now + _QUIET
        if now >= self._due:
            is_quiet = self._since_young < _YOUNG_EVERY
            is_last = is_quiet and not self.is_reporting()
            self._since_young, self._due = 0, math.inf if is_last else now + _QUIET
            self._begin(functools.partial(self._collect_some, is_quiet), self._start_in_pool)
        return self._due

    def counts(self) -> Counter[str]:
        """Count the survivors by plugin, after a collection: one may be garbage by now."""
        if self._retired and not self.is_stuck:
            self._begin(self._test_survivors, self._start_beside_pool).wait(slow_log.SLOW)
            self._find_holders(wait=True)
        return Counter(each.label for each in self.held() if each.has_been_live and each.unit.files)

    def held(self) -> list[Generation]:
        """Return the retired generations that have not been freed, without collecting."""
        return list(filter(None, (reference() for reference in self._retired.copy())))

    def _begin(self, collect: threads.Work, start: Callable[[threads.Work], None]) -> locks.Flag:
        done = locks.Flag()

        def run() -> None:
            with self.lock:
                self._collecting, self._has_warned = (ThreadHandle(), time.monotonic()), False
                try:
                    collect()
                finally:
                    self._collecting = None
                    done.set()

        start(run)
        return done

    def _start_in_pool(self, work: threads.Work) -> None:
        self._pool.submit(work, urgent=True)

    def _start_beside_pool(self, work: threads.Work) -> None:
        """Keep a thread of the program out of the pool's lock.

        A signal handler could interrupt it there, and would then wait in vain for a reload.
        """
        try:
            threads.spawn("worker", work)
        except RuntimeError:
            self._start_in_pool(work)

    def _collect_some(self, is_quiet: bool) -> None:
        if gc.isenabled():
            gc.collect(1)
        self._untested -= {reference for reference in self._untested.copy() if not reference()}
        is_worthwhile = is_quiet and (
            self._cost < _CHEAP or any(map(_has_weak_receiver, self._untested.copy()))
        )
        if is_worthwhile or len(self._untested) >= _FULL_AT:
            self._collect_fully()
        if is_quiet:
            self._find_holders()

    def _find_holders(self, wait: bool = False) -> None:
        if self.is_reporting():
            return
        survivors = {weakref.ref(each) for each in self.held() if not self.has_stuck_calls(each)}
        is_known = gc.isenabled() and not self.is_stuck
        held = survivors - self._untested if is_known else set()
        self.holders.search(held, survivors - held, wait)

    def _test_again(self, survivors: Survivors) -> None:
        def collect() -> None:
            self._untested |= survivors
            self._collect_fully()

        self._begin(collect, self._start_beside_pool).wait(slow_log.SLOW)

    def _test_survivors(self) -> None:
        untested, until = self._untested.copy(), time.monotonic() + _LETTING_GO
        is_recent = time.monotonic() < self._added + _LETTING_GO
        if time.monotonic() > self._collected + max(self._cost * _REST, self._pause):
            self._pause = min(max(self._pause * 2, _LETTING_GO), _LONGEST_PAUSE)
            self._untested |= self._retired.copy()
        self._collect_fully()
        # The thread that ran a generation's last callback may not have let go of it quite yet.
        while is_recent and time.monotonic() < until and any(ref() for ref in untested):
            threads.sleep(_LETTING_GO / 4)
            self._untested |= untested
            self._collect_fully()

    def _collect_fully(self) -> None:
        untested = self._untested.copy()
        self._untested -= untested
        if not gc.isenabled() or not any(reference() for reference in untested):
            return
        caches.clear_holders()
        started = time.thread_time()
        gc.collect()
        self._cost, self._collected = time.thread_time() - started, time.monotonic()


def _has_weak_receiver(reference: weakref.ref[Generation]) -> bool:
    """Whether something refers weakly to one of a generation's top-level functions.

    Django's and blinker's signals do, and go on calling such a function until it is collected.
    """
    generation = reference()
    modules = list(generation.modules.values()) if generation else []
    return any(
        type(value) is FunctionType
        and value.__globals__ is vars(module)
        and weakref.getweakrefcount(value)
        for module in modules
        for value in list(vars(module).values())
    )
