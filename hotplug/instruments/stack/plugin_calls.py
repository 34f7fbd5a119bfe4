"""Finds the calls of implementations on the stacks, where no meter has seen them begin.

Calls pay nothing for this. A search reads every thread, task and greenlet, so it is made only
once, and each call that it finds is then followed on its own stack.
"""

from __future__ import annotations

import functools
import sys
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator
from types import CodeType, FunctionType, MethodType
from typing import Any, NamedTuple

from hotplug.base.origin import origin_of
from hotplug.base.reports import Place
from hotplug.concurrency import threads
from hotplug.hooks.model.provider import Impl
from hotplug.instruments.cpu_budget import CpuBudget
from hotplug.instruments.stack import greenlets, tasks
from hotplug.instruments.stack.snapshot import (
    RawFrame,
    Snapshot,
    read_frames,
    read_own_stack,
    read_running_stack,
    read_stacks,
)
from hotplug.instruments.stack.symbolize import line_at
from hotplug.metrics.under_way import Call

Stack = list[RawFrame]
"""The innermost frame comes first."""
_Source = Callable[[], Stack] | int
"""This reads the stack of a task or greenlet, or is the id of a thread."""
_FunctionKey = tuple[int, int, int]
"""The ids of a function's code and globals, and its generation's number: ids are used again."""
_MAX_DECORATORS = 32
_TASKS_AT_ONCE = 256


class FoundCall(NamedTuple):
    """A call that was under way during a search. It keeps no frame or generation alive."""

    plugin: str
    generation: int
    hook: str
    source: _Source
    path: tuple[_FunctionKey, ...]
    """These are the frames from the bottom of the stack up to the implementation's."""


def find(impls: Iterable[Impl]) -> list[FoundCall]:
    """Search for calls of these implementations. A plugin counts once on each stack."""
    by_function = {key: impl for impl in impls for key in _functions(impl.function)}
    if not by_function:
        return []
    found = []
    for stack, source in _all_stacks():
        path = _path(stack)
        inside: dict[object, tuple[int, Impl]] = {}
        for depth, key in enumerate(path, 1):
            if impl := by_function.get(key):
                # Implementations may share a decorator, so the innermost frame names the hook.
                inside[impl.provider] = (inside.get(impl.provider, (depth,))[0], impl)
        for depth, impl in inside.values():
            owner = impl.provider
            found.append(FoundCall(owner.label, owner.number, impl.hook, source, path[:depth]))
    return found


def still_running(calls: Collection[FoundCall]) -> dict[FoundCall, Place]:
    """Return the calls that have not ended, each with the line that it is at now."""
    on_threads = _thread_stacks(call.source for call in calls if isinstance(call.source, int))
    found = {}
    for call in calls:
        stack = on_threads[call.source] if isinstance(call.source, int) else call.source()
        if _path(stack)[: len(call.path)] == call.path and (place := _place(stack, call.plugin)):
            found[call] = place
    return found


def places_of(calls: Collection[Call]) -> list[Place]:
    """Return the line that each metered call is at now."""
    on_threads = _thread_stacks(call.thread for call in calls)
    return [
        _place(_runner_stack(call.runner) or on_threads[call.thread], call.impl.provider.label)
        or call.impl.place
        for call in calls
    ]


def place_of(call: Call) -> Place:
    return places_of([call])[0]


def _runner_stack(runner: Any) -> Stack:
    """Return the stack of a greenlet or coroutine that is suspended."""
    if hasattr(runner, "gr_frame"):
        return read_running_stack(top) if (top := runner.gr_frame) else []
    return [] if getattr(runner, "cr_running", True) else _coroutine_stack(runner)


def _functions(function: Any) -> Iterator[_FunctionKey]:
    """Yield the plugin's own functions of which a call of `function` may have a frame."""
    for _ in range(_MAX_DECORATORS):
        if type(function) is FunctionType and origin_of(function.__globals__):
            yield _key(function.__code__, function.__globals__)
        if isinstance(function, MethodType):
            function = function.__func__
        elif hasattr(function, "__wrapped__"):
            function = function.__wrapped__
        elif isinstance(function, functools.partial):
            function = function.func
        elif type(function := type(function).__call__) is not FunctionType:
            return


def _path(stack: Stack) -> tuple[_FunctionKey, ...]:
    return tuple(_key(frame[1], frame[2]) for frame in reversed(stack))


def _key(code: CodeType, names: dict[str, Any]) -> _FunctionKey:
    origin = origin_of(names)
    return id(code), id(names), origin.number if origin else 0


def _place(stack: Stack, plugin: str) -> Place | None:
    """Return a plugin's innermost line on a stack, or else that of any plugin or helper."""
    ours = [(origin, frame) for frame in stack if (origin := origin_of(frame[2]))]
    for origin, frame in sorted(ours, key=lambda each: each[0].label != plugin):
        code: CodeType = frame[1]
        return Place(code.co_filename, line_at(code, frame[3]), code.co_name, origin)
    return None


def _all_stacks() -> Iterator[tuple[Stack, _Source]]:
    """Yield each stack, with the way to read it again. A running task is on its thread's."""
    budget, running = CpuBudget(), set[int]()
    listed = tasks.unfinished_tasks()
    for start in range(0, len(listed), _TASKS_AT_ONCE):
        batch = listed[start : start + _TASKS_AT_ONCE]
        for task, (_, state, stack) in zip(batch, tasks.task_stacks(batch), strict=True):
            if state == "running":
                running.update(frame[0] for frame in stack)
            yield stack, functools.partial(_task_stack, weakref.ref(task))
        budget.pause()
    for ident, stack in read_stacks(list(Snapshot.now().positions)):
        below_tasks = [frame for frame in stack if frame[0] not in running]
        yield below_tasks, ident
        budget.pause()
    for greenlet in greenlets.all_greenlets() if "gevent" in sys.modules else ():
        reader = functools.partial(_greenlet_stack, weakref.ref(greenlet))
        yield reader(), reader


def _thread_stacks(idents: Iterable[int]) -> dict[int, Stack]:
    """Read these together, because each snapshot takes time in proportion to all the threads."""
    stacks: dict[int, Stack] = {ident: [] for ident in idents}
    stacks.update(read_stacks(list(stacks)))
    if (own := threads.thread_id()) in stacks:
        stacks[own] = read_own_stack(sys._getframe())
    return stacks


def _task_stack(reference: weakref.ref[Any]) -> Stack:
    task = reference()
    return [] if task is None or task.done() else tasks.task_stacks([task])[0][2]


def _coroutine_stack(coroutine: object) -> Stack:
    return read_frames(reversed(tasks.awaited_frames([coroutine])[0]))


def _greenlet_stack(reference: weakref.ref[Any]) -> Stack:
    return read_running_stack(getattr(reference(), "gr_frame", None))
