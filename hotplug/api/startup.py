"""The order in which a host's parts start, in the first process and in each kind of worker."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING

from hotplug.concurrency import sigterm
from hotplug.control.server.endpoint import Endpoint
from hotplug.host.engine import Engine
from hotplug.host.state import snapshot
from hotplug.instruments.hook_points import BuiltinHookPoints
from hotplug.workers import fork, inheritance, spawn, supervisor
from hotplug.workers.hosts import RunningHost

if TYPE_CHECKING:
    from hotplug.hooks.dispatch.routing import Plan
    from hotplug.hooks.model.provider import Impl
    from hotplug.hooks.model.spec import Spec


def start(host: RunningHost, engine: Engine, loads_only: bool) -> None:
    settings = engine.settings
    fork.track(host)
    if settings.workers:
        spawn.prepare()
    _add_services(engine)
    if loads_only or spawn.is_fork_server():
        engine.role.runs_jobs = False
        engine.load()
    elif bootstrap := spawn.claim(host):
        _start_spawned(engine, bootstrap)
    elif settings.workers and settings.control and (above := supervisor.find()):
        _start_sibling(engine, above)
    else:
        sigterm.catch()  # Nobody else would remove the first process's socket.
        engine.load()
        engine.follow()
        engine.service(Endpoint).open()


def _add_services(engine: Engine) -> None:
    engine.service(Endpoint)  # It comes first so as to stop last, and instruments can still reply.
    engine.service(BuiltinHookPoints)
    engine.registry.builder.planner = functools.partial(_plan, engine)
    if engine.settings.adopt:
        from hotplug.extensions.adopt.service import AdoptionService

        engine.service(AdoptionService)


def _plan(engine: Engine, spec: Spec, strategies: Sequence[Impl]) -> Plan:
    from hotplug.tuning.router import Router  # Only a hook point with `workload=` needs it.

    return engine.service(Router).plan(spec, strategies)


def _start_spawned(engine: Engine, bootstrap: spawn.HostBootstrap) -> None:
    from hotplug.workers.catch_up import CatchUp

    endpoint = engine.service(Endpoint)
    endpoint.program, endpoint.cwd = bootstrap.program, bootstrap.cwd
    endpoint.parent, endpoint.warns = bootstrap.parent, bootstrap.parent is not None
    engine.role.is_first, engine.role.runs_jobs = False, bootstrap.runs_jobs
    inheritance.adopt(engine.catalog, bootstrap.inheritance)
    _start_from(bootstrap.overrides, engine)
    engine.service(CatchUp).run_soon()


def _start_sibling(engine: Engine, above: supervisor.Supervisor) -> None:
    from hotplug.workers.catch_up import CatchUp
    from hotplug.workers.siblings import Siblings

    siblings = engine.service(Siblings)
    siblings.join(above)
    written = siblings.read()
    _start_from(written.snapshot if written else snapshot.take(engine.state), engine)
    engine.service(CatchUp).run()
    siblings.follow()


def _start_from(given: snapshot.OverridesSnapshot, engine: Engine) -> None:
    """Start a worker under another process's overrides, and with its stale plugins stale."""
    state, queue, endpoint = engine.state, engine.runtime.queue, engine.service(Endpoint)
    engine.role.is_worker, endpoint.inherited = True, given.standing
    queue.add(snapshot.restore(state, given))
    engine.load()
    with state.lock:
        queue.add(state.use_disk())
    engine.follow()
    endpoint.open()
