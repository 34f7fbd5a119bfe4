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
from collections.abc import Callable

from hotplug.base import log
from hotplug.base.errors import Problem
from hotplug.concurrency import sigterm
from hotplug.concurrency.scheduler import Scheduler, Task, Wait
from hotplug.hooks.dispatch import lapsing
from hotplug.host.lifecycle import jobs
from hotplug.host.lifecycle.callbacks import CallbackRun, Callbacks
from hotplug.host.lifecycle.collector import Collector
from hotplug.host.lifecycle.jobs import Job
from hotplug.host.lifecycle.runs import GenerationRun, RunPhase, have_reached, imported_first
from hotplug.host.state.role import ProcessRole
from hotplug.loading.generation import Generation
from hotplug.loading.lifetime import KeepStore

_TURN_TIMEOUT = 1.0
_FIRST_PAUSE = 0.02
_FREE_THREADED = "t" in getattr(sys, "abiflags", "")

_Tokens = dict[Generation, weakref.ref[object]]


class Handover:
    """Begins and ends generations' callbacks. Any thread may call it, and tasks do the work."""

    def __init__(
        self,
        scheduler: Scheduler,
        callbacks: Callbacks,
        collector: Collector,
        role: ProcessRole,
        drain_timeout: float,
        is_stopping: Callable[[], bool],
    ) -> None:
        self._scheduler, self._callbacks, self._collector = scheduler, callbacks, collector
        self._role, self._drain_timeout, self._is_stopping = role, drain_timeout, is_stopping
        self.report_stuck: Callable[[Generation], bool] = lambda generation: False
        """It logs the calls that have outrun a generation's drain, and says if there are any."""
        self._inherited: dict[Generation, list[Job]] = {}
        self._live: dict[Generation, GenerationRun] = {}
        self._leaving: dict[str, list[GenerationRun]] = {}
        self._old_jobs: dict[KeepStore, list[Job]] = {}
        """They are by store, because that follows a plugin through a rename."""
        self._collected = 0.0
        self._turn_taken = False

    def start(self, joining: list[Generation], leaving: list[Generation]) -> None:
        """Begin the handover for one commit. The state's lock keeps these calls in order."""
        tokens: _Tokens = {}
        for generation in leaving:
            if generation.token is not None and generation.has_been_live:
                tokens[generation] = weakref.ref(generation.token, self._on_drained)
            generation.token = None
        self._scheduler.add(self._hand_over(joining, leaving, tokens))

    def draining(self) -> list[str]:
        """Return the plugin of each retired generation that has yet to clean up."""
        return [each.label for each in self.leaving() if each.has_been_live and each.unit.files]

    def leaving(self) -> list[Generation]:
        return [run.generation for runs in self._leaving.copy().values() for run in runs]

    def dead_jobs(self) -> list[tuple[str, Problem]]:
        """Return the plugin and the problem of each job of a live generation that has raised."""
        begun = (job for run in self._live.copy().values() for job in run.generators + run.jobs)
        return [(job.vitals.owner.label, death) for job in begun if (death := job.vitals.death)]

    def inherit(self, parents: Handover, live: list[Generation]) -> None:
        """In a forked child, begin jobs again and carry on with generators, but drop clean-ups."""
        runs = [*parents._live.values(), *(r for each in parents._leaving.values() for r in each)]
        begun = parents._inherited | {run.generation: run.generators for run in runs}
        for generation in {*live, *begun}:
            self._inherit_callbacks(generation, begun.get(generation, []))
        parents._live.clear()
        parents._leaving.clear()
        self.start(live, list(self._inherited.keys() - set(live)))

    def _inherit_callbacks(self, generation: Generation, generators: list[Job]) -> None:
        lifetime = generation.lifetime
        self._collector.inherited.add(generation)
        lifetime.clean_ups.clear()
        lifetime.listener = lambda: None
        lifetime.jobs.extendleft(reversed(lifetime.begun_jobs))
        lifetime.begun_jobs.clear()
        for generator in reversed(generators):
            if carried := jobs.inherit(generation, generator, self._callbacks):
                self._inherited.setdefault(generation, []).insert(0, carried)
            else:
                lifetime.holds.appendleft(generator.function)

    def _on_drained(self, _: object) -> None:
        self._scheduler.wake()

    def _new_run(self, generation: Generation) -> GenerationRun:
        return GenerationRun(generation, self._inherited.pop(generation, []))

    def _hand_over(
        self, joining: list[Generation], leaving: list[Generation], tokens: _Tokens
    ) -> Task:
        leavers = self._begin_leaving(leaving, tokens)
        holders = [run for run in leavers if run.generators or run.is_beginning_generators]
        for generation in imported_first(joining):
            run = self._live[generation] = self._new_run(generation)
            if generation.lifetime.holds:
                run.predecessors = holders + self._leaving.get(generation.name, [])
            generation.lifetime.listener = functools.partial(self._on_request, run)
            self._on_request(run)
        yield from ()

    def _begin_leaving(self, leaving: list[Generation], tokens: _Tokens) -> list[GenerationRun]:
        ordered = imported_first(leaving)[::-1]
        leavers = {
            each: self._live.pop(each) if each in self._live else self._new_run(each)
            for each in ordered
        }
        for generation, run in leavers.items():
            run.phase, run.token = RunPhase.LEAVING, tokens.get(generation)
            for used in _used_by(generation):
                if other := leavers.get(used) or self._live.get(used):
                    other.users.add(run)
        needed_by: dict[str, list[GenerationRun]] = {}
        to_come = set(leavers.values())
        for generation, run in leavers.items():
            # Each waits only for those that came before it here, so no waits form a cycle.
            earlier = [*(run.users - to_come), *needed_by.pop(generation.name, [])]
            to_come.remove(run)
            self._leaving.setdefault(generation.name, []).append(run)
            self._scheduler.add(self._leave(run, earlier))
            for name in generation.needs.plugins:
                needed_by.setdefault(name, []).append(run)
        return list(leavers.values())

    def _on_request(self, run: GenerationRun) -> None:
        """Run what a generation has registered, if its time has come. Any thread may call this."""
        lifetime = run.generation.lifetime
        if run.phase is RunPhase.CLEANED:
            self._scheduler.add(self._run_clean_ups(run.generation))
        elif self._role.runs_jobs and (lifetime.holds or lifetime.jobs):
            sigterm.catch()
            self._scheduler.add(self._arrive(run))

    # Arriving.

    def _arrive(self, run: GenerationRun) -> Task:
        yield Wait(lambda: not run.is_beginning_generators)
        run.is_beginning_generators = True
        try:
            yield from self._begin_generators(run)
        finally:
            run.is_beginning_generators = False
        if run.generation.lifetime.jobs:
            yield from self._begin_jobs(run)

    def _begin_generators(self, run: GenerationRun) -> Task:
        generation, waiting = run.generation, run.generation.lifetime.holds
        yield Wait(lambda: run.is_leaving or have_reached(run.predecessors, RunPhase.RELEASED))
        run.predecessors = []
        while waiting and not run.is_leaving:
            job = jobs.while_live(generation, waiting.popleft(), self._callbacks, self._scheduler)
            run.generators.append(job)
            yield from self._in_turn(job.begin())

    def _begin_jobs(self, run: GenerationRun) -> Task:
        generation, lifetime = run.generation, run.generation.lifetime
        old = self._old_jobs.get(lifetime.store, [])
        yield from self._callbacks.wait_for(
            CallbackRun(generation, "@background", self._callbacks.wake),
            "is waiting for its predecessor to end",
            lambda: run.is_leaving or all(job.over for job in old),
        )
        while lifetime.jobs and not run.is_leaving:
            lifetime.begun_jobs.append(asked := lifetime.jobs.popleft())
            if self._role.is_first or not asked.once:
                job = jobs.background(generation, asked, self._callbacks, self._scheduler)
                run.jobs.append(job)
                self._scheduler.add(job.begin())

    def _in_turn(self, part: Task) -> Task:
        """Run one generator's part at a time, unless one is slow: they often edit one table."""
        yield Wait(lambda: not self._turn_taken, time.monotonic() + _TURN_TIMEOUT)
        self._turn_taken = True
        try:
            yield from part
        finally:
            self._turn_taken = False

    # Leaving.

    def _leave(self, run: GenerationRun, earlier: list[GenerationRun]) -> Task:
        generation = run.generation
        generation.lifetime.listener = functools.partial(self._on_request, run)
        try:
            yield from self._wind_down(run, earlier)
        except Exception:  # Others wait for this run, so it must reach its last phase even so.
            log.internal_error(f"retiring a generation of {generation.label}")
        run.phase = RunPhase.CLEANED
        run.generators, run.jobs, run.predecessors, run.users = [], [], [], set()
        for used in _used_by(generation):
            if other := self._live.get(used):
                other.users.discard(run)
        yield from self._run_clean_ups(generation)  # A `close` may have registered more.
        self._leaving[generation.name].remove(run)
        if not self._leaving[generation.name]:
            del self._leaving[generation.name]
        self._collector.add(generation)

    def _wind_down(self, run: GenerationRun, earlier: list[GenerationRun]) -> Task:
        generation, deadline = run.generation, time.monotonic() + self._drain_timeout
        store = generation.lifetime.store
        for job in run.jobs:
            self._old_jobs.setdefault(store, []).append(job)
            self._scheduler.begin(self._end_job(store, job))  # It hears before any generator ends.
        yield Wait(
            lambda: not run.is_beginning_generators and have_reached(earlier, RunPhase.RELEASED)
        )
        # A forked child leaves its parent's generators to the parent, except for a reload.
        for generator in reversed(run.generators[run.inherited if self._is_stopping() else 0 :]):
            yield from self._in_turn(generator.end())
        run.phase = RunPhase.RELEASED
        yield Wait(lambda: all(job.over for job in run.jobs), deadline)
        yield from self._drain(run, deadline)
        yield Wait(lambda: have_reached(earlier, RunPhase.CLEANED))
        yield from self._run_clean_ups(generation)
        for key, close, value in generation.lifetime.release():
            yield from self._callbacks.call(generation, f"close of {key!r}", close, value)

    def _end_job(self, store: KeepStore, job: Job) -> Task:
        yield from job.end()
        yield Wait(lambda: job.over or self._is_stopping())
        self._old_jobs[store].remove(job)
        if not self._old_jobs[store]:
            del self._old_jobs[store]

    def _drain(self, run: GenerationRun, deadline: float) -> Task:
        generation = run.generation

        def is_over() -> bool:
            if self._is_stopping() and not generation.lifetime.has_clean_ups:
                return True  # The end of the program need not wait just to free memory.
            return run.is_drained and all(user.is_drained for user in run.users)

        # Without the GIL, a token that another thread let go of last may wait for a collection.
        pause = _FIRST_PAUSE
        while _FREE_THREADED and not is_over() and (began := time.monotonic()) + pause < deadline:
            yield Wait(is_over, began + pause, "thread" if pause == _FIRST_PAUSE else None)
            if not is_over() and self._collected < began:
                self._collected = time.monotonic()
                yield from self._callbacks.call(None, "a garbage collection", gc.collect)
            pause *= 2
        yield Wait(is_over, deadline)
        if not is_over():
            lapsing.lapse(generation.registry, self._drain_timeout)
        if not is_over():
            yield from self._report_undrained(run)

    def _report_undrained(self, run: GenerationRun) -> Task:
        """Say what a drain has given up on. That may be a pin, or a call in another plugin."""
        generation, reported = run.generation, list[bool]()
        if generation.all_impls and not run.is_drained:
            yield from self._callbacks.call(
                None,
                "the search for stuck calls",
                lambda: reported.append(self.report_stuck(generation)),
            )
        if generation.lifetime.has_clean_ups and not any(reported):
            log.warning(
                f"{generation.label}: a call on generation {generation.number} has not returned "
                f"after {self._drain_timeout:g} s; running its clean-ups now"
            )

    def _run_clean_ups(self, generation: Generation) -> Task:
        clean_ups = generation.lifetime.clean_ups
        while clean_ups:
            yield from self._callbacks.call(generation, "a clean-up", clean_ups.pop())


def _used_by(generation: Generation) -> list[Generation]:
    """Return the generations that clean up after this one.

    A plugin's calls may be anywhere in what it imports. A helper has no calls of its own, so its
    direct imports are enough to keep the order.
    """
    if generation.is_plugin:
        return generation.import_closure()[1:]
    return list(generation.imports.values())
