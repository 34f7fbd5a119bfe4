"""A shadow trial: both sides run, their results are compared, and the serving one is returned.

The candidate runs after the serving code, on the caller's own thread or task. Plugin code may not
be safe on another, and the caller could change the result while it is being compared.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from hotplug.base import reports
from hotplug.hooks.model.spec import Spec
from hotplug.instruments.builtin.trace.values import ValueFormatter
from hotplug.rollout.meters import faults
from hotplug.values import compare
from hotplug.values.copying import Arguments, duplicate, size_of

Call = Callable[..., Any]
_MAX_EXAMPLES = 5
_MAX_COPIED_BYTES = 64 << 20


class Differences:
    """The calls in which the two sides disagreed. The first few are kept, as text."""

    def __init__(self) -> None:
        self.count = 0
        self.examples: list[dict[str, str]] = []
        self.not_copied: str | None = None
        """This says why the candidate was first skipped."""
        self.formatter = ValueFormatter()


class _Outcome:
    """A side's result or error. As a context manager, it catches the error."""

    result: Any = None
    error: BaseException | None = None

    def __enter__(self) -> _Outcome:
        return self

    def __exit__(self, kind: type[BaseException] | None, error: Any, traceback: object) -> bool:
        if is_caught := kind is not None and issubclass(kind, Exception | SystemExit):
            self.error = error
        return is_caught

    def give(self) -> Any:
        try:
            if self.error is not None:
                raise self.error
            return self.result
        finally:
            self.error = None  # This frame is in the error's traceback: avoid a cycle.


def shadowed(serving: Call, candidate: Call, spec: Spec, differences: Differences) -> Call:
    def plain(*arguments: object) -> Any:
        if (copies := _copies(spec, arguments, differences)) is None:
            return serving(*arguments)
        with _Outcome() as expected:
            expected.result = serving(*arguments)
        with _comparing(spec, arguments, expected, differences) as got:
            got.result = candidate(*copies)
        return expected.give()

    async def awaited(*arguments: object) -> Any:
        if (copies := _copies(spec, arguments, differences)) is None:
            return await serving(*arguments)
        with _Outcome() as expected:
            expected.result = await serving(*arguments)
        with _comparing(spec, arguments, expected, differences) as got:
            got.result = await candidate(*copies)
        return expected.give()

    return awaited if spec.is_async else plain


def _copies(spec: Spec, arguments: Arguments, differences: Differences) -> Arguments | None:
    try:
        if size_of(arguments, _MAX_COPIED_BYTES) <= _MAX_COPIED_BYTES:
            return duplicate(arguments)
        why = f"they take over {_MAX_COPIED_BYTES >> 20} MiB"
    except Exception as error:
        why = reports.summary(error)
    differences.not_copied = differences.not_copied or f"{spec.name} cannot be copied ({why})"
    return None


@contextlib.contextmanager
def _comparing(
    spec: Spec, arguments: Arguments, expected: _Outcome, differences: Differences
) -> Iterator[_Outcome]:
    """Surround the candidate's run. If only it raises, that is an error and not a difference."""
    found: list[object] = []
    earlier = faults.get()
    faults.set(found)
    try:
        with _Outcome() as got:
            yield got
    finally:
        if faults.get() is found:  # A coroutine that is collected ends in any context.
            faults.set(earlier)
    if not (found and expected.error is None) and (remark := _disagreement(spec, expected, got)):
        differences.count += 1
        if len(differences.examples) < _MAX_EXAMPLES:
            example = _example(spec, arguments, expected, got, differences.formatter)
            if (example := example | {"remark": remark}) not in differences.examples:
                differences.examples.append(example)
    got.error = None


def _disagreement(spec: Spec, expected: _Outcome, got: _Outcome) -> str | None:
    if expected.error is not None or got.error is not None:
        return None if type(expected.error) is type(got.error) else "the outcomes differ"
    ours, theirs = ([each.result] if spec.firstresult else each.result for each in (expected, got))
    try:
        is_same = len(ours) == len(theirs) and all(map(_agrees(spec), ours, theirs))
    except Exception as error:
        return f"the results cannot be compared ({reports.summary(error)})"
    return None if is_same else "the results differ"


def _agrees(spec: Spec) -> Callable[[Any, Any], object]:
    def agrees(expected: Any, got: Any) -> object:
        if isinstance(expected, Iterator) and isinstance(got, Iterator):
            return True  # A comparison would use up the caller's items.
        return (spec.same or compare.same)(expected, got)

    return agrees


def _example(
    spec: Spec, arguments: Arguments, expected: _Outcome, got: _Outcome, formatter: ValueFormatter
) -> dict[str, str]:
    def show(outcome: _Outcome) -> str:
        if outcome.error is not None:
            return f"raised {formatter.error(outcome.error)}"
        return formatter.show(outcome.result)

    given = (f"{p.name}={formatter.show(it)}" for p, it in zip(spec.params, arguments, strict=True))
    call = f"{spec.name}({', '.join(given)})"
    return {"call": call, "serving": show(expected), "candidate": show(got)}
