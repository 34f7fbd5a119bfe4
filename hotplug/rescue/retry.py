"""`retry_on_save`: a call that raises waits for the next change, and then runs again."""

from __future__ import annotations

import functools
import inspect
import sys
import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar, cast

from hotplug.base import log, reports
from hotplug.base.errors import UsageError
from hotplug.hooks.dispatch import pinning
from hotplug.hooks.model.provider import owner_of
from hotplug.host.engine import Engine, HostPhase
from hotplug.host.events import Event
from hotplug.patching.attributes import STAY_OUTSIDE
from hotplug.workers import hosts

F = TypeVar("F", bound=Callable[..., Any])
_POLL_EVERY = 0.05
_CHANGES = ("loaded", "reloaded", "unloaded", "disabled", "patched")


def retry_on_save(function: F) -> F:
    """If the function raises, log that, wait for a change to go live, and call it again.

    It gets the same arguments, and what the failed call did is not undone. Ctrl-C ends the wait.
    With no host running, the error passes.
    """
    if not callable(function) or isinstance(function, type):
        raise UsageError(f"@retry_on_save goes directly on a function, not on {function!r}")
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise UsageError(
            "@retry_on_save cannot go on a generator, which would yield its first items again; "
            "put it on the function that makes one item"
        )

    def plain(*args: Any, **kwargs: Any) -> Any:
        while True:
            try:
                return function(*args, **kwargs)
            except Exception as error:
                wait = _ChangeWait(function, error)
                while not wait.has_change():
                    if wait.is_in_vain():
                        raise
                    time.sleep(_POLL_EVERY)

    async def awaited(*args: Any, **kwargs: Any) -> Any:
        import asyncio

        while True:
            try:
                return await function(*args, **kwargs)
            except Exception as error:
                wait = _ChangeWait(function, error)
                while not wait.has_change():
                    if wait.is_in_vain():
                        raise
                    await asyncio.sleep(_POLL_EVERY)

    wrapper = awaited if inspect.iscoroutinefunction(function) else plain
    STAY_OUTSIDE.add(wrapper)
    return cast(F, functools.update_wrapper(wrapper, function))


class _ChangeWait:
    """One failed call's wait for a change in any host of this process."""

    def __init__(self, function: Callable[..., Any], error: Exception) -> None:
        self._name = getattr(function, "__qualname__", "a function")
        self._seen = {engine: _latest(engine) for engine in _following()}
        if self._seen and (why := _why_no_change_helps(function)):
            log.warning(f"{self._name} raised, and cannot wait for a change: {why}")
            self._seen = {}
        if self._seen:
            headline = f"{self._name} raised; it runs again after the next change, or press Ctrl-C"
            log.error(reports.render(headline, reports.from_error(error)))

    def has_change(self) -> bool:
        for engine, seen in self._seen.items():
            history = engine.event_log.history.copy()
            while history and history[-1] is not seen:
                if history.pop().kind in _CHANGES:
                    log.info(f"{self._name} runs again")
                    return True
        return False

    def is_in_vain(self) -> bool:
        """Whether no change can come any more, or Ctrl-C has ended the main thread."""
        was_interrupted = isinstance(getattr(sys, "last_value", None), KeyboardInterrupt)
        if was_interrupted and not threading.main_thread().is_alive():
            return True
        return all(engine.is_stopping() for engine in self._seen)


def _following() -> list[Engine]:
    following = (each for each in hosts.engines() if each.phase is HostPhase.FOLLOWING)
    return [engine for engine in following if not engine.is_loading_here()]


def _latest(engine: Engine) -> Event | None:
    history = engine.event_log.history
    return history[-1] if history else None


def _why_no_change_helps(function: Callable[..., Any]) -> str | None:
    if pinning.is_pinned():
        return "inside pinned() it would get the same plugins again; pin inside the function"
    if owner := owner_of(function):
        return f"it is the code of {owner.label}, which a save replaces; decorate its caller"
    return None
