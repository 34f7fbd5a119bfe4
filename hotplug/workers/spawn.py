"""The parent's side of spawn and forkserver: each new worker is sent what its hosts need.

It travels in multiprocessing's own preparation data, over the pipe to that one child. So it is
up to date, and no other subprocess sees it. `api/spawned.py` is the worker's side.
"""

from __future__ import annotations

import contextlib
import functools
import sys
import traceback
from typing import Any, NamedTuple

from hotplug.base import log
from hotplug.base.errors import Problem
from hotplug.control.server.endpoint import Endpoint
from hotplug.hooks.declare import hookpoint
from hotplug.hooks.model.spec import Spec
from hotplug.host.engine import Engine
from hotplug.host.state import snapshot
from hotplug.host.state.settings import Settings
from hotplug.patching.import_hook import Imports
from hotplug.workers import exits, hosts, inheritance
from hotplug.workers.monitor import WorkerMonitor

_SPAWNERS = (
    "multiprocessing.spawn",
    "billiard.spawn",
    "multiprocess.spawn",
    "loky.backend.spawn",
    "joblib.externals.loky.backend.spawn",
    "hupper.ipc",
)
"""These are multiprocessing's module, and its copies in Celery, pathos, loky, joblib and hupper."""
_BOOT = """
import sys
sys.path[:] = path
from hotplug.api import spawned
spawned.expect(sys.modules[spawner], data)
"""


class HostBootstrap(NamedTuple):
    """One host, as a worker is to run it."""

    settings: Settings
    is_default: bool
    program: str
    cwd: str
    parent: str | None
    overrides: snapshot.OverridesSnapshot
    inheritance: inheritance.Inheritance
    runs_jobs: bool
    decryptors: list[bytes]
    """They are pickled one by one, and unpickled only once the main module is there."""
    signatures: list[Spec]
    """These are the hook points that earlier workers have told the parent of."""
    dying: Problem | None
    """It is there if all the workers before this one have died."""
    own_sources: dict[str, bytes]
    """These files of the program are imported as the parent runs them, and not from the disk."""


class WorkerBootstrap(NamedTuple):
    """All that a spawned worker is sent."""

    bootstraps: list[HostBootstrap]
    logs_to_stderr: bool
    main_names: list[str]
    """Plugins import the running script under these names."""
    is_uvicorns: bool


expected: list[HostBootstrap] = []
"""In a worker, the hosts of these have not started yet."""
_wrapped: set[str] = set()


def prepare() -> None:
    """Wrap multiprocessing now, or when the program imports it."""
    for name in set(_SPAWNERS) - _wrapped:
        if original := getattr(sys.modules.get(name), "get_preparation_data", None):
            _wrapped.add(name)
            vars(sys.modules[name])["get_preparation_data"] = _with_bootstraps(original, name)
    _imports.expect(set(_SPAWNERS) - _wrapped)


_imports = Imports(prepare)


def claim(host: hosts.RunningHost) -> HostBootstrap | None:
    """Return what the parent has sent for a host that is starting."""
    is_default = host.hookpoint is hookpoint
    for bootstrap in expected:
        is_alike = bootstrap.settings.plugins == host.settings.plugins
        if bootstrap.is_default == is_default and (is_default or is_alike):
            expected.remove(bootstrap)
            return bootstrap
    return None


def is_fork_server() -> bool:
    """Whether this is multiprocessing's server, importing modules for workers to inherit."""
    if "multiprocessing.forkserver" not in sys.modules:
        return False
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    inside = [f for f in frames if f.f_globals.get("__name__") == "multiprocessing.forkserver"]
    return bool(inside) and all(frame.f_code.co_name != "_serve_one" for frame in inside)


def _with_bootstraps(original: Any, spawner: str) -> Any:
    @functools.wraps(original)
    def get_preparation_data(*arguments: Any, **named: Any) -> Any:
        data = original(*arguments, **named)
        pairs = [(host, host._engine) for host in list(hosts.running)]
        bootstraps = [_pack(host, e) for host, e in pairs if e and hosts.reaches_workers(e)]
        if not bootstraps:
            return data
        exits.note_start()
        return data | {"hotplug": _BootOnUnpickling(spawner, bootstraps)}

    return get_preparation_data


def _pack(host: hosts.RunningHost, engine: Engine) -> HostBootstrap:
    import pickle

    endpoint, decryptors = engine.service(Endpoint), []
    for suffix, (function, key) in host._decryptors.items():
        with contextlib.suppress(Exception):  # The worker reports the files that it cannot read.
            decryptors.append(pickle.dumps((suffix, function, key)))
    return HostBootstrap(
        host.settings._replace(name=engine.name),
        host.hookpoint is hookpoint,
        endpoint.program,
        endpoint.cwd,
        endpoint.socket,
        snapshot.take(engine.state),
        inheritance.of(engine.catalog, (each.unit for each in engine.live_generations())),
        engine.role.runs_jobs and not hosts.is_in_callback(),
        decryptors,
        [spec for spec in engine.registry.current.specs.values() if spec.is_remote],
        engine.service(WorkerMonitor).all_dying(),
        engine.patcher.unlike_disk() if engine.patcher else {},
    )


class _BootOnUnpickling:
    """Starts the worker's side when unpickled, before the worker has the program's `sys.path`.

    It sets that first, because hotplug itself may be on it.
    """

    def __init__(self, spawner: str, bootstraps: list[HostBootstrap]) -> None:
        self._spawner, self._bootstraps = spawner, bootstraps

    def __reduce__(self) -> tuple[Any, ...]:
        import pickle

        main = sys.modules["__main__"]
        names = [n for n, module in list(sys.modules.items()) if module is main and n[:2] != "__"]
        if self._spawner == "hupper.ipc":
            names = []  # Its worker imports the script by such a name, and never as `__main__`.
        callers = (frame.f_globals for frame, _ in traceback.walk_stack(sys._getframe()))
        is_uvicorns = any(str(c.get("__name__")).startswith("uvicorn.supervisors") for c in callers)
        data = pickle.dumps(WorkerBootstrap(self._bootstraps, log._owned, names, is_uvicorns))
        return exec, (_BOOT, {"path": list(sys.path), "spawner": self._spawner, "data": data})
