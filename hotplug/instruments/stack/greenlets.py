"""Finds the greenlets of every thread, and reads the stacks of those that wait."""

from __future__ import annotations

import functools
import gc
import sys
from collections.abc import Iterator
from itertools import compress, islice, repeat
from types import FrameType
from typing import Any

from hotplug.base import log
from hotplug.concurrency import threads
from hotplug.concurrency.gevent_compat import make_greenlets_safe_to_hold
from hotplug.instruments.stack.snapshot import (
    FrameReader,
    RawFrame,
    add_callers,
    add_links,
    follow_links,
    read_stack_from,
)
from hotplug.instruments.stack.stop_the_world import Step, atomically, call


def all_greenlets() -> list[Any]:
    found: list[Any] = []
    atomically(*_search(found))
    return found


def waiting_stacks(
    most: int, reader: FrameReader | None = None
) -> tuple[Iterator[tuple[Any, list[RawFrame]]], int]:
    """Return the first waiting greenlets with their stacks, and how many are waiting in all.

    The stacks are read in the same step as the search, or a short wait would be over by then.
    """
    found: list[Any] = []
    waiting: list[Any] = []
    tops: list[FrameType] = []
    frames: list[FrameType] = []
    links: dict[int, tuple[RawFrame, int]] = {}
    if search := _search(found):
        top_of = _attribute("gr_frame")
        atomically(
            *search,
            call(waiting.extend, compress(found, map(top_of, found))),
            call(tops.extend, map(top_of, islice(waiting, most))),
            call(frames.extend, tops),
            add_callers(frames),
            add_links(links, frames),
        )
    keys, held = list(map(id, tops)), {id(frame): frame for frame in frames if reader}

    def stacks() -> Iterator[tuple[Any, list[RawFrame]]]:
        for greenlet, key in zip(waiting, keys, strict=False):
            stack = follow_links(links, key)
            if reader:
                reader([held.pop(frame[0]) for frame in stack])
            yield greenlet, stack

    return stacks(), len(waiting)


def waiting_stack(greenlet: object) -> list[RawFrame]:
    """Return a greenlet's stack. It is empty for one that runs, has not begun or has ended."""
    return read_stack_from(call(_attribute("gr_frame"), greenlet))


def is_inactive(greenlet: object) -> bool:
    """Whether a greenlet has ended, or has not begun."""
    return not _greenlet_class().__bool__(greenlet)


def _search(found: list[Any]) -> list[Step]:
    """Return the steps that add every greenlet to a list. Only the collector knows them all.

    They must run atomically: a tuple that another thread is still filling must not be held.
    """
    if (base := _greenlet_class()) is None:
        return []
    if not threads.has_gil():
        _warn_of_no_search()
        return []
    make_greenlets_safe_to_hold()
    objects: list[object] = []
    are_greenlets = map(type.__subclasscheck__, repeat(base), map(type, objects))
    return [
        map(objects.extend, call(gc.get_objects)),
        call(found.extend, compress(objects, are_greenlets)),
        call(objects.clear),
    ]


@functools.cache
def _warn_of_no_search() -> None:
    log.warning(
        "without the GIL, waiting greenlets cannot be found safely, and are left out; "
        "to see them, start the program with PYTHON_GIL=1"
    )


def _attribute(name: str) -> Any:
    """Return the reader of a greenlet's attribute, which passes by any code of a subclass."""
    return vars(_greenlet_class())[name].__get__


def name_of(greenlet: object) -> str:
    """Return the name that a greenlet was given, or else its class and address."""
    given = _attribute("__dict__")(greenlet).get("name")
    return given if type(given) is str else f"{type(greenlet).__name__} at {id(greenlet):#x}"


def _greenlet_class() -> Any:
    return getattr(sys.modules.get("greenlet"), "greenlet", None)
