"""Tells which asyncio task waits for which, through `gather`, `wait`, `wait_for` and `TaskGroup`.

A task that waits for other tasks is not counted itself: they are, each beneath its stack. Both
questions are answered from one task alone, so that a sample need not read all of them. The loop
runs on meanwhile, so an attribute may already be gone, and every answer may be "none".
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from types import BuiltinMethodType, FrameType, FunctionType, MethodType
from typing import Any

from hotplug.instruments.stack import variables

_MAX_NESTING = 16
_MAX_CALLBACKS = 8
_PASSING_ON = {"gather.<locals>._done_callback": "outer", "_wait.<locals>._on_completion": "waiter"}
"""The callbacks that pass a task's end on to another future, and their name for that future."""
_WAITING_FOR = {"wait_for": "fut", "_cancel_and_wait": "fut", "_wait": "fs"}
"""The coroutines that wait for futures through one of their own, and their name for those."""


def parent_of(future: Any, levels: int = _MAX_NESTING) -> Any:
    """Return the task that is waiting for this one, or `None`."""
    for callback, _ in (getattr(future, "_callbacks", None) or ())[:_MAX_CALLBACKS]:
        following = _woken_by(callback)
        if following is not None and not _is_task(following):
            following = parent_of(following, levels - 1) if levels else None
        if following is not None:
            return following
    return None


def waits_for_tasks(task: Any, innermost: FrameType) -> bool:
    """Whether a suspended task waits for other tasks. `innermost` is its last frame."""
    module, function = innermost.f_globals.get("__name__"), innermost.f_code.co_name
    if module == "asyncio.taskgroups":
        return True
    awaited = [getattr(task, "_fut_waiter", None)]
    if module == "asyncio.tasks" and function in _WAITING_FOR:
        given = variables.value_of(innermost, _WAITING_FOR[function])
        awaited += list(given) if type(given) is set else [given]
    return any(not each.done() for each in _tasks_among(awaited))


def _tasks_among(futures: list[Any]) -> Iterator[Any]:
    for future in futures:
        if _is_task(future):
            yield future
        elif type(future).__name__ == "_GatheringFuture":
            yield from _tasks_among(future._children)


def _woken_by(callback: Any) -> Any:
    """Return the task or future that one of asyncio's callbacks wakes."""
    kind = type(callback)
    if kind is BuiltinMethodType or kind is MethodType:
        if callback.__qualname__ == "TaskGroup._on_task_done":
            # This is `None` while the group's task is still busy in the body of its block.
            return callback.__self__._on_completed_fut
        return callback.__self__ if callback.__name__.endswith("wakeup") else None
    if kind is functools.partial and getattr(callback.func, "__name__", "") == "_release_waiter":
        return callback.args[0]
    if kind is FunctionType and (name := _PASSING_ON.get(callback.__qualname__)):
        with contextlib.suppress(ValueError):
            return callback.__closure__[callback.__code__.co_freevars.index(name)].cell_contents
    return None


def _is_task(future: object) -> bool:
    return hasattr(type(future), "get_coro")
