"""A bounded collection of copied arguments, by workload."""

from __future__ import annotations

import copy
import gc
import sys
import threading
from collections.abc import Hashable, Iterator
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

from hotplug.base import reports
from hotplug.hooks import codegen
from hotplug.hooks.spec import Spec
from hotplug.tuning import compare, forms

Arguments = tuple[Any, ...]
"""One value for each of a hook point's parameters."""

MOST_WORKLOADS = 64
MOST_SAMPLES = 3
MOST_BYTES = 512 << 20
_MOST_PROBLEMS = 8
_SHARED = (type, ModuleType, FunctionType, BuiltinFunctionType)
_ATOMS = frozenset({int, float, bool, str, bytes, type(None)})


class Inputs:
    def __init__(self, spec: Spec, most_workloads: int = MOST_WORKLOADS) -> None:
        self.samples: dict[Hashable, list[Arguments]] = {}
        """By the stored form of their workload."""
        self.problems: list[str] = []
        """Why some calls' arguments were left out."""
        self.calls = 0
        self._spec, self._classify = spec, codegen.compile_workload(spec)
        self._most_workloads = most_workloads
        self._tries: dict[Hashable, int] = {}
        self._room = MOST_BYTES
        self._copying = threading.Lock()
        self._closed = False

    def watch(self, *arguments: object) -> None:
        """Runs on a caller's thread. It never waits and never raises."""
        self.calls += 1
        if not self._closed and self._copying.acquire(blocking=False):
            try:
                self._take(arguments)
            except Exception as error:
                self._note(f"workload= failed: {reports.summary(error)}")
            finally:
                self._copying.release()

    def close(self) -> None:
        """Take no more, not even from a call that is pinned to an older commit."""
        self._closed = True

    def _take(self, arguments: Arguments) -> None:
        workload = self._classify(*arguments)
        hash(workload)
        form = forms.stored(workload)
        tries = self._tries.get(form, 0)
        if tries >= MOST_SAMPLES:
            return
        if not tries and len(self._tries) >= self._most_workloads:
            self._note(
                f"only the first {self._most_workloads} workloads were taken; make workload= "
                "coarser, or raise the limit with --max-workloads"
            )
        elif not tries and not forms.is_lasting(form):
            self._note(
                f"workload= returned a {type(workload).__name__} that names an object by its "
                "address, which cannot be stored; return numbers, strings or tuples of them"
            )
        else:
            self._tries[form] = tries + 1
            self._keep(form, arguments)

    def _keep(self, form: Hashable, arguments: Arguments) -> None:
        # Further samples of a workload leave half the room to those that have none yet.
        room = self._room - (MOST_BYTES // 2 if form in self.samples else 0)
        if (size := _size(arguments, room)) > room:
            if form not in self.samples:
                self._note(
                    f"the arguments of workload {forms.show(form)} were left out: all copies "
                    f"together may take {MOST_BYTES >> 20} MiB; tune it by itself, or a smaller one"
                )
            return
        try:
            copied = duplicate(arguments)
        except Exception as error:
            self._note(self._explain(arguments, error))
        else:
            self._room -= size
            self.samples.setdefault(form, []).append(copied)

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
        if problem not in self.problems and len(self.problems) < _MOST_PROBLEMS:
            self.problems.append(problem)


def duplicate(arguments: Arguments) -> Arguments:
    """A deep copy. torch refuses to copy a tensor that is inside a graph, so that is cut loose."""
    memo: dict[int, Any] = {}
    if "torch" in sys.modules:
        for value in _objects(arguments):
            if compare.is_tensor(value) and not value.is_leaf:
                memo[id(value)] = value.detach().clone().requires_grad_()
    return copy.deepcopy(arguments, memo)


def _size(arguments: Arguments, limit: int) -> int:
    """Roughly what a copy would take, found without making one. Stops once it is past `limit`."""
    total = 0
    for value in _objects(arguments):
        if compare.is_tensor(value):
            total += value.numel() * value.element_size()
        else:
            total += value.nbytes if compare.is_array(value) else sys.getsizeof(value, 0)
        if total > limit:
            break
    return total


def _objects(root: object) -> Iterator[Any]:
    seen, todo = set(), [root]
    while todo:
        value = todo.pop()
        if type(value) in _ATOMS:
            yield value
        elif id(value) not in seen and not isinstance(value, _SHARED):
            seen.add(id(value))
            yield value
            # One that copies itself may well share what it refers to.
            if not hasattr(type(value), "__deepcopy__"):
                todo += gc.get_referents(value)
