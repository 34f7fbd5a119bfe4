"""What a host does when the program declares a hook point, which may be long after the loads."""

from __future__ import annotations

import time
from collections.abc import Callable

from hotplug.base import log
from hotplug.base.errors import HotplugError
from hotplug.concurrency import locks, threads
from hotplug.concurrency.scheduler import Scheduler, Task, Wait
from hotplug.hooks.model.provider import Provider
from hotplug.host.events import EventPublisher, Transition
from hotplug.host.lifecycle import slow_log
from hotplug.host.reload.loop import ReloadLoop
from hotplug.host.reload.queue import ReloadQueue
from hotplug.host.reload.resolve import mismatch_failure
from hotplug.host.reload.sync import SyncRequest
from hotplug.host.state.history import GoodSource
from hotplug.host.state.host_state import HostState
from hotplug.loading.requirements import needs

_QUIET = 0.5
"""After a pause of this length, a program is taken to have declared all its hook points."""


class Declarations:
    """Reports the plugins that a declaration shows to be unfit or unmatched.

    Its public methods run on the declaring thread, which is usually one of the program's.
    """

    def __init__(
        self,
        state: HostState,
        queue: ReloadQueue,
        loop: ReloadLoop,
        scheduler: Scheduler,
        publisher: EventPublisher,
        is_stopping: Callable[[], bool],
    ) -> None:
        self._state, self._queue, self._loop = state, queue, loop
        self._scheduler, self._publisher, self._is_stopping = scheduler, publisher, is_stopping
        self._quiet_at: float | None = None
        """It is set from a declaration until the review of unmatched implementations."""

    def report(self, mismatched: list[Provider]) -> None:
        """Record that these live plugins have stopped serving, and queue their unloading."""
        state, transitions = self._state, []
        with state.lock:
            for record in filter(None, (state.records.get(each.label) for each in mismatched)):
                if (live := record.live) and live.mismatch:
                    state.set_failure(record.name, mismatch_failure(live, live.mismatch))
                    transitions.append(
                        Transition(record.name, record, live, None, None, record.failure)
                    )
            self._queue.add({step.name for step in transitions})
            self._publisher.record(transitions)
            if self._quiet_at is None:
                self._scheduler.add(self._review_when_quiet())
            self._quiet_at = time.monotonic() + _QUIET
        self._publisher.write_log()
        self._loop.retry_soon()

    def fall_back(self, mismatched: list[Provider]) -> locks.Flag | None:
        """Load the previous source of plugins that went live unchecked, and do not fit.

        A parent that never imports the app cannot check signatures before its first worker has told
        it of them, so it may take a bad save for good. So may a start that comes before the
        declarations. The flag is set once those loads have ended.
        """
        state = self._state
        shortened = {each.label: self._without_newest(each.label) for each in mismatched}
        with state.lock:
            if not (names := [name for name, sources in shortened.items() if sources]):
                return None
            for name in names:
                state.set_history(name, shortened[name])
            ticket = self._queue.add(state.use_last_good(names))
        self._scheduler.add(self._end_fallbacks(names, ticket, loaded := locks.Flag()))
        return loaded

    def _without_newest(self, plugin: str) -> list[GoodSource]:
        """Return the rest of a history, ready to load, or nothing if its end cannot be read."""
        record = self._state.records.get(plugin)
        if not (earlier := record.good[:-1] if record else []):
            return []
        try:
            units = self._state.units_of(plugin, earlier[-1])
        except HotplugError as error:
            log.warning(f"{plugin}: nothing serves: {error}")
            return []
        return [*earlier[:-1], earlier[-1]._replace(units=units)]

    def await_loads(self, fallbacks: locks.Flag | None, mismatched: list[Provider]) -> None:
        """Wait for the loads that the program's next line, perhaps its first call, depends on.

        The wait is short, because one of them may import a module that this thread is running.
        """
        if threads.is_ours():
            return
        if fallbacks:
            fallbacks.wait(slow_log.SLOW)
        retries = [failure.retry for failure in self._state.failures.copy().values()]
        awaited = (each for each in retries if isinstance(each, needs.Defined))
        has_newer_file = any(each.label in self._state.candidates.postponed for each in mismatched)
        if has_newer_file or any(retry.module == "__main__" and retry() for retry in awaited):
            self.await_retries()

    def await_retries(self) -> None:
        """Wait a moment for the failed loads that may now succeed."""
        self._loop.ask(SyncRequest(scans=False, blocks_loop=True)).wait(slow_log.SLOW)

    def review_if_pending(self) -> None:
        """Warn of unmatched implementations now, if there has been a declaration since the last."""
        with self._state.lock:
            is_pending, self._quiet_at = self._quiet_at is not None, None
            serving = [record.serving for record in self._state.records.values() if is_pending]
        self._publisher.warn_of_unmatched(filter(None, serving))

    def _review_when_quiet(self) -> Task:
        while not self._is_stopping() and time.monotonic() < (due := self._quiet_at or 0):
            yield Wait(self._is_stopping, due)
        self.review_if_pending()

    def _end_fallbacks(self, names: list[str], ticket: int, loaded: locks.Flag) -> Task:
        yield Wait(lambda: self._queue.is_done(ticket) or self._is_stopping())
        with self._state.lock:
            self._queue.add(self._state.use_disk(names))
        self._scheduler.wake()
        loaded.set()
