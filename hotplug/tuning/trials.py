"""Single runs of a candidate on one workload's inputs: to check its answers, and to time it."""

from __future__ import annotations

import functools
import itertools
import reprlib
from collections.abc import Callable, Sequence
from typing import Any

from hotplug.base import reports
from hotplug.hooks.spec import Spec
from hotplug.tuning import compare
from hotplug.tuning.clock import Stopwatch
from hotplug.tuning.inputs import Arguments, duplicate
from hotplug.tuning.runner import Failed, Runner

Run = Callable[..., Any]
_REFERENCE_LIMIT = 120.0
_LEAST_LIMIT = 5.0
_LIMIT_FACTOR = 10


class Trials:
    """Every method raises `Failed` with the reason for dropping a candidate."""

    def __init__(
        self, spec: Spec, samples: Sequence[Arguments], runner: Runner, timeout: float | None
    ) -> None:
        self._spec, self._samples, self._runner, self._timeout = spec, samples, runner, timeout
        self._limit = timeout or _REFERENCE_LIMIT
        self._expected: list[Any] = []
        self._comparable: list[list[bool]] = []
        """For each sample, the arguments in which a change would show."""
        self._working: list[Arguments] | None = None

    def learn(self, reference: Run) -> float:
        """Take the reference's answers. A sample on which it raises is left out."""
        kept, times, failure = [], [], None
        self._expected, self._comparable, self._working = [], [], None
        for sample in self._samples:
            comparable = self._aside(functools.partial(_unchanged, sample, None))
            try:
                result, seconds = self._answer(reference, sample, comparable)
            except Failed as error:
                if type(error) is not Failed:
                    raise
                failure = str(error)
                continue
            kept.append(sample)
            times.append(seconds)
            self._expected.append(result)
            self._comparable.append(comparable)
        if not kept:
            raise Failed(failure)
        self._samples = kept
        self._limit = self._timeout or _LEAST_LIMIT + _LIMIT_FACTOR * max(times)
        return min(times)

    def check(self, run: Run) -> float:
        """Compare its answer for each sample, which also warms it up. Returns its best time."""
        times = []
        for sample, expected, comparable in zip(
            self._samples, self._expected, self._comparable, strict=True
        ):
            result, seconds = self._answer(run, sample, comparable)
            if why := self._aside(functools.partial(self._difference, expected, result)):
                raise Failed(why)
            times.append(seconds)
        return min(times)

    def time(self, run: Run, calls: int, turn: int) -> float:
        """Seconds for one call. Within a turn, all candidates get the same sample."""
        if self._working is None:
            self._working = self._aside(lambda: [duplicate(each) for each in self._samples])
        working, self._working = self._working, None  # one that fails may have spoilt them
        seconds = self._timed(run, working[turn % len(working)], calls)[1]
        self._working = working
        return seconds / calls

    def _answer(self, run: Run, sample: Arguments, comparable: list[bool]) -> tuple[Any, float]:
        arguments = self._aside(lambda: duplicate(sample))
        result, seconds = self._timed(run, arguments, 1)
        after = self._aside(lambda: _unchanged(sample, arguments))
        for param, was, now in zip(self._spec.params, comparable, after, strict=True):
            if was and not now:
                raise Failed(f"changed its argument {param.name!r}")
        return result, seconds

    def _timed(self, run: Run, arguments: Arguments, calls: int) -> tuple[Any, float]:
        awaited = self._spec.is_async
        job = functools.partial(_await_calls if awaited else _make_calls, run, arguments, calls)
        return self._runner.run(job, self._limit, awaited)

    def _aside(self, job: Callable[[], Any]) -> Any:
        """Copying and comparing run users' code too."""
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


def _make_calls(run: Run, arguments: Arguments, calls: int) -> tuple[Any, float]:
    watch = Stopwatch()
    for _ in itertools.repeat(None, calls):
        result = run(*arguments)
    return result, watch.read()


async def _await_calls(run: Run, arguments: Arguments, calls: int) -> tuple[Any, float]:
    watch = Stopwatch()
    for _ in itertools.repeat(None, calls):
        result = await run(*arguments)
    return result, watch.read()


def _unchanged(sample: Arguments, used: Arguments | None) -> list[bool]:
    """For each argument, whether it equals the sample's. Given none, whether a mere copy does."""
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
