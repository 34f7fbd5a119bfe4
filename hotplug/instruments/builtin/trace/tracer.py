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
from hotplug.hooks.model.impls import Impl
from hotplug.hooks.model.provider import Provider
from hotplug.instruments.builtin.trace.calls import Calls, Options
from hotplug.instruments.builtin.trace.monitoring import Monitor
from hotplug.instruments.builtin.trace.setprofile import Swapper
from hotplug.instruments.builtin.trace.targets import MOST_TARGETS, Pattern, Target, is_front
from hotplug.instruments.interface import Instrument, Session
from hotplug.instruments.options import check_flags, check_number
from hotplug.loading.generation import Generation

_LOOKING = 0.002
"""The share of its time that the tracer may spend on looking for new targets."""


class Tracer(Instrument):
    """target: `module:qualname` or a hook point; globs are allowed. slower_than: milliseconds."""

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
    ) -> None:
        if not isinstance(target, str):
            raise UsageError(f"target must be text such as 'shop.pricing:total', not {target!r}")
        check_flags(args=args, lines=lines, libraries=libraries)
        check_number("slower_than", slower_than, 0, 86_400_000)
        check_number("depth", depth, 0, 50)
        self._text = target
        self._options = Options(None, args, lines, slower_than / 1000, int(depth), libraries)
        self._watcher: Monitor | Swapper | None = None
        self._live: dict[int, tuple[Target, weakref.ref[Any]]] = {}
        """By the id of its code: each target, and the token of its generation."""
        self._names: dict[str, None] = {}
        self._tapped: weakref.WeakSet[Provider] = weakref.WeakSet()
        self._locks = locks.rlocks_by_pid()
        """Guards `_live`, which the thread of a commit also adds to."""
        self._next_look = 0.0

    def start(self, session: Session) -> None:
        self._session = session
        self._pattern = Pattern(self._text, session.engine)
        found = self._pattern.require()
        self._calls = Calls(self._options._replace(most=session.count))
        self._watcher = (Monitor if sys.version_info >= (3, 12) else Swapper)(self._calls)
        self._add(found)
        session.engine.registry.add_interceptor(self._tap)

    def tick(self) -> None:
        self._hand_over()
        if self._calls.fault:
            raise HotplugError(f"the trace was ended, the program carries on: {self._calls.fault}")
        self._drop_drained()
        if time.monotonic() >= self._next_look:
            began = time.thread_time()
            found = self._pattern.find()
            if self._pattern.is_hook:  # one that is declared again has other code
                fronts = {key for key, (t, _) in self._live.copy().items() if is_front(t.code)}
                self._drop(fronts - {id(target.code) for target in found})
            self._add(found)
            self._next_look = time.monotonic() + (time.thread_time() - began) / _LOOKING

    def stop(self) -> None:
        if self._watcher is not None:
            self._unwatch()
            self._session.engine.registry.remove_interceptor(self._tap)
            self._calls.close()
            self._hand_over()

    def after_fork(self) -> None:
        if self._watcher is not None:
            self._calls.is_over = True
            self._calls.finished.clear()
            self.stop()

    def result(self) -> dict[str, Any]:
        calls = self._calls
        return {"targets": list(self._names), "seen": calls.seen, "dropped": calls.dropped}

    def _unwatch(self) -> None:
        with self._locks[os.getpid()]:
            watcher, self._watcher = self._watcher, None
            self._live.clear()
        if watcher is not None:
            watcher.close()

    def _hand_over(self) -> None:
        finished = self._calls.finished
        for _ in range(len(finished)):
            self._session.emit(finished.popleft().as_json())

    def _tap(self, impl: Impl) -> Impl:
        """A commit shows each generation here first, so not even its first call is missed."""
        provider = impl.provider
        try:
            if isinstance(provider, Generation) and provider not in self._tapped:
                self._tapped.add(provider)
                self._add(self._pattern.find_in(provider))
        except Exception as error:
            self._calls.fail(error)
        return impl

    def _add(self, targets: list[Target]) -> None:
        with self._locks[os.getpid()]:
            self._drop_drained()
            for target in targets:
                token = self._token_of(target)
                is_new = id(target.code) not in self._live and token is not None
                if self._watcher and is_new and len(self._live) < 2 * MOST_TARGETS:
                    self._live[id(target.code)] = target, weakref.ref(token)
                    self._calls.targets[id(target.code)] = target.name, target.code
                    if len(self._names) < 2 * MOST_TARGETS:
                        self._names[target.name] = None
                    self._watcher.add(target)

    def _token_of(self, target: Target) -> object:
        """What lives for as long as a target can be called; nothing before its commit."""
        origin = origin_of(target.function.__globals__)
        if isinstance(origin, Provider):
            return origin.token if origin.has_been_live else None
        return self

    def _drop_drained(self) -> None:
        """A retired generation is traced until its last call has returned, and then let go."""
        self._drop([key for key, (_, token) in self._live.copy().items() if token() is None])

    def _drop(self, keys: Iterable[int]) -> None:
        with self._locks[os.getpid()]:
            for key in keys:
                if self._watcher and key in self._live:
                    del self._calls.targets[key]
                    self._watcher.remove(self._live.pop(key)[0])
