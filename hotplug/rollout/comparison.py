"""Both sides of a trial, for one plugin and one hook, and the words for what they show."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from hotplug.base.errors import Problem
from hotplug.base.reports import Place
from hotplug.base.text import counted
from hotplug.instruments.stack.plugin_calls import place_of
from hotplug.metrics.under_way import Call
from hotplug.rollout import verdict
from hotplug.rollout.meters import CandidateMeter, ServingMeter
from hotplug.rollout.verdict import Tally, Times

_LATE_FACTOR = 10
_LATE_AFTER = 1.0
"""A call is late after this many seconds, or `_LATE_FACTOR` times the serving code's slowest."""
HUNG_AFTER = 10.0
"""One call that has run for this many seconds rejects a candidate, if no serving call is late.

A worker with one thread makes no second call, so it would never have evidence beyond chance.
"""


class Comparison:
    """The two meters of one hook.

    The serving meter measures the implementation that the candidate would replace. If there is
    none, it measures the whole call, as it runs without the candidate.
    """

    def __init__(self, hook: str, candidate: CandidateMeter, serving: ServingMeter) -> None:
        self.hook, self.candidate, self.serving = hook, candidate, serving
        self.place: Place | None = None
        """This is the candidate's `def`."""
        self.timeout: float | None = None
        self.has_serving_code = False
        """If the serving side runs nothing for this hook, its times say nothing."""
        self.slowest = 0.0
        """No call that has returned, on either side, took more seconds than this."""

    def read(self, under_way: Sequence[Call], now: float, slowdown: float) -> Evidence:
        """`now` is the `perf_counter` from just before `under_way` was listed.

        Calls go on while this reads. So all ages are as of then, and the times are read last: a
        slow call of the serving code is then either still under way, or has raised the limit.
        """
        serving_began = self.serving.under_way.copy().values()
        ours = self.candidate.times()
        theirs = self.serving.times() if self.has_serving_code else {}
        self.slowest = max([0.0, *ours, *theirs])
        least = _LATE_AFTER if theirs else HUNG_AFTER
        limit = self.timeout or max(least, _LATE_FACTOR * max(theirs or ours, default=0))
        self.candidate.late_after = math.inf if self.timeout else limit
        self.candidate.slow_after = verdict.slow_limit(theirs, slowdown)
        ended_late = self.candidate.late
        if theirs and not self.timeout:  # The limit may have risen since those were counted.
            ended_late = min(ended_late, sum(n for time, n in ours.items() if time > limit))
        late = [call for call in under_way if now - call.began / 1e9 > limit]
        overdue = [call for call in late if call.meter is self.candidate]
        serving_overdue = sum(call.meter is self.serving for call in late)
        serving_overdue += sum(now - began > limit for began in serving_began)
        is_old = bool(overdue) and now - overdue[0].began / 1e9 > HUNG_AFTER
        warm = self.candidate.warm
        return Evidence(
            self,
            self.candidate.tally(ended_late, len(overdue)),
            self.serving.tally(self.serving.late, serving_overdue),
            self.candidate.times(warm) if warm else {},
            theirs,
            limit,
            ended_late,
            overdue,
            is_old and bool(theirs) and not serving_overdue,
        )


class Evidence(NamedTuple):
    """One reading of a comparison. It refers to calls under way, so do not keep it."""

    comparison: Comparison
    candidate: Tally
    serving: Tally
    candidate_times: Times
    """These are the times since the warm-up."""
    serving_times: Times
    late_after: float
    ended_late: int
    """This many of the candidate's calls have ended after more seconds than that."""
    overdue: list[Call]
    """These calls of the candidate are late, and still under way. The oldest comes first."""
    is_hung: bool


def too_many_errors(evidence: Sequence[Evidence], name_hook: bool) -> Problem:
    """Describe the errors of one hook, or of several together, at the place that has most."""
    ours = verdict.total(each.candidate for each in evidence)
    theirs = verdict.total(each.serving for each in evidence)
    worst = max(evidence, key=lambda each: each.candidate.errors)
    meter = worst.comparison.candidate
    if not meter.raised or meter.raised < worst.ended_late + len(worst.overdue):
        what, problem = f"did not return within {duration(worst.late_after)}", _where(worst)
    elif error := meter.commonest_error:
        what, problem = "raised", error._replace(message=f"\n{error.message}")
    else:
        remark = "\nthe application has caught the error, so look for it in the application's log"
        what, problem = "had the status 500", _where(worst._replace(overdue=[]))
        problem = problem._replace(message=remark)
    raised = sum(each.comparison.candidate.raised for each in evidence)
    if 0 < raised < ours.errors:
        what = f"raised or did not return within {duration(worst.late_after)}"
    calls = counted(ours.calls, "call") + (f" of {worst.comparison.hook}" if name_hook else "")
    against = f", against {theirs.errors:,} of {theirs.calls:,}" if theirs.calls else ""
    return problem._replace(message=f"{ours.errors:,} of {calls} {what}{against}{problem.message}")


def hung(evidence: Evidence) -> Problem:
    age, slowest = evidence.overdue[0].age, max(evidence.serving_times)
    message = (
        f"a call has not returned after {duration(age)}, against {duration(slowest)} "
        f"for the slowest of {evidence.serving.calls:,}"
    )
    problem = _where(evidence)
    return problem._replace(message=message + problem.message)


def too_slow(evidence: Evidence) -> Problem:
    ours, theirs = map(verdict.median, (evidence.candidate_times, evidence.serving_times))
    calls = f"{evidence.candidate.calls:,} and {evidence.serving.calls:,} calls"
    message = f"a call takes {duration(ours)}, against {duration(theirs)} (medians of {calls})"
    return _where(evidence._replace(overdue=[]))._replace(message=message)


def too_slow_at_best(evidence: Evidence) -> Problem:
    sides = map(verdict.without_hits, (evidence.candidate_times, evidence.serving_times))
    ours, theirs = (duration(verdict.quantile(side, verdict.BEST)) for side in sides)
    calls = (
        f"{verdict.BEST:.0%} of {evidence.candidate.calls:,} and {evidence.serving.calls:,} calls"
    )
    message = f"a call takes {ours} at best, against {theirs} (the quickest {calls})"
    return _where(evidence._replace(overdue=[]))._replace(message=message)


def _where(evidence: Evidence) -> Problem:
    """Point at the line at which the oldest late call waits, or else at the `def`."""
    if not evidence.overdue:
        assert evidence.comparison.place is not None
        return evidence.comparison.place.problem("rejected", "")
    remark = f"\nstill under way, which the rejection cannot stop: {len(evidence.overdue):,}"
    return place_of(evidence.overdue[0]).problem("rejected", remark)


def duration(seconds: float) -> str:
    for unit, size in (("s", 1), ("ms", 1e-3)):
        if seconds >= size:
            return f"{float(f'{seconds / size:.2g}'):g} {unit}"
    return f"{float(f'{seconds * 1e6:.2g}'):g} µs"
