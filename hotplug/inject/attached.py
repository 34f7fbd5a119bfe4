"""The host that `attach` starts in another process, and the operation that stops it."""

from __future__ import annotations

import contextlib
import importlib.util
import json
import os
import sys
import tempfile
from collections.abc import Sequence

from hotplug.api import default
from hotplug.api.host import Host
from hotplug.base import log
from hotplug.base.errors import HotplugError
from hotplug.concurrency import threads
from hotplug.concurrency.locks import Flag
from hotplug.control import discovery
from hotplug.control.server.endpoint import Endpoint
from hotplug.control.server.request import Request
from hotplug.host.engine import Engine
from hotplug.workers import hosts

NOT_ATTACHED = "`attach` did not start this host, so `detach` leaves it; `disable` unloads a plugin"

_host: Host | None = None
_undo = contextlib.ExitStack()


def start(settings: str, runtime: str, borrowed: Sequence[str]) -> None:
    """Start the default host, with these settings in JSON. Raises `HotplugError`."""
    errors: list[BaseException] = []
    done = Flag()

    def run() -> None:
        try:
            _start(json.loads(settings), runtime, borrowed)
        except BaseException as error:
            errors.append(error)
        done.set()

    threads.spawn("worker", run)  # `threading` would list the script's bare thread for ever.
    done.wait()
    if errors:
        raise errors[0]


def _start(settings: dict[str, object], runtime: str, borrowed: Sequence[str]) -> None:
    global _host
    for flag, package in (("workers", "hotplug"), ("adopt", "pluggy")):
        if settings[flag] and package in borrowed:
            raise HotplugError(
                f"--{flag} needs the program's own environment to have hotplug and a pluggy that "
                "suits it; leave the flag out"
            )
    with default.lock:
        if _host and _host._engine and _host._engine.role.is_worker:
            _stop()  # It came with a fork, and no command can reach it.
        if hosts.engines() or default.is_reserved():
            raise HotplugError(
                "it has one of its own; for commands to reach that, give them the program's "
                "HOTPLUG_RUNTIME_DIR, and run the program without --no-control"
            )
        _undo.close()  # A plugin may have stopped the last host.
        try:
            _undo.enter_context(discovery.using_folder(runtime))
            _undo.enter_context(log.on_stderr())
            _name_the_script()
            _host = default.configure(**settings)
            default.start()
        except BaseException:
            _undo.close()
            raise
        default.give_way_with(_stop)
        log.info(f"attached; `hotplug detach {os.getpid()}` stops this host")


def _name_the_script() -> None:
    """Let plugins and commands name the running script as a module, as they do under `serve`."""
    main = sys.modules["__main__"]
    path = getattr(main, "__file__", None) or ""
    name = getattr(main.__spec__, "name", None) or os.path.basename(path).removesuffix(".py")
    if name and name not in sys.modules:
        with contextlib.suppress(ImportError, OSError, ValueError):
            spec = importlib.util.find_spec(name)
            if spec and spec.origin and os.path.samefile(spec.origin, path):
                sys.modules[name] = main
                _undo.callback(sys.modules.pop, name, None)


def _stop() -> None:
    global _host
    with default.lock:
        host, _host = _host, None
        default.give_way_with(None)
        if host:
            host.stop()
            log.info("detached")
        _undo.close()


def detach(engine: Engine, request: Request) -> object:
    """The operation. It replies with a folder that is there until the plugins are out.

    The reply itself cannot wait so long, because a host that stops closes its socket first.
    """
    with default.lock:
        if _host is None or _host._engine is not engine:
            raise HotplugError(NOT_ATTACHED)
    marker = tempfile.mkdtemp(prefix=f"attach-{os.getpid()}-", dir=engine.service(Endpoint).folder)

    def stop() -> None:
        try:
            _stop()
        finally:
            os.rmdir(marker)

    had_plugins = bool(engine.live_generations())
    threads.spawn("shutdown", stop)
    return {"stopping": marker, "had_plugins": had_plugins}
