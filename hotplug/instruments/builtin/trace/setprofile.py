"""Watches targets on Python 3.11, which has no `sys.monitoring`.

Each target gets a layer in the patch table that it shares with `around`. The layer sets a profile
function on its own thread, for just as long as the target runs there.

A layer takes three frames and some of the C stack, so deep recursion through it would overflow
where the program alone does not. It is lifted until the outermost of those calls returns.
"""

from __future__ import annotations

import gc
import inspect
import os
from collections.abc import Callable
from types import CellType, FunctionType
from typing import Any

from hotplug.concurrency import locks
from hotplug.concurrency.threads import thread_id
from hotplug.instruments.builtin.trace.calls import CallTracker
from hotplug.instruments.builtin.trace.profile_hook import CallClaim, ProfileHook
from hotplug.instruments.builtin.trace.targets import TraceTarget
from hotplug.patching.layers import KINDS, Layer, original_code

_BENEATH_AROUND = -1
_MAX_CLOSURES = 1000
_MAX_NESTED = 16


class SetprofileBackend:
    """Feeds a `CallTracker` by putting a layer on each target, which calls `sys.setprofile`."""

    def __init__(self, calls: CallTracker) -> None:
        self.calls = calls
        self._layers: dict[FunctionType, Layer] = {}
        self._lifted: set[Layer] = set()
        self._locks = locks.rlocks_by_pid()
        self._is_closed = False

    def add(self, target: TraceTarget) -> None:
        """Watch a target. A nested one is seen while its definer runs, and in existing closures."""
        self._add_layer(target.function)
        if target.is_nested:
            for holder in gc.get_referrers(target.code):
                self._add_closure_layer(holder)

    def remove(self, target: TraceTarget) -> None:
        with self._locks[os.getpid()]:
            for function in list(self._layers):
                if function is target.function or original_code(function) is target.code:
                    self._layers.pop(function).remove()

    def close(self) -> None:
        with self._locks[os.getpid()]:
            self._is_closed = True
            while self._layers:
                self._layers.popitem()[1].remove()

    def lift(self, layer: Layer) -> None:
        with self._locks[os.getpid()]:
            self._lifted.add(layer)
            layer.remove()

    def put_back(self, layer: Layer) -> None:
        if layer in self._lifted:
            with self._locks[os.getpid()]:
                self._lifted.discard(layer)
                if self._layers.get(layer.function) is layer:
                    layer.attach()

    def _add_layer(self, function: FunctionType) -> None:
        with self._locks[os.getpid()]:
            if not self._is_closed and function not in self._layers:
                layer = self._layers[function] = Layer(function, CellType(), _BENEATH_AROUND)
                layer.cell.cell_contents = [{layer: (self._wrap(layer), None)}]
                layer.attach()

    def _add_closure_layer(self, value: object) -> None:
        is_wanted = type(value) is FunctionType and id(value.__code__) in self.calls.targets
        if is_wanted and len(self._layers) < _MAX_CLOSURES:
            assert isinstance(value, FunctionType)
            if all(layer.inner is not value for layer in list(self._layers.values())):
                self._add_layer(value)

    def _wrap(self, layer: Layer) -> Callable[..., Any]:
        calls, inner = self.calls, layer.inner

        def traced(*args: object, **kwargs: object) -> Any:
            if calls.is_over or thread_id() in calls.busy:
                return inner(*args, **kwargs)
            call, kind = _LayeredCall(self, layer), inner.__code__.co_flags & KINDS
            if kind == inspect.CO_ASYNC_GENERATOR:
                return _AsyncSteps(call, inner(*args, **kwargs))
            if kind:
                return _Steps(call, inner(*args, **kwargs), StopIteration)
            result = call.run(inner, args, kwargs)
            call.finish("returned", result)
            self._add_closure_layer(result)
            return result

        return traced


class _LayeredCall:
    """One call of a function that has the tracer's layer."""

    def __init__(self, backend: SetprofileBackend, layer: Layer) -> None:
        self._backend, self._layer, self._claim = backend, layer, CallClaim(layer.inner.__code__)

    def run(
        self, step: Callable[..., Any], args: Any = (), kwargs: Any = None, normal: Any = ()
    ) -> Any:
        """Run `step` with the profile hook set. The `normal` exceptions are no failure."""
        hook, layer = ProfileHook.of_thread(self._backend.calls), self._layer
        if hook is None:
            return step(*args, **kwargs or {})
        hook.nested[layer] += 1
        if hook.nested[layer] >= _MAX_NESTED:
            self._backend.lift(layer)
        try:
            try:
                hook.enter(self._claim)
                return step(*args, **kwargs or {})
            finally:
                hook.leave()
                hook.nested[layer] -= 1
                if not hook.nested[layer]:
                    del hook.nested[layer]
                    self._backend.put_back(layer)
        except normal:
            raise
        except BaseException as error:
            self.finish("raised", error)
            raise

    def finish(self, outcome: str, value: object = None) -> None:
        if self._claim.call is not None:
            try:
                self._backend.calls.finish(self._claim.call, outcome, value)
            except Exception as error:
                self._backend.calls.fail(error)


class _Steps:
    """A proxy that traces each step of a generator or awaitable, until it raises `last`."""

    __slots__ = ("_call", "_last", "_steps")

    def __init__(self, call: _LayeredCall, steps: Any, last: type[Exception]) -> None:
        self._call, self._steps, self._last = call, steps, last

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
        self._call.finish("closed")

    def _step(self, step: Callable[..., Any], *args: object) -> Any:
        try:
            return self._call.run(step, args, normal=(StopIteration, self._last))
        except self._last as stop:
            self._call.finish("returned", getattr(stop, "value", None))
            raise


class _AsyncSteps:
    """A proxy that traces each step of an async generator."""

    def __init__(self, call: _LayeredCall, items: Any) -> None:
        self._call, self._items = call, items

    def __aiter__(self) -> _AsyncSteps:
        return self

    def __anext__(self) -> _Steps:
        return self.asend(None)

    def asend(self, value: object) -> _Steps:
        return _Steps(self._call, self._items.asend(value), StopAsyncIteration)

    def athrow(self, error: BaseException) -> _Steps:
        return _Steps(self._call, self._items.athrow(error), StopAsyncIteration)

    async def aclose(self) -> None:
        await _Steps(self._call, self._items.aclose(), StopAsyncIteration)
        self._call.finish("closed")
