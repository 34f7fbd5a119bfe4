"""The instrument `torch`: operators, each under the user's line that called it.

torch's profiler records the operators. Its own way to record Python stacks can crash a process
whose threads are running, and names only `def` lines. So when a line of the user's code ends, its
thread puts a mark into torch's record, and an operator belongs to the first mark after it.
"""

from __future__ import annotations

import bisect
import importlib
import importlib.util
import os
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from itertools import dropwhile
from types import FrameType
from typing import Any, ClassVar

from hotplug.base.errors import HotplugError
from hotplug.concurrency import locks, threads
from hotplug.instruments.builtin.torch import timelines
from hotplug.instruments.builtin.torch.lines import LineFollower
from hotplug.instruments.builtin.torch.timelines import TorchEvent
from hotplug.instruments.interface import Instrument, Session
from hotplug.instruments.profile.model import ROOT, Frame, Profile, Track
from hotplug.instruments.stack.snapshot import (
    RawFrame,
    Snapshot,
    read_own_stack,
    read_running_stack,
    read_stacks,
)
from hotplug.instruments.stack.symbolize import Symbolizer
from hotplug.instruments.trimming import roughly_resident
from hotplug.patching.layers import Layer, add_layer
from hotplug.patching.running import referrers

MAX_MARKS = 100_000
MAX_GROWTH = 512 << 20
"""Bytes by which the process may grow. torch has no limit of its own on what it records."""
_MARK = "hotplug line "
_EDGE = "hotplug edge"
_QUIET = 0.05
"""How long threads get to leave torch's callbacks. Stopping under them crashes the process."""
_LONGEST_HANDOVER = 30.0
"""How long the program's own profiler waits for this one to stop."""

Stack = tuple[Frame, ...]


class _MarkedThread:
    """The line that a thread is on, and its marks. Only that thread changes this."""

    def __init__(self) -> None:
        self.name = threading.current_thread().name
        self.ident, self.id = threads.thread_id(), threading.get_native_id()
        self.frame: FrameType | None = None
        self.line, self.since = 0, 0.0
        self.marks: dict[Stack, str] = {}


class Operators(Instrument):
    """Records torch's operators into a `Profile`. `load` imports torch if the program has not."""

    duration = 5.0
    interval = 0.1
    claims: ClassVar = {"torch.profiler": "torch has one profiler for the whole process"}

    def __init__(self, load: bool = False) -> None:
        self._may_load = load
        self._profile = Profile("operator")
        self._symbolizer = Symbolizer(self._profile)
        self._threads: dict[int, _MarkedThread] = {}
        self._marked: dict[str, tuple[_MarkedThread, Stack]] = {}
        self._marks = 0
        self._marks_of: dict[int, list[TorchEvent]] = defaultdict(list)
        self._first: dict[int, Stack] = {}
        self._last: dict[int, Stack] = {}
        """Each thread's stack at the start and at the end. A line under way then has no mark."""
        self._profiler: Any = None
        self._lines: LineFollower | None = None
        self._layer: Layer | None = None
        self._stopped = locks.Flag()

    def start(self, session: Session) -> None:
        self._session, self._torch = session, _import_torch(self._may_load)
        self._start_profiler()
        self._memory = roughly_resident()
        self._shortest = min(self._time_a_mark() for _ in range(50))
        """A line that takes less time has called no operator: torch records both alike."""
        self._lines = LineFollower(self._on_line)
        self._lines.start()
        # The stacks are read only now, because from here on a thread that moves leaves a mark.
        self._first = self._stacks_now()
        self._mark_edge()

    def tick(self) -> None:
        if self._marks > MAX_MARKS or roughly_resident() - self._memory > MAX_GROWTH:
            self._profile.note("stopped early: the record of operators had reached its limit")
            self._session.finish()

    def stop(self) -> None:
        try:
            if self._lines:
                self._mark_edge()
                # A thread that is about to leave a mark may not manage to before torch stops.
                self._last = self._stacks_now() | {
                    ident: self._stack_at(read_running_stack(thread.frame), thread.line)
                    for ident, thread in self._threads.copy().items()
                    if thread.since
                }
                self._lines.stop()
        finally:
            for thread in list(self._threads.values()):
                thread.frame = None
            try:
                self._stop_profiler()
            finally:
                self._stopped.set()
                self._remove_layer()

    def after_fork(self) -> None:
        """Pause torch's profiler. Only its own thread could stop it, and that is in the parent."""
        self._remove_layer()
        if self._lines:
            self._lines.stop()
        if self._profiler is not None:
            cpu = self._torch.profiler.ProfilerActivity.CPU
            self._profiler.toggle_collection_dynamic(False, [cpu])

    def result(self) -> Profile:
        results, self._profiler = self._profiler.kineto_results, None
        events = timelines.read(results, self._profile.started, self._profile.duration + _QUIET)
        edges = [event.start for event in events if event.name == _EDGE]
        rest: dict[tuple[str, int], list[TorchEvent]] = defaultdict(list)
        for event in events:
            if event.name in self._marked:
                self._marks_of[event.thread].append(event)
            elif edges[0] < event.start < edges[-1] and not event.name.startswith(_MARK):
                rest[event.device, event.thread].append(event)
        builder = timelines.TimelineBuilder(self._profile, self._line_of)
        for (device, number), own in rest.items():
            builder.add(self._track(device, number), own)
        self._symbolizer.gather_sources()
        if not rest:
            self._profile.note("no torch operator ran in that time")
        return self._profile

    def _track(self, device: str, number: int) -> Track:
        if device or not self._marks_of[number]:
            name = f"{device} stream {number}" if device else f"torch thread {number}"
            return self._profile.track(number, name)
        thread = self._marked[self._marks_of[number][-1].name][0]
        return self._profile.track(thread.id, thread.name)

    def _start_profiler(self) -> None:
        torch = self._torch
        self._layer = add_layer(torch.autograd.profiler.profile._prepare_trace, self._giving_way)
        if _is_profiling(torch.autograd.profiler):
            raise HotplugError(
                "torch's profiler is in use: by the program itself, or by the process that this "
                "one was forked from; try again when it has ended"
            )
        try:
            config = torch._C._profiler._ExperimentalConfig(profile_all_threads=True)
            self._mark = torch._C._profiler._RecordFunctionFast
        except (AttributeError, TypeError):
            raise HotplugError(
                f"torch {torch.__version__} cannot profile running threads; "
                f"upgrade it with `{sys.executable} -m pip install --upgrade torch`"
            ) from None
        # ROCm builds answer to the same name. A program that is only starting has yet to use it.
        will_use = self._may_load and torch.cuda.device_count() > 0
        has_device = torch.cuda.is_initialized() or will_use
        profiler = torch.autograd.profiler.profile(
            use_device="cuda" if has_device else None,
            use_kineto=True,
            experimental_config=config,
        )
        profiler.__enter__()
        self._profiler, self._profile.started = profiler, time.time()

    def _giving_way(self, prepare: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap the first step of torch's profiler, so that the program's own ends this one.

        A second profiler would discard what the first has recorded, and then be stopped by it.
        """
        own_thread = threads.thread_id()

        def wrapper(*args: object, **kwargs: object) -> Any:
            if threads.thread_id() != own_thread:
                self._profile.note("stopped early: the program started torch's profiler itself")
                self._session.finish()
                self._stopped.wait(_LONGEST_HANDOVER)
            return prepare(*args, **kwargs)

        return wrapper

    def _remove_layer(self) -> None:
        if self._layer:
            self._layer.remove()
            self._layer = None

    def _stop_profiler(self) -> None:
        if self._profiler is not None:
            self._profile.duration = time.time() - self._profile.started
            kinds = self._torch.profiler.ProfilerActivity
            # All three are paused, because torch warns when some go on without the others.
            self._profiler.toggle_collection_dynamic(False, [kinds.CPU, kinds.CUDA, kinds.XPU])
            threads.sleep(_QUIET)
            self._profiler.__exit__(None, None, None)

    def _time_a_mark(self) -> float:
        mark, began = self._mark(_MARK), time.perf_counter()
        with mark:
            pass
        return time.perf_counter() - began

    def _mark_edge(self) -> None:
        """Mark the start or the end of the stretch in which lines are followed and counted."""
        with self._mark(_EDGE):
            pass

    def _on_line(self, frame: FrameType | None) -> None:
        """Mark the line that has just ended. This runs on the program's threads.

        It does not go through `Session.guard`, which would stop calling it before the closing edge
        is marked.
        """
        try:
            self._end_line(frame)
        except RecursionError:
            pass  # The program is about to meet its own recursion limit.
        except Exception as error:
            self._session.fail(error)

    def _end_line(self, frame: FrameType | None) -> None:
        now, ident = time.perf_counter(), threads.thread_id()
        thread = self._threads.get(ident)
        if thread is None or (thread.frame is None and thread.id != threading.get_native_id()):
            thread = self._threads[ident] = _MarkedThread()
        if now - thread.since > self._shortest:
            ended = self._stack_at(read_own_stack(thread.frame), thread.line)
            stack = ended if thread.since else self._first.get(ident, ())
            if (name := thread.marks.get(stack)) is None:
                name = thread.marks[stack] = f"{_MARK}{id(thread)} {len(thread.marks)}"
                self._marked[name] = thread, stack
            with self._mark(name):
                self._marks += 1
        thread.frame, thread.line = frame, frame.f_lineno if frame else 0
        thread.since = time.perf_counter()

    def _stack_at(self, raw_frames: list[RawFrame], line: int) -> Stack:
        """Return a stack as it was on this line, though its innermost frame may have moved on."""
        frames = self._symbolizer.read(raw_frames)[0]
        for index in reversed(range(len(frames))):
            if frames[index].kind == "python":
                frames[index] = frames[index]._replace(line=line or frames[index].line)
                break
        return tuple(frames)

    def _stacks_now(self) -> dict[int, Stack]:
        """Return each thread's stack, as far as its innermost line of the user's own code."""
        assert self._lines is not None
        is_own, stacks = self._lines.is_own, {}
        for ident, stack in read_stacks(list(Snapshot.now().positions)):
            raw_frames = dropwhile(lambda frame: not is_own(frame[1], frame[2]), stack)
            stacks[ident] = tuple(self._symbolizer.read(raw_frames)[0])
        return stacks

    def _line_of(self, event: TorchEvent) -> int:
        """Return the stack of the user's line that called an operator.

        A thread that runs no Python, such as a device's backward pass, counts for the line of the
        forward pass.
        """
        own = self._marks_of[event.thread] or self._marks_of[event.forward_thread]
        if not own:
            return ROOT
        index = bisect.bisect_left(own, event.start, key=lambda mark: mark.start)
        thread, stack = self._marked[own[min(index, len(own) - 1)].name]
        frames = stack if index < len(own) else self._last.get(thread.ident, ())
        return self._symbolizer.stack([f for f in frames if not _is_inside_torch(f)])


def _is_profiling(module: Any) -> bool:
    """Whether one of torch's profilers is recording, or is warming up on a schedule."""
    if getattr(module, "_is_profiler_enabled", False):
        return True
    made = (each for each in referrers(module.profile) if type(each) is module.profile)
    return any(each.entered and not getattr(each, "profiling_start_time_ns", 1) for each in made)


def _is_inside_torch(frame: Frame) -> bool:
    return f"-packages{os.sep}torch{os.sep}" in frame.file


def _import_torch(may_load: bool) -> Any:
    if sys.modules.get("torch") is None:
        if "torch" in sys.modules or importlib.util.find_spec("torch") is None:
            raise HotplugError(
                "torch is not installed in the program's environment; "
                f"install it with `{sys.executable} -m pip install torch`"
            )
        if not may_load:
            raise HotplugError(
                "the program has not imported torch, so it runs no operators; "
                "leave out --using torch, or add --set load=true to import it there"
            )
    return importlib.import_module("torch")
