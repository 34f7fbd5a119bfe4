"""Watches targets on Python 3.11, which has no `sys.monitoring`.

Each target gets a layer in the patch table that it shares with `around`. The layer sets a profile
function on its own thread, for just as long as the target runs there.
"""

from __future__ import annotations

import dis
import gc
import inspect
import sys
import threading
from collections.abc import Callable
from types import CellType, CodeType, FrameType, FunctionType
from typing import Any

from hotplug.base.problems import HotplugError
from hotplug.hooks.patching import KINDS, Layer, original_code
from hotplug.instruments.tracing.calls import Calls
from hotplug.instruments.tracing.running import Running
from hotplug.instruments.tracing.targets import Target

_BENEATH_AROUND = -1
_MOST_CLOSURES = 1000
_RETURN, _YIELD = dis.opmap["RETURN_VALUE"], dis.opmap["YIELD_VALUE"]
_START = bytes([dis.opmap["RESUME"], 0])


class Swapper:
    def __init__(self, calls: Calls) -> None:
        self._calls = calls
        self._layers: dict[FunctionType, Layer] = {}
        self._lock = threading.RLock()
        self._is_closed = False

    def add(self, target: Target) -> None:
        """A nested function is seen while its definer runs, and in the closures that exist."""
        self._cover(target.function)
        if target.is_nested:
            for holder in gc.get_referrers(target.code):
                self._cover_closure(holder)

    def remove(self, target: Target) -> None:
        with self._lock:
            for function in list(self._layers):
                if function is target.function or original_code(function) is target.code:
                    self._layers.pop(function).remove()

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            while self._layers:
                self._layers.popitem()[1].remove()

    def after_fork(self) -> None:
        self._lock = threading.RLock()

    def _cover(self, function: FunctionType) -> None:
        with self._lock:
            if not self._is_closed and function not in self._layers:
                layer = self._layers[function] = Layer(function, CellType(), _BENEATH_AROUND)
                layer.cell.cell_contents = [{layer: (self._wrap(layer.inner), None)}]
                layer.attach()

    def _cover_closure(self, value: object) -> None:
        is_wanted = type(value) is FunctionType and id(value.__code__) in self._calls.targets
        if is_wanted and len(self._layers) < _MOST_CLOSURES:
            assert isinstance(value, FunctionType)
            if all(layer.inner is not value for layer in list(self._layers.values())):
                self._cover(value)

    def _wrap(self, inner: FunctionType) -> Callable[..., Any]:
        calls = self._calls

        def traced(*args: object, **kwargs: object) -> Any:
            if calls.is_over or threading.get_ident() in calls.busy:
                return inner(*args, **kwargs)
            watch, kind = _Watch(calls, inner.__code__), inner.__code__.co_flags & KINDS
            if kind == inspect.CO_ASYNC_GENERATOR:
                return _AsyncSteps(watch, inner(*args, **kwargs))
            if kind:
                return _Steps(watch, inner(*args, **kwargs), StopIteration)
            result = watch.run(inner, args, kwargs)
            watch.finish("returned", result)
            self._cover_closure(result)
            return result

        return traced


class _Watch:
    """One call of a function that has a layer."""

    def __init__(self, calls: Calls, code: CodeType) -> None:
        self._calls, self._code = calls, code
        self._own: Running | None = None

    def run(
        self, step: Callable[..., Any], args: Any = (), kwargs: Any = None, normal: Any = ()
    ) -> Any:
        """Run `step` with this thread's events coming here. `normal` exceptions are no failure."""
        profile, trace = sys.getprofile(), sys.gettrace()
        if profile is not None and not callable(profile):
            # cProfile's function is in C, and could not be put back.
            name = type(profile).__module__
            self._calls.fail(HotplugError(f"{name} is profiling the thread; stop it, then trace"))
        if self._calls.is_over:
            return step(*args, **kwargs or {})
        mine, for_lines = self._on_event, self._calls.options.lines and self._on_frame
        try:
            if for_lines:
                sys.settrace(for_lines)
            sys.setprofile(mine)
            try:
                return step(*args, **kwargs or {})
            finally:
                if sys.getprofile() in (mine, None):  # unless the program has set its own
                    sys.setprofile(profile)
                if for_lines and sys.gettrace() in (for_lines, None):
                    sys.settrace(trace)
        except normal:
            raise
        except BaseException as error:
            self.finish("raised", error)
            raise

    def finish(self, outcome: str, value: object = None) -> None:
        if self._own is not None:
            try:
                self._calls.finish(self._own.call, outcome, value)
            except Exception as error:
                self._calls.fail(error)

    def _on_event(self, frame: FrameType, event: str, arg: Any) -> None:
        calls = self._calls
        try:
            if calls.is_over:
                sys.setprofile(None)  # the call may go on for ever, and must not stay slow
            elif event == "call" and _instruction(frame) == _START:
                self._start(frame)
            elif (running := calls.running.get(id(frame))) and running.code is frame.f_code:
                if event == "c_call":
                    calls.enter_c(frame, running, arg)
                elif event == "call":
                    calls.resume(running)
                elif event == "return":
                    self._leave(frame, running, arg)
                else:
                    calls.leave_c(running, event == "c_exception")
        except Exception as error:
            calls.fail(error)

    def _start(self, frame: FrameType) -> None:
        running = self._calls.start(frame)
        if running is None:
            return
        if running.is_root and self._own is None and frame.f_code is self._code:
            self._own = running
        if running.lines is not None:
            frame.f_trace = self._on_line

    def _leave(self, frame: FrameType, running: Running, value: object) -> None:
        opcode = _instruction(frame)[0]
        if opcode == _YIELD:
            self._calls.pause(running)
            return
        self._calls.end(frame, running, failed=opcode != _RETURN)
        if running.is_root and running is not self._own:  # a nested function with no layer
            outcome = "returned" if opcode == _RETURN else "raised"
            self._calls.finish(running.call, outcome, value)

    def _on_frame(self, frame: FrameType, event: str, arg: object) -> None:
        """The thread needs a trace function for any frame's `f_trace` to be called."""
        if self._calls.is_over:
            sys.settrace(None)

    def _on_line(self, frame: FrameType, event: str, arg: object) -> Any:
        try:
            if self._calls.is_over:
                sys.settrace(None)
            elif event == "line" and (running := self._calls.running.get(id(frame))):
                self._calls.line(running, frame.f_lineno)
        except Exception as error:
            self._calls.fail(error)


class _Steps:
    """A generator or awaitable, watched during each step. `last` is the exception that ends it."""

    def __init__(self, watch: _Watch, steps: Any, last: type[Exception]) -> None:
        self._watch, self._steps, self._last = watch, steps, last

    def __iter__(self) -> _Steps:
        return self

    __await__ = __iter__

    def __next__(self) -> Any:
        return self.send(None)

    def send(self, value: object) -> Any:
        return self._step(self._steps.send, value)

    def throw(self, *error: object) -> Any:
        return self._step(self._steps.throw, *error)

    def close(self) -> None:
        self._step(self._steps.close)
        self._watch.finish("closed")

    def _step(self, step: Callable[..., Any], *args: object) -> Any:
        try:
            return self._watch.run(step, args, normal=(StopIteration, self._last))
        except self._last as stop:
            self._watch.finish("returned", getattr(stop, "value", None))
            raise


class _AsyncSteps:
    def __init__(self, watch: _Watch, items: Any) -> None:
        self._watch, self._items = watch, items

    def __aiter__(self) -> _AsyncSteps:
        return self

    def __anext__(self) -> _Steps:
        return self.asend(None)

    def asend(self, value: object) -> _Steps:
        return _Steps(self._watch, self._items.asend(value), StopAsyncIteration)

    def athrow(self, error: BaseException) -> _Steps:
        return _Steps(self._watch, self._items.athrow(error), StopAsyncIteration)

    async def aclose(self) -> None:
        await _Steps(self._watch, self._items.aclose(), StopAsyncIteration)
        self._watch.finish("closed")


def _instruction(frame: FrameType) -> bytes:
    return frame.f_code.co_code[frame.f_lasti : frame.f_lasti + 2]
