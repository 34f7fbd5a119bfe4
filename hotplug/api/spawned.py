"""A spawned worker's side: starts its host once multiprocessing has imported the main module.

The main module may itself call `hotplug.start()`. That starts the same host a little sooner.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import pickle
import sys
from typing import Any

from hotplug.api import default
from hotplug.api.host import Host
from hotplug.base import log
from hotplug.workers import spawn


def expect(spawner: Any, data: bytes) -> None:
    sent: spawn.WorkerBootstrap = pickle.loads(data)
    spawn.expected[:] = sent.bootstraps
    if sent.logs_to_stderr:
        log.to_stderr()
    bootstrap = next((bootstrap for bootstrap in sent.bootstraps if bootstrap.is_default), None)
    prepare = spawner.prepare

    def prepare_and_start(preparation: Any) -> None:
        spawner.prepare = prepare
        if bootstrap is None:
            prepare(preparation)
            return
        host = default.inherit(bootstrap.settings)
        with _importing_as_parent(bootstrap):
            prepare(preparation)
        for name in sent.main_names:
            sys.modules.setdefault(name, sys.modules["__main__"])
        _add_decryptors(host, bootstrap)
        if sent.is_uvicorns:
            _start_with_uvicorns_server()
        else:
            default.start_inherited()

    spawner.prepare = prepare_and_start


def _importing_as_parent(bootstrap: spawn.HostBootstrap) -> contextlib.AbstractContextManager[None]:
    if not bootstrap.settings.patch:
        return contextlib.nullcontext()
    from hotplug.extensions.inplace import recording

    return recording.inheriting(bootstrap.settings, bootstrap.own_sources)


def _start_with_uvicorns_server() -> None:
    """Load the plugins just before the app, when the worker already answers its parent's pings.

    Until it does, uvicorn takes it for hung, and kills it after 5 s. `Config.load` is wrapped too,
    for a subclass of `Server` that has its own `run`.
    """
    uvicorn, start_once = (
        importlib.import_module("uvicorn"),
        functools.cache(default.start_inherited),
    )

    def starting_first(method: Any) -> Any:
        @functools.wraps(method)
        def wrapper(*arguments: Any, **named: Any) -> Any:
            start_once()
            return method(*arguments, **named)

        return wrapper

    uvicorn.Server.run = starting_first(uvicorn.Server.run)
    uvicorn.Config.load = starting_first(uvicorn.Config.load)


def _add_decryptors(host: Host, bootstrap: spawn.HostBootstrap) -> None:
    for pickled in bootstrap.decryptors:
        with contextlib.suppress(pickle.UnpicklingError, AttributeError, ImportError):
            suffix, function, key = pickle.loads(pickled)
            if suffix in host._decryptors:
                host.update_key(suffix, key)
            else:
                host.register_decryptor(suffix, function, key)
