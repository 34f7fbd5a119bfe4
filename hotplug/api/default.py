"""The process's default host: the one that `hotplug.hookpoint` and `hotplug serve` use."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import Any

from hotplug.api.host import Host, PathLike, given_settings
from hotplug.base.errors import UsageError
from hotplug.concurrency import threads
from hotplug.concurrency.locks import PollingLock
from hotplug.hooks.declare import hookpoint
from hotplug.host.shutdown import call_gate
from hotplug.host.state import settings

lock = PollingLock()
"""It is held while the default host is made or started."""
_host: Host | None = None
_reserved = False
_inherited = False
"""This is true while the settings are the spawning process's, which no argument overrules."""
_taken_over = False
"""This is true while the settings are a test's, which no argument overrules either."""
_give_way: Callable[[], None] | None = None
"""This stops a default host that the program has not asked for."""
os.register_at_fork(after_in_child=lock.after_fork)


def start(*folders: PathLike, **named: Any) -> Host:
    """Start the default host, and return it.

    If it already runs, this returns it, and raises if a given setting differs from its own.
    """
    global _reserved
    with lock:
        host = configure(*folders, **named)
        try:
            return host.start()
        finally:
            _reserved = False


def configure(*folders: PathLike, **named: Any) -> Host:
    """Make the default host without starting it, so that a later `start()` starts this one."""
    global _host, _reserved
    with lock:
        if _give_way and not (threads.is_ours() or call_gate.is_inside_call()):
            _give_way()
        if _host is None or not (_host.is_running or _reserved or _taken_over):
            new = Host(*folders, **named)
            if _host:
                _host._unload_finished()
            _host = new
            _host.hookpoint, _reserved = hookpoint, True
            return _host
        if _inherited or _taken_over:
            return _host
        for name, value in settings.from_arguments(given_settings(folders, named)).items():
            if value != (current := getattr(_host.settings, name)):
                raise UsageError(
                    f"the default host already has {name}={current!r}, not {value!r}; call "
                    "hotplug.start() without it, or make a separate hotplug.Host"
                )
        return _host


def inherit(parents: settings.Settings) -> Host:
    """In a spawned worker: make the default host as the parent has it, without starting it."""
    global _inherited, _reserved
    with lock:
        if host := current():  # A fork server has loaded plugins, perhaps long ago.
            host.stop()
            _reserved = True
        host = host or configure(**parents._asdict())
        host._configure(parents)
        _inherited = True
        return host


def start_inherited() -> None:
    global _inherited
    try:
        start()
    finally:
        _inherited = False


@contextlib.contextmanager
def taken_over() -> Iterator[Host]:
    """For a test: stop the default host, and yield it. If it ran, it starts again afterwards."""
    global _host, _taken_over
    with lock:
        _host = host = _host or Host(**settings.Settings()._asdict())
        host.hookpoint, was_running = hookpoint, host.is_running
        host.stop()
        host._unload_finished()
        _taken_over = True
    try:
        yield host
    finally:
        _taken_over = False
        if was_running:
            host.start()


def current() -> Host | None:
    """The default host, if it runs."""
    return _host if _host and _host.is_running else None


def is_reserved() -> bool:
    """Whether the default host is configured, and is about to start."""
    return _reserved


def give_way_with(stop: Callable[[], None] | None) -> None:
    """Call `stop` if the program comes to start a default host of its own."""
    global _give_way
    _give_way = stop
