"""A host from its start to its stop: the parts, how they are wired, and the two ends."""

from __future__ import annotations

import sys
import threading
import time
import traceback
from collections.abc import Callable
from typing import Protocol, TypeVar, cast

from hotplug.base import log, reports
from hotplug.base.errors import HotplugError, did_you_mean
from hotplug.concurrency import threads
from hotplug.concurrency.locks import PollingLock
from hotplug.concurrency.pool import Pool
from hotplug.concurrency.scheduler import Scheduler, Task, Wait
from hotplug.extensions.adopt.warnings import Outposts
from hotplug.hooks.dispatch import call_sites, pinning
from hotplug.hooks.model.provider import Provider
from hotplug.hooks.registry import Registry
from hotplug.host.events import EventLog, EventPublisher, Transition
from hotplug.host.lifecycle import bulk_load, foreground, slow_log
from hotplug.host.lifecycle.callbacks import Callbacks
from hotplug.host.lifecycle.handover import Handover
from hotplug.host.reload.loop import ReloadLoop, SyncRequest
from hotplug.host.reload.queue import ReloadQueue
from hotplug.host.reload.resolve import mismatch_failure
from hotplug.host.reload.transaction import Reload
from hotplug.host.shutdown import call_gate
from hotplug.host.state.host_state import HostState
from hotplug.host.state.settings import Settings
from hotplug.loading.generation import Generation
from hotplug.loading.imports import importer
from hotplug.loading.requirements import needs
from hotplug.sources.catalog import Catalog
from hotplug.sources.trust import Trust
from hotplug.sources.watch.scanner import Scanner

_START_PATIENCE = 15.0
"""How long a start waits for files that are being written, and for an installer."""
_DECLARING = 0.5
"""A pause after which a program is taken to have declared the hook points that it has."""


class Service(Protocol):
    """State that a higher layer keeps for a running host. See `Engine.service`."""

    def __init__(self, engine: Engine) -> None: ...

    def stop(self) -> None:
        """The host is stopping; its plugins are still live."""

    def after_fork(self) -> None:
        """In a forked child, on its only thread: drop what belongs to the parent."""


S = TypeVar("S", bound=Service)


class Engine:
    def __init__(
        self, settings: Settings, registry: Registry, event_log: EventLog, trust: Trust
    ) -> None:
        self.settings, self.registry, self.event_log = settings, registry, event_log
        self.services: dict[type, Service] = {}
        self.instruments: list[str] = []
        """The names of those that are attached."""
        self.state = HostState(settings, registry)
        self.catalog = Catalog(settings.group, trust)
        self.has_loaded = False
        self.renew(follows=True)
        for folder in settings.plugins:
            self.catalog.add_folder(folder)

    def renew(self, follows: bool) -> None:
        """Make the parts that have threads and descriptors: at first, and again after a fork."""
        settings, registry, event_log = self.settings, self.registry, self.event_log
        self.is_following = False
        self.scheduler = Scheduler()
        self.callbacks = Callbacks(self.scheduler, registry.loop, settings.drain_timeout)
        self.handover = Handover(self.scheduler, self.callbacks, settings.drain_timeout)
        self.publisher = EventPublisher(self.state, event_log, self.scheduler, self.callbacks)
        self.queue = ReloadQueue(self.state, self.handover, self.publisher)
        self.scanner = Scanner(
            self.catalog, settings.watch and follows, settings.poll, settle=settings.settle
        )
        self.reload_loop = ReloadLoop(
            self.state, self.scanner, self.queue, self.scheduler, self.handover.lingering
        )
        self.pool = Pool()
        self._declared_at: float | None = None
        self._cleaning = PollingLock()
        self.scheduler.wake = self.queue.wake = self.reload_loop.wake
        self.state.on_live = lambda helper: self.handover.hand_over([helper], [])

    def start(self, follow: bool = True) -> None:
        """The first load, on this thread. The caller stops the engine if this raises."""
        self.state.prefix = importer.attach(self.state)
        self.registry.on_declare = self._on_declare
        self.registry.loop.on_change = lambda: self.reload_loop.retry_soon()
        self.service(Outposts)
        self._first_scan()
        self.catalog.check_start()
        self.load_now(set(), self._check_required)
        self.has_loaded = True
        if follow:
            self.follow()

    def load_now(self, forced: set[str], check: Callable[[], None] = lambda: None) -> None:
        """Load what is queued on this thread, before the loader has started."""
        self.queue.queue(forced, forced)
        self.registry.loop.driver = threading.get_ident()
        try:
            with bulk_load.bulk_load(len(self.state.units)):
                while reload := self.queue.take():
                    self._load(reload)
                check()
                self._drive(until_idle=False)
        finally:
            self.registry.loop.driver = None

    def _load(self, reload: Reload) -> None:
        after = min(slow_log.SLOW, self.settings.load_timeout)
        remark = ": still loading after {:g} s; the start waits for it"
        with slow_log.naming(self.pool, lambda: reload.prepared.current, remark, after):
            self.queue.run(reload, first=True)
        self.queue.tend()

    def _drive(self, until_idle: bool) -> None:
        if self.scheduler:
            remark = " is still running after {:g} s"
            with slow_log.naming(self.pool, lambda: self.callbacks.inline, remark, slow_log.SLOW):
                foreground.drive(self.scheduler, self.callbacks, until_idle)

    def follow(self) -> None:
        """Start the threads. A host that does not follow starts them on its first `sync`."""
        self.is_following = True
        self._start_threads()

    def _start_threads(self) -> None:
        if not self.handover.stopping:
            self.callbacks.submit = self.pool.submit
            self.reload_loop.start(self.pool)

    def service(self, kind: type[S]) -> S:
        """This host's one instance of `kind`, made on first use."""
        with self.state.lock:
            if kind not in self.services:
                self.services[kind] = kind(self)
            return cast(S, self.services[kind])

    @property
    def prefix(self) -> str:
        return self.state.prefix

    def live_generations(self) -> list[Generation]:
        with self.state.lock:
            return [record.live for record in self.state.records.values() if record.live]

    def sync(self, forced: set[str], looks: bool = True) -> None:
        if self.is_loading_here():
            raise HotplugError("a plugin cannot wait for the host while it is loading")
        loop = self.registry.loop
        on_loop = loop.is_here()
        if not self.is_following and loop.driver is None and self.has_loaded:
            self._start_threads()
        if on_loop:
            loop.blocked = True
        try:
            done = self.reload_loop.ask(SyncRequest(forced, on_loop, looks)).done
            while not done.wait(0.05 if on_loop else None) and not loop.waiters:
                pass  # a load that already waits for this loop can only end after we return
        finally:
            if on_loop:
                loop.blocked = False
                self.reload_loop.retry_soon()

    def look(self) -> None:
        """As `sync`, except that a plugin which is loading does not wait."""
        if self.is_loading_here():
            self.reload_loop.ask(SyncRequest(set(), on_loop=False))
        else:
            self.sync(set())

    def is_loading_here(self) -> bool:
        is_driving = self.registry.loop.driver == threading.get_ident()
        return is_driving or any(reload.runs_here() for reload in self.queue.running)

    def stop(self, at_exit: bool, signalled: bool = False) -> None:
        """Retire everything. At exit, plugins answer to the last: a guard must not fail open."""
        for service in reversed(list(self.services.values())):
            service.stop()
        self.registry.planner = None
        self.reload_loop.stop()
        self.queue.give_up_all()
        self.scanner.watcher.close()
        self.scanner.relax()
        with self.state.lock:
            records = list(self.state.records.values())
            leaving = [record.live for record in records if record.live]
            if self._declared_at:
                self.publisher.warn_unmatched(leaving)
            self.registry.on_declare = lambda rejected: None
            if at_exit:
                self.registry.let_drain(call_gate.held_back if signalled else None)
                foreground.cancel_calls(self.registry.loop)
            else:
                self.registry.commit((), leaving)
                self.registry.close_extensions()
                self.state.records.clear()
                self.state.units = {}
                for generation in leaving:
                    generation.retire(self.state)
                importer.detach(self.state.prefix)
            self.handover.stopping = True
            self.handover.hand_over([], leaving)

    def clean_up(self) -> None:
        """Run the clean-ups that `stop` has set up. Blocks until the last has returned."""
        with self._cleaning:
            self.callbacks.submit = None
            try:
                self._drive(until_idle=True)
            finally:
                self.pool.close()

    def try_clean_up(self) -> bool:
        """Run those clean-ups that need no waiting, and say whether that was all of them."""
        with self._cleaning:
            self.callbacks.submit = None
            self.scheduler.step()
            if not self.scheduler:
                self.pool.close()
            return not self.scheduler

    def _first_scan(self) -> None:
        deadline = time.monotonic() + _START_PATIENCE
        self.reload_loop.scan(everything=True, asked=True, first=True)
        while self.catalog.unsettled and time.monotonic() < deadline:
            self.scanner.wait(0.01)
            self.reload_loop.scan(asked=True, first=True)
        self.scanner.relax()

    def _check_required(self) -> None:
        for name in self.settings.require:
            record = self.state.records.get(name)
            if record and record.is_plugin and record.serving:
                continue
            headline = f"the required plugin {name!r}"
            if record and record.failure:
                raise HotplugError(
                    reports.render(f"{headline} did not load", record.failure.problem)
                )
            plugins = [unit.name for unit in self.state.units.values() if unit.is_plugin]
            folders = ", ".join(log.short_path(folder.path) for folder in self.catalog.folders)
            advice = did_you_mean(name, plugins) or "; add it, or do not require it"
            raise HotplugError(f"{headline} is not in {folders} and not installed{advice}")

    def _on_declare(self, rejected: list[Provider]) -> None:
        """Runs on the thread that declared a hook point."""
        transitions = []
        with self.state.lock:
            for provider in rejected:
                record = self.state.records.get(provider.label)
                if record and record.live and record.live.mismatch:
                    record.failure = mismatch_failure(record.live, record.live.mismatch)
                    transitions.append(
                        Transition(record.name, record, record.live, None, None, record.failure)
                    )
            self.queue.queue({step.name for step in transitions})
            is_first, self._declared_at = self._declared_at is None, time.monotonic()
        self.publisher.announce(transitions)
        if is_first:
            self.scheduler.add(self._review_unmatched())
        self.reload_loop.retry_soon()
        self._wait_for_script_importers()

    def _wait_for_script_importers(self) -> None:
        """A script's next line may be its first call: load the plugins that waited for it."""
        failures = [
            record.failure for record in list(self.state.records.values()) if record.failure
        ]
        retries = [
            failure.retry for failure in failures if isinstance(failure.retry, needs.Defined)
        ]
        is_due = any(retry.module == "__main__" and retry() for retry in retries)
        if is_due and self.is_following and not threads.is_ours():
            # Not for long: one of them may import a module that this thread is in the middle of.
            self.reload_loop.ask(SyncRequest(set(), on_loop=True, looks=False)).done.wait(
                slow_log.SLOW
            )

    def _review_unmatched(self) -> Task:
        while not self.handover.stopping and time.monotonic() < (due := self._quiet_at()):
            yield Wait(lambda: self.handover.stopping, due)
        with self.state.lock:
            self._declared_at = None
            serving = [r.serving for r in self.state.records.values() if r.serving]
        self.publisher.warn_unmatched(serving)

    def _quiet_at(self) -> float:
        return (self._declared_at or 0) + _DECLARING


def is_inside_call() -> bool:
    """Whether this thread holds tokens, and so cannot wait for generations to drain."""
    frames = traceback.walk_stack(sys._getframe())
    return pinning.is_pinned() or any(call_sites.holds_tokens(f.f_code) for f, _ in frames)
