"""One reload: an attempt to bring some names up to date. `loop.py` calls its steps in order.

A reload runs on one thread, and takes the state's lock only between pieces of plugin code. Usually
there is one at a time. While one is slow, others that touch different names may overtake it. A
reload that finds at its commit that it rests on something which has changed begins again.
"""

from __future__ import annotations

import contextlib
import enum
import functools
import time
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from hotplug.base import log, reports
from hotplug.base.exhaustion import is_shortage
from hotplug.concurrency import locks, threads
from hotplug.concurrency.thread_handle import ThreadHandle
from hotplug.hooks.model.provider import Provider
from hotplug.hooks.model.spec import Spec
from hotplug.host.events import EventPublisher, Transition
from hotplug.host.lifecycle.handover import Handover
from hotplug.host.reload.grouping import set_aside
from hotplug.host.reload.prepare import Preparation, Restart
from hotplug.host.reload.resolve import CommitPlan, mismatch_failure, resolve
from hotplug.host.state import history
from hotplug.host.state.candidates import Candidate
from hotplug.host.state.history import GoodSource
from hotplug.host.state.host_state import HostState, source_of
from hotplug.loading.generation import Generation

_ROUNDS_BEFORE_BRAKING = 3
_SHORTAGE_PAUSE = 0.5


class Batch(NamedTuple):
    """Names that changed together, and so go live together unless one of them is slow."""

    names: set[str]
    forced: set[str]
    """These are loaded again even if their bytes are the same."""
    ticket: int
    is_release: bool = False
    """A release, such as a symlink swap, waits for its slow loads so as to be one commit."""


class ReloadState(enum.Enum):
    """Where a reload is. It changes under the state's lock."""

    CLAIMED = "claimed"
    """It has its names, and waits for a thread."""
    PREPARING = "preparing"
    COMMITTED = "committed"
    """Its generations are live, and its log lines are yet to be written."""
    DONE = "done"
    ABANDONED = "abandoned"
    """It was given up before its commit. Its thread may still be in plugin code."""


_SUCCESSORS = {
    ReloadState.CLAIMED: (ReloadState.PREPARING, ReloadState.ABANDONED),
    ReloadState.PREPARING: (ReloadState.COMMITTED, ReloadState.ABANDONED),
    ReloadState.COMMITTED: (ReloadState.DONE,),
}


class ReloadContext(NamedTuple):
    """The parts of a host that every reload works with."""

    state: HostState
    handover: Handover
    publisher: EventPublisher
    requeue: Callable[[Batch], None]
    wake: Callable[[], None]


class Reload:
    """One batch on its way from the queue to the callers."""

    def __init__(self, batch: Batch, context: ReloadContext) -> None:
        self.batch, self.began = batch, time.monotonic()
        self.state = ReloadState.CLAIMED
        self.prepared = Preparation(context.state, batch.forced, self._is_abandoned)
        self.thread: ThreadHandle | None = None
        """It is there for as long as a thread runs the reload."""
        self._context, self._host = context, context.state
        self._joined: list[Generation] = []
        self._brake: locks.Flag | None = None
        self._errors: list[BaseException | None] = []
        """They hold failed loads' objects, whose finalizers must not run under the lock."""

    @property
    def is_undecided(self) -> bool:
        return self.state in (ReloadState.CLAIMED, ReloadState.PREPARING)

    def runs_here(self) -> bool:
        return bool((thread := self.thread) and thread.is_here())

    # The steps.

    @contextlib.contextmanager
    def running(self, first: bool) -> Iterator[None]:
        """Surround the steps, so that the reload reaches a final state whatever they raise."""
        self.thread, self.prepared.interruptible = ThreadHandle(), first
        try:
            yield
        except Restart:
            self.abandon(again=True)
        except BaseException as error:
            is_passing = is_shortage(error) and not first  # We may have imported a module late.
            threads.sleep(_SHORTAGE_PAUSE if is_passing else 0)
            self.abandon(again=is_passing)
            if not is_passing:
                raise
        finally:
            with self._host.lock:  # After this, no interrupt can reach the thread's next work.
                self.thread = None
                if self.state is ReloadState.COMMITTED:
                    self._move_to(ReloadState.DONE)
            self._context.wake()
            self._errors.clear()

    def prepare(self) -> None:
        """Run the new generations' code. No caller sees them yet."""
        with self._host.lock:
            if self._is_abandoned():
                raise Restart
            self._move_to(ReloadState.PREPARING)
        self.prepared.run()

    @contextlib.contextmanager
    def commit(self) -> Iterator[CommitPlan]:
        """Switch callers to what has loaded and fits. The block runs under the same lock.

        Each round either finds a mismatch, replays the historic calls made meanwhile, or commits.
        With trials on, the changes that need one become candidates in place of going live.
        """
        replays = 0
        while True:
            with self._host.lock:
                self._check_still_valid()
                checked, plan = self._host.registry.current.specs, resolve(self.prepared)
                if self._note_mismatches(plan):
                    continue
                at_once, candidates = set_aside(self.prepared, plan, self.batch.is_release)
                if (unfit := self._switch(at_once, candidates, checked)) is not None:
                    self._move_to(ReloadState.COMMITTED)
                    self._record(at_once, candidates, unfit)
                    yield at_once
                    return
            replays += 1
            self._replay_history(plan, brake=replays > _ROUNDS_BEFORE_BRAKING)
            self.prepared.run()  # The replay may have imported more.

    def retire(self, plan: CommitPlan) -> None:
        """Free the names, and begin the handover from the generations that have left."""
        fresh, on_trial = self.prepared.fresh.values(), set(self._host.candidates.generations())
        unused = [each for each in fresh if each.is_pending and each not in on_trial]
        leaving = [*self.prepared.withdrawn, *unused, *plan.leaving]
        self._errors += (each.failure for each in unused)
        self._release_brake()
        self._host.claimed -= self.prepared.names
        for generation in leaving:
            generation.retire(self._host)
        self._context.handover.start(plan.joining, leaving)

    def report(self) -> None:
        """Write the log, and make the historic calls that had to wait for the commit."""
        self._context.publisher.write_log()
        for generation in self._joined:
            _make_deferred_calls(generation)

    # What the queue may do to a reload, from the loader's thread.

    def abandon(self, again: bool) -> bool:
        """Discard whatever has been prepared. Return false if it is too late for that."""
        with self._host.lock:
            if not self.is_undecided:
                return False
            self._move_to(ReloadState.ABANDONED)
            self.retire(CommitPlan([], [], {}))
            if again:
                names = self.batch.names | self.prepared.in_the_way
                self._context.requeue(self.batch._replace(names=names))
            return True

    def split(self) -> Reload | None:
        """Move all that has no link to the running unit into a new reload, if there is any."""
        if not (names := self.prepared.unrelated_to_current()):
            return None
        other = Reload(self.batch._replace(names=self.batch.names & names), self._context)
        self.batch = self.batch._replace(names=self.batch.names - names)
        self.prepared.split(names, other.prepared)
        return other

    def _move_to(self, state: ReloadState) -> None:
        assert state in _SUCCESSORS.get(self.state, ()), f"the reload is {self.state.value}"
        self.state = state

    def _is_abandoned(self) -> bool:
        return self.state is ReloadState.ABANDONED

    def _check_still_valid(self) -> None:
        """Raise `Restart` if another commit has changed what this reload rests on."""
        prepared, host = self.prepared, self._host
        replaced = [name for name in prepared.names if host.live(name)]
        new_importers = host.affected(replaced) - prepared.names
        if (
            prepared.must_restart
            or any(host.live(name) for name in new_importers)
            or any(host.live(name) is not live for name, live in prepared.relied_on.items())
            or any(host.former.get(new) != old for new, old in prepared.renames.items())
        ):
            prepared.in_the_way |= new_importers
            raise Restart

    def _note_mismatches(self, plan: CommitPlan) -> bool:
        """Fail the generations that do not fit their hook points, and say whether any did."""
        mismatches = self._host.registry.check(plan.joining, plan.leaving)
        declaring = {each.name for each in plan.joining if each.declared}
        for generation in filter(mismatches.__contains__, plan.joining):
            failure = mismatch_failure(generation, mismatches[generation])
            failure = failure._replace(watches=failure.watches | declaring)
            self.prepared.failures[generation.name] = failure
        return bool(mismatches)

    def _switch(
        self, plan: CommitPlan, candidates: list[Candidate], checked: Mapping[str, Spec]
    ) -> list[Provider] | None:
        """Commit, and begin the trials. It returns what `Registry.commit` does."""
        registry, trials = self._host.registry, self._host.candidates
        if any(registry.is_behind(g, checked) for each in candidates for g in each.joining):
            return None
        publish = functools.partial(self._publish, plan.joining)
        unfit = registry.commit(plan.joining, plan.leaving, checked, publish)
        if unfit is not None:
            fresh = set(self.prepared.fresh.values())
            promoted = [each for each in trials.current if not fresh.isdisjoint(each.joining)]
            trials.replace(promoted, candidates)
        return unfit

    def _replay_history(self, plan: CommitPlan, brake: bool) -> None:
        registry = self._host.registry
        if brake and self._brake is None:
            registry.history.brake = self._brake = locks.Flag()
        specs = registry.specs_after(plan.joining, plan.leaving)
        for generation in plan.joining:
            if registry.is_behind(generation, specs):
                replay = functools.partial(registry.replay, generation, specs)
                self.prepared.attempt(generation, replay)

    def _release_brake(self) -> None:
        if brake := self._brake:
            self._brake = self._host.registry.history.brake = None
            brake.set()

    def _publish(self, joining: list[Generation]) -> None:
        self._joined = joining
        for generation in joining:
            generation.publish(self._host)

    def _record(self, plan: CommitPlan, begun: list[Candidate], unfit: list[Provider]) -> None:
        """Write a commit into the host's state and events, and queue what follows from it."""
        host, names = self._host, self.prepared.names
        before = {name: host.live(name) for name in names}
        for generation in plan.leaving:
            host.set_live(generation.name, None)
        for generation in plan.joining:
            host.set_live(generation.name, generation)
            if generation.is_plugin:
                _remember_source(host, generation)
        policy, transitions = host.candidates.policy, []
        on_trial = {g.name: policy.announce(each) for each in begun if policy for g in each.plugins}
        for name in sorted(names | {generation.name for generation in plan.leaving}):
            if (record := host.records.get(name)) is None:
                continue
            earlier, record.timed_out = record.failure, None
            if record.is_plugin:
                host.set_failure(name, failure := plan.failures.get(name))
                old, new = before.get(name), record.live
                step = Transition(name, record, old, new, earlier, failure, on_trial.get(name))
                transitions.append(step)
            if not record.live and name not in host.disk and name not in self.prepared.units:
                host.forget(name)
        self._context.publisher.record(transitions, first=self.prepared.interruptible)
        arrived = [step.name for step in transitions if step.after and not step.before]
        # A candidate is loaded again if a helper that only it still imports has left.
        orphaned = host.candidates.watching({generation.name for generation in plan.leaving})
        follow_up = (host.affected(arrived) - names) | {each.label for each in unfit}
        if follow_up := follow_up.union(*(each.names for each in orphaned if each not in begun)):
            self._context.requeue(Batch(follow_up, set(), self.batch.ticket))


def _remember_source(host: HostState, plugin: Generation) -> None:
    """Keep what a rollback would need to load this generation again."""
    record, source = host.records[plugin.name], source_of(plugin)
    record.good = history.with_newest(record.good, GoodSource.of(plugin.name, source, time.time()))


def _make_deferred_calls(generation: Generation) -> None:
    while generation.deferred:
        try:
            generation.deferred.pop(0)()
        except (Exception, SystemExit) as error:
            what = "a historic call that was put off until its commit"
            headline = f"{generation.label}: {what} raised"
            log.error(reports.render(headline, reports.from_error(error)))
