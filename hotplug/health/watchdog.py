"""Finds the calls that are stuck, and logs each once.

A call is stuck once it has outrun its hook point's `timeout`, or its retired generation's drain.
Nothing can stop it, so all that a host can do is to say where it is.
"""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Collection
from typing import TYPE_CHECKING, NamedTuple

from hotplug.base import log, reports
from hotplug.base.reports import Place
from hotplug.base.text import counted
from hotplug.concurrency.scheduler import Task, Wait
from hotplug.host.engine import Engine, Service
from hotplug.host.state.status import StuckCalls
from hotplug.loading.generation import Generation

if TYPE_CHECKING:
    from hotplug.instruments.stack.plugin_calls import FoundCall
    from hotplug.metrics.under_way import Call

_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.02, 1.0
_LOG_AGAIN_AFTER = 60.0
"""While calls keep getting stuck at one line, it is logged this often."""


class _Where(NamedTuple):
    """What the calls of one report have in common."""

    plugin: str
    generation: int
    hook: str
    place: Place
    limit: str


class Watchdog(Service):
    """A service that knows a host's stuck calls. Any thread may ask for them.

    It imports the readers of stacks only once a call is stuck.
    """

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        engine.stuck_calls = self.stuck_calls
        self.after_fork()

    def after_fork(self) -> None:
        self._undrained: set[FoundCall] = set()
        self._seen: set[tuple[int, int]] = set()
        self._logged: dict[object, float] = {}
        self._engine.runtime.handover.report_stuck = self._report_undrained
        self._engine.runtime.collector.has_stuck_calls = self._has_undrained
        self._engine.runtime.scheduler.add(self._watch_timeouts())

    def stuck_calls(self) -> list[StuckCalls]:
        late, undrained = (
            self._past_timeout(self._overdue()),
            self._past_drain(self._undrained.copy()),
        )
        # A call that has outrun both limits is reported once.
        late -= Counter({w: undrained[w._replace(limit=self._drain_limit)] for w in late})
        return _grouped(late + undrained)

    # Timeouts.

    def _watch_timeouts(self) -> Task:
        builder, is_stopping = self._engine.registry.builder, self._engine.is_stopping
        yield Wait(lambda: is_stopping() or builder.shortest_timeout)
        while not is_stopping():
            pause = min(max((builder.shortest_timeout or 0) / 4, _SHORTEST_PAUSE), _LONGEST_PAUSE)
            yield Wait(is_stopping, time.monotonic() + pause)
            try:
                self._log_overdue()
            except Exception:
                log.internal_error("checking for stuck calls")

    def _log_overdue(self) -> None:
        overdue = {(call.thread, call.began): call for call in self._overdue()}
        new, self._seen = [overdue[key] for key in overdue.keys() - self._seen], set(overdue)
        now = time.monotonic()
        self._logged = {key: at for key, at in self._logged.items() if now < at + _LOG_AGAIN_AFTER}
        for stuck in _grouped(self._past_timeout(new)):
            key = (stuck.plugin, stuck.generation, stuck.hook, stuck.problem.detail)
            if key not in self._logged:
                self._logged[key] = now
                log.warning(reports.render(f"{stuck.plugin}: stuck", stuck.problem))

    def _overdue(self) -> list[Call]:
        registry = self._engine.registry
        if not registry.builder.shortest_timeout:
            return []
        from hotplug.hooks.dispatch import timeouts

        return [call for call in timeouts.overdue() if call.impl.provider.registry is registry]

    def _past_timeout(self, calls: list[Call]) -> Counter[_Where]:
        found: Counter[_Where] = Counter()
        if not calls:
            return found
        from hotplug.instruments.stack.plugin_calls import places_of

        for call, place in zip(calls, places_of(calls), strict=True):
            impl, limit = call.impl, f"{call.impl.timeout:g} s, the hook point's timeout"
            owner = impl.provider
            found[_Where(owner.label, owner.number, impl.hook, place, limit)] += 1
        return found

    # Drains.

    @property
    def _drain_limit(self) -> str:
        return f"{self._engine.settings.drain_timeout:g} s of draining"

    def _has_undrained(self, generation: Generation) -> bool:
        owner = (generation.label, generation.number)
        calls = [call for call in self._undrained.copy() if (call.plugin, call.generation) == owner]
        return bool(self._past_drain(calls))

    def _report_undrained(self, generation: Generation) -> bool:
        from hotplug.instruments.stack import plugin_calls

        found = plugin_calls.find(generation.all_impls)
        self._past_drain(self._undrained.copy())  # This forgets those that have returned.
        self._undrained.update(found)
        outlook = (
            "no reload or rollback can free a stuck call: it keeps its thread or task until it "
            "returns, or until the process is restarted"
        )
        if generation.lifetime.has_clean_ups:
            outlook += "\n  running its clean-ups now"
        groups = _grouped(self._past_drain(found))
        for stuck in groups:
            log.warning(f"{reports.render(f'{stuck.plugin}: stuck', stuck.problem)}\n  {outlook}")
        return self._log_other_code(generation, found) or bool(groups)

    def _log_other_code(self, generation: Generation, stuck: list[FoundCall]) -> bool:
        """A mount's stream or WebSocket may rightly last this long, so it is not called stuck."""
        if not generation.extensions:
            return False
        from hotplug.health import running_code

        outlook = "; running its clean-ups now" * generation.lifetime.has_clean_ups
        others = running_code.places(generation, apart_from=stuck)
        for place, calls in others.most_common():
            subject = f"{counted(calls, 'call')} on generation {generation.number}"
            verb = "has" if calls == 1 else "have"
            problem = place.problem(
                "timeout", f"{subject} {verb} not returned after {self._drain_limit}{outlook}"
            )
            log.warning(reports.render(f"{generation.label}: old code is still running", problem))
        return bool(others)

    def _past_drain(self, calls: Collection[FoundCall]) -> Counter[_Where]:
        if not calls:
            return Counter()
        from hotplug.instruments.stack.plugin_calls import still_running

        running, limit = still_running(calls), self._drain_limit
        self._undrained.difference_update([call for call in calls if call not in running])
        return Counter(
            _Where(c.plugin, c.generation, c.hook, at, limit) for c, at in running.items()
        )


def _grouped(found: Counter[_Where]) -> list[StuckCalls]:
    groups = []
    for (plugin, generation, hook, place, limit), calls in found.most_common():
        subject = f"{counted(calls, 'call')} of {hook} on generation {generation}"
        message = f"{subject} {'has' if calls == 1 else 'have'} not returned after {limit}"
        groups.append(
            StuckCalls(plugin, generation, hook, calls, place.problem("timeout", message))
        )
    return groups
