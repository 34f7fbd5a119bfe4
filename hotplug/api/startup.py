"""The order in which a host's parts start, in the first process and in each kind of worker."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING

from hotplug.concurrency import threads
from hotplug.control.server.endpoint import Endpoint
from hotplug.host.engine import Engine
from hotplug.host.shutdown import pool_sigterm
from hotplug.host.state import overrides
from hotplug.instruments.hook_points import Points
from hotplug.workers import fork, inheritance, spawn, supervisor

if TYPE_CHECKING:
    from hotplug.api.host import Host
    from hotplug.hooks.dispatch.routing import Plan
    from hotplug.hooks.model.impls import Impl
    from hotplug.hooks.model.spec import Spec


def start(host: Host, engine: Engine) -> None:
    fork.track(host)
    pool_sigterm.listen()
    if host.settings.workers:
        spawn.prepare()
    endpoint = engine.service(
        Endpoint
    )  # first, so that it stops last and instruments can still reply
    endpoint.name, endpoint.status = host.name, functools.partial(host._status_of, engine)
    engine.service(Points)
    engine.registry.planner = functools.partial(_plan, engine)
    if host._loads_only or spawn.is_fork_server():
        engine.handover.runs_jobs = False
        engine.start(follow=False)
    elif bootstrap := spawn.claim(host):
        _start_worker(engine, endpoint, bootstrap)
    elif host.settings.workers and host.settings.control and (above := supervisor.find()):
        _start_sibling(engine, endpoint, above)
    else:
        engine.start()
        endpoint.open()


def _plan(engine: Engine, spec: Spec, strategies: Sequence[Impl]) -> Plan:
    from hotplug.tuning.router import Router  # only once a hook point has `workload=`

    return Router.of(engine).plan(spec, strategies)


def _start_worker(engine: Engine, endpoint: Endpoint, bootstrap: spawn.HostBootstrap) -> None:
    endpoint.program, endpoint.cwd, endpoint.parent = (
        bootstrap.program,
        bootstrap.cwd,
        bootstrap.parent,
    )
    endpoint.warns = bootstrap.parent is not None
    engine.handover.is_first_process, engine.handover.runs_jobs = False, bootstrap.runs_jobs
    inheritance.adopt(engine.catalog, bootstrap.inheritance)
    _start_under(bootstrap.orders, engine, endpoint)
    if endpoint.parent:
        from hotplug.workers.catch_up import catch_up

        threads.spawn("catch-up", lambda: catch_up(engine))


def _start_sibling(engine: Engine, endpoint: Endpoint, above: supervisor.Supervisor) -> None:
    from hotplug.workers.catch_up import catch_up
    from hotplug.workers.siblings import Siblings

    siblings = engine.service(Siblings)
    siblings.join(above)
    written = siblings.read()
    _start_under(written.orders if written else overrides.of(engine.state), engine, endpoint)
    catch_up(engine)
    siblings.follow()


def _start_under(given: overrides.OverridesSnapshot, engine: Engine, endpoint: Endpoint) -> None:
    endpoint.inherited = given.standing
    lent = overrides.adopt(engine, given)
    engine.start()
    overrides.take_back(engine, lent)
    overrides.guard_against_misfits(engine)
    endpoint.open()
