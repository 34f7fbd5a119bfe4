"""One attempt to bring some names up to date: prepare, settle, commit, retire.

A change runs on one thread, and takes the ledger's lock only between steps. Usually there is one
at a time. While one is slow, others that touch different names may overtake it; a change that
finds at its commit that it has been undercut begins again.
"""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

from hotplug.base import log, reports
from hotplug.base.exhaustion import is_shortage
from hotplug.concurrency import locks, threads
from hotplug.concurrency.thread_handle import ThreadHandle
from hotplug.hooks.model.provider import GenerationState
from hotplug.hooks.model.spec import Spec
from hotplug.host.events import EventPublisher, Transition
from hotplug.host.lifecycle.handover import Handover
from hotplug.host.reload.prepare import Preparation, Restart
from hotplug.host.reload.resolve import CommitPlan, mismatch_failure, settle
from hotplug.host.state.host_state import HostState
from hotplug.loading.generation import Generation
from hotplug.sources.unit import Unit

_ROUNDS_BEFORE_BRAKING = 3
_SHORTAGE_PAUSE = 0.5


class Batch(NamedTuple):
    """Names that changed together, and so go live together."""

    names: set[str]
    forced: set[str]
    """To be loaded again even if their bytes are the same."""
    ticket: int


class Reload:
    def __init__(
        self,
        batch: Batch,
        state: HostState,
        handover: Handover,
        publisher: EventPublisher,
        queue: Callable[[Batch], None],
    ) -> None:
        """Claims its names, so the caller holds the ledger's lock."""
        self.batch, self.began = batch, time.monotonic()
        self.prepared = Preparation(state, batch.names, batch.forced)
        self.where: ThreadHandle | None = None
        """There while it runs."""
        self.over = False
        """True once it has committed and reported, or has been given up."""
        self._state, self._handover, self._publisher, self._queue = (
            state,
            handover,
            publisher,
            queue,
        )
        self._decided = False
        self._brake: locks.Flag | None = None

    def run(self, first: bool = False) -> None:
        self.where = ThreadHandle()
        self.prepared.interruptible = first
        try:
            self.prepared.run()
            plan, transitions = self._commit_when_ready()
            self._publisher.announce(transitions, first)
            for generation in plan.joining:
                _make_deferred_calls(generation)
        except Restart:
            self.give_up(again=True)
        except BaseException as error:
            is_passing = is_shortage(error) and not first  # as when we import a module late
            threads.sleep(_SHORTAGE_PAUSE if is_passing else 0)
            self.give_up(again=is_passing)
            if not is_passing:
                raise
        finally:
            self._release_brake()
            self.over = True

    def runs_here(self) -> bool:
        return bool((where := self.where) and where.is_here())

    def give_up(self, again: bool) -> bool:
        """Discard whatever has been prepared, from any thread. False if it is too late."""
        with self._state.lock:
            if self._decided:
                return False
            self.prepared.void = True
            self._end([], [])
            if again:
                names = self.batch.names | self.prepared.in_the_way
                self._queue(self.batch._replace(names=names))
            self._release_brake()
            self.over = True
            return True

    def _commit_when_ready(self) -> tuple[CommitPlan, list[Transition]]:
        """Each round either finds a fault, replays history, or commits."""
        prepared, registry, rounds = self.prepared, self._state.registry, 0
        while True:
            prepared.run()  # a replay may have imported more
            with self._state.lock:
                self._check_not_undercut()
                checked, plan = registry.current.specs, settle(prepared)
                misfits = registry.check(plan.joining, plan.leaving)
                for generation in plan.joining:
                    if generation in misfits:
                        failure = mismatch_failure(generation, misfits[generation])
                        others = {g.name for g in plan.joining if g.declared}
                        prepared.failures[generation.name] = failure._replace(
                            watches=failure.watches | others
                        )
                if not misfits and (transitions := self._commit(plan, checked)) is not None:
                    return plan, transitions
            if not misfits:
                rounds += 1
                self._replay(plan, brake=rounds > _ROUNDS_BEFORE_BRAKING)

    def _check_not_undercut(self) -> None:
        prepared, state = self.prepared, self._state
        replaced = [name for name in prepared.names if state.live(name)]
        newcomers = state.affected(replaced) - prepared.names
        if (
            prepared.void
            or any(state.live(name) for name in newcomers)
            or any(state.live(name) is not live for name, live in prepared.relied_on.items())
        ):
            prepared.in_the_way |= newcomers
            raise Restart

    def _replay(self, plan: CommitPlan, brake: bool) -> None:
        registry = self._state.registry
        if brake and self._brake is None:
            registry.history.brake = self._brake = locks.Flag()
        specs = registry.specs_after(plan.joining, plan.leaving)
        for generation in plan.joining:
            if registry.is_behind(generation, specs):
                replay = functools.partial(registry.replay, generation, specs)
                self.prepared.attempt(generation, replay)

    def _release_brake(self) -> None:
        if brake := self._brake:
            self._brake = self._state.registry.history.brake = None
            brake.set()

    def _commit(self, plan: CommitPlan, checked: Mapping[str, Spec]) -> list[Transition] | None:
        state = self._state
        joining, leaving, _ = plan

        def switch_modules() -> None:
            for generation in joining:
                generation.publish(state)

        rejected = state.registry.commit(joining, leaving, checked, switch_modules)
        if rejected is None:
            return None
        transitions = self._write_down(plan)
        self._end(joining, leaving)
        arrived = [step.name for step in transitions if step.after and not step.before]
        waiting = state.affected(arrived) - self.prepared.names if arrived else set()
        if follow_up := waiting | {provider.label for provider in rejected}:
            self._queue(Batch(follow_up, set(), self.batch.ticket))
        return transitions

    def _write_down(self, plan: CommitPlan) -> list[Transition]:
        state, prepared = self._state, self.prepared
        before = {name: state.live(name) for name in prepared.names}
        for generation in plan.leaving:
            state.records[generation.name].live = None
        for generation in plan.joining:
            record = state.records[generation.name]
            record.live, state.counts[generation.name] = generation, generation.number
            reach = generation.import_closure()
            source = {g.name: g.unit for g in reach if g is generation or not g.is_plugin}
            if not record.good or _digests(record.good[-1]) != _digests(source):
                record.good = [*record.good[-1:], source]
        transitions = []
        for name in sorted(prepared.names | {generation.name for generation in plan.leaving}):
            if (found := state.records.get(name)) is None:
                continue
            earlier, found.verdict = found.failure, None
            found.failure = plan.failures.get(name) if found.is_plugin else None
            if found.is_plugin:
                transitions.append(
                    Transition(name, found, before.get(name), found.live, earlier, found.failure)
                )
            if not found.live and name not in state.disk and name not in prepared.units:
                state.forget(name)
        return transitions

    def _end(self, joining: list[Generation], leaving: list[Generation]) -> None:
        self._decided = True
        self._state.claimed -= self.prepared.names
        discarded = [g for g in self.prepared.fresh.values() if g.state is GenerationState.LOADING]
        for generation in (*discarded, *leaving):
            generation.retire(self._state)
        self._handover.hand_over(joining, [*discarded, *leaving])


def _digests(source: Mapping[str, Unit]) -> dict[str, str]:
    return {name: unit.sha256 for name, unit in source.items()}


def _make_deferred_calls(generation: Generation) -> None:
    while generation.deferred:
        try:
            generation.deferred.pop(0)()
        except (Exception, SystemExit) as error:
            headline = (
                f"{generation.label}: a historic call that was put off until its commit raised"
            )
            log.error(reports.render(headline, reports.from_error(error)))
