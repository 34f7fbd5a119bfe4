"""Frees retired generations, and counts those that something else still holds.

A module and its functions form a cycle, so only the garbage collector can free a generation, and
left to itself it lets hundreds pile up. A full collection pauses the program, so it is rationed.
"""

from __future__ import annotations

import gc
import math
import sys
import time
import weakref

from hotplug.concurrency import threads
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
    def __init__(self) -> None:
        self.due = math.inf
        self.inherited: weakref.WeakSet[Generation] = weakref.WeakSet()
        """Never counted: the frames of threads that a fork left behind hold them for good."""
        self._retired: set[weakref.ref[Generation]] = set()
        self._untested: list[weakref.ref[Generation]] = []
        self._since_young = 0
        self._cost = self._added = self._collected = self._pause = 0.0

    def add(self, generation: Generation) -> None:
        if generation in self.inherited:
            return
        self._retired.add(weakref.ref(generation, self._retired.discard))
        self._untested.append(weakref.ref(generation))
        self._since_young, self._pause = self._since_young + 1, 0.0
        self._added = time.monotonic()
        self.due = time.monotonic() + (0 if self._since_young >= _YOUNG_EVERY else _QUIET)

    def tend(self) -> None:
        """Called by the loader, between changes."""
        if time.monotonic() < self.due:
            return
        is_quiet = self._since_young < _YOUNG_EVERY
        self._since_young, self.due = 0, math.inf if is_quiet else time.monotonic() + _QUIET
        if gc.isenabled():
            gc.collect(1)
        self._untested = [ref for ref in self._untested if ref()]
        if len(self._untested) >= _FULL_AT or (is_quiet and self._cost < _CHEAP):
            self._collect()

    def counts(self) -> dict[str, int]:
        """By plugin, after a collection. One that was held at the last may be garbage by now."""
        untested, until = list(self._untested), time.monotonic() + _LETTING_GO
        is_recent = time.monotonic() < self._added + _LETTING_GO
        if time.monotonic() > self._collected + max(self._cost * _REST, self._pause):
            self._pause = min(max(self._pause * 2, _LETTING_GO), _LONGEST_PAUSE)
            self._untested += self._retired.copy()
        self._collect()
        # The thread that ran its last callback may not have let go of it quite yet.
        while is_recent and time.monotonic() < until and any(ref() for ref in untested):
            threads.sleep(_LETTING_GO / 4)
            self._untested += untested
            self._collect()
        counts: dict[str, int] = {}
        for reference in self._retired.copy():
            if (generation := reference()) and generation.has_been_live and generation.unit.files:
                counts[generation.label] = counts.get(generation.label, 0) + 1
        return counts

    def _collect(self) -> None:
        untested, self._untested = self._untested, []
        if not gc.isenabled() or not any(reference() for reference in untested):
            return
        # `Optional[PluginClass]` and the like are cached by `typing`, generation and all.
        for clear in getattr(sys.modules.get("typing"), "_cleanups", ()):
            clear()
        started = time.thread_time()
        gc.collect()
        self._cost, self._collected = time.thread_time() - started, time.monotonic()
