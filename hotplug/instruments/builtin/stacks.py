"""The instrument `stacks`: where every thread and asyncio task is, now."""

from __future__ import annotations

import functools
import threading
from collections.abc import Iterator
from typing import Any

from hotplug.concurrency import threads
from hotplug.instruments.cpu_budget import CpuBudget
from hotplug.instruments.interface import Instrument
from hotplug.instruments.profile.model import Frame, Profile
from hotplug.instruments.stack import crashed
from hotplug.instruments.stack.snapshot import (
    RawFrame,
    Snapshot,
    read_stacks,
)
from hotplug.instruments.stack.symbolize import Symbolizer
from hotplug.instruments.stack.tasks import task_stacks, unfinished_tasks

MAX_TASKS = 10_000

Json = dict[str, Any]


class Stacks(Instrument):
    """Lists every thread and asyncio task with its stack.

    With many threads that is too much work to do in one go, so it rests in between, and their
    stacks are then not all from the same moment.
    """

    duration = 0

    def result(self) -> Json:
        self._budget, self._symbolizer = CpuBudget(), Symbolizer(profile := Profile())
        all_tasks = unfinished_tasks()
        tasks = [self._task(*each) for each in task_stacks(all_tasks[:MAX_TASKS])]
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
            thread, stack = known.get(ident), self._shown(crashed.stack_of(ident) or raw_frames)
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
