"""Collects what goes wrong with a host's plugins in a test, and knows what the test expects."""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Iterator

from hotplug.api.host import Host
from hotplug.base import reports
from hotplug.base.errors import Problem
from hotplug.hooks.model.provider import Impl
from hotplug.host.events import Event

_MAX_REPORTS = 10


class ProblemLog:
    """The problems that a test has yet to answer for."""

    def __init__(self, host: Host) -> None:
        self._host = host
        self._skipped: deque[tuple[str, Problem]] = deque()
        self._last_event: Event | None = None
        self._waiting: dict[str, Problem] = {}
        """A plugin may wait for what the test adds later, so these count only at the end."""
        self._expected: list[list[Problem]] = []

    def on_skip(self, impl: Impl, error: BaseException) -> None:
        """Note the error of an isolated call. This runs on the thread that made the call."""
        if impl.provider.registry is self._host.hookpoint.registry:
            headline = f"{impl.provider.label}: {impl.hook} raised, and was skipped"
            self._skipped.append((headline, reports.from_error(error)))

    @contextlib.contextmanager
    def expecting(self) -> Iterator[list[Problem]]:
        """Put the problems of a block in a list. Call `take_unexpected` first."""
        found: list[Problem] = []
        self._expected.append(found)
        try:
            yield found
        finally:
            self.take_unexpected(is_final=True)
            self._expected.pop()

    def take_unexpected(self, is_final: bool) -> list[str]:
        """Return a report for each new problem, unless the test expects problems."""
        found = self._read_events()
        while self._skipped:
            found.append(self._skipped.popleft())
        if is_final:
            waiting, self._waiting = self._waiting, {}
            found += ((f"{name}: still waiting", problem) for name, problem in waiting.items())
        for expected in self._expected:
            expected += (problem for _, problem in found)
        unique = dict.fromkeys(reports.render(*each) for each in found)
        return [] if self._expected else list(unique)[:_MAX_REPORTS]

    def _read_events(self) -> list[tuple[str, Problem]]:
        events, found = self._host.events, []
        seen = (index for index, event in enumerate(events, 1) if event is self._last_event)
        for event in events[next(seen, 0) :]:
            self._last_event = event
            self._waiting.pop(event.plugin, None)
            if event.problem and event.kind == "waiting":
                self._waiting[event.plugin] = event.problem
            elif event.problem:
                found.append((f"{event.plugin}: {event.kind}", event.problem))
        return found
