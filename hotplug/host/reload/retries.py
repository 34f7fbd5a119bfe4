"""Tries failed loads again when what they lacked may have come, with no file changing."""

from __future__ import annotations

import time

from hotplug.host.reload.queue import ReloadQueue
from hotplug.host.state.host_state import HostState
from hotplug.loading.requirements.needs import FromOutside
from hotplug.sources.watch.scanner import Scanner

_FIRST_PAUSE = 0.01
_LONGEST_PAUSE = 0.5
_IDLE_PAUSE = 2.0


class Retries:
    """Polls the `retry` function of each failure, at widening intervals, on the loader."""

    def __init__(self, state: HostState, scanner: Scanner, queue: ReloadQueue) -> None:
        self.due, self._pause = 0.0, _FIRST_PAUSE
        self._state, self._scanner, self._queue = state, scanner, queue

    def hurry(self) -> None:
        """Poll soon, since something has happened that a plugin may have been waiting for."""
        self.due, self._pause = 0.0, _FIRST_PAUSE

    def poll(self, asked: bool) -> None:
        """Queue the plugins whose needs are met. Unless `asked`, do so only when it is due."""
        now = time.monotonic()
        if not asked and now < self.due:
            return
        if self._queue.running and not asked:
            self.due = now + self._pause
            return
        failures = self._state.failures.copy()
        waiting = {name: failure.retry for name, failure in failures.items() if failure.retry}
        self._pause = min(self._pause * 2, _LONGEST_PAUSE) if waiting else _IDLE_PAUSE
        self.due = now + self._pause
        self._renew_lines()
        if self._state.resources.units:
            self._state.drop_unused_resources()
        outside = {name for name, retry in waiting.items() if isinstance(retry, FromOutside)}
        if outside and (asked or self._scanner.mode != "off"):
            (environment := self._scanner.catalog.environment).refresh()
            outside = outside if environment.busy or environment.arriving else set()
        ready = waiting.keys() - outside - self._state.claimed
        self._queue.add({name for name in ready if waiting[name]()})

    def _renew_lines(self) -> None:
        """Put the loaded source back into `linecache`, if the program has cleared that."""
        state = self._state
        with state.lock:
            live = (record.live for record in state.records.values() if record.live)
            sample = next(live, None)
            if sample and sample.visibility.has_lost_lines():
                for generation in (sample, *live):
                    if generation.name not in state.claimed:
                        generation.visibility.renew_lines()
