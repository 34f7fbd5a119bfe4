"""The order in which a host's parts start, in the first process and in each kind of worker."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING

from hotplug.concurrency import threads
from hotplug.control.server.endpoint import Post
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
    post = engine.service(Post)  # first, so that it stops last and instruments can still reply
    post.name, post.status = host.name, functools.partial(host._status_of, engine)
    engine.service(Points)
    engine.registry.planner = functools.partial(_plan, engine)
    if host._loads_only or spawn.is_fork_server():
        engine.lives.runs_jobs = False
        engine.start(follow=False)
    elif parcel := spawn.claim(host):
        _start_worker(engine, post, parcel)
    elif host.settings.workers and host.settings.control and (above := supervisor.find()):
        _start_sibling(engine, post, above)
    else:
        engine.start()
        post.open()


def _plan(engine: Engine, spec: Spec, strategies: Sequence[Impl]) -> Plan:
    from hotplug.tuning.router import Router  # only once a hook point has `workload=`

    return Router.of(engine).plan(spec, strategies)


def _start_worker(engine: Engine, post: Post, parcel: spawn.Parcel) -> None:
    post.program, post.cwd, post.parent = parcel.program, parcel.cwd, parcel.parent
    post.warns = parcel.parent is not None
    engine.lives.is_first_process, engine.lives.runs_jobs = False, parcel.runs_jobs
    inheritance.adopt(engine.catalog, parcel.inheritance)
    _start_under(parcel.orders, engine, post)
    if post.parent:
        from hotplug.workers.catch_up import catch_up

        threads.spawn("catch-up", lambda: catch_up(engine))


def _start_sibling(engine: Engine, post: Post, above: supervisor.Supervisor) -> None:
    from hotplug.workers.catch_up import catch_up
    from hotplug.workers.siblings import Siblings

    siblings = engine.service(Siblings)
    siblings.join(above)
    written = siblings.read()
    _start_under(written.orders if written else overrides.of(engine.ledger), engine, post)
    catch_up(engine)
    siblings.follow()


def _start_under(given: overrides.Orders, engine: Engine, post: Post) -> None:
    post.inherited = given.standing
    lent = overrides.adopt(engine, given)
    engine.start()
    overrides.take_back(engine, lent)
    overrides.guard_against_misfits(engine)
    post.open()
