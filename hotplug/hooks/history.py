"""The calls of historic hook points, and their replay to generations that are not live yet.

Invariant: a generation sees each call exactly once. A call is recorded, and picks its commit,
under `lock`. A commit goes ahead, under the same lock, only if nothing is left to replay.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from hotplug.concurrency import locks, threads
from hotplug.concurrency.event_loop import ProgramLoop, running_loop
from hotplug.hooks.dispatch.codegen import compile_call
from hotplug.hooks.model.order import call_order
from hotplug.hooks.model.provider import Provider
from hotplug.hooks.model.spec import Slot, Spec

_BRAKE = 0.002


class History:
    """The recorded calls of one registry's historic hook points."""

    def __init__(self, loop: ProgramLoop) -> None:
        self.lock = locks.native_rlock()
        self.brake: locks.Flag | None = None
        """Set while a replay cannot catch up. Each historic call then pauses for a moment."""
        self._loop = loop
        self._calls: dict[Slot, list[tuple[object, ...]]] = {}

    def recorder(self, slot: Slot, current: Callable[[], object]) -> Callable[..., object]:
        """A function that records a call's arguments, and returns `current()`."""
        calls = self._calls.setdefault(slot, [])
        return lambda *arguments: self.record(calls, arguments, current)

    def record(self, calls: list[Any], call: object, current: Callable[[], object]) -> object:
        """Add a call to a list of them, and return `current()` as of that moment."""
        if brake := self.brake:
            brake.wait(_BRAKE)
        with self.lock:
            calls.append(call)
            return current()

    @contextlib.contextmanager
    def forgetting(self) -> Iterator[None]:
        """Forget a block's calls of the hook points that were declared before it.

        No plugin may be live when the block ends. A module that the block imports keeps its own
        calls, because it will not run again.
        """
        with self.lock:
            before = [(calls, len(calls)) for calls in self._calls.values()]
        try:
            yield
        finally:
            with self.lock:
                for calls, count in before:
                    del calls[count:]

    def is_behind(self, provider: Provider, specs: Mapping[str, Spec]) -> bool:
        return any(
            provider.replayed.get(spec.slot, 0) < len(self._calls.get(spec.slot, ()))
            for spec in _historic(provider, specs)
        )

    def replay(self, provider: Provider, specs: Mapping[str, Spec]) -> None:
        """Give `provider` the calls that it has not had. Its errors pass."""
        for spec in _historic(provider, specs):
            done = provider.replayed.get(spec.slot, 0)
            backlog = self._calls.get(spec.slot, [])[done:]
            if not backlog:
                continue
            impls = call_order((provider,), spec.name)
            awaited = any(impl.awaited != "no" for impl in impls)
            strict = spec._replace(errors="raise", is_async=awaited)
            # Not the host's loop: a temporary one must not be taken for the program's.
            call = compile_call(strict, impls, ProgramLoop())
            if not awaited:
                for arguments in backlog:
                    call(*arguments)
            elif running_loop() is None:
                self._loop.run(_replay_async(call, backlog))
            else:
                self._replay_aside(call, backlog)
            provider.replayed[spec.slot] = done + len(backlog)

    def _replay_aside(self, call: Callable[..., Any], backlog: list[tuple[object, ...]]) -> None:
        """Replay on a temporary loop: a first load on a loop's own thread cannot wait for it."""
        import asyncio

        errors: list[BaseException] = []

        def replay() -> None:
            try:
                asyncio.run(_replay_async(call, backlog))
            except BaseException as error:
                errors.append(error)

        threads.spawn("replay", replay).join()
        if errors:
            raise errors.pop()


def _historic(provider: Provider, specs: Mapping[str, Spec]) -> Iterable[Spec]:
    return (specs[name] for name in provider.impls if name in specs and specs[name].historic)


async def _replay_async(call: Callable[..., Any], backlog: list[tuple[object, ...]]) -> None:
    for arguments in backlog:
        await call(*arguments)
