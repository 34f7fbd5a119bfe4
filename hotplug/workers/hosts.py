"""The hosts of this process, as the code for forked and spawned workers sees them."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any, Protocol

from hotplug.concurrency import threads
from hotplug.concurrency.event_loop import running_loop
from hotplug.hooks.declare import HookPointDecorator
from hotplug.host.engine import Engine, HostPhase
from hotplug.host.state.settings import Settings


class RunningHost(Protocol):
    """The part of a `Host` that its workers are made from."""

    settings: Settings
    hookpoint: HookPointDecorator
    _engine: Engine | None
    _decryptors: dict[str, tuple[Callable[[bytes, Any], bytes], Any]]

    def _after_fork(self) -> None: ...


running: dict[RunningHost, None] = {}
"""These hosts run, or have yet to finish stopping."""


def engines() -> list[Engine]:
    return [engine for host in list(running) if (engine := host._engine)]


def reaches_workers(engine: Engine) -> bool:
    """Whether a process that this thread starts now is to run the host too.

    One that a plugin starts as it loads is not: it would load that plugin, and so on without end.
    """
    is_following = engine.phase is HostPhase.FOLLOWING
    return engine.settings.workers and is_following and not engine.is_loading_here()


def is_in_callback() -> bool:
    """Whether a job or another callback is running here. Its workers must not run it again."""
    task = sys.modules["asyncio"].current_task() if running_loop() else None
    is_ours = task is not None and task.get_name().startswith("hotplug ")
    return is_ours or threads.is_ours()


def become_first(engine: Engine) -> None:
    """Take over the `once=True` jobs from a first process that has ended."""
    engine.role.is_first = True
    for lifetime in (generation.lifetime for generation in engine.live_generations()):
        for job in list(lifetime.begun_jobs):
            if job.once:
                lifetime.begun_jobs.remove(job)
                lifetime.jobs.append(job)
                lifetime.on_request()
