"""One candidate's trial: its meters, whether it may take another call, and its verdict.

The call that settles the matter gives the verdict, on its own thread, so that no further call
fails while the loader wakes up. The loader also judges now and then, to notice calls that hang.
"""

from __future__ import annotations

import functools
import math
import time
from collections.abc import Callable, Iterator
from typing import Any

from hotplug.base import files, log
from hotplug.base.errors import Problem
from hotplug.hooks.model.provider import Impl, Provider
from hotplug.host.state.candidates import Candidate, Verdict
from hotplug.host.state.settings import Settings
from hotplug.metrics import under_way
from hotplug.rollout import comparison, verdict
from hotplug.rollout.comparison import Comparison, Evidence
from hotplug.rollout.meters import CandidateMeter, ServingMeter
from hotplug.rollout.shadow import Differences
from hotplug.rollout.verdict import Tally

MAX_HELD_UP = 4
"""While this many of a candidate's calls are held up, it gets no more: they may never return."""
_HELD_UP_AFTER = 0.005
_HELD_UP_AFTER_IF_KEYED = 0.1
"""A key changes sides while a candidate gets no calls, so that needs better cause."""
_MIN_FOR_DOUBT = 5
_AGAIN = "save a fix, or try this source again with `hotplug reload {}`"
_FORCE = "save a fix or, if this is intended, run `hotplug promote {} --force`"


class Trial:
    """What is known of one candidate in this process."""

    def __init__(self, candidate: Candidate, settings: Settings, wake: Callable[[], None]) -> None:
        self.candidate, self.name = candidate, candidate.plugins[0].name
        self.is_shadow = bool(settings.shadow)
        self.promotes_itself = settings.auto_promote and not self.is_shadow
        self.began = time.time()
        self.deadline = time.monotonic() + settings.trial_timeout
        self.comparisons: dict[tuple[Provider, str], Comparison] = {}
        """They are by the candidate's plugin and the hook."""
        self.differences = Differences()
        self.is_keyed = False
        self.is_behind: Callable[[], bool] | None = None
        """If it has historic hooks, this says whether there are calls that it has not had."""
        self.promoted_because = "by an operator"
        self._settings, self._wake = settings, wake
        needed = settings.trial_calls if self.promotes_itself else math.inf
        self._answers_left: dict[Provider, float] = dict.fromkeys(candidate.plugins, needed)
        """Each plugin counts its own, or one call of a large release would be enough."""
        self._has_had_enough = False
        self._held_up: list[float] = []
        self._counted_until = 0.0

    def comparison(self, plugin: Provider, hook: str) -> Comparison:
        if (plugin, hook) not in self.comparisons:
            ours = CandidateMeter(id(self), functools.partial(self._on_answer, plugin), self.judge)
            new = Comparison(hook, ours, ServingMeter(id(self)))
            self.comparisons = {(plugin, hook): new} | self.comparisons
        return self.comparisons[plugin, hook]

    def meter_of(self, impl: Impl) -> CandidateMeter:
        """Return the meter for one of the candidate's implementations."""
        found = self.comparison(impl.provider, impl.hook)
        found.place, found.timeout = found.place or impl.place, impl.timeout
        return found.candidate

    def decide(self, outcome: Verdict) -> None:
        self.candidate.decide(outcome)
        self._wake()

    def promote(self, because: str) -> None:
        if self.candidate.verdict is None:
            self.promoted_because = because
            self.decide("promoted")

    # Before a call.

    def admits(self, is_keyed: bool = False) -> bool:
        """Whether a call that has drawn the candidate's side may go there."""
        if self.candidate.verdict not in (None, "promoted"):
            return False
        if self.is_behind and self.is_behind():
            self._wake()
            return False
        return len(under_way.RUNNING) < MAX_HELD_UP or not self._is_held_up(is_keyed)

    def _is_held_up(self, is_keyed: bool) -> bool:
        """A search of the calls under way takes long if they are many, so its result is kept."""
        if (now := time.monotonic()) >= self._counted_until:
            self._held_up = self._ages_beyond_usual(under_way.calls())
            self._counted_until = now + 20 * (time.monotonic() - now) * self._has_answered()
        least = _HELD_UP_AFTER_IF_KEYED if is_keyed else _HELD_UP_AFTER * self._has_answered()
        return sum(age >= least for age in self._held_up) >= MAX_HELD_UP

    def _has_answered(self) -> bool:
        return any(each.candidate.calls for each in self.comparisons.values())

    def _ages_beyond_usual(self, calls: list[under_way.Call]) -> list[float]:
        """Return the age of each call that has run far longer than any that has returned."""
        limits = {
            id(each.candidate): 3 * each.slowest * bool(each.candidate.calls)
            for each in self.comparisons.values()
        }
        return [call.age for call in calls if call.age >= limits.get(id(call.meter), math.inf)]

    # After a call.

    def _on_answer(self, plugin: Provider) -> None:
        left = self._answers_left[plugin] = self._answers_left[plugin] - 1
        if left <= 0 and left % 16 == 0:
            self._has_had_enough = True
            self.judge()

    def judge(self) -> None:
        """Give the verdict if it is due. This runs inside calls, so it must never raise."""
        if self.candidate.verdict is not None:
            return
        try:
            evidence = self._evidence()
            if problem := next(self._faults(evidence), None):
                self.decide(problem._replace(reason="rejected"))
            elif self._has_had_enough and not self._has_doubt(evidence):
                self.promote("after its trial")
        except RecursionError:
            pass  # The call has filled the stack. The loader judges soon.
        except Exception:
            log.internal_error(f"judging the trial of {self.name}")

    def is_in_doubt(self) -> bool:
        """Whether the candidate looks worse than the serving code, although that may be chance."""
        return self._has_doubt(self._evidence())

    def _evidence(self) -> list[Evidence]:
        now, calls, slowdown = time.perf_counter(), under_way.calls(), self._settings.trial_slowdown
        return [each.read(calls, now, slowdown) for each in self.comparisons.values()]

    def _faults(self, evidence: list[Evidence]) -> Iterator[Problem]:
        """The hooks are tested together and apart: a busy one's errors may hide a rare one's."""
        called = [each for each in evidence if each.candidate.calls]
        parts = [[each] for each in called] + [evidence] * (len(called) > 1)
        for part in parts:
            ours, theirs = _totals(part)
            if len(part) > 1:
                ours = verdict.pooled((each.comparison.hook, each.candidate) for each in part)
                theirs = verdict.pooled((each.comparison.hook, each.serving) for each in part)
            if verdict.fails_more(ours, theirs, self._share(ours, theirs)):
                name_hook = len(part) < len(called)
                yield self._advise(comparison.too_many_errors(part, name_hook), _AGAIN)
        for each in called:
            share = self._share(each.candidate, each.serving)
            times = (each.candidate_times, each.serving_times)
            if each.is_hung:
                yield self._advise(comparison.hung(each), _AGAIN)
            elif verdict.is_slower(*times, share, self._settings.trial_slowdown):
                yield self._advise(comparison.too_slow(each), _FORCE)
            elif verdict.is_slower_at_best(*times, self._settings.trial_slowdown):
                yield self._advise(comparison.too_slow_at_best(each), _FORCE)

    def _advise(self, problem: Problem, advice: str) -> Problem:
        """Add the next step. It names the plugin that has the problem's line, if one has."""
        plugins, file = self.candidate.plugins, problem.file or ""
        at_fault = max(plugins, key=lambda each: files.is_inside(file, each.unit.path))
        return problem._replace(message=f"{problem.message}\n{advice.format(at_fault.name)}")

    def _share(self, ours: Tally, theirs: Tally) -> float:
        """Return the probability with which a call is counted on the candidate's side."""
        if shadowed := self._settings.shadow:
            share = shadowed / (1 + shadowed)
        else:
            share = self._settings.canary or 0
            share = share if share < 1 else 0.5  # With no calls, the serving code counts as sound.
        if self.is_keyed and theirs.calls:  # A few keys may make most of the calls.
            share = max(share, ours.calls / (ours.calls + theirs.calls))
        return share

    def _has_doubt(self, evidence: list[Evidence]) -> bool:
        is_held_up = any(age > _HELD_UP_AFTER_IF_KEYED for age in self._running())
        return is_held_up or any(map(self._looks_worse, evidence))

    def _looks_worse(self, hook: Evidence) -> bool:
        ours, theirs = hook.comparison.candidate.times(), hook.serving_times
        slowdown, has_enough = self._settings.trial_slowdown, hook.candidate.calls >= _MIN_FOR_DOUBT
        return (
            verdict.may_fail_more(hook.candidate, hook.serving)
            or (has_enough and verdict.may_be_slower(ours, theirs, slowdown))
            or verdict.may_be_slower_at_best(hook.candidate_times, theirs, slowdown)
        )

    def _running(self) -> list[float]:
        return self._ages_beyond_usual(under_way.calls())

    # Reports.

    def report(self) -> dict[str, Any]:
        ours, theirs = _totals(self._evidence())
        return {
            "mode": "shadow" if self.is_shadow else "canary",
            "calls": ours.calls,
            "errors": ours.errors,
            "serving_calls": theirs.calls,
            "serving_errors": theirs.errors,
            "differences": self.differences.count,
        }

    def uncalled(self) -> list[str]:
        """Return the hooks that the candidate answers, and has had no call of."""
        return sorted({each.hook for each in self.comparisons.values() if not each.candidate.calls})


def _totals(evidence: list[Evidence]) -> tuple[Tally, Tally]:
    ours = verdict.total(each.candidate for each in evidence)
    return ours, verdict.total(each.serving for each in evidence)
