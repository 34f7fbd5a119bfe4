"""A bounded collection of copied arguments, by workload."""

from __future__ import annotations

from collections.abc import Hashable

from hotplug.base import reports
from hotplug.concurrency import locks
from hotplug.hooks.dispatch import codegen
from hotplug.hooks.model.spec import Spec
from hotplug.tuning import forms
from hotplug.values.copying import Arguments, duplicate, size_of

MAX_WORKLOADS = 64
MAX_LIVE, MAX_GIVEN = 8, 1000
"""The limits on one workload's samples: those from live calls, and those given by hand."""
MAX_BYTES = 512 << 20
_MAX_PROBLEMS = 8
_COPY_TIMEOUT = 10
_ADVICE = "it must return a number, a string or a tuple of them"


class Inputs:
    """Copies of calls' arguments, by workload, for the strategies to race on."""

    def __init__(self, spec: Spec, max_workloads: int = MAX_WORKLOADS) -> None:
        self.samples: dict[Hashable, list[Arguments]] = {}
        """The keys are workloads in their stored form."""
        self.problems: list[str] = []
        """Why some calls' arguments were left out."""
        self.calls = 0
        self._spec, self._classify = spec, codegen.compile_workload(spec)
        self._max_workloads = max_workloads
        self._seen: dict[Hashable, int] = {}
        self._room = MAX_BYTES
        self._copying = locks.native_lock()
        self._closed = False

    def watch(self, *arguments: object) -> None:
        """See one live call. This runs on the caller's thread, and never waits or raises.

        Calls in a row are often alike, so it takes a workload's 1st, 2nd, 4th, 8th and so on.
        """
        self.calls += 1
        if not self._closed and self._copying.acquire(blocking=False):
            try:
                form, number = self._count(arguments)
                if number.bit_count() == 1 and number.bit_length() <= MAX_LIVE:
                    self._keep(form, arguments, is_given=False)
            finally:
                self._copying.release()

    def add(self, *arguments: object) -> None:
        """Take an input that was chosen by hand. If it is left out, a problem says so."""
        self.calls += 1
        form, number = self._count(arguments)
        if number > MAX_GIVEN:
            self._note(
                f"only the first {MAX_GIVEN:,} inputs of workload {forms.show(form)} were checked"
            )
        elif number:
            self._keep(form, arguments, is_given=True)

    def close(self) -> None:
        """Take no more, not even from a pinned call, and wait for a copy that is under way."""
        self._closed = True
        if self._copying.acquire(timeout=_COPY_TIMEOUT):
            self._copying.release()
        else:
            self._note(f"copying one call's arguments took more than {_COPY_TIMEOUT} s")

    def _count(self, arguments: Arguments) -> tuple[Hashable, int]:
        """Return the workload, and how many of its calls have been seen, or 0 to leave it out."""
        try:
            workload = self._classify(*arguments)
            hash(workload)
            form = forms.stored(workload)
        except Exception as error:
            self._note(f"workload= failed ({reports.summary(error)}); {_ADVICE}")
            return None, 0
        if form not in self._seen and len(self._seen) >= self._max_workloads:
            self._note(too_many(self._max_workloads))
        elif form not in self._seen and not forms.is_lasting(form):
            self._note(
                f"workload= returned a {type(workload).__name__} that names an object by its "
                f"address, which cannot be stored; {_ADVICE}"
            )
        else:
            self._seen[form] = self._seen.get(form, 0) + 1
        return form, self._seen.get(form, 0)

    def _keep(self, form: Hashable, arguments: Arguments, is_given: bool) -> None:
        # Half the room is reserved for workloads that have no sample yet.
        room = self._room - (MAX_BYTES // 2 if form in self.samples else 0)
        try:
            if (size := size_of(arguments, room)) <= room:
                copied = duplicate(arguments)
                self._room -= size
                self.samples.setdefault(form, []).append(copied)
            elif is_given or form not in self.samples:
                self._note(
                    f"arguments of workload {forms.show(form)} were left out: all copies together "
                    f"may take {MAX_BYTES >> 20} MiB; tune on fewer or smaller inputs"
                )
        except Exception as error:
            self._note(self._explain(arguments, error))

    def _explain(self, arguments: Arguments, error: Exception) -> str:
        what = "the arguments"
        for param, value in zip(self._spec.params, arguments, strict=True):
            try:
                duplicate((value,))
            except Exception:
                what = f"the argument {param.name!r} (of type {type(value).__name__})"
                break
        return (
            f"{what} cannot be copied ({reports.summary(error)}), and strategies only race on "
            "copies; pass plain data, or give its class a __deepcopy__ method"
        )

    def _note(self, problem: str) -> None:
        if problem not in self.problems and len(self.problems) < _MAX_PROBLEMS:
            self.problems.append(problem)


def too_many(max_workloads: int) -> str:
    return (
        f"only the first {max_workloads} workloads were taken; make workload= coarser, or raise "
        "the limit with --max-workloads"
    )
