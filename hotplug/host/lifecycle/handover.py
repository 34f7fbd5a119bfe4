"""Retire: the handover between generations, after their commit.

A leaving generation is told to stop its jobs, ends its `while_live` generators, waits for its
jobs and then its calls, and cleans up. An arriving one begins its generators once the leavers
have ended theirs, and its jobs once its predecessors' have returned. A helper arrives before the
plugins that import it, and leaves after them.
"""

from __future__ import annotations

import functools
import gc
import sys
import time
import weakref
from collections.abc import Iterable

from hotplug.base import log
from hotplug.concurrency.scheduler import Scheduler, Task, Wait
from hotplug.host.lifecycle import jobs
from hotplug.host.lifecycle.callbacks import CallbackRun, Callbacks
from hotplug.host.lifecycle.collector import Collector
from hotplug.host.lifecycle.jobs import Job
from hotplug.loading.generation import Generation
from hotplug.loading.lifetime import KeepStore

_TURN = 1.0
_FIRST_PAUSE = 0.02
_FREE_THREADED = "t" in getattr(sys, "abiflags", "")


class GenerationRun:
    def __init__(self, generation: Generation) -> None:
        self.generation = generation
        self.holds: list[Job] = []
        self.inherited = 0
        """How many of `holds` the parent of this process began."""
        self.jobs: list[Job] = []
        self.before: list[GenerationRun] = []
        """Those that must end their generators before this one begins its own."""
        self.users: list[GenerationRun] = []
        """Leaving generations that import this one. Their calls may be in its code."""
        self.arriving = self.leaving = self.released = self.cleaned = False
        self.token: weakref.ref[object] | None = None

    @property
    def drained(self) -> bool:
        return self.token is None or self.token() is None


class Handover:
    """Any thread may call `hand_over`. Everything else runs in chores."""

    def __init__(self, scheduler: Scheduler, callbacks: Callbacks, drain_timeout: float) -> None:
        self.lingering = Collector()
        self.stopping = False
        self.is_first_process = True
        self.runs_jobs = True
        """Whether `background` jobs and `while_live` generators begin in this process."""
        self._inherited: dict[Generation, list[Job]] = {}
        self._scheduler, self._callbacks, self._drain_timeout = scheduler, callbacks, drain_timeout
        self._live: dict[Generation, GenerationRun] = {}
        self._leaving: dict[str, list[GenerationRun]] = {}
        self._old_jobs: dict[KeepStore, list[Job]] = {}
        """By shelf, which follows a plugin through a rename."""
        self._collected = 0.0
        self._turn_taken = False

    def hand_over(self, joining: list[Generation], leaving: list[Generation]) -> None:
        tokens: dict[Generation, weakref.ref[object]] = {}
        for generation in leaving:
            if (
                generation.token is not None and generation.has_been_live
            ):  # or else it has had no call
                tokens[generation] = weakref.ref(generation.token, self._on_drained)
            generation.token = None
        self._scheduler.add(self._hand_over(joining, leaving, tokens))

    def inherit(self, parents: Handover, live: list[Generation]) -> None:
        """In a forked child: begin jobs again, and carry on with generators but no clean-ups."""
        leaving = [life for handover in parents._leaving.values() for life in handover]
        handover = {life.generation: life for life in (*parents._live.values(), *leaving)}
        for generation in {*live, *handover, *parents._inherited}:
            lifetime, life = generation.lifetime, handover.get(generation)
            self.lingering.inherited.add(generation)
            lifetime.clean_ups.clear()
            lifetime.on_request = lambda: None
            lifetime.jobs.extendleft(reversed(lifetime.begun_jobs))
            lifetime.begun_jobs.clear()
            for hold in reversed(life.holds if life else parents._inherited.get(generation, [])):
                if carried := jobs.inherit(generation, hold, self._callbacks):
                    self._inherited.setdefault(generation, []).insert(0, carried)
                else:
                    lifetime.holds.appendleft(hold.function)
        parents._live.clear()
        parents._leaving.clear()
        self.hand_over(live, list(self._inherited.keys() - set(live)))

    def _new_life(self, generation: Generation) -> GenerationRun:
        life = GenerationRun(generation)
        life.holds = self._inherited.pop(generation, [])
        life.inherited = len(life.holds)
        return life

    def _on_drained(self, _: object) -> None:
        self._scheduler.wake()

    def _hand_over(
        self,
        joining: list[Generation],
        leaving: list[Generation],
        tokens: dict[Generation, weakref.ref[object]],
    ) -> Task:
        leavers = {
            g: self._live.pop(g) if g in self._live else self._new_life(g)
            for g in _imported_first(leaving)[::-1]
        }
        for generation, life in leavers.items():
            life.leaving, life.token = True, tokens.get(generation)
            for used in generation.import_closure()[1:]:
                if other := leavers.get(used) or self._live.get(used):
                    other.users.append(life)
        needed_by: dict[str, list[GenerationRun]] = {}
        to_come = set(leavers.values())
        for generation, life in leavers.items():
            earlier = [user for user in life.users if user not in to_come]  # so, never a cycle
            to_come.remove(life)
            self._leaving.setdefault(generation.name, []).append(life)
            self._scheduler.add(self._leave(life, earlier + needed_by.pop(generation.name, [])))
            for name in generation.needs.plugins:
                needed_by.setdefault(name, []).append(life)
        holders = [life for life in leavers.values() if life.holds or life.arriving]
        for generation in _imported_first(joining):
            life = self._live[generation] = self._new_life(generation)
            if generation.lifetime.holds:
                life.before = holders + self._leaving.get(generation.name, [])
            generation.lifetime.on_request = functools.partial(self._request, life)
            self._request(life)
        yield from ()

    def _request(self, life: GenerationRun) -> None:
        """Any thread may call this, when a generation registers a callback."""
        lifetime = life.generation.lifetime
        if life.cleaned:
            self._scheduler.add(self._run_clean_ups(life.generation))
        elif self.runs_jobs and (lifetime.holds or lifetime.jobs):
            self._scheduler.add(self._arrive(life))

    def _arrive(self, life: GenerationRun) -> Task:
        generation, lifetime = life.generation, life.generation.lifetime
        yield Wait(lambda: not life.arriving)
        life.arriving = True
        yield Wait(lambda: life.leaving or all(other.released for other in life.before))
        life.before = []
        while lifetime.holds and not life.leaving:
            function = lifetime.holds.popleft()
            life.holds.append(jobs.hold(generation, function, self._callbacks, self._scheduler))
            yield from self._in_turn(life.holds[-1].begin())
        life.arriving = False
        if lifetime.jobs:
            yield from self._start_jobs(life)

    def _start_jobs(self, life: GenerationRun) -> Task:
        generation = life.generation
        old = self._old_jobs.get(generation.lifetime.store, [])
        yield from self._callbacks.wait_for(
            CallbackRun(generation, "@background", self._callbacks.wake),
            "is waiting for its predecessor to end",
            lambda: life.leaving or all(job.over for job in old),
        )
        while generation.lifetime.jobs and not life.leaving:
            function, once = asked = generation.lifetime.jobs.popleft()
            generation.lifetime.begun_jobs.append(asked)
            if self.is_first_process or not once:
                job = jobs.job(generation, function, self._callbacks, self._scheduler)
                life.jobs.append(job)
                self._scheduler.add(job.begin())

    def _in_turn(self, part: Task) -> Task:
        """Plugins' generators often edit one routing table: run one at a time, unless slow."""
        yield Wait(lambda: not self._turn_taken, time.monotonic() + _TURN)
        self._turn_taken = True
        try:
            yield from part
        finally:
            self._turn_taken = False

    def _leave(self, life: GenerationRun, earlier: list[GenerationRun]) -> Task:
        generation, deadline = life.generation, time.monotonic() + self._drain_timeout
        name, lifetime = generation.name, generation.lifetime
        lifetime.on_request = functools.partial(self._request, life)
        if life.jobs:
            self._old_jobs.setdefault(lifetime.store, []).extend(life.jobs)
            for job in life.jobs:
                self._scheduler.add(self._end_job(lifetime.store, job))
        yield Wait(lambda: not life.arriving and all(other.released for other in earlier))
        for hold in reversed(life.holds[life.inherited if self.stopping else 0 :]):
            yield from self._in_turn(hold.end())
        life.released = True
        yield Wait(lambda: all(job.over for job in life.jobs), deadline)
        if lifetime.has_clean_ups or not self.stopping:
            yield from self._drain(life, deadline)
        yield Wait(lambda: all(other.cleaned for other in earlier))
        yield from self._run_clean_ups(generation)
        for key, close, value in lifetime.release():
            yield from self._callbacks.call(generation, f"close of {key!r}", close, value)
        life.cleaned = True
        life.holds, life.jobs, life.before, life.users = [], [], [], []
        for used in generation.import_closure()[1:]:
            if (other := self._live.get(used)) and life in other.users:
                other.users.remove(life)
        yield from self._run_clean_ups(generation)  # any that a `close` registered
        self._leaving[name].remove(life)
        if not self._leaving[name]:
            del self._leaving[name]
        self.lingering.add(generation)

    def _end_job(self, store: KeepStore, job: Job) -> Task:
        yield from job.end()
        yield Wait(lambda: job.over or self.stopping)
        self._old_jobs[store].remove(job)
        if not self._old_jobs[store]:
            del self._old_jobs[store]

    def _drain(self, life: GenerationRun, deadline: float) -> Task:
        def drained() -> bool:
            return life.drained and all(user.drained for user in life.users)

        # Without the GIL, a token that another thread let go of last may wait for a collection.
        pause = _FIRST_PAUSE
        while _FREE_THREADED and not drained() and (began := time.monotonic()) + pause < deadline:
            yield Wait(drained, began + pause, "thread" if pause == _FIRST_PAUSE else None)
            if not drained() and self._collected < began:
                gc.collect()
                self._collected = time.monotonic()
            pause *= 2
        yield Wait(drained, deadline)
        generation = life.generation
        if not drained() and generation.lifetime.has_clean_ups:
            log.warning(
                f"{generation.label}: a call on generation {generation.number} has not returned "
                f"after {self._drain_timeout:g} s; running its clean-ups now"
            )

    def _run_clean_ups(self, generation: Generation) -> Task:
        clean_ups = generation.lifetime.clean_ups
        while clean_ups:
            yield from self._callbacks.call(generation, "a clean-up", clean_ups.pop())

    def draining(self) -> list[str]:
        """The plugin of each retired generation that has yet to clean up. For any thread."""
        leaving = [
            life.generation for handover in self._leaving.copy().values() for life in handover
        ]
        return [g.label for g in leaving if g.has_been_live and g.unit.files]


def _imported_first(generations: Iterable[Generation]) -> list[Generation]:
    """By name, except that each comes after those among them that it imports or needs."""
    pool = sorted(generations, key=lambda generation: generation.name)
    by_name, left = {generation.name: generation for generation in pool}, set(pool)
    ordered: list[Generation] = []

    def visit(generation: Generation) -> None:
        if generation in left:
            left.remove(generation)
            for name in (*generation.imports, *generation.needs.plugins):
                visit(by_name.get(name, generation))
            ordered.append(generation)

    for generation in pool:
        visit(generation)
    return ordered
