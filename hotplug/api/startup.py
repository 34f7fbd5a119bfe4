"""The order in which a host's parts start, in the first process and in each kind of worker."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from hotplug.concurrency import sigterm
from hotplug.control import discovery, supervisors
from hotplug.control.server.endpoint import Endpoint
from hotplug.health.program_counts import ProgramCounts
from hotplug.health.watchdog import Watchdog
from hotplug.hooks.declare import hookpoint
from hotplug.host.engine import Engine, HostPhase
from hotplug.host.lifecycle import slow_log
from hotplug.host.reload.sync import SyncRequest
from hotplug.host.state import snapshot
from hotplug.instruments.hook_points import BuiltinHookPoints
from hotplug.rescue.crash import CrashService
from hotplug.workers import fork, fork_state, hosts, inheritance, spawn, supervisor, uwsgi
from hotplug.workers.hosts import RunningHost
from hotplug.workers.monitor import WorkerMonitor
from hotplug.workers.rerun import successor
from hotplug.workers.signatures import Signatures

if TYPE_CHECKING:
    from hotplug.hooks.dispatch.routing import Plan
    from hotplug.hooks.model.provider import Impl
    from hotplug.hooks.model.spec import Spec

_CHECK_FIRST_EVERY = 1.0


def start(host: RunningHost, engine: Engine, loads_only: bool) -> None:
    settings = engine.settings
    fork.track(host)
    if settings.workers:
        spawn.prepare()
    _add_services(engine)
    uwsgi.warn_if_threads_are_off()
    is_default = host.hookpoint is hookpoint
    loads_only = loads_only or spawn.is_fork_server()
    if settings.state_dir and not loads_only:
        from hotplug.persistence.restore import Restore

        # The workers of uWSGI follow no changes without `workers`, so no trial would begin there.
        engine.service(Restore).postpones_changes &= settings.workers or not uwsgi.is_master()
    if loads_only:
        engine.role.runs_jobs = False
        engine.load()
    elif bootstrap := spawn.claim(host):
        _start_spawned(engine, bootstrap)
    elif uwsgi.is_master():
        _start_uwsgi_master(host, engine)
    elif is_default and (predecessor := successor.claim(engine)):
        _start_successor(engine, predecessor)
    elif settings.workers and settings.control and (above := supervisor.find()):
        _start_sibling(engine, above, engine.load)
    else:
        sigterm.catch()  # Nobody else would remove the first process's socket.
        if is_default:
            successor.offer(engine)
        engine.load()
        _follow(engine)
    if settings.workers and engine.phase is HostPhase.FOLLOWING:
        engine.service(WorkerMonitor).follow()


def _add_services(engine: Engine) -> None:
    engine.service(Endpoint)  # It comes first so as to stop last, and instruments can still reply.
    engine.service(BuiltinHookPoints)
    engine.service(CrashService)
    engine.service(Watchdog)
    engine.service(ProgramCounts)
    engine.service(WorkerMonitor)
    engine.registry.builder.planner = functools.partial(_plan, engine)
    if engine.settings.adopt:
        from hotplug.extensions.adopt.service import AdoptionService

        engine.service(AdoptionService)
    if engine.settings.has_trials:
        from hotplug.rollout.service import Rollout
        from hotplug.workers.peers import ProgramPeers

        engine.service(Rollout).sharing.peers = ProgramPeers(engine)
    if engine.settings.patch:
        from hotplug.extensions.inplace.service import PatchService

        engine.service(PatchService)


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
    engine.registry.declare_remote(bootstrap.signatures)
    engine.service(WorkerMonitor).doubt(bootstrap.dying)
    _start_from(bootstrap.overrides, engine)
    engine.service(Signatures).follow(is_forked=False)
    engine.service(CatchUp).run_soon()


def _start_successor(engine: Engine, predecessor: successor.Predecessor) -> None:
    """Start in a new run of a program, as a part of the program that has started it."""
    from hotplug.workers.catch_up import CatchUp

    endpoint, first = engine.service(Endpoint), predecessor.first
    endpoint.program, endpoint.cwd = predecessor.program, predecessor.cwd
    engine.role.is_first, engine.role.runs_jobs = first.pid == os.getpid(), predecessor.runs_jobs
    if not predecessor.is_replaced:
        endpoint.parent = predecessor.socket
    elif predecessor.socket:
        discovery.withdraw(predecessor.socket)
    sigterm.catch()
    successor.offer(engine, first)
    _start_from(predecessor.overrides, engine)
    if endpoint.parent:
        engine.service(Signatures).follow(is_forked=False)
        engine.service(CatchUp).run_soon()

    def take_over() -> None:
        if not (engine.role.is_first or first.is_running()):
            hosts.become_first(engine)

    engine.every(_CHECK_FIRST_EVERY, take_over)


def _start_uwsgi_master(host: RunningHost, engine: Engine) -> None:
    master = supervisors.of_pid(os.getpid())

    def start_worker() -> None:
        if host._engine is engine:
            engine.role.runs_jobs = True
            fork.disown_after_c_fork(host, engine)
            _start_sibling(engine, master, functools.partial(fork_state.load_what_differs, engine))

    engine.role.runs_jobs = False
    engine.load()
    engine.runtime.pool.close()
    if engine.settings.workers:
        uwsgi.after_fork(start_worker)


def _start_sibling(engine: Engine, above: supervisor.Supervisor, load: Callable[[], None]) -> None:
    from hotplug.workers.catch_up import CatchUp
    from hotplug.workers.siblings import Siblings

    siblings = engine.service(Siblings)
    siblings.join(above)
    written = siblings.read()
    engine.role.inherited = written.standing if written else None
    _start_worker(written.snapshot if written else snapshot.take(engine.state), engine, load)
    engine.service(CatchUp).run()
    siblings.follow()


def _start_from(given: snapshot.OverridesSnapshot, engine: Engine) -> None:
    engine.role.inherited = given.standing
    _start_worker(given, engine, engine.load)


def _start_worker(
    given: snapshot.OverridesSnapshot, engine: Engine, load: Callable[[], None]
) -> None:
    """Start a worker under another process's overrides, and with its stale plugins stale."""
    engine.role.is_worker = True
    engine.runtime.queue.add(snapshot.restore(engine.state, given))
    load()
    engine.service(Endpoint).inherited = given.standing | engine.state.overrides.standing()
    _follow(engine)


def _follow(engine: Engine) -> None:
    """After the first load, take up the files that it has left out, and open the socket."""
    with engine.state.lock:
        engine.runtime.queue.add(newer := engine.state.use_disk())
    engine.follow()
    engine.service(ProgramCounts).begin()
    if newer and engine.settings.has_trials:  # Otherwise its first keys would all miss the trial.
        engine.runtime.loop.ask(SyncRequest(scans=False, blocks_loop=True)).wait(slow_log.SLOW)
    engine.service(Endpoint).open()
