"""Watches targets through `sys.monitoring`, on Python 3.12 and later.

Events are switched on only for the code of the targets and of what they call. A callee is followed
from the CALL event that comes before its start. It is unfollowed once it keeps running for others
while no traced call needs it, so that code shared with the rest of the program does not stay slow.

A thread marks code as needed before it checks whether that code is followed. `_unfollow` takes the
code off the list before it checks for such marks. So whichever comes first, no start is missed.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterable
from types import (
    BuiltinFunctionType,
    CodeType,
    FrameType,
    FunctionType,
    MethodDescriptorType,
    MethodType,
)
from typing import Any

from hotplug.concurrency import locks
from hotplug.instruments.builtin.trace.callees import CalleePredictor, codes_of
from hotplug.instruments.builtin.trace.calls import CallTracker
from hotplug.instruments.builtin.trace.frame_state import FrameState
from hotplug.instruments.builtin.trace.targets import TraceTarget
from hotplug.instruments.tool_ids import take_tool_id
from hotplug.patching.attributes import class_attribute
from hotplug.patching.layers import KINDS

_MAX_FOLLOWED = 5000
_MAX_UNRELATED_EVENTS = 16
"""Code is unfollowed after this many events that belong to no traced call."""
monitoring: Any = getattr(sys, "monitoring", None)


class _MonitoredCode:
    """A code object that has events switched on, and how many came from outside traced calls."""

    __slots__ = ("code", "events", "unrelated_events")

    def __init__(self, code: CodeType, events: int) -> None:
        self.code, self.events, self.unrelated_events = code, events, 0


class MonitoringBackend:
    """Feeds a `CallTracker` from the events of `sys.monitoring`."""

    def __init__(self, calls: CallTracker) -> None:
        self._calls = calls
        self._followed: dict[int, _MonitoredCode] = {}
        self._predictor = CalleePredictor()
        self._locks = locks.rlocks_by_pid()
        self._is_closed = False
        events = monitoring.events
        self._local = events.PY_START | events.PY_RETURN | events.PY_YIELD | events.PY_RESUME
        self._local |= events.CALL
        self._handlers: dict[int, Callable[..., None]] = {
            events.PY_START: self._on_start,
            events.PY_RETURN: self._inside(self._on_return),
            events.PY_UNWIND: self._on_unwind,
            events.PY_YIELD: self._inside(lambda frame, running, *_: calls.pause(frame, running)),
            events.PY_RESUME: self._inside(lambda frame, running, *_: calls.resume(running)),
            events.PY_THROW: self._inside(lambda frame, running, *_: calls.resume(running)),
            events.CALL: self._inside(self._on_call),
            events.C_RETURN: self._inside(lambda f, running, *_: calls.leave_c(running, False)),
            events.C_RAISE: self._inside(lambda f, running, *_: calls.leave_c(running, True)),
            events.LINE: self._inside(lambda frame, running, line: calls.line(running, line)),
        }
        self._tool = take_tool_id("hotplug trace")
        for event, handler in self._handlers.items():
            monitoring.register_callback(self._tool, event, handler)
        if sys.version_info >= (3, 15):
            self._local |= events.PY_UNWIND | events.PY_THROW
        else:
            monitoring.set_events(self._tool, events.PY_UNWIND | events.PY_THROW)

    def add(self, target: TraceTarget) -> None:
        self._follow(target.code, lines=self._calls.options.lines)

    def remove(self, target: TraceTarget) -> None:
        self._unfollow(list(self._followed))

    def close(self) -> None:
        with self._locks[os.getpid()]:
            self._is_closed = True
            while self._followed:
                monitoring.set_local_events(self._tool, self._followed.popitem()[1].code, 0)
        monitoring.set_events(self._tool, 0)
        for event in self._handlers:
            monitoring.register_callback(self._tool, event, None)
        self._handlers.clear()
        monitoring.free_tool_id(self._tool)

    def _follow(self, code: CodeType, lines: bool = False) -> None:
        wanted, key = self._local | (monitoring.events.LINE if lines else 0), id(code)
        if (known := self._followed.get(key)) and not wanted & ~known.events:
            return
        with self._locks[os.getpid()]:
            has_room = len(self._followed) < _MAX_FOLLOWED or key in self._calls.targets
            if has_room and not self._is_closed:
                wanted |= monitoring.get_local_events(self._tool, code)
                monitoring.set_local_events(self._tool, code, wanted)
                self._followed[key] = _MonitoredCode(code, wanted)

    def _expect(self, running: FrameState, codes: Iterable[CodeType], lines: bool = False) -> None:
        """Follow code that may start at any time until the traced call ends."""
        for code in codes:
            running.call.expected.add(id(code))
            self._follow(code, lines)

    def _count_unrelated(self, code: CodeType) -> None:
        if (known := self._followed.get(id(code))) and id(code) not in self._calls.targets:
            known.unrelated_events += 1
            if known.unrelated_events > _MAX_UNRELATED_EVENTS + len(
                self._calls.running
            ):  # `_unfollow` goes through all running frames, so it is tried less often with many.
                known.unrelated_events = 0
                self._unfollow([id(code)])

    def _unfollow(self, keys: list[int]) -> None:
        """Switch off the events of each of these code objects, unless a traced call needs it."""
        with self._locks[os.getpid()]:
            taken = {key: self._followed.pop(key) for key in keys if key in self._followed}
            try:
                frames = self._calls.running.copy().values()
                needed = {id(code) for each in frames for code in (each.code, each.callee)}
                calls = {each.call for each in frames}
                for key in taken.keys() - needed - self._calls.targets.copy().keys():
                    if not any(key in call.expected for call in calls):
                        monitoring.set_local_events(self._tool, taken[key].code, 0)
                        del taken[key]
            finally:
                self._followed.update(taken)

    def _inside(self, handle: Callable[..., None]) -> Callable[..., None]:
        """Return a callback for an event that matters only in a frame of a traced call."""
        frames = self._calls.running

        def callback(code: CodeType, *details: object) -> None:
            try:
                frame = sys._getframe(1)
                running = frames.get(id(frame))
                if running is not None and running.code is code:
                    handle(frame, running, *details)
                else:
                    self._count_unrelated(code)
            except Exception as error:
                self._calls.fail(error)

        return callback

    def _on_start(self, code: CodeType, offset: int) -> None:
        try:
            frame = sys._getframe(1)
            running = self._calls.start(frame)
            if running is None:
                self._count_unrelated(code)
                return
            if running.is_root:
                self._listen_for_errors()
                if len(self._followed) >= _MAX_FOLLOWED:
                    self._unfollow(list(self._followed))
            if running.parent is not None and id(code) not in running.call.predicted:
                running.call.predicted.add(id(code))
                self._expect(running, self._predictor.of(frame))
            running.start_clock()
        except Exception as error:
            self._calls.fail(error)

    def _on_return(self, frame: FrameType, running: FrameState, offset: int, value: object) -> None:
        self._calls.end(frame, running, failed=False)
        if running.is_root:
            self._calls.finish(running.call, "returned", value)

    def _on_unwind(self, code: CodeType, offset: int, error: BaseException) -> None:
        try:
            if not self._calls.running:
                self._listen_for_errors()
                return
            frame = sys._getframe(1)
            running = self._calls.running.get(id(frame))
            if running is not None and running.code is code:
                self._calls.end(frame, running, not isinstance(error, GeneratorExit))
                if running.is_root:
                    self._calls.finish(running.call, "raised", error)
        except Exception as fault:
            self._calls.fail(fault)

    def _listen_for_errors(self) -> None:
        """Keep a callback for PY_UNWIND only while a traced call runs.

        Before Python 3.15 that event cannot be limited to some code, so it slows every exception.
        """
        with self._locks[os.getpid()]:
            if not self._is_closed:
                callback = self._on_unwind if self._calls.running else None
                monitoring.register_callback(self._tool, monitoring.events.PY_UNWIND, callback)

    def _on_call(
        self, frame: FrameType, running: FrameState, offset: int, callee: Any, first: object
    ) -> None:
        if running.parent is None:
            return
        if type(first) is FunctionType or type(first) is MethodType:
            # The callee may call a function that it is given, as `map(f, items)` does.
            self._expect(running, codes_of(first))
        kind = type(callee)
        if kind is BuiltinFunctionType or kind is MethodDescriptorType:
            self._calls.enter_c(frame, running, callee)
        elif issubclass(kind, type):
            for name in ("__new__", "__init__", "__enter__", "__exit__"):
                self._expect(running, codes_of(class_attribute(callee, name)))
        else:
            lines = self._calls.options.lines and running.calls_plugins
            codes = list(codes_of(callee))
            # The code starts at once, unlike that of a generator or a coroutine.
            if len(codes) == 1 and not codes[0].co_flags & KINDS:
                running.callee = codes[0]
                self._follow(codes[0], lines)
            else:
                self._expect(running, codes, lines)
