"""The instrument `stacks`: where every thread and asyncio task is, now."""

from __future__ import annotations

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
from hotplug.instruments.interface import Instrument
from hotplug.instruments.profile.model import Frame, Profile
from hotplug.instruments.stack.snapshot import RawFrame, Snapshot, add_callers, read_frames
from hotplug.instruments.stack.stop_the_world import atomically, call, find_tops
from hotplug.instruments.stack.symbolize import MAX_DEPTH, Symbolizer

MAX_TASKS = 10_000
_LINKS = (("cr_frame", "cr_await"), ("gi_frame", "gi_yieldfrom"), ("ag_frame", "ag_await"))
_RESUMABLE = (CoroutineType, GeneratorType, AsyncGeneratorType)
_IN_C = (GetSetDescriptorType, MemberDescriptorType)
_LOOP_HOLDERS = ("BaseEventLoop.run_forever", "Runner.run")

Json = dict[str, Any]


class Stacks(Instrument):
    duration = 0

    def result(self) -> Json:
        profile = Profile()
        symbolizer, tasks = Symbolizer(profile), _tasks()
        awaited = _awaiting([task.get_coro() for task in tasks[:MAX_TASKS]])
        snapshot = Snapshot.now()  # while those frames are held, so that their ids are their own
        stacks = {ident: snapshot.stack(ident) for ident in snapshot.positions}
        threads = list(_threads(symbolizer, stacks))
        running = {raw_frame[0]: stack for stack in stacks.values() for raw_frame in stack}
        described = [
            _task(symbolizer, *each, running) for each in zip(tasks, awaited, strict=False)
        ]
        described.sort(key=lambda task: (len(task["name"]), task["name"]))
        for each in (*threads, *described):
            symbolizer.stack(each["frames"])
        symbolizer.gather_sources()
        for each in (*threads, *described):
            each["frames"] = [_frame(profile, frame) for frame in each["frames"]]
        return {"threads": threads, "tasks": described, "more_tasks": len(tasks) - len(described)}


def _threads(symbolizer: Symbolizer, stacks: dict[int, list[RawFrame]]) -> Iterator[Json]:
    known = threads.known()
    for ident in sorted(stacks, key=lambda each: known.get(each) is not threading.main_thread()):
        thread, stack = known.get(ident), _shown(symbolizer, stacks[ident])
        name = thread.name if thread else f"thread {ident}"
        yield {
            "name": name,
            "id": thread.native_id if thread else None,
            "daemon": thread.daemon if thread else None,
            "own": name.startswith("hotplug-") and not any(frame.plugin for frame in stack),
            "frames": stack,
        }


def _tasks() -> list[Any]:
    """The unfinished tasks of every loop. A program without asyncio has none."""
    module = sys.modules.get("asyncio.tasks")
    if module is None or not hasattr(module, "all_tasks"):
        return []
    if sys.version_info >= (3, 14):  # tasks are listed by thread, where only their loop finds them
        return [task for loop in _loops() for task in module.all_tasks(loop)]
    listed: Any = vars(module).get("_scheduled_tasks", vars(module).get("_all_tasks"))
    found = [reference() for reference in listed.data.copy()]  # one step, while loops run on
    found += vars(module).get("_eager_tasks", set()).copy()
    return [task for task in found if task is not None and not task.done()]


def _loops() -> Iterable[object]:
    """The collector knows them all, except after `gc.freeze`. Then the running ones are found."""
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


def _task(
    symbolizer: Symbolizer, task: Any, frames: list[FrameType], running: dict[int, list[RawFrame]]
) -> Json:
    """A task that is running has the top of a thread's stack. `running` has those, by frame."""
    stack = running.get(id(frames[0])) if frames else None
    if stack:
        raw_frames = stack[: [raw_frame[0] for raw_frame in stack].index(id(frames[0])) + 1]
    else:
        raw_frames = read_frames(reversed(frames))
    state = "running" if stack else "waiting"
    return {"name": task.get_name(), "state": state, "frames": _shown(symbolizer, raw_frames)}


def _awaiting(coroutines: list[object]) -> list[list[FrameType]]:
    """For each coroutine, its frame and those of all that it awaits, outermost first."""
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
    """The coroutine or generator that `step` is, or wraps as what `__await__` returns does, with
    the names of its frame and of what it waits for."""
    kind = type(step)
    for link in _LINKS:
        if all(type(getattr(kind, name, None)) in _IN_C for name in link):
            return step, *link
    if step is None or kind.__name__ == "FutureIter":
        return None
    return next((_resumable(s) for s in gc.get_referents(step) if type(s) in _RESUMABLE), None)


def _read(reader: Callable[..., Any], *arguments: Iterable[object]) -> list[Any]:
    """`map`, over frames that other threads may be running. Without a GIL those have to stop."""
    found: list[Any] = []
    atomically(call(found.extend, map(reader, *arguments)))
    return found


def _shown(symbolizer: Symbolizer, raw_frames: list[RawFrame]) -> list[Frame]:
    frames = symbolizer.read(raw_frames)[0]
    return [each for each in frames if not each.function.startswith("<around ")]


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
