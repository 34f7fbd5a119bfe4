"""The frames of a thread that has crashed and is held, which `stacks` shows in place of its own."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from types import TracebackType

from hotplug.concurrency import threads
from hotplug.instruments.stack.snapshot import FrameReader, RawFrame

tracebacks: dict[int, TracebackType | None] = {}
"""This has the traceback of each such thread, by the thread's id."""


@contextlib.contextmanager
def showing(frames: TracebackType | None) -> Iterator[None]:
    tracebacks[threads.thread_id()] = frames
    try:
        yield
    finally:
        del tracebacks[threads.thread_id()]


def stack_of(thread: int, reader: FrameReader | None = None) -> list[RawFrame]:
    """Return where a thread crashed, innermost frame first, or nothing if it has not."""
    found: list[RawFrame] = []
    link = tracebacks.get(thread)
    while link:
        frame = link.tb_frame
        found.append((id(frame), frame.f_code, frame.f_globals, link.tb_lasti, ()))
        if reader:
            reader([frame])
        link = link.tb_next
    return found[::-1]
