"""Where every thread is, read in one step, as data that holds no frame.

Frames change as their threads run on, so Python code that walked them would join the callers of one
moment to the lines of another. And a frame that is held keeps its locals after it has returned: a
file that the program has dropped would stay open, to be closed later on our thread.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence, Set
from itertools import compress, islice, repeat
from operator import attrgetter, not_
from types import CodeType, FrameType
from typing import Any

from hotplug.concurrency import threads
from hotplug.instruments.stack import spans
from hotplug.instruments.stack.stop_the_world import Step, atomically, call, find_tops

RawFrame = tuple[int, CodeType, dict[str, Any], int, tuple[spans.span, ...]]
"""What is read from one frame: its `id`, code, globals, instruction and open spans."""
Position = tuple[int, int, int]
"""What stays the same while a thread does not move: its id, top frame and instruction."""
FrameReader = Callable[[list[FrameType]], None]
"""Is given the frames themselves just after they were read, and must not keep them."""

MAX_STACKS_AT_ONCE = 64
"""How many stacks one snapshot reads. No other thread runs meanwhile, so this bounds the pause."""

_caller, _instruction = attrgetter("f_back"), attrgetter("f_lasti")
_code, _globals = attrgetter("f_code"), attrgetter("f_globals")


class Snapshot:
    """The positions of all other threads at one moment, and the stacks of some of them.

    It holds their code and globals, so do not keep it.
    """

    def __init__(self) -> None:
        self.positions: dict[int, Position] = {}
        """Each thread's position, by its id."""
        self._links: dict[int, tuple[RawFrame, int]] = {}

    @classmethod
    def now(cls, wanted: Sequence[int] = (), reader: FrameReader | None = None) -> Snapshot:
        """Take a snapshot with the stacks of the `wanted` threads."""
        snapshot = cls()
        held: list[FrameType] = []
        atomically(*snapshot.steps(wanted, set(), 0, held if reader else None))
        if reader:
            reader(held)
        return snapshot

    def steps(
        self,
        wanted: Sequence[int],
        unmoved: Set[Position],
        max_moved: int,
        held: list[FrameType] | None = None,
    ) -> list[Step]:
        """Return the steps that fill this snapshot.

        They read the stacks of the `wanted` threads, and of up to `max_moved` others that are at
        none of the `unmoved` positions. The frames of those stacks are added to `held`.
        """
        found: dict[int, FrameType] = {}
        idents: list[int] = []
        tops: list[FrameType] = []
        frames: list[FrameType] = []
        positions = zip(idents, map(id, tops), map(_instruction, tops), strict=False)
        have_moved = map(not_, map(unmoved.__contains__, map(self.positions.get, idents)))
        moved = map(found.pop, compress(idents, have_moved), repeat(None))
        return [
            find_tops(found),
            call(found.pop, threads.thread_id(), None),
            call(idents.extend, found),
            call(tops.extend, found.values()),
            call(self.positions.update, zip(idents, positions, strict=False)),
            call(frames.extend, filter(None, map(found.pop, wanted, repeat(None)))),
            call(frames.extend, islice(filter(None, moved), max_moved)),
            add_callers(frames),
            add_links(self._links, frames),
            () if held is None else call(held.extend, frames),
            *(call(each.clear) for each in (found, tops, frames)),
        ]

    def stack(self, ident: int) -> list[RawFrame]:
        """Return a thread's frames, innermost first, or none if its stack was not read."""
        return follow_links(self._links, self.positions[ident][1])


def read_stacks(
    idents: Sequence[int], reader: FrameReader | None = None
) -> Iterator[tuple[int, list[RawFrame]]]:
    """Yield the stack of each of these threads that still runs. They are read a few at a time."""
    for start in range(0, len(idents), MAX_STACKS_AT_ONCE):
        snapshot = Snapshot.now(batch := idents[start : start + MAX_STACKS_AT_ONCE], reader)
        yield from ((each, snapshot.stack(each)) for each in batch if each in snapshot.positions)


def read_frames(frames: Iterable[FrameType]) -> list[RawFrame]:
    """Read frames that stand still, such as those of a suspended coroutine."""
    return list(_read(list(frames)))


def read_own_stack(top: FrameType | None) -> list[RawFrame]:
    """Read a frame of the calling thread, and all its callers."""
    frames = [top] if top else []
    frames.extend(filter(None, map(_caller, frames)))
    return list(_read(frames))


def read_running_stack(top: FrameType | None) -> list[RawFrame]:
    """Read a frame and all its callers, in a thread that goes on running."""
    return read_stack_from([top])


def read_stack_from(top: Iterable[FrameType | None]) -> list[RawFrame]:
    """Read the frame that `top` gives, and all its callers, in the same step as `top` itself."""
    frames: list[FrameType] = []
    found: list[RawFrame] = []
    read = call(found.extend, _read(frames))
    atomically(call(frames.extend, filter(None, top)), add_callers(frames), read)
    return found


def add_links(links: dict[int, tuple[RawFrame, int]], frames: list[FrameType]) -> Step:
    """Return a step that notes, by each frame's id, what is read from it and its caller's id."""
    pairs = zip(_read(frames), map(id, map(_caller, frames)), strict=False)
    return call(links.update, zip(map(id, frames), pairs, strict=False))


def follow_links(links: dict[int, tuple[RawFrame, int]], top: int) -> list[RawFrame]:
    found, link = [], links.get(top)
    while link:
        found.append(link[0])
        link = links.get(link[1])
    return found


def add_callers(frames: list[FrameType]) -> Step:
    """Return a step that adds to a list all the callers of the frames in it.

    `extend` also reads the frames that it has added, and so goes on to the bottom of each stack.
    """
    return call(frames.extend, filter(None, map(_caller, frames)))


def _read(frames: list[FrameType]) -> Iterator[RawFrame]:
    details = (map(reader, frames) for reader in (id, _code, _globals, _instruction))
    return zip(*details, map(spans.OPEN.get, frames, repeat(())), strict=False)
