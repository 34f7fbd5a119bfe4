"""Keeps every running host alive, and apart from its parent, in a forked worker."""

from __future__ import annotations

import contextlib
import functools
import logging  # noqa: F401 - its fork handlers come first, so its lock is free while ours wait
import os
import signal
import sys
from types import FrameType
from typing import NamedTuple

from hotplug.base import log
from hotplug.concurrency import gevent_compat, threads
from hotplug.control.server.endpoint import Endpoint
from hotplug.host.engine import Engine
from hotplug.workers import exits, fork_state, hosts
from hotplug.workers.catch_up import CatchUp
from hotplug.workers.signatures import Signatures

_WILL_EXEC = ("subprocess", "gevent.subprocess", "asyncio.subprocess", "os", "ptyprocess")


class _Fork(NamedTuple):
    """What the handler before a fork leaves for those after it."""

    held: contextlib.ExitStack
    mask: set[int | signal.Signals]
    following: list[Engine]
    by_plugin: bool


_forks: dict[threads.TaskId, _Fork] = {}
"""They are by the thread that is forking."""
_modules = 0


def track(host: hosts.RunningHost) -> None:
    if not _modules:
        os.register_at_fork(before=_before, after_in_parent=_in_parent)
        _come_last()
    hosts.running[host] = None


def _come_last() -> None:
    """Register our handler again after new imports, so that it runs after every library's.

    Plugin code may run in the child only once those have put themselves right.
    """
    global _modules
    if len(sys.modules) > _modules:
        _modules = len(sys.modules)
        os.register_at_fork(after_in_child=functools.partial(_in_child, _modules))


def _before() -> None:
    if not hosts.running or _will_exec(sys._getframe().f_back):
        return
    _come_last()
    # Python forgets a signal that reaches a child before this module has run there.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    following = list(filter(hosts.reaches_workers, hosts.engines()))
    if following:
        exits.note_start()
    fork = _Fork(contextlib.ExitStack(), mask, following, hosts.is_in_callback())
    _forks[threads.task_id()] = fork
    for engine in hosts.engines():
        engine.role.has_forked |= engine in following
        fork.held.enter_context(fork_state.held_still(engine))


def _will_exec(caller: FrameType | None) -> bool:
    """Whether the fork is for a new program, as with `subprocess` and a `preexec_fn`."""
    while caller and (gevent_compat.is_fork_wrapper(caller) or _module_of(caller) == "pty"):
        if caller.f_code.co_name == "spawn":
            return True
        caller = caller.f_back
    name = _module_of(caller) if caller else ""
    return name in _WILL_EXEC or name.partition(".")[0] in _WILL_EXEC


def _module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _in_parent() -> None:
    if fork := _forks.pop(threads.task_id(), None):
        fork.held.close()
        signal.pthread_sigmask(signal.SIG_SETMASK, fork.mask)


def _in_child(registered_at: int) -> None:
    if registered_at != _modules or (fork := _forks.get(threads.task_id())) is None:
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
            engine.service(CatchUp)
            engine.service(Signatures).follow(is_forked=True)
            engine.service(Endpoint).open()
        except Exception:
            engine.service(Endpoint).unreachable.enter()
            log.internal_error("starting the host of a forked worker")


def disown_after_c_fork(host: hosts.RunningHost, engine: Engine) -> None:
    """Let go of the parent's part of a host that had no threads, after a fork unknown to Python."""
    fork_state.reset_process()
    host._after_fork()
    _disown_engine(engine, follows=True, runs_jobs=True)


def _disown(fork: _Fork) -> None:
    fork_state.reset_process()
    for host in list(hosts.running):
        host._after_fork()
    for engine in hosts.engines():
        follows = engine in fork.following
        _disown_engine(engine, follows, runs_jobs=follows and not fork.by_plugin)


def _disown_engine(engine: Engine, follows: bool, runs_jobs: bool) -> None:
    fork_state.disown(engine, follows, runs_jobs)
    for service in list(engine.services.values()):
        try:
            service.after_fork()
        except Exception:
            log.internal_error("setting up a forked worker")
