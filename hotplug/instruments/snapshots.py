"""Where every thread is, read in one step.

A thread can lose the GIL between any two bytecodes, and frames change as their threads run on.
Python code that walked them would join the callers of one moment to the lines of another. So the
steps are iterators written in C, and one call exhausts them.
"""

from __future__ import annotations

import gc
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, compress, starmap
from operator import attrgetter
from types import FrameType
from typing import Any

from hotplug.base import threads
from hotplug.instruments import spans

_caller, _instruction = attrgetter("f_back"), attrgetter("f_lasti")


def at_once(*steps: Iterable[object]) -> None:
    """Exhaust iterators that run no bytecode, with no other thread running in between.

    The collector is off meanwhile. A finalizer would be bytecode, and before Python 3.11.8 one that
    runs inside `sys._current_frames` can deadlock the process.
    """
    was_on: list[bool] = []
    pause = map(was_on.append, _call(gc.isenabled)), _call(gc.disable)
    resume = starmap(gc.enable, compress([()], was_on))
    try:
        deque(chain(*pause, *steps, resume), maxlen=0)
    finally:
        deque(resume, maxlen=0)


def _call(function: Callable[..., Any], *arguments: object) -> Iterator[Any]:
    return starmap(function, [arguments])


class Snapshot:
    """Of the other threads. It holds their frames, so keep it no longer than one sample."""

    def __init__(self) -> None:
        self.tops: dict[int, FrameType] = {}
        self.spans: dict[FrameType, tuple[spans.span, ...]] = {}
        self._links: dict[FrameType, tuple[FrameType | None, int]] = {}
        frames: list[FrameType] = []
        links = zip(map(_caller, frames), map(_instruction, frames), strict=False)
        at_once(
            map(self.tops.update, _call(sys._current_frames)),
            _call(self.tops.pop, threads.native_ident(), None),
            _call(frames.extend, self.tops.values()),
            _call(frames.extend, filter(None, map(_caller, frames))),  # it reads what it adds
            _call(self._links.update, zip(frames, links, strict=False)),
            _call(self.spans.update, spans.OPEN),
        )

    def position(self, ident: int) -> tuple[int, int]:
        """What stays the same while a thread does not move."""
        return id(self.tops[ident]), self._links[self.tops[ident]][1]

    def walk(self, ident: int) -> Iterator[tuple[FrameType, int]]:
        """A thread's frames from the innermost, each with its instruction at that moment."""
        frame: FrameType | None = self.tops[ident]
        while frame is not None:
            caller, instruction = self._links[frame]
            yield frame, instruction
            frame = caller


def walk_own(frame: FrameType | None) -> Iterator[tuple[FrameType, int]]:
    """The same for frames that stand still, such as this thread's."""
    while frame is not None:
        yield frame, frame.f_lasti
        frame = frame.f_back
