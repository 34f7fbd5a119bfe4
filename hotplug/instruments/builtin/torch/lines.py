"""Calls back as any thread, also one that already runs, comes to a line of the user's own code.

Python 3.12 has `sys.monitoring` for this. Python 3.11 can set another thread's trace function
only through its C interface.
"""

from __future__ import annotations

import contextlib
import itertools
import sys
import threading
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any

from hotplug.base.errors import HotplugError
from hotplug.base.origin import MARK
from hotplug.base.paths import is_library
from hotplug.concurrency import threads
from hotplug.instruments.stack import stop_the_world
from hotplug.instruments.stack.snapshot import add_callers
from hotplug.instruments.tool_ids import take_tool_id

_GENERATED = ("<hotplug", "<string>")

OnLine = Callable[[FrameType | None], object]
"""A callback that gets the user's frame that now runs, or `None` once the last has ended."""


class _BaseFollower:
    """What both ways of following lines share: telling the user's own code from the rest."""

    def __init__(self, on_line: OnLine) -> None:
        self._on_line = on_line
        self._own_files: dict[str, bool] = {}

    def is_own(self, code: CodeType, names: dict[str, Any]) -> bool:
        file = code.co_filename
        if (is_own := self._own_files.get(file)) is None:
            is_marked = MARK in names or names.get("__name__") == "__main__"
            is_own = not file.startswith(_GENERATED) and (is_marked or not is_library(file))
            self._own_files[file] = is_own
        return is_own

    def nearest(self, frame: FrameType | None) -> FrameType | None:
        while frame is not None and not self.is_own(frame.f_code, frame.f_globals):
            frame = frame.f_back
        return frame


if sys.version_info >= (3, 12):

    class _MonitoringFollower(_BaseFollower):
        """Follows lines through `sys.monitoring`."""

        _tool: int | None = None

        def start(self) -> None:
            monitoring, events = sys.monitoring, sys.monitoring.events
            tool = self._tool = take_tool_id("hotplug lines")
            self._callbacks = {
                events.LINE: self._arrive,
                events.PY_RESUME: self._arrive,
                events.PY_RETURN: self._leave,
                events.PY_YIELD: self._leave,
                events.PY_UNWIND: self._leave,
            }
            callback: Any
            for event, callback in self._callbacks.items():
                monitoring.register_callback(tool, event, callback)
            monitoring.set_events(tool, sum(self._callbacks))

        def stop(self) -> None:
            if self._tool is not None:
                sys.monitoring.set_events(self._tool, 0)
                for event in self._callbacks:
                    sys.monitoring.register_callback(self._tool, event, None)
                sys.monitoring.free_tool_id(self._tool)
                self._tool, self._callbacks = None, {}

        # Neither callback returns DISABLE. That would outlast this tool, and hide events from the
        # next one to take its id.
        def _arrive(self, code: CodeType, where: int) -> None:
            with contextlib.suppress(RecursionError):
                if self.is_own(code, (frame := sys._getframe(1)).f_globals):
                    self._on_line(frame)

        def _leave(self, code: CodeType, where: int, value: object) -> None:
            with contextlib.suppress(RecursionError):
                if self.is_own(code, (frame := sys._getframe(1)).f_globals):
                    self._on_line(self.nearest(frame.f_back))

    LineFollower = _MonitoringFollower

else:

    class _SettraceFollower(_BaseFollower):
        """Follows lines through a trace function that it sets on every thread."""

        _tracer: Any = None

        def start(self) -> None:
            tracers = [frame.f_trace for frame in _running_frames()] + [threading.gettrace()]
            if any(t and not isinstance(getattr(t, "__self__", 0), LineFollower) for t in tracers):
                raise HotplugError(
                    "a debugger or coverage tool is tracing this program, and Python 3.11 has "
                    "room for one tracer only; run the program without it"
                )
            self._tracer = self._trace
            threading.settrace(self._tracer)
            _trace_all_threads(self._tracer)
            for frame in _running_frames():
                if self.is_own(frame.f_code, frame.f_globals):
                    frame.f_trace = self._tracer

        def stop(self) -> None:
            tracer, self._tracer = self._tracer, None
            if tracer is not None:
                # A suspended generator keeps its `f_trace`, so the tracer may still be called.
                self._on_line = lambda frame: None
                threading.settrace(None)
                _trace_all_threads(None)
                for frame in _running_frames():
                    if frame.f_trace is tracer:
                        frame.f_trace = None

        def _trace(self, frame: FrameType, event: str, argument: object) -> Any:
            try:
                if self._tracer is None:  # This thread was starting as the tracing stopped.
                    sys.settrace(None)
                elif self.is_own(frame.f_code, frame.f_globals):
                    self._on_line(self.nearest(frame.f_back) if event == "return" else frame)
                    return self._tracer
            except RecursionError:
                pass
            return None

    LineFollower = _SettraceFollower


def _running_frames() -> list[FrameType]:
    """Return all the frames of the other threads."""
    tops: dict[int, FrameType] = {}
    frames: list[FrameType] = []
    stop_the_world.atomically(
        stop_the_world.find_tops(tops),
        stop_the_world.call(tops.pop, threads.thread_id()),
        stop_the_world.call(frames.extend, tops.values()),
        add_callers(frames),
    )
    return frames


def _trace_all_threads(tracer: object) -> None:
    """Set the trace function of all other threads. 3.11 lacks `settrace_all_threads`."""
    import ctypes

    set_trace = stop_the_world.api("_PyEval_SetTrace", ctypes.c_int, "p", "p", "p")
    caller, argument = (_trace_caller(tracer), id(tracer)) if tracer else (None, None)
    states: list[int] = []
    others = filter(stop_the_world.own_state().__ne__, states)
    # This is atomic so that no thread can end while its state is in the list.
    stop_the_world.atomically(
        stop_the_world.list_states(states),
        map(set_trace, others, itertools.repeat(caller), itertools.repeat(argument)),
    )


def _trace_caller(tracer: Any) -> int | None:
    """Return the C function through which `sys.settrace` calls Python, from this thread's state.

    In `PyThreadState`, `c_tracefunc` lies two pointers before `c_traceobj`.
    """
    before = sys.gettrace()
    sys.settrace(tracer)
    words = stop_the_world.own_words()
    sys.settrace(before)
    if id(tracer) not in words:
        raise HotplugError("this build of Python 3.11 cannot trace running threads; use 3.12")
    return words[words.index(id(tracer)) - 2]
