"""Runs a host's trials: begins and ends them with its candidates, and watches the clock."""

from __future__ import annotations

import functools
import time
from typing import Any

from hotplug.base import log, reports
from hotplug.base.text import counted, some
from hotplug.concurrency.scheduler import Task, Wait
from hotplug.host.engine import Engine, HostPhase, Service
from hotplug.host.state.candidates import Candidate
from hotplug.host.state.host_state import digests_of
from hotplug.loading.generation import Generation
from hotplug.rollout.commits import TrialCommits
from hotplug.rollout.exemptions import Exemptions
from hotplug.rollout.secrets import SecretRenewal
from hotplug.rollout.sharing import Sharing
from hotplug.rollout.trial import Trial

_JUDGE_EVERY = 0.1
_CONSULT_EVERY = 1.0


class Rollout(Service):
    """A service of a host that has trials on. It is the host's `TrialPolicy`."""

    def __init__(self, engine: Engine) -> None:
        self._engine, self._state, self._settings = engine, engine.state, engine.settings
        self._share = self._settings.canary or self._settings.shadow or 0.0
        self._exemptions = Exemptions(engine.state, lambda: self.sharing.peers.exist())
        self.sharing = Sharing(engine, self._exemptions)
        self._trials: dict[Candidate, Trial] = {}
        """The dict is replaced, never edited."""
        self._commits: TrialCommits | None = None
        engine.state.candidates.policy = self
        engine.runtime.scheduler.add(self._note_first_load())
        engine.runtime.scheduler.add(SecretRenewal(engine).run())

    def stop(self) -> None:
        """Do nothing: the host withdraws its candidates, and `follow` hears of that."""

    def after_fork(self) -> None:
        """Go on with the parent's trials, with counts of this process's own."""
        self._engine.runtime.scheduler.add(SecretRenewal(self._engine).run())
        parents, self._trials = self._trials, {}
        for candidate, trial in parents.items():
            candidate.is_replaying = False
            own = self._trials[candidate] = self._begin(candidate)
            own.began, own.deadline = trial.began, trial.deadline
            own.promoted_because = trial.promoted_because
        if parents:
            self._route()

    # The methods of `TrialPolicy`.

    def is_exempt(self, candidate: Candidate) -> bool:
        if self._engine.phase is HostPhase.STARTING or not self._exemptions.needs_trial(candidate):
            return True
        if self._exemptions.is_reachable(candidate):
            return False
        if self._settings.shadow and any(
            each.impls or each.extensions for each in candidate.plugins
        ):
            self._note(candidate, "no trial, as a shadow trial needs a hook point that is `pure`")
        return True

    def approve(self, digests: dict[str, str]) -> None:
        self._exemptions.approve(digests)

    def follow(self, candidates: list[Candidate]) -> None:
        for ended in self._trials.keys() - candidates:
            if ended.verdict is None and not self._engine.is_stopping():
                self._note(ended, "its trial has ended with no verdict")
        self._trials = {each: self._trials.get(each) or self._begin(each) for each in candidates}
        self._route()

    def announce(self, candidate: Candidate) -> str:
        share, name = f"{self._share * 100:g}%", candidate.plugins[0].name
        if self._settings.shadow:
            line = f"on trial in the shadow of {share} of calls to pure hook points"
        else:
            line = f"on trial with {share} of calls"
        if self._settings.shadow or not self._settings.auto_promote:
            line += f"; `hotplug promote {name}` makes it live"
        return line

    def on_verdict(self, candidate: Candidate) -> None:
        trial = self._trials[candidate]
        if candidate.verdict == "promoted":
            self._exemptions.approve(candidate.digests)
            self._note(candidate, _promotion(trial))
        self.sharing.tell(trial)

    def report(self, candidate: Candidate) -> dict[str, Any] | None:
        trial = self._trials.get(candidate)
        return trial.report() if trial else None

    def report_differences(self, candidate: Candidate) -> list[dict[str, str]]:
        trial = self._trials.get(candidate)
        return list(trial.differences.examples) if trial else []

    # Beginning and ending.

    def _begin(self, candidate: Candidate) -> Trial:
        trial = Trial(candidate, self._settings, self._engine.runtime.wake)
        if self._state.overrides.rejection_of(trial.name, self._state.units):
            trial.decide("outdated")  # Only its load has shown that it reads the rejected files.
        self._engine.runtime.scheduler.add(self._watch(trial))
        self._engine.runtime.scheduler.add(self._consult_now_and_then(trial))
        return trial

    def _route(self) -> None:
        """Give callers the commits of the present trials or, with none, the plain table again."""
        registry, trials, before = self._engine.registry, list(self._trials.values()), self._commits
        self.sharing.follow(trials)
        self._commits = now = (
            TrialCommits(registry, trials, self._predecessors(), self._share) if trials else None
        )
        with registry.lock:
            earlier = before and before.intercept
            others = tuple(each for each in registry.builder.interceptors if each != earlier)
            registry.builder.interceptors = (*others, now.intercept) if now else others
            registry.splitter = now.split if now else None
            registry.regenerate(*{hook for each in (before, now) if each for hook in each.hooks()})

    def _predecessors(self) -> dict[Generation, Generation]:
        found = {}
        for candidate in self._trials:
            leaving = {each.name: each for each in candidate.leaving if not each.mismatch}
            for plugin in candidate.plugins:
                former = self._state.former.get(plugin.name, "")
                if old := leaving.get(plugin.name) or leaving.get(former):
                    found[plugin] = old
        return found

    def _note(self, candidate: Candidate, line: str) -> None:
        self._engine.runtime.publisher.note(f"{some(p.name for p in candidate.plugins)}: {line}")

    def _note_first_load(self) -> Task:
        """Tasks first run just after the first load."""
        self._exemptions.at_start = digests_of(self._state.units)
        yield from ()

    # While a trial lasts. These tasks run on the loader.

    def _is_over(self, trial: Trial) -> bool:
        return trial.candidate.verdict is not None or trial.candidate not in self._trials

    def _watch(self, trial: Trial) -> Task:
        candidate, registry, has_warned = trial.candidate, self._engine.registry, False

        def must_replay() -> bool:
            return bool(not candidate.is_replaying and trial.is_behind and trial.is_behind())

        while True:
            yield Wait(
                lambda: self._is_over(trial) or must_replay(), time.monotonic() + _JUDGE_EVERY
            )
            if self._is_over(trial):
                return
            if must_replay():
                candidate.is_replaying = True
                self._engine.runtime.pool.submit(
                    functools.partial(self._replay, trial), urgent=True
                )
            if registry.extensions:  # The program may have changed under one of them.
                with registry.lock:
                    if registry.check(candidate.joining, candidate.leaving):
                        trial.decide("outdated")
            if trial.differences.not_copied and not has_warned:
                has_warned = True
                why = trial.differences.not_copied
                log.warning(f"{trial.name}: the trial skips calls: the arguments of {why}")
            trial.judge()

    def _replay(self, trial: Trial) -> None:
        """Give a candidate the historic calls that were made since it loaded."""
        candidate, registry = trial.candidate, self._engine.registry
        try:
            specs = registry.specs_after(candidate.joining, candidate.leaving)
            for plugin in candidate.plugins:
                registry.replay(plugin, specs)
        except (Exception, SystemExit) as error:
            problem = reports.from_error(error)
            message = f"a historic call raised\n{problem.message}\nsave a fix"
            trial.decide(problem._replace(reason="rejected", message=message))
        finally:
            candidate.is_replaying = False
            self._engine.runtime.wake()

    def _consult_now_and_then(self, trial: Trial) -> Task:
        runtime, remarks = self._engine.runtime, list[str | None]()

        def consult() -> None:
            try:
                remark = self._consult(trial)
            except Exception:
                remark = None
                log.internal_error(f"asking the other processes about the trial of {trial.name}")
            remarks.append(remark)
            runtime.wake()

        has_remarked = False
        while True:
            due = (now := time.monotonic()) + _CONSULT_EVERY
            yield Wait(
                lambda: self._is_over(trial),
                min(due, trial.deadline) if now < trial.deadline else due,
            )
            if self._is_over(trial):
                return
            runtime.pool.submit(consult, urgent=True)
            yield Wait(lambda: remarks or self._is_over(trial))
            if remarks and (remark := remarks.pop()) and not has_remarked:
                has_remarked = True
                log.warning(f"{trial.name}: {remark}")

    def _consult(self, trial: Trial) -> str | None:
        """Catch up with the others. At the timeout, promote, or return why not.

        This process may have had no calls at all, so it promotes only if no other has doubts.
        """
        is_due = trial.promotes_itself and time.monotonic() >= trial.deadline
        opinions = self.sharing.consult(trial, everyone=is_due)
        if not is_due or self._is_over(trial):
            return None
        waited = f"{self._settings.trial_timeout:g} s"
        if trial.is_in_doubt() or any(opinion["is_in_doubt"] for opinion in opinions):
            return (
                f"still on trial after {waited}: it looks worse than the serving code, on too few "
                f"calls to be sure; see `hotplug status {trial.name}`, then `hotplug promote "
                f"{trial.name}` or `hotplug rollback {trial.name}`"
            )
        calls = trial.report()["calls"] + sum(opinion["calls"] for opinion in opinions)
        trial.promote(f"after {waited} (trial_timeout), on only {counted(calls, 'call')}")
        return None


def _promotion(trial: Trial) -> str:
    line, counts = f"promoted {trial.promoted_because}", trial.report()
    if not counts["calls"]:
        return line
    line += f": {counts['errors']:,} of {counted(counts['calls'], 'call')} went wrong"
    if counts["serving_calls"]:
        line += f", against {counts['serving_errors']:,} of {counts['serving_calls']:,}"
    if uncalled := trial.uncalled():
        line += f"; it had no call of {some(uncalled)}"
    return line
