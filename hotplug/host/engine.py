"""A host from its start to its stop. Higher layers use a host through this class."""

from __future__ import annotations

import dataclasses
import enum
import time
from collections.abc import Callable
from typing import Protocol, TypeVar, cast

from hotplug.base.errors import HotplugError, Problem
from hotplug.concurrency import locks, threads
from hotplug.concurrency.scheduler import Task, Wait
from hotplug.hooks.dispatch import lapsing
from hotplug.hooks.model.provider import Provider
from hotplug.hooks.registry import Registry
from hotplug.host.events import EventLog
from hotplug.host.lifecycle import foreground
from hotplug.host.reload import checks
from hotplug.host.reload.sync import SyncRequest
from hotplug.host.runtime import Runtime
from hotplug.host.shutdown import call_gate
from hotplug.host.state import status
from hotplug.host.state.host_state import HostState
from hotplug.host.state.role import ProcessRole
from hotplug.host.state.settings import Settings
from hotplug.host.state.status import DeadJob, PatchStatus, StuckCalls
from hotplug.loading.generation import Generation
from hotplug.loading.imports import importer
from hotplug.metrics.totals import Totals
from hotplug.sources.catalog import Catalog
from hotplug.sources.trust import Trust
from hotplug.sources.watch.scanner import Scanner

_START_TIMEOUT = 15.0
"""A start waits this long for files that are being written, and for an installer."""
_POLL_EXTENSIONS_EVERY = 0.25
_LAPSE_PINS_EVERY = 0.25


class HostPhase(enum.Enum):
    """Where a host is between its start and its stop."""

    STARTING = "starting"
    """The first load is under way, on the thread that called `start`."""
    LOADED = "loaded"
    """Its plugins serve, but it follows no changes, and has threads only once it is asked to."""
    FOLLOWING = "following"
    FINISHED = "finished"
    """Its clean-ups have begun because the process is ending. Its plugins go on answering."""
    STOPPED = "stopped"


_SUCCESSORS = {
    HostPhase.STARTING: (HostPhase.LOADED, HostPhase.FINISHED, HostPhase.STOPPED),
    HostPhase.LOADED: (HostPhase.FOLLOWING, HostPhase.FINISHED, HostPhase.STOPPED),
    HostPhase.FOLLOWING: (HostPhase.LOADED, HostPhase.FINISHED, HostPhase.STOPPED),
    HostPhase.FINISHED: (HostPhase.STOPPED,),
}


class Service:
    """State that a higher layer keeps for a running host. See `Engine.service`."""

    def __init__(self, engine: Engine) -> None:
        """A subclass takes the engine too, and keeps what it needs of it."""

    def stop(self) -> None:
        """Let go of threads and descriptors. The host's plugins are still live."""

    def after_fork(self) -> None:
        """In a forked child, on its only thread, drop what belongs to the parent."""


class Patcher(Protocol):
    """What keeps the program's own modules up to date, if the `patch` setting is given."""

    def sync(self) -> None:
        """Return once every save is applied or reported."""

    def statuses(self) -> list[PatchStatus]: ...

    def unlike_disk(self) -> dict[str, bytes]:
        """Return, by path, the source that a new worker must import in place of the disk's."""


S = TypeVar("S", bound=Service)


class Engine:
    """One run of a host. Its `state` and `catalog` survive a fork, and its `runtime` is rebuilt."""

    def __init__(
        self, name: str, settings: Settings, registry: Registry, event_log: EventLog, trust: Trust
    ) -> None:
        self.name, self.settings = name, settings
        self.registry, self.event_log = registry, event_log
        registry.totals = Totals(settings.metrics)
        self.phase = HostPhase.STARTING
        self.role = ProcessRole()
        self.instruments: list[str] = []
        """These are the names of the instruments that are attached."""
        self.stuck_calls: Callable[[], list[StuckCalls]] = list
        """A higher layer, which can read stacks, replaces this."""
        self.after_declaring: list[Callable[[], None]] = []
        """These are called on the declaring thread, after each declaration of a hook point."""
        self.worker_problems: Callable[[], list[Problem]] = list
        """A higher layer, which knows of this process's workers, replaces this."""
        self.all_workers_dying: Callable[[], Problem | None] = lambda: None
        """It returns the problem if no worker survives, and this process serves nothing itself."""
        self.crash: Problem | None = None
        """This is the uncaught exception of a program whose process has been kept."""
        self.amend_status: Callable[[status.HostStatus], status.HostStatus] = lambda own: own
        """With this, the workers' layer shows no plugin as live while no worker survives."""
        self.catalog = Catalog(settings.group, trust)
        self.state = HostState(
            settings, registry, self.catalog.resources, self._on_late_helper, self._wake_loader
        )
        self.runtime = self._new_runtime(watches=settings.watch)
        self.patcher: Patcher | None = None
        self.services: dict[type, Service] = {}
        self._services_lock = locks.native_rlock()
        self.before_first_load: Callable[[], None] = lambda: None
        self.after_first_load: Callable[[], None] = lambda: None
        """A service that keeps state between runs sets these two, and `flush`."""
        self.flush: Callable[[], str | None] = lambda: None
        """This waits until all changes are stored for later runs, or else returns why not."""
        for folder in settings.plugins:
            self.catalog.add_folder(folder)

    # What higher layers use.

    @property
    def prefix(self) -> str:
        """The package under which this host's plugins are modules."""
        return self.state.prefix

    def is_stopping(self) -> bool:
        return self.phase in (HostPhase.FINISHED, HostPhase.STOPPED)

    def live_generations(self) -> list[Generation]:
        return [live for _, _, live, _ in self.state.rows() if live]

    def retired_generations(self) -> list[Generation]:
        """Return those that are still draining, or that something holds, as a stuck call does."""
        return [*self.runtime.handover.leaving(), *self.runtime.collector.held()]

    def service(self, kind: type[S]) -> S:
        """Return this host's one instance of `kind`, which is made on first use."""
        if kind not in self.services:
            with self._services_lock:
                if kind not in self.services:
                    self.services[kind] = kind(self)
        return cast(S, self.services[kind])

    def every(self, seconds: float, action: Callable[[], object]) -> None:
        """Run `action` on the loader again and again, until the host stops or the process forks."""
        scheduler = self.runtime.scheduler
        scheduler.add(scheduler.every(seconds, action, until=self.is_stopping))

    def status(self) -> status.HostStatus:
        runtime = self.runtime
        lingering = runtime.collector.counts()
        lingering.update(runtime.handover.draining())
        pending, holders = runtime.callbacks.pending_by_plugin(), runtime.collector.holders
        plugins = status.of_plugins(self.state, lingering, pending, holders.warnings())
        mode, instruments = runtime.scanner.mode, list(self.instruments)
        problems = self.problems()
        if crash := self.crash:
            message = f"it has crashed, and is held: {crash.message}"
            problems.append(crash._replace(message=message, file=None, line=None))
        found = status.of_host(self.name, mode, instruments, plugins, problems)
        own = dataclasses.replace(found, stuck=self.stuck_calls(), dead_jobs=self.dead_jobs())
        return self.amend_status(dataclasses.replace(own, patches=self.patches()))

    def problems(self) -> list[Problem]:
        """Return the problems of whole folders, of the host itself, and of its workers."""
        found = [*(source.problem for source in self.catalog.sources), self.runtime.loop.stall()]
        return [*filter(None, found), *self.worker_problems()]

    def patches(self) -> list[PatchStatus]:
        return self.patcher.statuses() if self.patcher else []

    def dead_jobs(self) -> list[DeadJob]:
        return list(map(DeadJob._make, self.runtime.handover.dead_jobs()))

    def sync(
        self, forced: set[str] | None = None, *, scans: bool = True, only: str | None = None
    ) -> None:
        """Return once all that is on disk is live or reported. `SyncRequest` has the options."""
        self.refuse_if_loading_here()
        if self.patcher and scans and only is None:
            self.patcher.sync()
        has_loaded = self.phase in (HostPhase.LOADED, HostPhase.FOLLOWING)
        if has_loaded and self.registry.loop.driver is None:
            self.runtime.start_loader()
        blocks_loop = self.registry.loop.is_here() or self.registry.loop.blocked
        done = self.runtime.loop.ask(
            SyncRequest(forced, scans=scans, only=only, blocks_loop=blocks_loop)
        )
        with self.registry.loop.blocking() as is_awaited:
            # A load that already waits for this thread's loop can only end after we return.
            while not done.wait(0.05) and not is_awaited():
                if problem := self.runtime.loop.stall():
                    raise HotplugError(problem.message)

    def rescan(self) -> None:
        """Do as `sync` does, except that a plugin which is loading does not wait."""
        if self.is_loading_here():
            self.runtime.loop.ask(SyncRequest())
        else:
            self.sync()

    def is_loading_here(self) -> bool:
        is_driving = self.registry.loop.driver == threads.task_id()
        return is_driving or any(reload.runs_here() for reload in self.runtime.queue.running)

    def refuse_if_loading_here(self) -> None:
        if self.is_loading_here():
            raise HotplugError("a plugin cannot wait for the host while it is loading")

    # Starting.

    def load(self) -> None:
        """Do the first load, on this thread. The caller stops the engine if this raises."""
        self.state.prefix = importer.attach(self.state)
        self.registry.on_declare = self._on_declare
        self.registry.on_remote_dropped = self._on_remote_dropped
        self.registry.loop.on_change = lambda: self.runtime.loop.retry_soon()
        self.runtime.pool.open()
        self._scan_until_settled()
        self.catalog.check_start()
        self.before_first_load()
        self.runtime.load_here(check=self._check_first_load)
        self._move_to(HostPhase.LOADED)

    def _check_first_load(self) -> None:
        self.after_first_load()
        checks.check_required(self.state, [folder.path for folder in self.catalog.folders])

    def follow(self) -> None:
        """Start the loader. A host that does not follow starts it on its first `sync`."""
        if self._move_to(HostPhase.FOLLOWING):
            self.runtime.start_loader()

    def renew_runtime(self, follows: bool) -> None:
        """In a forked child, make the runtime anew. No thread is started."""
        locks.free_after_fork(self._services_lock)
        self.state.overrides.command_lock.after_fork()
        self.registry.loop.after_fork()
        self._move_to(HostPhase.LOADED)
        self.runtime = self._new_runtime(watches=self.settings.watch and follows)

    def _new_runtime(self, watches: bool) -> Runtime:
        scanner = Scanner(self.catalog, watches, self.settings.poll, settle=self.settings.settle)
        runtime = Runtime(self.state, scanner, self.event_log, self.role, self.is_stopping)
        runtime.scheduler.add(self._poll_extensions())
        runtime.scheduler.add(self._lapse_pins())
        return runtime

    def _scan_until_settled(self) -> None:
        deadline, runtime = time.monotonic() + _START_TIMEOUT, self.runtime
        runtime.loop.scan(everything=True, asked=True, first=True)
        while self.catalog.unsettled and time.monotonic() < deadline:
            runtime.scanner.wait(0.01)
            runtime.loop.scan(asked=True, first=True)
        runtime.scanner.relax()

    # Stopping. After either of these, the caller runs `runtime.clean_up`.

    def stop(self) -> None:
        """Stop watching, unload every plugin, and schedule the clean-ups."""
        has_cleaned_up = self.phase is HostPhase.FINISHED
        if not has_cleaned_up:
            self._stop_following()
        with self.state.lock:
            leaving = self.live_generations()
            self.registry.commit((), leaving)
            self.registry.close_extensions()
            self.state.clear()
            for generation in leaving:
                generation.retire(self.state)
            importer.detach(self.state.prefix)
            self._move_to(HostPhase.STOPPED)
            if not has_cleaned_up:
                self.runtime.handover.start([], leaving)

    def finish(self, signalled: bool) -> None:
        """Stop watching and schedule the clean-ups, in a process that is ending.

        The plugins stay registered. Otherwise a late call to, say, a permission hook would get no
        answer and allow the action.
        """
        self._stop_following()
        with self.state.lock:
            self.registry.let_drain(call_gate.held_back if signalled else None)
            foreground.cancel_calls(self.registry.loop)
            self._move_to(HostPhase.FINISHED)
            self.runtime.handover.start([], self.live_generations())

    def _stop_following(self) -> None:
        for service in reversed(list(self.services.values())):
            service.stop()
        self.registry.builder.planner = None
        self.runtime.collector.holders.is_stopped = True
        self.runtime.stop_loader()
        with self.state.lock:
            if withdrawn := self.state.withdraw(self.state.candidates.current):
                self.runtime.handover.start([], withdrawn)
        self.runtime.declarations.review_if_pending()
        self.registry.on_declare = lambda mismatched: None
        self.registry.on_remote_dropped = lambda: None

    def _move_to(self, phase: HostPhase) -> bool:
        """Enter a phase, unless the host is past it: SIGTERM may finish one that is starting."""
        with self.state.lock:
            if is_allowed := phase in _SUCCESSORS.get(self.phase, ()):
                self.phase = phase
            return is_allowed

    # What the registry and the state call.

    def _on_declare(self, mismatched: list[Provider]) -> None:
        declarations, is_following = self.runtime.declarations, self.phase is HostPhase.FOLLOWING
        specs = self.registry.current.specs
        found = (specs.get(hook) for each in mismatched for hook in each.impls)
        is_remote = any(spec and spec.is_remote for spec in found)
        falls_back = is_following and (self.role.is_worker or is_remote or self.state.read_stored)
        fallbacks = declarations.fall_back(mismatched) if falls_back else None
        declarations.report(mismatched)
        for listener in self.after_declaring:
            listener()
        if is_following:
            declarations.await_loads(fallbacks, mismatched)

    def _wake_loader(self) -> None:
        self.runtime.wake()

    def _on_remote_dropped(self) -> None:
        if self.phase is HostPhase.FOLLOWING and not self.is_loading_here():
            self.runtime.declarations.await_retries()

    def _on_late_helper(self, helper: Generation) -> None:
        self.runtime.handover.start([helper], [])

    def _lapse_pins(self) -> Task:
        yield Wait(lambda: self.is_stopping() or lapsing.open_pins)
        limit = self.settings.drain_timeout
        self.every(_LAPSE_PINS_EVERY, lambda: lapsing.lapse(self.registry, limit))

    def _poll_extensions(self) -> Task:
        """Catch what no import announces, such as a module that was loaded by hand."""
        yield Wait(lambda: self.is_stopping() or self.registry.extensions)
        self.every(_POLL_EXTENSIONS_EVERY, self.registry.poll_extensions)
