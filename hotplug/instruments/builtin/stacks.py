"""The instrument `stacks`: where every thread, asyncio task and greenlet is, now."""

from __future__ import annotations

import functools
import threading
from collections.abc import Iterator
from types import FrameType
from typing import Any

from hotplug.base.origin import MARK
from hotplug.base.paths import COMMAND, in_stdlib, is_machinery
from hotplug.concurrency import threads
from hotplug.instruments.cpu_budget import CpuBudget
from hotplug.instruments.interface import Instrument
from hotplug.instruments.options import check_flags
from hotplug.instruments.profile.model import Frame, Profile
from hotplug.instruments.stack import crashed, greenlets, variables
from hotplug.instruments.stack.snapshot import (
    MAX_STACKS_AT_ONCE,
    RawFrame,
    Snapshot,
    read_stacks,
)
from hotplug.instruments.stack.symbolize import Symbolizer
from hotplug.instruments.stack.tasks import task_stacks, unfinished_tasks

MAX_TASKS = 10_000

Json = dict[str, Any]
Shown = list[tuple[Frame, dict[str, str] | None]]
"""A stack's frames, each with its variables if they are shown."""


class Stacks(Instrument):
    """Lists every thread, asyncio task and waiting greenlet. `locals` adds each frame's variables.

    With many threads that is too much work to do in one go, so it rests in between, and their
    stacks are then not all from the same moment.
    """

    duration = 0

    def __init__(self, locals: bool = False) -> None:
        check_flags(locals=locals)
        self._reader = self._read_variables if locals else None
        self._variables: dict[int, dict[str, str]] = {}
        """The variables of the frames that were read last, by the id of each frame."""

    def result(self) -> Json:
        self._budget, self._symbolizer = CpuBudget(), Symbolizer(profile := Profile())
        all_tasks = unfinished_tasks()
        tasks = list(self._tasks(all_tasks[:MAX_TASKS]))
        tasks.sort(key=lambda task: (len(task["name"]), task["name"]))
        threads = list(self._threads())
        waiting, more_greenlets = self._greenlets()
        self._symbolizer.gather_sources()
        # Equal frames share one dict, because thousands of threads have mostly the same ones.
        describe = functools.cache(functools.partial(_frame, profile))
        for each in (*threads, *tasks, *waiting):
            self._budget.pause()
            each["frames"] = [
                describe(frame) | {"locals": values or {}} if self._reader else describe(frame)
                for frame, values in each["frames"]
            ]
        return {
            "threads": threads,
            "tasks": tasks,
            "more_tasks": len(all_tasks) - len(tasks),
            "greenlets": waiting,
            "more_greenlets": more_greenlets,
        }

    def _threads(self) -> Iterator[Json]:
        idents, known, main = Snapshot.now().positions, threads.known(), threading.main_thread()
        main_first = sorted(idents, key=lambda ident: known.get(ident) is not main)
        for ident, raw_frames in read_stacks(main_first, self._reader):
            thread = known.get(ident)
            name = thread.name if thread else f"thread {ident}"
            stack = self._shown(crashed.stack_of(ident, self._reader) or raw_frames)
            yield {
                "name": name,
                "id": thread.native_id if thread else None,
                "daemon": thread.daemon if thread else None,
                "own": name.startswith("hotplug-") and not any(frame.plugin for frame, _ in stack),
                "frames": stack,
            }

    def _tasks(self, tasks: list[Any]) -> Iterator[Json]:
        step = MAX_STACKS_AT_ONCE if self._reader else MAX_TASKS
        for start in range(0, len(tasks), step):
            for name, state, raw_frames in task_stacks(tasks[start : start + step], self._reader):
                yield {"name": name, "state": state, "frames": self._shown(raw_frames)}

    def _greenlets(self) -> tuple[list[Json], int]:
        """Return the waiting greenlets, and how many more there are."""
        stacks, count = greenlets.waiting_stacks(MAX_TASKS, self._reader)
        found = [
            {"name": greenlets.name_of(each), "state": "waiting", "frames": self._shown(raw_frames)}
            for each, raw_frames in stacks
        ]
        return found, count - len(found)

    def _read_variables(self, frames: list[FrameType]) -> None:
        for frame in frames:
            is_own = _is_own(frame.f_code.co_filename, frame.f_globals)
            self._variables[id(frame)] = {} if is_own else variables.described(frame)

    def _shown(self, raw_frames: list[RawFrame]) -> Shown:
        self._budget.pause()
        frames, ids, _ = self._symbolizer.read_with_ids(raw_frames)
        withheld = set(_working_for_hotplug(raw_frames) if self._reader else ())
        shown = [
            (frame, None if key in withheld else self._variables.get(key))
            for frame, key in zip(frames, ids, strict=True)
            if not frame.function.startswith("<around ")
        ]
        # The profile gathers source only for the stacks it has.
        self._symbolizer.stack([frame for frame, _ in shown])
        return shown


def _is_own(file: str, names: dict[str, Any]) -> bool:
    return file.startswith("<hotplug") or (is_machinery(file) and MARK not in names)


def _working_for_hotplug(raw_frames: list[RawFrame]) -> Iterator[int]:
    """Yield the ids of the standard library's frames that hotplug has called.

    Their variables are hotplug's too, and may be a key or the text of an encrypted plugin.
    """
    is_for_hotplug = False
    for key, code, names, *_ in reversed(raw_frames):
        file = code.co_filename
        if not (in_stdlib(file) or file.startswith("<frozen")):
            is_for_hotplug = _is_own(file, names) and not file.startswith(COMMAND)
        elif is_for_hotplug:
            yield key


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
