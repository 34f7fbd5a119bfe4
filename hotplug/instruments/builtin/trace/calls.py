"""Turns the events of frames into one record for each call of a target.

Everything here runs on the program's threads, and takes no lock. A frame is known by its id, so
that nothing of the program is kept alive, and it belongs to the call that its `f_back` belongs
to, so that tasks which share a thread are told apart. Only the thread that runs a call's frames
writes to that call, and the shared tables change by single dict, set and deque operations.
"""

from __future__ import annotations

import inspect
import itertools
import time
from collections import deque
from time import perf_counter
from types import CodeType, FrameType
from typing import Any, NamedTuple

from hotplug.base import reports
from hotplug.concurrency.threads import current_name, runs_no_plugins, thread_id
from hotplug.instruments.builtin.trace import frames
from hotplug.instruments.builtin.trace.frame_state import NOWHERE, FrameState
from hotplug.instruments.builtin.trace.records import (
    CallNode,
    CallRecord,
    CodeLocation,
    location_of,
)
from hotplug.instruments.builtin.trace.signals import came_from_handler
from hotplug.instruments.builtin.trace.targets import is_hook_point
from hotplug.instruments.builtin.trace.values import ValueFormatter
from hotplug.instruments.stack.spans import span

MAX_WAITING = 1000
_MAX_FRAMES = 20_000
_MAX_ARGUMENTS = 20
_MAX_IN_LIBRARY = 8
"""How far a library is followed in search of the user's code. Each frame costs time."""


class TraceOptions(NamedTuple):
    """What the user has asked a trace to record."""

    max_calls: int | None = None
    args: bool = False
    lines: bool = False
    slower_than: float = 0.0
    """This is in seconds, unlike the option of the same name."""
    depth: int = 8
    libraries: bool = False
    errors: bool = False


class CallTracker:
    """Follows the frames of traced calls, from the events of either back end."""

    def __init__(self, options: TraceOptions) -> None:
        self.options = options
        self.targets: dict[int, tuple[str, CodeType]] = {}
        """Each target's name, by the id of its code, which is held so that the id stays its own."""
        self.running: dict[int, FrameState] = {}
        self.busy: set[int] = set()
        """The threads that are formatting values. What they call meanwhile is not traced."""
        self.finished: deque[CallRecord] = deque()
        self.seen = self.dropped = 0
        self.is_over = False
        self.fault: str | None = None
        self._values = ValueFormatter()
        self._numbers = itertools.count(1)

    def fail(self, error: Exception) -> None:
        """End the trace because of an error in it, unless the error is the program's own.

        A `RecursionError` is dropped, as the program is about to meet it too. What a signal handler
        has raised is passed on.
        """
        if isinstance(error, RecursionError):
            return
        if came_from_handler(error):
            raise error
        self.fault, self.is_over = self.fault or reports.summary(error), True

    def start(self, frame: FrameType) -> FrameState | None:
        """Note that a function has begun. Return `None` if it is no part of a traced call.

        The caller starts the clock, so that its own preparations are not counted.
        """
        if (stale := self.running.get(id(frame))) is not None:
            self._abandon(id(frame), stale)
        if self.is_over:
            return None
        parent = self.running.get(id(frame.f_back))
        if parent is not None and frame.f_back and parent.code is frame.f_back.f_code:
            running = self._enter(frame, parent)
        else:
            running = self._begin(frame)
        if running is not None:
            running.call.open.add(id(frame))
            self.running[id(frame)] = running
        return running

    def pause(self, frame: FrameType, running: FrameState) -> None:
        """Stop a generator's clock while it is suspended. A coroutine's clock runs on."""
        code = running.code
        if code.co_flags & inspect.CO_GENERATOR and code.co_name != "__await__":
            running.stop_clock(perf_counter())
        elif code.co_name == "__await__" or frames.is_awaiting(frame):
            self._begin_await(frame, running)

    def _begin_await(self, frame: FrameType, running: FrameState) -> None:
        """Give a wait a row of its own, unless the row of a callee already has its time.

        The frames of a task are suspended from the inside out, so each can tell its caller.
        """
        now, node = perf_counter(), running.node
        running.end_await(now)
        has_row = 0 < frame.f_lasti - running.callee_suspended_at <= frames.SEND_TO_YIELD
        running.callee_suspended_at = NOWHERE
        above = self.running.get(id(frame.f_back))
        if above is not None and frame.f_back and (has_row or node is not None):
            above.callee_suspended_at = frame.f_back.f_lasti
        if has_row or node is None or running.in_library or running.depth >= self.options.depth:
            return
        line = None if node.kind == "hook point" else frame.f_lineno
        row = running.parent.children.get(("await", line)) if running.parent else None
        if row is None:
            location = location_of(frame, line) if line else CodeLocation("")
            row = CallNode("await", location._replace(function="await"), line)
            row = running.attach(("await", line), row)
        running.awaiting, running.awaiting_since = row, now

    def resume(self, running: FrameState) -> None:
        running.end_await(perf_counter())
        if running.since is None:
            running.start_clock()

    def end(self, frame: FrameType, running: FrameState, failed: bool) -> None:
        """Note that a frame has returned or raised. For a root, the caller must then `finish`."""
        running.stop_clock(perf_counter())
        while running.spans:
            running.close_span()
        self.running.pop(id(frame), None)
        running.call.open.discard(id(frame))
        if failed and running.node is not None:
            running.node.errors += 1

    def line(self, running: FrameState, number: int) -> None:
        if running.lines is not None:
            if running.line is not None:
                running.line[1] += perf_counter() - running.since_line
            running.line = running.lines.setdefault(number, [0, 0.0])
            running.line[0] += 1
            running.since_line = perf_counter()

    def enter_c(self, frame: FrameType, running: FrameState, function: Any) -> None:
        if running.node is not None and running.parent is not None:
            name, line = function.__qualname__, frame.f_lineno
            node = running.parent.children.get((name, line))
            if node is None:
                module = getattr(function, "__module__", None)
                location = CodeLocation(
                    name if module in (None, "builtins") else f"{module}.{name}"
                )
                node = running.attach((name, line), CallNode("c", location, line))
            running.c_node, running.c_began = node, perf_counter()

    def leave_c(self, running: FrameState, failed: bool) -> None:
        if (node := running.c_node) is not None:
            node.seconds += perf_counter() - running.c_began
            node.count += 1
            node.errors += failed
            running.c_node = None

    def finish(self, call: CallRecord, outcome: str, value: object = None) -> None:
        """Queue a call for the reader. `value` is its result, or its exception if it "raised"."""
        if call.is_done:
            return
        call.is_done, now = True, perf_counter()
        for key in call.open.copy():
            if (running := self.running.get(key)) is not None and running.call is call:
                running.stop_clock(now)
                self.running.pop(key, None)
        self.seen += 1
        if self.is_over or call.root.seconds < self.options.slower_than:
            return
        if self.options.errors and not _has_raised(call, outcome, value):
            return
        if len(self.finished) >= MAX_WAITING:
            self.dropped += 1
            return
        self._describe(call, outcome, value)
        number, wanted = next(self._numbers), self.options.max_calls
        if wanted is None or number <= wanted:
            self.finished.append(call)
        if wanted is not None and number >= wanted:
            self.is_over = True

    def close(self) -> None:
        """Report the calls still under way when the trace ends: one may be the call that hangs."""
        for running in self.running.copy().values():
            if running.is_root:
                self.finish(running.call, "unfinished")
        self.is_over = True
        self.running.clear()

    def _abandon(self, key: int, stale: FrameState) -> None:
        """Forget a frame whose id is in use again. A generator can be dropped without any event."""
        self.running.pop(key, None)
        stale.call.open.discard(key)
        if stale.is_root:
            self.finish(stale.call, "closed")

    def _begin(self, frame: FrameType) -> FrameState | None:
        code, me = frame.f_code, thread_id()
        target = self.targets.get(id(code))
        if target is None or me in self.busy:
            return None
        self.busy.add(me)
        try:
            thread = current_name()
            if runs_no_plugins(thread):
                return None
            if len(self.running) >= _MAX_FRAMES:
                self.dropped += 1
                return None
            callers = frames.callers_of(frame)
            call = CallRecord(target[0], _node(frame, None), callers, thread, time.time())
            call.task, call.package = frames.task_name(), frames.package_of(frame)
            if self.options.args:
                call.args = self._arguments(frame)
        finally:
            self.busy.discard(me)
        running = FrameState(call, code, call.root, 0)
        if self.options.lines and not is_hook_point(code):
            running.lines = call.lines.setdefault(call.root.location, {})
        return running

    def _enter(self, frame: FrameType, above: FrameState) -> FrameState | None:
        code, call = frame.f_code, above.call
        if len(self.running) >= _MAX_FRAMES:
            call.is_cut = True
            return None
        assert frame.f_back is not None
        is_shown = above.node is not None and above.node.kind != "hook point"
        at = frame.f_back.f_lineno if is_shown else above.at
        if code is span.__enter__.__code__:
            above.open_span(frame.f_locals["self"].name, at)
        elif code is span.__exit__.__code__:
            above.close_span()
        is_hidden, in_library = frames.is_hidden(frame), above.in_library
        if not is_hidden:
            in_library = in_library + 1 if self._is_foreign(frame, call) else 0
        if is_hidden or in_library > 1:
            running = FrameState(call, code, None, above.depth)
            is_end = in_library > _MAX_IN_LIBRARY or frames.ends_tree(frame)
            running.parent = None if is_end else above.parent
            running.at, running.in_library = at, in_library
            return running
        node = None
        if above.parent is not None and above.depth >= self.options.depth:
            call.is_cut = True
        elif above.parent is not None:
            key = (code, id(code), at)
            node = above.parent.children.get(key) or above.attach(key, _node(frame, at))
        running = FrameState(call, code, node, above.depth + 1)
        running.in_library = in_library
        if node is not None:
            node.count += 1
            if self.options.lines and above.calls_plugins:
                running.lines = call.lines.setdefault(node.location, {})
        return running

    def _is_foreign(self, frame: FrameType, call: CallRecord) -> bool:
        """Whether a frame is in a library, which has rows only where it is entered or left."""
        is_library = not self.options.libraries and frames.is_library(frame)
        return is_library and frames.package_of(frame) != call.package

    def _arguments(self, frame: FrameType) -> dict[str, str]:
        code, values = frame.f_code, frame.f_locals
        stars = {inspect.CO_VARARGS: "*", inspect.CO_VARKEYWORDS: "**"}
        marks = [""] * (code.co_argcount + code.co_kwonlyargcount)
        marks += [mark for flag, mark in stars.items() if code.co_flags & flag]
        named = list(zip(marks, code.co_varnames, strict=False))[:_MAX_ARGUMENTS]
        return {mark + name: self._values.show(values.get(name)) for mark, name in named}

    def _describe(self, call: CallRecord, outcome: str, value: Any) -> None:
        me = thread_id()
        self.busy.add(me)
        try:
            call.outcome = outcome
            if outcome == "raised" and isinstance(value, GeneratorExit):
                call.outcome = "closed"
            elif outcome == "raised":
                call.error = None if value is None else self._values.error(value)
            elif outcome == "returned" and self.options.args:
                call.result = self._values.show(value)
        finally:
            self.busy.discard(me)


def _has_raised(call: CallRecord, outcome: str, value: object) -> bool:
    """Whether a call raised. Of a hook point, which contains errors, an implementation counts."""
    if outcome == "raised":
        return not isinstance(value, GeneratorExit)
    return call.root.kind == "hook point" and any(row.errors for row in call.root.children.values())


def _node(frame: FrameType, at: int | None) -> CallNode:
    code = frame.f_code
    if is_hook_point(code):
        return CallNode("hook point", CodeLocation(code.co_name), at)
    return CallNode("function", location_of(frame, code.co_firstlineno), at)
