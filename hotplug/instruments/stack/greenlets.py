"""Finds the greenlets of every thread, and reads the stacks of those that wait."""

from __future__ import annotations

import gc
import sys
from itertools import compress, repeat
from typing import Any

from hotplug.instruments.stack.snapshot import FrameReader, RawFrame, read_stack_from
from hotplug.instruments.stack.stop_the_world import atomically, call


def all_greenlets() -> list[Any]:
    """Return every greenlet. Nothing lists them, so this goes through all the collector's objects.

    It does so in one step: a tuple that another thread is still filling must not be held.
    """
    base = _greenlet_class()
    if base is None:
        return []
    objects: list[object] = []
    found: list[Any] = []
    are_greenlets = map(type.__subclasscheck__, repeat(base), map(type, objects))
    atomically(
        map(objects.extend, call(gc.get_objects)),
        call(found.extend, compress(objects, are_greenlets)),
        call(objects.clear),
    )
    return found


def waiting_stack(greenlet: object, reader: FrameReader | None = None) -> list[RawFrame]:
    """Return a greenlet's stack. It is empty for one that runs, has not begun or has ended."""
    return read_stack_from(call(vars(_greenlet_class())["gr_frame"].__get__, greenlet), reader)


def name_of(greenlet: object) -> str:
    """Return the name that a greenlet was given, or else its class and address."""
    given = vars(_greenlet_class())["__dict__"].__get__(greenlet).get("name")
    return given if type(given) is str else f"{type(greenlet).__name__} at {id(greenlet):#x}"


def _greenlet_class() -> Any:
    return getattr(sys.modules.get("greenlet"), "greenlet", None)
