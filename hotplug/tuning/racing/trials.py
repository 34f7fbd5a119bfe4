"""Single runs of a candidate on one workload's inputs: to check its answers, and to time it."""

from __future__ import annotations

import functools
import reprlib
import statistics
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from hotplug.base import reports
from hotplug.hooks.model.spec import Spec
from hotplug.tuning.racing import clock
from hotplug.tuning.racing.runner import Failed, Hung, Runner
from hotplug.values import compare
from hotplug.values.copying import Arguments, duplicate

Run = Callable[..., Any]
MAX_TIMED = 3
"""Answers are checked on every sample, but only the first few are timed."""
_REFERENCE_LIMIT = 120.0
_MIN_LIMIT = 5.0
_LIMIT_FACTOR = 10


class _Case(NamedTuple):
    """One sample, with the reference's answer to it."""

    sample: Arguments
    expected: Any
    comparable: list[bool]
    """For each argument, whether a copy equals it. Only then can a change be detected."""


class Trials:
    """Checks and times candidates on the samples of one workload.

    Every method raises `Failed` with the reason for dropping a candidate.
    A time is for one call: the mean over the timed samples, which need not cost the same.
    """

    def __init__(
        self, spec: Spec, samples: Sequence[Arguments], runner: Runner, timeout: float | None
    ) -> None:
        self._spec, self._samples, self._runner, self._timeout = spec, samples, runner, timeout
        self._limit = timeout or _REFERENCE_LIMIT
        self._cases: list[_Case] = []
        self._working: list[Arguments] | None = None
        self._has_busy_threads = False

    @property
    def timed(self) -> int:
        return min(len(self._cases), MAX_TIMED)

    def learn(self, reference: Run) -> float:
        """Take the reference's answers. A sample on which it raises is left out."""
        times, failure = [], None
        for sample in self._samples:
            comparable = self._untimed(functools.partial(_unchanged, sample, None))
            try:
                result, seconds = self._answer(reference, sample, comparable)
            except Hung:
                raise
            except Failed as error:
                failure = str(error)
            else:
                times.append(seconds)
                self._cases.append(_Case(sample, result, comparable))
        if not times:
            raise Failed(failure)
        self._limit = self._timeout or _MIN_LIMIT + _LIMIT_FACTOR * max(times)
        return statistics.fmean(times[:MAX_TIMED])

    def check(self, run: Run, most: int | None = None) -> float:
        """Compare its answer for each sample, which also warms it up."""
        times = []
        for sample, expected, comparable in self._cases[:most]:
            result, seconds = self._answer(run, sample, comparable)
            if why := self._untimed(functools.partial(self._difference, expected, result)):
                raise Failed(why)
            times.append(seconds)
        return statistics.fmean(times[:MAX_TIMED])

    def begin_round(self) -> None:
        self._has_busy_threads = self._has_busy_threads or clock.has_busy_threads()

    def time(self, run: Run, passes: int) -> float:
        samples = [case.sample for case in self._cases[:MAX_TIMED]]
        working = self._working or self._untimed(lambda: list(map(duplicate, samples)))
        self._working = None  # If the candidate fails, it may have spoilt these copies.
        seconds = self._timed(run, working, passes)[1]
        self._working = working
        return seconds / passes / len(working)

    def _answer(self, run: Run, sample: Arguments, comparable: list[bool]) -> tuple[Any, float]:
        arguments = self._untimed(lambda: duplicate(sample))
        result, seconds = self._timed(run, [arguments], 1)
        after = self._untimed(lambda: _unchanged(sample, arguments))
        for param, was, now in zip(self._spec.params, comparable, after, strict=True):
            if was and not now:
                raise Failed(f"changed its argument {param.name!r}")
        return result, seconds

    def _timed(self, run: Run, samples: list[Arguments], passes: int) -> tuple[Any, float]:
        awaited = self._spec.is_async
        calls = _await_calls if awaited else _make_calls
        job = functools.partial(calls, run, samples * passes, self._has_busy_threads)
        return self._runner.run(job, self._limit * len(samples), awaited)

    def _untimed(self, job: Callable[[], Any]) -> Any:
        """Copy or compare on the runner's thread too, since that also runs users' code."""
        return self._runner.run(job, max(self._limit, _REFERENCE_LIMIT), awaited=False)

    def _difference(self, expected: object, result: object) -> str | None:
        if result is None and expected is not None:
            return "returned None"
        try:
            if (self._spec.same or compare.same)(expected, result):
                return None
        except Exception as error:
            advice = "mend same=" if self._spec.same else "give the hook point same="
            return f"gave a result that cannot be compared ({reports.summary(error)}); {advice}"
        return f"answered differently: {_brief(result)}, not {_brief(expected)}"


def _make_calls(run: Run, calls: list[Arguments], has_busy_threads: bool) -> tuple[Any, float]:
    watch = clock.Stopwatch(has_busy_threads)
    for arguments in calls:
        result = run(*arguments)
    return result, watch.read()


async def _await_calls(
    run: Run, calls: list[Arguments], has_busy_threads: bool
) -> tuple[Any, float]:
    watch = clock.Stopwatch(has_busy_threads)
    for arguments in calls:
        result = await run(*arguments)
    return result, watch.read()


def _unchanged(sample: Arguments, used: Arguments | None) -> list[bool]:
    """For each argument, whether `used` equals the sample. Without `used`, compare a copy."""
    found = []
    for before, after in zip(sample, duplicate(sample) if used is None else used, strict=True):
        try:
            found.append(compare.same(before, after, exact=True))
        except Exception:
            found.append(False)
    return found


def _brief(value: object) -> str:
    shown = reprlib.Repr()
    shown.maxlist = shown.maxtuple = shown.maxdict = 3
    shown.maxlevel, shown.maxother = 2, 60
    return " ".join(shown.repr(value).split())[:120]
