"""The instrument `profile` in the mode "tasks": samples where tasks and greenlets wait.

Of many tasks, each sample reads a random few, which stand for all. So a sample's cost hardly grows
with their number, and the shares are right on average. The lists also hold what has ended, for as
long as the program keeps it. Where that is most of a list, it is left out before the choice.
"""

from __future__ import annotations

import random
import time
from collections.abc import Callable, Iterable, Sequence
from operator import methodcaller
from types import FrameType
from typing import Any

from hotplug.instruments.builtin.awaits import links
from hotplug.instruments.builtin.awaits.finding import Finder
from hotplug.instruments.builtin.sampler.pacing import MAX_RATE, Pacer
from hotplug.instruments.interface import Instrument, Session
from hotplug.instruments.options import check_flags, check_number
from hotplug.instruments.profile.model import ROOT, Profile, Track
from hotplug.instruments.stack import greenlets, tasks
from hotplug.instruments.stack.idle import is_idle_loop
from hotplug.instruments.stack.snapshot import RawFrame, read_frames
from hotplug.instruments.stack.stop_the_world import in_turn
from hotplug.instruments.stack.symbolize import Symbolizer

_CPU_SHARE = 0.04
_MAX_READ = 32
"""How many tasks, and how many greenlets, one sample reads."""
_PROBED, _MIN_UNFINISHED = 12, 3
"""If fewer than the second number of so many are unfinished, a list counts as mostly ended."""
_MAX_ANCESTORS = 32


class TaskSampler(Instrument):
    """Samples the stacks of asyncio tasks and waiting greenlets into a `Profile` of task-seconds.

    It takes the options of `Sampler`. `idle` makes no difference, as all waiting counts.
    """

    def __init__(self, rate: float = 100, mode: str = "tasks", idle: bool = False) -> None:
        check_number("rate", rate, 1, MAX_RATE)
        check_flags(idle=idle)
        self._rate, self._profile = rate, Profile(mode)
        self._symbolizer, self._finder = Symbolizer(self._profile), Finder()
        self._random = random.Random()  # The program's own random sequence must not advance.
        self._tracks: dict[str, Track] = {}
        self._pacer: Pacer | None = None
        self._began = self._last = 0.0

    def start(self, session: Session) -> None:
        self._finder.tasks()  # The first search is slow, and must not delay the first samples.
        self._finder.greenlets()
        self._pacer = Pacer(self._rate, _CPU_SHARE)
        self._pacer.after_samples(1, contended=True)
        self.interval = self._pacer.pause()
        self._profile.started = time.time()
        self._began = self._last = time.perf_counter()

    def tick(self) -> None:
        pacer = self._pacer
        assert pacer is not None
        in_turn([(wait, ()) for wait in pacer.until_samples(0)], [True])
        since, self._last = self._last, time.perf_counter()
        chosen, weight = self._choose(self._finder.tasks(), methodcaller("done"))
        self._charge("asyncio tasks", self._task_stacks(chosen), weight * (self._last - since))
        chosen, weight = self._choose(self._finder.greenlets(), greenlets.is_inactive)
        self._charge("greenlets", self._greenlet_stacks(chosen), weight * (self._last - since))
        self._profile.samples += 1
        # As between busy threads, the switch interval is short only just before each sample.
        pacer.after_samples(1, contended=True)
        self.interval = pacer.pause()

    def stop(self) -> None:
        self._profile.duration = time.perf_counter() - self._began
        self._finder.close()
        if self._pacer:
            self._pacer.close()

    def result(self) -> Profile:
        profile = self._profile
        profile.asked_samples = round(self._rate * profile.duration)
        for track in profile.tracks:
            # Tasks overlap in time, so in place of a timeline their totals are laid end to end.
            end = 0.0
            for stack in sorted(track.totals, key=profile.frames_of):
                profile.place(track, stack, end, track.totals[stack])
                end += track.totals[stack]
        self._symbolizer.gather_sources()
        return profile

    def _choose(
        self, references: Sequence[Callable[[], Any]], has_ended: Callable[[Any], bool]
    ) -> tuple[list[Any], float]:
        """Return those to read, and for how many each of them stands."""

        def is_unfinished(reference: Callable[[], Any]) -> bool:
            return (each := reference()) is not None and not has_ended(each)

        if len(references) > _MAX_READ:
            # The probe is a draw of its own, as keeping only the lucky draws would inflate totals.
            probed = self._random.choices(references, k=_PROBED)
            if sum(map(is_unfinished, probed)) < _MIN_UNFINISHED:
                references = list(filter(is_unfinished, references))
        chosen = references
        if len(references) > _MAX_READ:
            chosen = self._random.sample(references, _MAX_READ)
        alive = [each for reference in chosen if (each := reference()) is not None]
        return alive, len(references) / max(len(chosen), 1)

    def _charge(self, name: str, stacks: Iterable[int], seconds: float) -> None:
        for stack in stacks:
            if stack != ROOT:
                if name not in self._tracks:
                    self._tracks[name] = self._profile.track(len(self._tracks) + 1, name)
                self._profile.count(self._tracks[name], stack, seconds)

    def _task_stacks(self, chosen: list[Any]) -> list[int]:
        """Return the stack of each task that waits for no other task, beneath its ancestors'."""
        chosen = [task for task in chosen if not task.done() and task.get_loop().is_running()]
        parents = {task: links.parent_of(task) for task in chosen}
        for _ in range(_MAX_ANCESTORS):
            if not (new := {each for each in parents.values() if each and each not in parents}):
                break
            parents |= {task: links.parent_of(task) for task in new}
        awaited = tasks.awaited_frames([task.get_coro() for task in parents])
        frames = dict(zip(parents, awaited, strict=True))
        raw = {task: _raw_frames(task, own) for task, own in frames.items()}
        counted = [t for t in chosen if frames[t] and not links.waits_for_tasks(t, frames[t][-1])]
        stacks: dict[object, int] = {}
        for task in counted:
            line: list[Any] = []
            # Tasks may wait for each other in a circle.
            while task in raw and task not in stacks and task not in line:
                line.append(task)
                task = parents[task]
            stack = stacks.get(task, ROOT)
            for each in reversed(line):
                shown = self._symbolizer.read(raw[each])[0]
                stack = stacks[each] = self._symbolizer.stack(shown, stack)
        return [stacks[task] for task in counted]

    def _greenlet_stacks(self, chosen: list[Any]) -> Iterable[int]:
        for greenlet in chosen:
            if (raw_frames := greenlets.waiting_stack(greenlet)) and not is_idle_loop(raw_frames):
                yield self._symbolizer.stack(self._symbolizer.read(raw_frames)[0])


def _raw_frames(task: Any, awaited: list[FrameType]) -> list[RawFrame]:
    """Read a task's frames. One that is running has more of them, on its thread's stack."""
    if getattr(task.get_coro(), "cr_running", False):
        return tasks.task_stacks([task])[0][2]
    return read_frames(reversed(awaited))
