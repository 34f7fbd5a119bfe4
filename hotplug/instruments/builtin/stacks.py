"""The instrument `stacks`: where every thread and asyncio task is, now."""

from __future__ import annotations

import functools
import gc
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from types import (
    AsyncGeneratorType,
    CoroutineType,
    FrameType,
    GeneratorType,
    GetSetDescriptorType,
    MemberDescriptorType,
)
from typing import Any

from hotplug.concurrency import threads
from hotplug.instruments.cpu_budget import CpuBudget
from hotplug.instruments.interface import Instrument
from hotplug.instruments.profile.model import Frame, Profile
from hotplug.instruments.stack.snapshot import (
    RawFrame,
    Snapshot,
    add_callers,
    read_frames,
    read_stacks,
)
from hotplug.instruments.stack.stop_the_world import atomically, call, find_tops
from hotplug.instruments.stack.symbolize import MAX_DEPTH, Symbolizer

MAX_TASKS = 10_000
_LINKS = (("cr_frame", "cr_await"), ("gi_frame", "gi_yieldfrom"), ("ag_frame", "ag_await"))
_RESUMABLE = (CoroutineType, GeneratorType, AsyncGeneratorType)
_IN_C = (GetSetDescriptorType, MemberDescriptorType)
_LOOP_HOLDERS = ("BaseEventLoop.run_forever", "Runner.run")

Json = dict[str, Any]


class Stacks(Instrument):
    """Lists every thread and asyncio task with its stack.

    With many threads that is too much work to do in one go, so it rests in between, and their
    stacks are then not all from the same moment.
    """

    duration = 0

    def result(self) -> Json:
        self._budget, self._symbolizer = CpuBudget(), Symbolizer(profile := Profile())
        all_tasks = _tasks()
        tasks = [self._task(*each) for each in _task_stacks(all_tasks[:MAX_TASKS])]
        tasks.sort(key=lambda task: (len(task["name"]), task["name"]))
        threads = list(self._threads())
        self._symbolizer.gather_sources()
        # Equal frames share one dict, because thousands of threads have mostly the same ones.
        describe = functools.cache(functools.partial(_frame, profile))
        for each in (*threads, *tasks):
            self._budget.pause()
            each["frames"] = list(map(describe, each["frames"]))
        return {"threads": threads, "tasks": tasks, "more_tasks": len(all_tasks) - len(tasks)}

    def _threads(self) -> Iterator[Json]:
        idents, known, main = Snapshot.now().positions, threads.known(), threading.main_thread()
        main_first = sorted(idents, key=lambda ident: known.get(ident) is not main)
        for ident, raw_frames in read_stacks(main_first):
            thread, stack = known.get(ident), self._shown(raw_frames)
            name = thread.name if thread else f"thread {ident}"
            yield {
                "name": name,
                "id": thread.native_id if thread else None,
                "daemon": thread.daemon if thread else None,
                "own": name.startswith("hotplug-") and not any(frame.plugin for frame in stack),
                "frames": stack,
            }

    def _task(self, name: str, state: str, raw_frames: list[RawFrame]) -> Json:
        return {"name": name, "state": state, "frames": self._shown(raw_frames)}

    def _shown(self, raw_frames: list[RawFrame]) -> list[Frame]:
        self._budget.pause()
        frames = self._symbolizer.read(raw_frames)[0]
        frames = [each for each in frames if not each.function.startswith("<around ")]
        self._symbolizer.stack(frames)  # The profile gathers source only for the stacks it has.
        return frames


def _tasks() -> list[Any]:
    """Return the unfinished tasks of every loop. A program without asyncio has none."""
    module = sys.modules.get("asyncio.tasks")
    if module is None or not hasattr(module, "all_tasks"):
        return []
    # Since 3.14 tasks are listed by thread, and can only be found through their loop.
    if sys.version_info >= (3, 14):
        return [task for loop in _loops() for task in module.all_tasks(loop)]
    listed: Any = vars(module).get("_scheduled_tasks", vars(module).get("_all_tasks"))
    # The set is copied in one step, because the loops go on changing it.
    found = [reference() for reference in listed.data.copy()]
    found += vars(module).get("_eager_tasks", set()).copy()
    return [task for task in found if task is not None and not task.done()]


def _loops() -> Iterable[object]:
    """Return all event loops.

    The collector knows them all, except after `gc.freeze`. Then the running ones are found on the
    threads' stacks.
    """
    kinds = [sys.modules["asyncio.events"].AbstractEventLoop]
    for kind in kinds:
        kinds += type.__subclasses__(kind)
    found = gc.get_referrers(*kinds)
    if gc.get_freeze_count():
        found += _running_loops()
    return {id(each): each for each in found if issubclass(type(each), kinds[0])}.values()


def _running_loops() -> Iterator[object]:
    tops: dict[int, FrameType] = {}
    frames: list[FrameType] = []
    atomically(find_tops(tops), call(frames.extend, tops.values()), add_callers(frames))
    for frame in frames:
        if frame.f_code.co_qualname in _LOOP_HOLDERS:
            (holder,) = _read(frame.f_locals.get, ["self"])
            yield from (holder, getattr(holder, "_loop", None))


def _task_stacks(tasks: list[Any]) -> list[tuple[str, str, list[RawFrame]]]:
    """Return each task's name, state and stack. A running task has the top of a thread's stack."""
    awaited = _awaiting([task.get_coro() for task in tasks])
    # The awaited frames are held while the threads are read, so that their ids stay their own.
    outermost = {id(frames[0]) for frames in awaited if frames}
    running = {
        frame[0]: stack[: index + 1]
        for _, stack in read_stacks(_loop_threads(tasks))
        for index, frame in enumerate(stack)
        if frame[0] in outermost
    }
    found = []
    for task, frames in zip(tasks, awaited, strict=True):
        if frames and id(frames[0]) in running:
            found.append((task.get_name(), "running", running[id(frames[0])]))
        else:
            found.append((task.get_name(), "waiting", read_frames(reversed(frames))))
    return found


def _loop_threads(tasks: list[Any]) -> list[int]:
    """Return the threads that may be running these tasks.

    asyncio's own loops know their thread. With another kind, such as uvloop's, or under gevent,
    any thread may be the one.
    """
    everyone = Snapshot.now().positions.keys()
    named = {getattr(task.get_loop(), "_thread_id", -1) for task in tasks} - {None}
    return list(everyone & named if named <= everyone else everyone)


def _awaiting(coroutines: list[object]) -> list[list[FrameType]]:
    """Return each coroutine's frame, followed by those of all that it awaits."""
    chains: list[list[FrameType]] = [[] for _ in coroutines]
    pending = list(zip(chains, coroutines, strict=True))
    for _ in range(MAX_DEPTH):
        rows = [(chain, *found) for chain, step in pending if (found := _resumable(step))]
        if not rows:
            break
        growing, steps, frame_names, next_names = zip(*rows, strict=True)
        for chain, frame in zip(growing, _read(getattr, steps, frame_names), strict=True):
            chain += [frame] if isinstance(frame, FrameType) else []
        pending = list(zip(growing, _read(getattr, steps, next_names), strict=True))
    return chains


def _resumable(step: object) -> tuple[object, str, str] | None:
    """Return the coroutine or generator in `step`, and the names of two of its attributes.

    Those hold its frame and what it waits for. `step` may be a wrapper round it, as the result of
    `__await__` is.
    """
    kind = type(step)
    for link in _LINKS:
        if all(type(getattr(kind, name, None)) in _IN_C for name in link):
            return step, *link
    if step is None or kind.__name__ == "FutureIter":
        return None
    return next((_resumable(s) for s in gc.get_referents(step) if type(s) in _RESUMABLE), None)


def _read(reader: Callable[..., Any], *arguments: Iterable[object]) -> list[Any]:
    """Do as `map` over frames that other threads may be running, and stop those meanwhile."""
    found: list[Any] = []
    atomically(call(found.extend, map(reader, *arguments)))
    return found


def _frame(profile: Profile, frame: Frame) -> Json:
    return {
        "kind": "span" if frame.kind == "span" else "function",
        "function": frame.function,
        "file": frame.file or None,
        "line": frame.line or None,
        "plugin": frame.plugin or None,
        "generation": frame.generation or None,
        "text": profile.text(frame).strip(),
    }
