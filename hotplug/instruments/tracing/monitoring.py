"""Watches targets through `sys.monitoring`, on Python 3.12 and later.

Events are local to the code of the targets and of what they call. A callee is found at the CALL
event before it starts, and is let go as soon as it is seen to run with no traced call under way,
so that code which is shared with the rest of the program does not stay slow.
"""

from __future__ import annotations

import inspect
import sys
import threading
from collections.abc import Callable
from types import BuiltinFunctionType, CodeType, FrameType, FunctionType, MethodDescriptorType
from typing import Any

from hotplug.base.problems import HotplugError
from hotplug.hooks.patching import original_code
from hotplug.instruments.tracing.calls import Calls
from hotplug.instruments.tracing.running import Running
from hotplug.instruments.tracing.targets import Target, wrapped_by

_MOST_FOLLOWED = 5000
_MOST_WRAPPINGS = 8
_TOOLS = (4, 3, 2)
"""The two ids that Python reserves for nobody, and then the one for profilers."""
_IMPLICIT = frozenset(
    f"__{name}__"
    for name in """getitem setitem delitem contains iter next len bool enter exit aenter aexit aiter
    anext await eq lt hash add sub mul matmul truediv getattr setattr str""".split()  # noqa: SIM905
)
monitoring: Any = getattr(sys, "monitoring", None)


class Monitor:
    def __init__(self, calls: Calls) -> None:
        self._calls = calls
        self._followed: dict[int, tuple[CodeType, int]] = {}
        self._foreseen: set[int] = set()
        self._lock = threading.RLock()
        self._is_closed = False
        events = monitoring.events
        self._local = events.PY_START | events.PY_RETURN | events.PY_YIELD | events.PY_RESUME
        self._local |= events.CALL
        self._handlers: dict[int, Callable[..., None]] = {
            events.PY_START: self._on_start,
            events.PY_RETURN: self._inside(self._on_return),
            events.PY_UNWIND: self._on_unwind,
            events.PY_YIELD: self._inside(lambda frame, running, *_: calls.pause(running)),
            events.PY_RESUME: self._inside(lambda frame, running, *_: calls.resume(running)),
            events.CALL: self._inside(self._on_call),
            events.C_RETURN: self._inside(lambda f, running, *_: calls.leave_c(running, False)),
            events.C_RAISE: self._inside(lambda f, running, *_: calls.leave_c(running, True)),
            events.LINE: self._inside(lambda frame, running, line: calls.line(running, line)),
        }
        self._tool = _take_tool()
        for event, handler in self._handlers.items():
            monitoring.register_callback(self._tool, event, handler)
        if sys.version_info >= (3, 15):
            self._local |= events.PY_UNWIND
        else:
            monitoring.set_events(self._tool, events.PY_UNWIND)

    def add(self, target: Target) -> None:
        self._follow(target.code, lines=self._calls.options.lines)

    def remove(self, target: Target) -> None:
        """Its code is let go when it next runs, or at the end: a call may be under way."""

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            for code, _ in self._followed.values():
                monitoring.set_local_events(self._tool, code, 0)
            self._followed.clear()
        monitoring.set_events(self._tool, 0)
        for event in self._handlers:
            monitoring.register_callback(self._tool, event, None)
        self._handlers.clear()
        monitoring.free_tool_id(self._tool)

    def after_fork(self) -> None:
        self._lock = threading.RLock()

    def _follow(self, code: CodeType, lines: bool = False) -> None:
        wanted = self._local | (monitoring.events.LINE if lines else 0)
        if wanted & ~self._followed.get(id(code), (code, 0))[1]:
            with self._lock:
                is_full = len(self._followed) >= _MOST_FOLLOWED
                if not self._is_closed and (not is_full or id(code) in self._calls.targets):
                    self._followed[id(code)] = code, wanted
                    monitoring.set_local_events(self._tool, code, wanted)

    def _let_go(self, code: CodeType) -> None:
        if not self._calls.running and id(code) not in self._calls.targets:
            with self._lock:
                if (entry := self._followed.pop(id(code), None)) is not None:
                    self._foreseen.clear()
                    monitoring.set_local_events(self._tool, code, 0)
                    if self._calls.running:  # one began meanwhile, and may count on this code
                        self._followed[id(code)] = entry
                        monitoring.set_local_events(self._tool, code, entry[1])

    def _inside(self, handle: Callable[..., None]) -> Callable[..., None]:
        """A callback for an event that matters only in a frame of a traced call."""
        frames = self._calls.running

        def callback(code: CodeType, *details: object) -> None:
            try:
                frame = sys._getframe(1)
                running = frames.get(id(frame))
                if running is not None and running.code is code:
                    handle(frame, running, *details)
                else:
                    self._let_go(code)
            except Exception as error:
                self._calls.fail(error)

        return callback

    def _on_start(self, code: CodeType, offset: int) -> None:
        try:
            frame = sys._getframe(1)
            running = self._calls.start(frame)
            if running is None:
                self._let_go(code)
                return
            if running.is_root:
                self._listen_for_errors()
            if running.node is not None and id(code) not in self._foreseen:
                self._foreseen.add(id(code))
                self._foresee(frame)
        except Exception as error:
            self._calls.fail(error)

    def _on_return(self, frame: FrameType, running: Running, offset: int, value: object) -> None:
        self._calls.end(frame, running, failed=False)
        if running.is_root:
            self._calls.finish(running.call, "returned", value)

    def _on_unwind(self, code: CodeType, offset: int, error: BaseException) -> None:
        try:
            if not self._calls.running:
                self._listen_for_errors()
            elif id(code) in self._followed:
                frame = sys._getframe(1)
                running = self._calls.running.get(id(frame))
                if running is not None and running.code is code:
                    self._calls.end(frame, running, not isinstance(error, GeneratorExit))
                    if running.is_root:
                        self._calls.finish(running.call, "raised", error)
        except Exception as fault:
            self._calls.fail(fault)

    def _listen_for_errors(self) -> None:
        """Before 3.15 PY_UNWIND is for all code, so it has a callback only while that is needed."""
        with self._lock:
            if not self._is_closed:
                callback = self._on_unwind if self._calls.running else None
                monitoring.register_callback(self._tool, monitoring.events.PY_UNWIND, callback)

    def _on_call(
        self, frame: FrameType, running: Running, offset: int, callee: object, first: object
    ) -> None:
        if running.parent is None:
            return
        if type(first) is FunctionType:
            self._follow(first.__code__)  # as in map(f, ...)
        if type(callee) in (BuiltinFunctionType, MethodDescriptorType):
            self._calls.enter_c(frame, running, callee)
        elif issubclass(type(callee), type):
            for name in ("__new__", "__init__", "__enter__", "__exit__"):
                self._follow_callable(_class_attribute(callee, name))
        else:
            self._follow_callable(callee, self._calls.options.lines and running.calls_plugins)

    def _follow_callable(self, callee: object, lines: bool = False) -> None:
        """Wrapped functions too: before 3.12.3, `f(*args)` gives no CALL event."""
        for _ in range(_MOST_WRAPPINGS):
            if type(callee) is FunctionType:
                self._follow(callee.__code__, lines)
                if callee.__code__.co_flags & inspect.CO_VARARGS:
                    self._follow(original_code(callee), lines)
            if (callee := wrapped_by(callee)) is None:
                break

    def _foresee(self, frame: FrameType) -> None:
        """Properties and operators start with no CALL event. Follow those of the arguments."""
        code, values = frame.f_code, frame.f_locals
        names = _IMPLICIT.union(code.co_names)
        for kind in {type(values.get(name)) for name in code.co_varnames[: code.co_argcount]}:
            for base in kind.__mro__[:-1]:
                for name in names & vars(base).keys():
                    value = vars(base)[name]
                    self._follow_callable(value.fget if type(value) is property else value)


def _class_attribute(kind: Any, name: str) -> object:
    return next((vars(base)[name] for base in kind.__mro__ if name in vars(base)), None)


def _take_tool() -> int:
    for tool in _TOOLS:
        try:
            monitoring.use_tool_id(tool, "hotplug trace")
        except ValueError:
            continue
        return tool
    holders = ", ".join(repr(monitoring.get_tool(tool)) for tool in _TOOLS)
    raise HotplugError(f"sys.monitoring has no free tool id ({holders}); end one of those first")
