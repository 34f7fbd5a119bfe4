"""Notices calls that go on with a function's old code, which a change of code does not reach."""

from __future__ import annotations

import gc
import itertools
import operator
import sys
import weakref
from collections.abc import Iterable, Iterator
from types import AsyncGeneratorType, CodeType, CoroutineType, FrameType, GeneratorType
from typing import Any

from hotplug.base import log
from hotplug.patching.layers import KINDS, is_trampoline

LONG_CALL = 0.2
"""A call that has not ended this many seconds after a change is worth a warning."""
_SUSPENDABLE = {GeneratorType: "gi_", CoroutineType: "cr_", AsyncGeneratorType: "ag_"}
"""For each kind of object that holds a suspended call, what its attributes begin with."""


class RunningCalls:
    """The calls of some code objects that are under way when this is made.

    It holds no frame, which would keep that call's variables alive once it has returned.
    """

    def __init__(self, codes: Iterable[CodeType]) -> None:
        wanted = {id(code): code for code in codes}
        self._frames = {id(f): f.f_code for f in frames() if id(f.f_code) in wanted}
        may_suspend = [code for code in wanted.values() if code.co_flags & KINDS]
        found = referrers(*may_suspend) if may_suspend else []
        self._suspended = [weakref.ref(each) for each in found if type(each) in _SUSPENDABLE]

    def remaining(self) -> list[CodeType]:
        """Return the code of those that have not ended yet."""
        same = (f for f in frames() if self._frames.get(id(f)) is f.f_code) if self._frames else ()
        self._frames = {id(frame): frame.f_code for frame in same if not self._is_later(frame)}
        suspended = (_frame_of(reference()) for reference in self._suspended)
        still = [*self._frames.values(), *(frame.f_code for frame in suspended if frame)]
        return list({id(code): code for code in still}.values())

    def _is_later(self, frame: FrameType) -> bool:
        """Whether this is another call, which has got the address of one that has ended."""
        return False


class BypassingCalls(RunningCalls):
    """The calls that began before their function got its first layer, and so pass it by."""

    def _is_later(self, frame: FrameType) -> bool:
        name, outer = f"{frame.f_code.co_qualname}>", frame.f_back
        while outer and not (
            is_trampoline(outer.f_code) and outer.f_code.co_qualname.endswith(name)
        ):
            outer = outer.f_back
        return outer is not None


def still_running(code: CodeType, consequence: str) -> str:
    """Return the note for a call that goes on."""
    return (
        f"{code.co_qualname}() in {log.short_path(code.co_filename)} is still running, and that "
        f"call {consequence}; if it is a long loop, move the loop's body into a function of its "
        "own and work on that one, or restart the program"
    )


def frames() -> Iterator[FrameType]:
    """Yield the frames of all threads."""
    for innermost in list(sys._current_frames().values()):
        frame: FrameType | None = innermost
        while frame:
            yield frame
            frame = frame.f_back


def referrers(*targets: object) -> list[Any]:
    """Return what refers to any of the targets, except tuples.

    Another thread may be filling a tuple, and would fail if we held it. So the tuples are dropped
    within one call of C code, during which no other thread runs.
    """
    found = itertools.chain.from_iterable(itertools.starmap(gc.get_referrers, [targets]))
    objects, twins = itertools.tee(found)
    is_wanted = map(operator.is_not, map(type, twins), itertools.repeat(tuple))
    return list(itertools.compress(objects, is_wanted))


def _frame_of(call: Any) -> FrameType | None:
    return None if call is None else getattr(call, f"{_SUSPENDABLE[type(call)]}frame")
