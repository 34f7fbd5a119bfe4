"""Runs a few steps while no other thread runs Python, and reaches those threads' states.

A thread can lose the GIL between any two bytecodes. So the steps are iterators written in C, and
one call exhausts them. Where there is no GIL, that call stops the world, as the collector does.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, compress, repeat, starmap, takewhile
from operator import attrgetter
from types import FrameType
from typing import Any

from hotplug.base.errors import HotplugError
from hotplug.concurrency import threads

Step = Iterable[object]
_STATE_WORDS = 32
"""How much of a `PyThreadState` is searched for a field. It is longer than that."""


def call(function: Callable[..., Any], *arguments: object) -> Iterator[Any]:
    """Return a step that makes one call."""
    return starmap(function, [arguments])


def atomically(*steps: Step) -> None:
    """Exhaust iterators that run no bytecode, with no other thread running in between.

    Without a GIL, a step that stops the world itself, as `gc.get_objects` does, would deadlock.
    """
    in_turn([((), steps)], repeat(True))


def in_turn(moments: Iterable[tuple[Step, Iterable[Step]]], go_on: Iterable[object]) -> None:
    """Run each moment's wait, and then its steps atomically, if the next of `go_on` is true.

    The wait may block, and the steps follow on the GIL that its end has won. The collector is off
    for the steps. A finalizer would be bytecode, and before Python 3.11.8 one that runs inside
    `sys._current_frames` can deadlock the process.
    """
    wholes, endings = [], []
    for wait, steps in moments:
        was_on: list[bool] = []
        before: list[Step] = [map(was_on.append, call(gc.isenabled)), call(gc.disable)]
        after: list[Step] = [starmap(gc.enable, compress([()], was_on))]
        if not threads.has_gil():
            stop, start = (api(f"_PyEval_{verb}TheWorld", None, "p") for verb in ("Stop", "Start"))
            before.insert(0, call(stop, _interpreter()))
            after.append(map(start, [_interpreter()]))
        endings.append((was_on, ending := chain(*after)))
        wholes.append(chain(wait, *before, *steps, ending))
    try:
        deque(chain.from_iterable(compress(wholes, go_on)), maxlen=0)
    finally:
        for was_on, ending in endings:
            if was_on:  # This moment's steps have begun, so they must be ended.
                deque(ending, maxlen=0)


def list_states(states: list[int]) -> Step:
    """Return a step that puts the address of every thread's state into an empty list."""
    first = api("PyInterpreterState_ThreadHead", "p", "p")
    following = api("PyThreadState_Next", "p", "p")
    return chain(
        map(states.append, call(first, _interpreter())),
        # This step reads what it adds, and so follows the linked list to its end.
        map(states.append, takewhile(bool, map(following, states))),
    )


def find_tops(tops: dict[int, FrameType]) -> Step:
    """Return a step that fills `tops` as from `sys._current_frames`.

    Without a GIL, that function cannot be called while the world is stopped.
    """
    if threads.has_gil():
        return map(tops.update, call(sys._current_frames))
    import ctypes

    states: list[int] = []
    pointers: list[int] = []
    idents = _field(compress(states, pointers), threads.thread_id())
    frames = map(api("Py_NewRef", ctypes.py_object, "p"), filter(None, pointers))
    return chain(
        list_states(states),
        call(pointers.extend, map(api("PyThreadState_GetFrame", "p", "p"), states)),
        call(tops.update, zip(idents, frames, strict=False)),
        map(api("Py_DecRef", None, "p"), filter(None, pointers)),
    )


def native_ids() -> dict[int, int]:
    """Return the system's id for each thread, also for those that `threading` does not list."""
    states: list[int] = []
    found: dict[int, int] = {}
    with contextlib.suppress(ImportError, ValueError, HotplugError):
        idents = _field(states, threads.thread_id())
        numbers = _field(states, threading.get_native_id())
        atomically(list_states(states), call(found.update, zip(idents, numbers, strict=False)))
    return found


def own_state() -> int:
    state: int = api("PyThreadState_Get", "p")()
    return state


def own_words() -> list[int | None]:
    """Return this thread's state as pointers, among which a field can be found by its value."""
    import ctypes

    return list((ctypes.c_void_p * _STATE_WORDS).from_address(own_state()))


@functools.cache
def api(name: str, *types: Any) -> Any:
    """Return a function of Python's C interface.

    `types` are those of its result and then of its arguments. "p" stands for a pointer.
    """
    import ctypes

    kind = ctypes.PYFUNCTYPE(*(ctypes.c_void_p if each == "p" else each for each in types))
    try:
        return kind((name, ctypes.pythonapi))
    except AttributeError:
        raise HotplugError(
            f"this build of Python has no {name}, so other threads cannot be read safely; "
            "use Python 3.14 or later"
        ) from None


def _field(states: Iterable[int], own_value: int) -> Iterator[int]:
    """Yield one field of each state: the field that has `own_value` in this thread's state."""
    import ctypes

    offset = own_words().index(own_value) * ctypes.sizeof(ctypes.c_void_p)
    return map(attrgetter("value"), map(ctypes.c_ulong.from_address, map(offset.__add__, states)))


def _interpreter() -> int:
    interpreter: int = api("PyInterpreterState_Get", "p")()
    return interpreter
