"""Where every thread is, read in one step, as data that holds no frame.

Frames change as their threads run on, so Python code that walked them would join the callers of one
moment to the lines of another. And a frame that is held keeps its locals after it has returned: a
file that the program has dropped would stay open, to be closed later on our thread.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Set
from itertools import compress, repeat
from operator import attrgetter, not_
from types import CodeType, FrameType
from typing import Any

from hotplug.concurrency import threads
from hotplug.instruments.stack import spans
from hotplug.instruments.stack.stop_the_world import Step, atomically, call, find_tops

RawFrame = tuple[int, CodeType, dict[str, Any], int, tuple[spans.span, ...]]
"""Of one frame: its `id`, code, globals, instruction and open spans."""
Position = tuple[int, int, int]
"""What stays the same while a thread does not move: its number, top frame and instruction."""

_caller, _instruction = attrgetter("f_back"), attrgetter("f_lasti")
_code, _globals = attrgetter("f_code"), attrgetter("f_globals")


class Snapshot:
    """Of the other threads. It holds their code and globals, so do not keep it."""

    def __init__(self) -> None:
        self.positions: dict[int, Position] = {}
        """Of each thread, by its number."""
        self._links: dict[int, tuple[RawFrame, int]] = {}

    @classmethod
    def now(cls) -> Snapshot:
        snapshot = cls()
        atomically(*snapshot.steps(set()))
        return snapshot

    def steps(self, resting: Set[Position]) -> list[Step]:
        """They fill it. A thread that is still at one of the `resting` positions is not walked."""
        found: dict[int, FrameType] = {}
        idents: list[int] = []
        tops: list[FrameType] = []
        frames: list[FrameType] = []
        positions: list[Position] = []
        links = zip(_read(frames), map(id, map(_caller, frames)), strict=False)
        return [
            find_tops(found),
            call(found.pop, threads.thread_id(), None),
            call(idents.extend, found),
            call(tops.extend, found.values()),
            call(
                positions.extend, zip(idents, map(id, tops), map(_instruction, tops), strict=False)
            ),
            call(self.positions.update, zip(idents, positions, strict=False)),
            call(frames.extend, compress(tops, map(not_, map(resting.__contains__, positions)))),
            add_callers(frames),
            call(self._links.update, zip(map(id, frames), links, strict=False)),
            *(call(held.clear) for held in (found, tops, frames)),
        ]

    def stack(self, ident: int) -> list[RawFrame]:
        """A thread's levels, from the innermost."""
        found, link = [], self._links.get(self.positions[ident][1])
        while link:
            found.append(link[0])
            link = self._links.get(link[1])
        return found


def read_frames(frames: Iterable[FrameType]) -> list[RawFrame]:
    """The same for frames that stand still, such as a suspended coroutine's."""
    return list(_read(list(frames)))


def read_own_stack(top: FrameType | None) -> list[RawFrame]:
    """A frame of this thread, and all its callers."""
    frames = [top] if top else []
    frames.extend(filter(None, map(_caller, frames)))
    return list(_read(frames))


def read_running_stack(top: FrameType | None) -> list[RawFrame]:
    """The same for a frame of a thread that runs on."""
    frames = [top] if top else []
    found: list[RawFrame] = []
    atomically(add_callers(frames), call(found.extend, _read(frames)))
    return found


def add_callers(frames: list[FrameType]) -> Step:
    """A step that adds to a list all the frames under those in it."""
    return call(frames.extend, filter(None, map(_caller, frames)))  # it reads what it adds


def _read(frames: list[FrameType]) -> Iterator[RawFrame]:
    details = (map(reader, frames) for reader in (id, _code, _globals, _instruction))
    return zip(*details, map(spans.OPEN.get, frames, repeat(())), strict=False)
