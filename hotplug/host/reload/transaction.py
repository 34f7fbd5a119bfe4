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
from hotplug.concurrency import threads
from hotplug.concurrency.thread_handle import Whereabouts
from hotplug.hooks.model.spec import Spec
from hotplug.host.events import Announcer, Step
from hotplug.host.lifecycle.handover import Lives
from hotplug.host.reload.prepare import Preparation, Restart
from hotplug.host.reload.resolve import Outcome, mismatch_fault, settle
from hotplug.host.state.host_state import Ledger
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


class Change:
    def __init__(
        self,
        batch: Batch,
        ledger: Ledger,
        lives: Lives,
        announcer: Announcer,
        queue: Callable[[Batch], None],
    ) -> None:
        """Claims its names, so the caller holds the ledger's lock."""
        self.batch, self.began = batch, time.monotonic()
        self.prepared = Preparation(ledger, batch.names, batch.forced)
        self.where: Whereabouts | None = None
        """There while it runs."""
        self.over = False
        """True once it has committed and reported, or has been given up."""
        self._ledger, self._lives, self._announcer, self._queue = ledger, lives, announcer, queue
        self._decided = False
        self._brake: threads.Event | None = None

    def run(self, first: bool = False) -> None:
        self.where = Whereabouts()
        self.prepared.interruptible = first
        try:
            self.prepared.run()
            outcome, steps = self._commit_when_ready()
            self._announcer.announce(steps, first)
            for generation in outcome.joining:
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
        with self._ledger.lock:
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

    def _commit_when_ready(self) -> tuple[Outcome, list[Step]]:
        """Each round either finds a fault, replays history, or commits."""
        prepared, registry, rounds = self.prepared, self._ledger.registry, 0
        while True:
            prepared.run()  # a replay may have imported more
            with self._ledger.lock:
                self._check_not_undercut()
                checked, outcome = registry.current.specs, settle(prepared)
                misfits = registry.check(outcome.joining, outcome.leaving)
                for generation in outcome.joining:
                    if generation in misfits:
                        fault = mismatch_fault(generation, misfits[generation])
                        others = {g.name for g in outcome.joining if g.declared}
                        prepared.faults[generation.name] = fault._replace(
                            watches=fault.watches | others
                        )
                if not misfits and (steps := self._commit(outcome, checked)) is not None:
                    return outcome, steps
            if not misfits:
                rounds += 1
                self._replay(outcome, brake=rounds > _ROUNDS_BEFORE_BRAKING)

    def _check_not_undercut(self) -> None:
        prepared, ledger = self.prepared, self._ledger
        replaced = [name for name in prepared.names if ledger.live(name)]
        newcomers = ledger.affected(replaced) - prepared.names
        if (
            prepared.void
            or any(ledger.live(name) for name in newcomers)
            or any(ledger.live(name) is not live for name, live in prepared.relied_on.items())
        ):
            prepared.in_the_way |= newcomers
            raise Restart

    def _replay(self, outcome: Outcome, brake: bool) -> None:
        registry = self._ledger.registry
        if brake and self._brake is None:
            registry.history.brake = self._brake = threads.Event()
        specs = registry.specs_after(outcome.joining, outcome.leaving)
        for generation in outcome.joining:
            if registry.is_behind(generation, specs):
                replay = functools.partial(registry.replay, generation, specs)
                self.prepared.attempt(generation, replay)

    def _release_brake(self) -> None:
        if brake := self._brake:
            self._brake = self._ledger.registry.history.brake = None
            brake.set()

    def _commit(self, outcome: Outcome, checked: Mapping[str, Spec]) -> list[Step] | None:
        ledger = self._ledger
        joining, leaving, _ = outcome

        def switch_modules() -> None:
            for generation in joining:
                generation.go_live(ledger)

        rejected = ledger.registry.commit(joining, leaving, checked, switch_modules)
        if rejected is None:
            return None
        steps = self._write_down(outcome)
        self._end(joining, leaving)
        arrived = [step.name for step in steps if step.after and not step.before]
        waiting = ledger.affected(arrived) - self.prepared.names if arrived else set()
        if follow_up := waiting | {member.label for member in rejected}:
            self._queue(Batch(follow_up, set(), self.batch.ticket))
        return steps

    def _write_down(self, outcome: Outcome) -> list[Step]:
        ledger, prepared = self._ledger, self.prepared
        before = {name: ledger.live(name) for name in prepared.names}
        for generation in outcome.leaving:
            ledger.records[generation.name].live = None
        for generation in outcome.joining:
            record = ledger.records[generation.name]
            record.live, ledger.counts[generation.name] = generation, generation.number
            reach = generation.reach()
            source = {g.name: g.unit for g in reach if g is generation or not g.is_plugin}
            if not record.good or _digests(record.good[-1]) != _digests(source):
                record.good = [*record.good[-1:], source]
        steps = []
        for name in sorted(prepared.names | {generation.name for generation in outcome.leaving}):
            if (found := ledger.records.get(name)) is None:
                continue
            earlier, found.verdict = found.fault, None
            found.fault = outcome.faults.get(name) if found.is_plugin else None
            if found.is_plugin:
                steps.append(Step(name, found, before.get(name), found.live, earlier, found.fault))
            if not found.live and name not in ledger.disk and name not in prepared.units:
                ledger.forget(name)
        return steps

    def _end(self, joining: list[Generation], leaving: list[Generation]) -> None:
        self._decided = True
        self._ledger.claimed -= self.prepared.names
        discarded = [g for g in self.prepared.fresh.values() if g.state == "loading"]
        for generation in (*discarded, *leaving):
            generation.retire(self._ledger)
        self._lives.hand_over(joining, [*discarded, *leaving])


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
