"""Finds asyncio's tasks from any thread, and reads their stacks."""

from __future__ import annotations

import gc
import sys
import weakref
from collections.abc import Callable, Iterable
from itertools import compress, repeat
from operator import attrgetter, is_
from types import (
    AsyncGeneratorType,
    CoroutineType,
    FrameType,
    GeneratorType,
    GetSetDescriptorType,
    MemberDescriptorType,
)
from typing import Any

from hotplug.instruments.stack.snapshot import (
    FrameReader,
    RawFrame,
    Snapshot,
    add_callers,
    read_frames,
    read_stacks,
)
from hotplug.instruments.stack.stop_the_world import Step, atomically, call, find_tops
from hotplug.instruments.stack.symbolize import MAX_DEPTH

_LINKS = (("cr_frame", "cr_await"), ("gi_frame", "gi_yieldfrom"), ("ag_frame", "ag_await"))
_frame_of, _awaited_by = attrgetter("cr_frame"), attrgetter("cr_await")
_RESUMABLE = (CoroutineType, GeneratorType, AsyncGeneratorType)
_IN_C = (GetSetDescriptorType, MemberDescriptorType)
_LOOP_HOLDERS = ("BaseEventLoop.run_forever", "Runner.run")


def has_asyncio() -> bool:
    return hasattr(sys.modules.get("asyncio.tasks"), "all_tasks")


def unfinished_tasks() -> list[Any]:
    """Return the unfinished tasks of every loop. A program without asyncio has none."""
    if not has_asyncio():
        return []
    # Since 3.14 tasks are listed by thread, and can only be found through their loop.
    if sys.version_info >= (3, 14):
        return [t for loop in all_loops() for t in sys.modules["asyncio.tasks"].all_tasks(loop)]
    found = [reference() for reference in listed_references()]
    return [task for task in found if task is not None and not task.done()]


def listed_references() -> list[Callable[[], Any]]:
    """Return a weak reference to each task that asyncio lists, as it does before Python 3.14."""
    names = vars(sys.modules["asyncio.tasks"])
    listed: Any = names.get("_scheduled_tasks", names.get("_all_tasks"))
    # Each set is copied in one step, because the loops go on changing it.
    return [*listed.data, *map(weakref.ref, names.get("_eager_tasks", set()).copy())]


def all_loops() -> list[Any]:
    """Return all event loops.

    The collector knows them all, except after `gc.freeze`. Then the running ones are found on the
    threads' stacks.
    """
    kinds = [sys.modules["asyncio.events"].AbstractEventLoop]
    for kind in kinds:
        kinds += type.__subclasses__(kind)
    found = gc.get_referrers(*kinds)
    return _loops_among(found + running_loops() if gc.get_freeze_count() else found)


def running_loops() -> list[Any]:
    """Return the loops that asyncio's own functions are running."""
    tops: dict[int, FrameType] = {}
    frames: list[FrameType] = []
    atomically(find_tops(tops), call(frames.extend, tops.values()), add_callers(frames))
    tops.clear()  # It holds this function's own frame.
    holding = [frame for frame in frames if frame.f_code.co_qualname in _LOOP_HOLDERS]
    frames.clear()
    holders = [_read(frame.f_locals.get, ["self"])[0] for frame in holding]
    return _loops_among([*holders, *(getattr(holder, "_loop", None) for holder in holders)])


def _loops_among(found: list[Any]) -> list[Any]:
    base = sys.modules["asyncio.events"].AbstractEventLoop
    return list({id(each): each for each in found if issubclass(type(each), base)}.values())


def task_stacks(
    tasks: list[Any], reader: FrameReader | None = None
) -> list[tuple[str, str, list[RawFrame]]]:
    """Return each task's name, state and stack. A running task has the top of a thread's stack."""
    awaited = awaited_frames([task.get_coro() for task in tasks])
    # The awaited frames are held while the threads are read, so that their ids stay their own.
    outermost = {id(frames[0]) for frames in awaited if frames}
    running = {
        frame[0]: stack[: index + 1]
        for _, stack in read_stacks(_loop_threads(tasks), reader)
        for index, frame in enumerate(stack)
        if frame[0] in outermost
    }
    found = []
    for task, frames in zip(tasks, awaited, strict=True):
        if frames and id(frames[0]) in running:
            found.append((task.get_name(), "running", running[id(frames[0])]))
        else:
            found.append((task.get_name(), "waiting", read_frames(reversed(frames))))
            if reader:
                reader(frames)
    return found


def _loop_threads(tasks: list[Any]) -> list[int]:
    """Return the threads that may be running these tasks.

    asyncio's own loops know their thread. With another kind, such as uvloop's, or under gevent,
    any thread may be the one.
    """
    everyone = Snapshot.now().positions.keys()
    named = {getattr(task.get_loop(), "_thread_id", -1) for task in tasks} - {None}
    return list(everyone & named if named <= everyone else everyone)


def awaited_frames(coroutines: list[object]) -> list[list[FrameType]]:
    """Return each coroutine's frame, followed by those of all that it awaits."""
    chains: list[list[FrameType]] = [[] for _ in coroutines]
    pending = list(zip(chains, _follow_plain_coroutines(chains, coroutines), strict=True))
    for _ in range(MAX_DEPTH):
        rows = [(chain, *found) for chain, step in pending if (found := _resumable(step))]
        if not rows:
            break
        growing, steps, frame_names, next_names = zip(*rows, strict=True)
        for chain, frame in zip(growing, _read(getattr, steps, frame_names), strict=True):
            chain += [frame] if isinstance(frame, FrameType) else []
        pending = list(zip(growing, _read(getattr, steps, next_names), strict=True))
    return chains


def _follow_plain_coroutines(
    chains: list[list[FrameType]], coroutines: list[object]
) -> list[object]:
    """Add the frames of `async def` functions to the chains, and return what each then awaits.

    Most chains have nothing else, and this reads them all in one step.
    """
    steps: list[Step] = []
    links = [[coroutine] for coroutine in coroutines]
    for chain, link in zip(chains, links, strict=True):
        # The list is extended by what its own items await, up to the first of another type.
        plain = compress(link, map(is_, map(type, link), repeat(CoroutineType)))
        steps.append(call(link.extend, map(_awaited_by, plain)))
        plain = compress(link, map(is_, map(type, link), repeat(CoroutineType)))
        steps.append(call(chain.extend, filter(None, map(_frame_of, plain))))
    atomically(*steps)
    return [link[-1] for link in links]


def _resumable(step: object) -> tuple[object, str, str] | None:
    """Return the coroutine or generator in `step`, and the names of two of its attributes.

    Those hold its frame and what it waits for. `step` may be a wrapper round it, as the result of
    `__await__` is.
    """
    kind = type(step)
    if step is None or kind.__name__ == "FutureIter":
        return None
    for link in _LINKS:
        if all(type(getattr(kind, name, None)) in _IN_C for name in link):
            return step, *link
    return next((_resumable(s) for s in gc.get_referents(step) if type(s) in _RESUMABLE), None)


def _read(reader: Callable[..., Any], *arguments: Iterable[object]) -> list[Any]:
    """Do as `map` over frames that other threads may be running, and stop those meanwhile."""
    found: list[Any] = []
    atomically(call(found.extend, map(reader, *arguments)))
    return found
