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
from types import FrameType
from typing import Any, ClassVar

from hotplug.base.problems import HotplugError
from hotplug.instruments import spans, timelines
from hotplug.instruments.interface import Instrument, Session
from hotplug.instruments.lines import Lines
from hotplug.instruments.profiles import ROOT, Frame, Profile, Track
from hotplug.instruments.snapshots import Snapshot, walk_own
from hotplug.instruments.timelines import Event
from hotplug.instruments.walking import Walker

MOST_MARKS = 100_000
MOST_GROWTH = 512 << 20
"""Bytes by which the process may grow. torch has no limit of its own on what it records."""
_MARK = "hotplug line "
_EDGE = "hotplug edge"
_SHORTEST = 2e-6
"""A line that takes less time has called no operator."""
_QUIET = 0.05
"""How long threads get to leave torch's callbacks. Stopping under them crashes the process."""


class _Thread:
    """Changed only by the thread that it stands for."""

    def __init__(self, name: str, native_id: int) -> None:
        self.name, self.native_id = name, native_id
        self.frame: FrameType | None = None
        self.line, self.since = 0, 0.0
        self.marks: dict[tuple[Frame, ...], str] = {}


class Operators(Instrument):
    """load: import torch if the program has not yet."""

    duration = 5.0
    interval = 0.1
    claims: ClassVar = {"torch.profiler": "torch has one profiler for the whole process"}

    def __init__(self, load: bool = False) -> None:
        self._may_load = load
        self._profile = Profile("operator")
        self._walker = Walker(self._profile)
        self._threads: dict[int, _Thread] = {}
        self._marked: dict[str, tuple[_Thread, tuple[Frame, ...]]] = {}
        self._marks = 0
        self._marks_of: dict[int, list[Event]] = defaultdict(list)
        self._profiler: Any = None
        self._lines: Lines | None = None

    def start(self, session: Session) -> None:
        self._session, self._torch = session, _import_torch(self._may_load)
        self._start_profiler()
        self._memory = _resident()
        self._lines = Lines(self._on_line)
        self._lines.start()
        tops = Snapshot().tops
        for thread in threading.enumerate():
            if frame := self._lines.nearest(tops.get(thread.ident or 0)):
                state = _Thread(thread.name, thread.native_id or 0)
                state.frame, state.line = frame, frame.f_lineno
                self._threads.setdefault(thread.ident or 0, state)
        self._mark_edge()

    def tick(self) -> None:
        if self._marks > MOST_MARKS or _resident() - self._memory > MOST_GROWTH:
            self._profile.note("stopped early: the record of operators had reached its limit")
            self._session.finish()

    def stop(self) -> None:
        try:
            if self._lines:
                self._mark_edge()
                self._lines.stop()
        finally:
            self._unfinished = {t: self._stack_of(t) for t in list(self._threads.values())}
            for thread in self._unfinished:
                thread.frame = None
            self._stop_profiler()

    def after_fork(self) -> None:
        """The thread that could stop torch's profiler did not come along, so it only pauses."""
        if self._lines:
            self._lines.stop()
        if self._profiler is not None:
            cpu = self._torch.profiler.ProfilerActivity.CPU
            self._profiler.toggle_collection_dynamic(False, [cpu])

    def result(self) -> Profile:
        results, self._profiler = self._profiler.kineto_results, None
        events = timelines.read(results, self._profile.started, self._profile.duration + _QUIET)
        edges = [event.start for event in events if event.name == _EDGE]
        rest: dict[tuple[str, int], list[Event]] = defaultdict(list)
        for event in events:
            if event.name in self._marked:
                self._marks_of[event.thread].append(event)
            elif edges[0] < event.start < edges[-1] and not event.name.startswith(_MARK):
                rest[event.device, event.thread].append(event)
        layout = timelines.Layout(self._profile, self._line_of)
        for (device, number), own in rest.items():
            layout.add(self._track(device, number), own)
        self._walker.gather_sources()
        if not rest:
            self._profile.note("no torch operator ran in that time")
        return self._profile

    def _track(self, device: str, number: int) -> Track:
        if device or not self._marks_of[number]:
            name = f"{device} stream {number}" if device else f"torch thread {number}"
            return self._profile.track(number, name)
        thread = self._marked[self._marks_of[number][-1].name][0]
        return self._profile.track(thread.native_id, thread.name)

    def _start_profiler(self) -> None:
        torch = self._torch
        if getattr(torch.autograd.profiler, "_is_profiler_enabled", False):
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

    def _stop_profiler(self) -> None:
        if self._profiler is not None:
            self._profile.duration = time.time() - self._profile.started
            kinds = self._torch.profiler.ProfilerActivity
            # All three, because torch warns when some go on without the others.
            self._profiler.toggle_collection_dynamic(False, [kinds.CPU, kinds.CUDA, kinds.XPU])
            time.sleep(_QUIET)
            self._profiler.__exit__(None, None, None)

    def _mark_edge(self) -> None:
        """Only between the two edges are lines followed, and so operators counted."""
        with self._mark(_EDGE):
            pass

    def _on_line(self, frame: FrameType | None) -> None:
        """On the program's threads. Not through `guard`, which would go quiet before the edge."""
        try:
            self._end_line(frame)
        except RecursionError:
            pass  # the program's own, a moment early
        except Exception as error:
            self._session.fail(error)

    def _end_line(self, frame: FrameType | None) -> None:
        now, thread = time.perf_counter(), self._threads.get(threading.get_ident())
        if thread is None or (
            thread.frame is None and thread.native_id != threading.get_native_id()
        ):
            thread = _Thread(threading.current_thread().name, threading.get_native_id())
            self._threads[threading.get_ident()] = thread
        if now - thread.since > _SHORTEST:
            stack = self._stack_of(thread)
            if (name := thread.marks.get(stack)) is None:
                name = thread.marks[stack] = f"{_MARK}{id(thread)} {len(thread.marks)}"
                self._marked[name] = thread, stack
            with self._mark(name):
                self._marks += 1
        thread.frame, thread.line = frame, frame.f_lineno if frame else 0
        thread.since = time.perf_counter()

    def _stack_of(self, thread: _Thread) -> tuple[Frame, ...]:
        """The stack of the line that the thread is on, or has just ended."""
        frames = self._walker.frames(walk_own(thread.frame), spans.OPEN)[0]
        for index in reversed(range(len(frames))):
            if frames[index].kind == "python":
                frames[index] = frames[index]._replace(line=thread.line or frames[index].line)
                break
        return tuple(frames)

    def _line_of(self, event: Event) -> int:
        """A thread that runs no Python, as a device's backward pass, works for the forward one."""
        own = self._marks_of[event.thread] or self._marks_of[event.forward_thread]
        if not own:
            return ROOT
        index = bisect.bisect_left(own, event.start, key=lambda mark: mark.start)
        thread, stack = self._marked[own[min(index, len(own) - 1)].name]
        frames = stack if index < len(own) else self._unfinished.get(thread, ())
        return self._walker.stack([f for f in frames if not _is_inside_torch(f)])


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


def _resident() -> int:
    """The bytes of memory that the process holds; where that is not known, the most it has held."""
    try:
        with open("/proc/self/statm") as stream:
            return int(stream.read().split()[1]) * os.sysconf("SC_PAGESIZE")
    except OSError:
        import resource

        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        return peak if sys.platform == "darwin" else peak * 1024
