"""Decides where to isolate the `RecursionError` of plugins that call each other without end.

Suppose that two plugins each call their own hook point. If every level of the recursion isolated
the error and went on to the next plugin, one call would take 2**300 steps. So when some hook point
is on the stack or in the traceback twice, the error passes up to the outermost call that will
isolate it. A plugin that recurses without any hook point is isolated where it is.

All of this is read from the frames once an error has been raised, so calls pay nothing for it.
"""

from __future__ import annotations

import itertools
import sys
from collections.abc import Iterator
from types import FrameType
from typing import NamedTuple

from hotplug.base import exceptions

DESCRIBER = "_hotplug_describe_frame"
"""Code that runs plugins has a global of this name: a function from a frame to its `ActiveCall`."""


class ActiveCall(NamedTuple):
    """A frame that is running plugins, for a hook point or for an `around` wrapper."""

    identity: int
    """It is the same in every call of one hook point or wrapper."""
    isolates: bool
    """Whether the frame would isolate an error from the code that it is now running."""


def passes_up(error: BaseException) -> bool:
    """Whether the innermost call on the stack must leave `error` to one further out."""
    if not is_overflow(error):
        return False
    further_out = itertools.islice(_calls(_stack()), 1, None)
    if not any(call.isolates for _, call in further_out):
        return False
    frames = itertools.chain(_stack(), (frame for frame, _ in exceptions.frames_of(error)))
    first: dict[int, FrameType] = {}
    return any(first.setdefault(call.identity, f) is not f for f, call in _calls(frames))


def is_overflow(error: BaseException) -> bool:
    """Whether it is a `RecursionError`, or something that a plugin raised in place of one."""
    pending, seen = [error], set()
    while pending:
        error = pending.pop()
        if exceptions.is_a(error, RecursionError):
            return True
        if id(error) not in seen:
            seen.add(id(error))
            related = (exceptions.cause_of(error), exceptions.context_of(error))
            pending += [each for each in related if each is not None]
            pending += exceptions.members_of(error)
    return False


def _stack() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe()
    while frame := frame and frame.f_back:
        yield frame


def _calls(frames: Iterator[FrameType]) -> Iterator[tuple[FrameType, ActiveCall]]:
    for frame in frames:
        describe = frame.f_globals.get(DESCRIBER)
        if describe and (call := describe(frame)):
            yield frame, call
