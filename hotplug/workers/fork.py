"""Keeps every running host alive, and apart from its parent, in a forked worker."""

from __future__ import annotations

import contextlib
import functools
import logging  # noqa: F401 - its fork handlers come first, so its lock is free while ours wait
import os
import signal
import sys
import threading
from types import FrameType
from typing import TYPE_CHECKING, NamedTuple

from hotplug.base import log
from hotplug.concurrency import threads
from hotplug.concurrency.event_loop import running_loop
from hotplug.control.server.endpoint import Endpoint
from hotplug.host.engine import Engine
from hotplug.workers import fork_state

if TYPE_CHECKING:
    from hotplug.api.host import Host

_WILL_EXEC = ("subprocess", "gevent.subprocess", "asyncio.subprocess", "os", "ptyprocess")


class _Fork(NamedTuple):
    held: contextlib.ExitStack
    mask: set[int | signal.Signals]
    following: list[Engine]
    by_plugin: bool


hosts: dict[Host, None] = {}
"""Those that run, or have yet to finish stopping."""
_forks: dict[int, _Fork] = {}
"""By the thread that is forking."""
_modules = 0


def track(host: Host) -> None:
    if not _modules:
        os.register_at_fork(before=_before, after_in_parent=_in_parent)
        _come_last()
    hosts[host] = None


def engines() -> list[Engine]:
    return [engine for host in list(hosts) if (engine := host._engine)]


def reaches_workers(engine: Engine) -> bool:
    """A process that a plugin starts as it loads would load it too, and so on without end."""
    return engine.settings.workers and engine.is_following and not engine.is_loading_here()


def is_in_callback() -> bool:
    """Whether a job or another callback is running here. Its workers must not run it again."""
    task = sys.modules["asyncio"].current_task() if running_loop() else None
    is_ours = task is not None and task.get_name().startswith("hotplug ")
    return is_ours or threads.is_ours()


def _come_last() -> None:
    """Plugin code may run in the child only once every library has put itself right there."""
    global _modules
    if len(sys.modules) > _modules:
        _modules = len(sys.modules)
        os.register_at_fork(after_in_child=functools.partial(_in_child, _modules))


def _before() -> None:
    if not hosts or _will_exec(sys._getframe().f_back):
        return
    _come_last()
    # Python forgets a signal that reaches a child before this module has run there.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    following = list(filter(reaches_workers, engines()))
    fork = _Fork(contextlib.ExitStack(), mask, following, is_in_callback())
    _forks[threading.get_ident()] = fork
    for engine in engines():
        fork.held.enter_context(fork_state.held_still(engine))


def _will_exec(caller: FrameType | None) -> bool:
    """Fork handlers also run for `subprocess` with a `preexec_fn`."""
    while caller and caller.f_globals.get("__name__") in ("gevent.os", "pty"):
        if caller.f_code.co_name == "spawn":
            return True
        caller = caller.f_back
    name = str(caller.f_globals.get("__name__")) if caller else ""
    return name in _WILL_EXEC or name.partition(".")[0] in _WILL_EXEC


def _in_parent() -> None:
    if fork := _forks.pop(threading.get_ident(), None):
        fork.held.close()
        signal.pthread_sigmask(signal.SIG_SETMASK, fork.mask)


def _in_child(registered_at: int) -> None:
    if registered_at != _modules or (fork := _forks.get(threading.get_ident())) is None:
        return
    _forks.clear()
    try:
        fork.held.close()
        _disown(fork)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, fork.mask)
    for engine in fork.following:
        try:
            fork_state.resume(engine)
            engine.service(Endpoint).open()
        except Exception:
            log.internal_error("starting the host of a forked worker")


def _disown(fork: _Fork) -> None:
    fork_state.reset_process()
    for host in list(hosts):
        host._lock.after_fork()
        host._stopping.clear()
    for engine in engines():
        follows = engine in fork.following
        fork_state.disown(engine, follows, runs_jobs=follows and not fork.by_plugin)
        for service in list(engine.services.values()):
            try:
                service.after_fork()
            except Exception:
                log.internal_error("setting up a forked worker")
