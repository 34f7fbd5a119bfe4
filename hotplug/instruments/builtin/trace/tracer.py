"""The instrument `trace`: each call of some functions or hook points, with what it called."""

from __future__ import annotations

import os
import sys
import time
import weakref
from collections.abc import Iterable
from typing import Any, ClassVar

from hotplug.base.errors import HotplugError, UsageError
from hotplug.base.origin import origin_of
from hotplug.concurrency import locks
from hotplug.hooks.model.provider import Impl, Provider
from hotplug.instruments.builtin.trace.calls import CallTracker, TraceOptions
from hotplug.instruments.builtin.trace.monitoring import MonitoringBackend
from hotplug.instruments.builtin.trace.setprofile import SetprofileBackend
from hotplug.instruments.builtin.trace.targets import (
    MAX_TARGETS,
    TargetPattern,
    TraceTarget,
    is_hook_point,
)
from hotplug.instruments.interface import Instrument, Session
from hotplug.instruments.options import check_flags, check_number
from hotplug.instruments.stack.source_text import SourceFiles
from hotplug.loading.generation import Generation
from hotplug.patching import layers

_SEARCH_SHARE = 0.002
"""The share of its time that the tracer may spend on looking for new targets."""


class Tracer(Instrument):
    """Streams one record for each call of its targets.

    `target` is a `module:qualname` or a hook point, and may have globs. `slower_than` is in
    milliseconds. `errors` keeps only the calls that raised.
    """

    duration = 60.0
    count = 100
    interval = 0.05
    claims: ClassVar[dict[str, str]] = {"trace": "a process takes one trace at a time"}

    def __init__(
        self,
        target: str,
        args: bool = False,
        lines: bool = False,
        slower_than: float = 0,
        depth: int = 8,
        libraries: bool = False,
        errors: bool = False,
    ) -> None:
        if not isinstance(target, str):
            raise UsageError(f"target must be text such as 'shop.pricing:total', not {target!r}")
        check_flags(args=args, lines=lines, libraries=libraries, errors=errors)
        check_number("slower_than", slower_than, 0, 86_400_000)
        check_number("depth", depth, 0, 50)
        self._text = target
        self._options = TraceOptions(
            None, args, lines, slower_than / 1000, int(depth), libraries, errors
        )
        self._backend: MonitoringBackend | SetprofileBackend | None = None
        self._live: dict[int, tuple[TraceTarget, weakref.ref[Any]]] = {}
        """By the id of its code: each target, and the token of its generation."""
        self._names: dict[str, None] = {}
        self._intercepted: weakref.WeakSet[Provider] = weakref.WeakSet()
        self._locks = locks.rlocks_by_pid()
        """This lock guards `_live`, which the thread of a commit also adds to."""
        self._next_search = 0.0
        self._files = SourceFiles()

    def start(self, session: Session) -> None:
        self._session = session
        self._pattern = TargetPattern(self._text, session.engine)
        found = self._pattern.require()
        self._calls = CallTracker(self._options._replace(max_calls=session.count))
        self._backend = (MonitoringBackend if sys.version_info >= (3, 12) else SetprofileBackend)(
            self._calls
        )
        self._add(found)
        session.engine.registry.add_interceptor(self._intercept)
        layers.code_listeners.append(self._follow_new_code)

    def tick(self) -> None:
        self._emit_finished()
        if self._calls.fault:
            raise HotplugError(f"the trace was ended, the program carries on: {self._calls.fault}")
        self._drop_drained()
        if time.monotonic() >= self._next_search:
            began = time.thread_time()
            found = self._pattern.find()
            # A hook point that was declared again has new code, so the old code is dropped.
            if self._pattern.is_hook:
                hook_points = {
                    key for key, (t, _) in self._live.copy().items() if is_hook_point(t.code)
                }
                self._drop(hook_points - {id(target.code) for target in found})
            self._add(found)
            self._next_search = time.monotonic() + (time.thread_time() - began) / _SEARCH_SHARE

    def stop(self) -> None:
        if self._backend is not None:
            self._close_backend()
            if self._follow_new_code in layers.code_listeners:
                layers.code_listeners.remove(self._follow_new_code)
            self._session.engine.registry.remove_interceptor(self._intercept)
            self._calls.close()
            self._emit_finished()

    def after_fork(self) -> None:
        if self._backend is not None:
            self._calls.is_over = True
            self._calls.finished.clear()
            self.stop()

    def result(self) -> dict[str, Any]:
        calls = self._calls
        return {"targets": list(self._names), "seen": calls.seen, "dropped": calls.dropped}

    def _close_backend(self) -> None:
        with self._locks[os.getpid()]:
            backend, self._backend = self._backend, None
            self._live.clear()
        if backend is not None:
            backend.close()

    def _emit_finished(self) -> None:
        finished = self._calls.finished
        if finished:
            self._files.drop_outdated()
        for _ in range(len(finished)):
            self._session.emit(finished.popleft().as_json(self._files))

    def _intercept(self, impl: Impl) -> Impl:
        """Add the targets in an implementation's generation, and return it unchanged.

        A commit calls this before the generation goes live, so not even its first call is missed.
        """
        provider = impl.provider
        try:
            if isinstance(provider, Generation) and provider not in self._intercepted:
                self._intercepted.add(provider)
                self._add(self._pattern.find_in(provider))
        except Exception as error:
            self._calls.fail(error)
        return impl

    def _follow_new_code(self) -> None:
        """Add the code that a patch has just given to the targets."""
        try:
            self._add(self._pattern.find())
        except Exception as error:
            self._calls.fail(error)

    def _add(self, targets: list[TraceTarget]) -> None:
        with self._locks[os.getpid()]:
            self._drop_drained()
            for target in targets:
                token = self._token_of(target)
                is_new = id(target.code) not in self._live and token is not None
                if self._backend and is_new and len(self._live) < 2 * MAX_TARGETS:
                    self._live[id(target.code)] = target, weakref.ref(token)
                    self._calls.targets[id(target.code)] = target.name, target.code
                    if len(self._names) < 2 * MAX_TARGETS:
                        self._names[target.name] = None
                    self._backend.add(target)

    def _token_of(self, target: TraceTarget) -> object:
        """Return what lives while the target can be called, or `None` before its commit."""
        origin = origin_of(target.function.__globals__)
        if isinstance(origin, Provider):
            return origin.token if origin.has_been_live else None
        return self

    def _drop_drained(self) -> None:
        """Stop tracing each retired generation whose last call has returned."""
        self._drop([key for key, (_, token) in self._live.copy().items() if token() is None])

    def _drop(self, keys: Iterable[int]) -> None:
        with self._locks[os.getpid()]:
            for key in keys:
                if self._backend and key in self._live:
                    del self._calls.targets[key]
                    self._backend.remove(self._live.pop(key)[0])
