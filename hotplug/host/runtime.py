"""The parts of a host that have threads and descriptors. A forked child makes them all anew."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from hotplug.concurrency import threads
from hotplug.concurrency.locks import PollingLock
from hotplug.concurrency.pool import Pool
from hotplug.concurrency.scheduler import Scheduler, Wakeup
from hotplug.host.events import EventLog, EventPublisher
from hotplug.host.lifecycle import bulk_load, foreground, slow_log
from hotplug.host.lifecycle.callbacks import Callbacks
from hotplug.host.lifecycle.collector import Collector
from hotplug.host.lifecycle.handover import Handover
from hotplug.host.reload.declarations import Declarations
from hotplug.host.reload.loop import ReloadLoop
from hotplug.host.reload.queue import ReloadQueue
from hotplug.host.state.host_state import HostState
from hotplug.host.state.role import ProcessRole
from hotplug.sources.watch.scanner import Scanner


class Runtime:
    """Wires those parts together, and runs them on the calling thread where no loader does."""

    def __init__(
        self,
        state: HostState,
        scanner: Scanner,
        event_log: EventLog,
        role: ProcessRole,
        is_stopping: Callable[[], bool],
    ) -> None:
        drain_timeout, self._state, self.scanner = state.settings.drain_timeout, state, scanner
        self.wake = Wakeup(lambda: scanner.watcher.wake())
        self.pool = pool = Pool()
        self.scheduler = scheduler = Scheduler(self.wake)
        self.collector = collector = Collector(pool)
        self.callbacks = callbacks = Callbacks(scheduler, pool, state.registry.loop, drain_timeout)
        self.handover = Handover(scheduler, callbacks, collector, role, drain_timeout, is_stopping)
        self.publisher = publisher = EventPublisher(state, event_log, scheduler, callbacks)
        callbacks.on_job_death = publisher.record_job_death
        self.queue = queue = ReloadQueue(state, self.handover, publisher, self.wake)
        collector.is_reporting = queue.is_reporting
        self.loop = ReloadLoop(state, scanner, queue, scheduler, pool, publisher, collector)
        self.declarations = Declarations(state, queue, self.loop, scheduler, publisher, is_stopping)
        self._cleaning = PollingLock()

    def load_here(self, check: Callable[[], None] = lambda: None) -> None:
        """Load what is queued on this thread. `check` may raise before any callback has run."""
        program_loop = self._state.registry.loop
        program_loop.driver = threads.task_id()
        try:
            with bulk_load.bulk_load(len(self._state.units)):
                self.load_queued()
                check()
                self._run_tasks(to_the_end=False)
        finally:
            program_loop.driver = None

    def load_queued(self) -> None:
        """Empty the queue on this thread. Only `load_here` and its `check` may call this."""
        while self.loop.apply_next_change(self._run_naming_slow_loads, first=True):
            self.queue.tick()

    def start_loader(self) -> None:
        self.callbacks.run_inline = False
        self.loop.start()

    def stop_loader(self) -> None:
        self.loop.stop()
        self.queue.abandon_all()
        self.scanner.watcher.close()
        self.scanner.relax()

    def clean_up(self) -> None:
        """Run the clean-ups of a host that has stopped, and return when the last has."""
        with self._cleaning:
            self.callbacks.run_inline = True
            try:
                self._run_tasks(to_the_end=True)
            finally:
                self.pool.close()

    def try_clean_up(self) -> bool:
        """Run those clean-ups that need no waiting, and say whether that was all of them."""
        with self._cleaning:
            self.callbacks.run_inline = True
            self.scheduler.step()
            if not self.scheduler:
                self.pool.close()
            return not self.scheduler

    def fork_locks(self) -> list[Any]:
        """Return the locks to hold across a fork, in the order in which everyone takes them."""
        registry = self._state.registry
        own = [self.loop.turn_lock, self._state.lock, registry.lock, registry.history.lock]
        return own if self.collector.is_stuck else [self.collector.lock, *own]

    def disown(self) -> None:
        """In a forked child, let go of the parent's watcher, and queue its reloads again."""
        self.wake.disconnect()
        self.scanner.watcher.disown()
        for reload in self.queue.running:
            if not reload.runs_here():
                reload.abandon(again=True)

    def _run_naming_slow_loads(self, load: threads.Work) -> None:
        prepared = self.queue.running[-1].prepared
        after = min(slow_log.SLOW, self._state.settings.load_timeout)
        remark = ": still loading after {:g} s; the start waits for it"
        with slow_log.naming(self.pool, lambda: prepared.current, remark, after):
            load()

    def _run_tasks(self, to_the_end: bool) -> None:
        if self.scheduler:
            remark = " is still running after {:g} s"
            with slow_log.naming(self.pool, lambda: self.callbacks.inline, remark, slow_log.SLOW):
                foreground.run_tasks(self.scheduler, self.callbacks, self.pool, to_the_end)
