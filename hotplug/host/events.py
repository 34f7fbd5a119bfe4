"""Tells the log and the subscribers what a change did. Each problem is told once."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable, Iterable
from typing import Literal, NamedTuple

from hotplug.base import log, reports
from hotplug.base.errors import Problem, did_you_mean
from hotplug.base.text import some
from hotplug.concurrency.scheduler import Scheduler, Task
from hotplug.host.lifecycle.callbacks import Callbacks
from hotplug.host.state.host_state import Failure, HostState, PluginRecord
from hotplug.host.state.status import declared_hooks, shown_problem, unmatched
from hotplug.loading.generation import Generation

Kind = Literal["loaded", "reloaded", "unloaded", "disabled", "failed", "waiting", "restored"]
_MOST_NAMES = 12


class Event(NamedTuple):
    """Something that happened to a plugin."""

    kind: Kind
    plugin: str
    generation: int
    """How many of its loads have gone live, this one included."""
    time: float
    problem: Problem | None = None
    rolled_back: bool = False
    """Whether what it loaded is earlier source that an operator went back to."""


class Transition(NamedTuple):
    """One plugin, before and after a commit."""

    name: str
    record: PluginRecord
    before: Generation | None
    after: Generation | None
    earlier: Failure | None
    failure: Failure | None


class EventLog:
    """A host's subscribers and recent events. It outlasts a stop."""

    def __init__(self) -> None:
        self.subscribers: list[Callable[[Event], object]] = []
        self.history: deque[Event] = deque(maxlen=1000)


class EventPublisher:
    def __init__(
        self, state: HostState, event_log: EventLog, scheduler: Scheduler, callbacks: Callbacks
    ) -> None:
        self._state, self._event_log = state, event_log
        self._scheduler, self._callbacks = scheduler, callbacks
        self._undelivered: dict[int, deque[Event]] = {}

    def announce(self, transitions: list[Transition], first: bool = False) -> None:
        troubled: dict[object, list[Transition]] = {}
        loaded = []
        for step in transitions:
            if step.failure is None:
                step.record.reported = None
                if kind := self._kind(step):
                    self._emit(kind, step)
                    loaded += [step.name] if first else []
                    if not first:
                        log.info(_describe(kind, step, self._is_rolled_back(step.name)))
            elif self._is_news(step.record, step.failure):
                self._emit("waiting" if _is_waiting(step) else "failed", step)
                troubled.setdefault(step.failure.problem[:4], []).append(step)
        if loaded:
            log.info(f"live: {some(loaded, _MOST_NAMES)}")
        for group in troubled.values():
            _report(group)
        self.warn_unmatched(s.after for s in transitions if s.after and s.after is not s.before)

    def warn_unmatched(self, generations: Iterable[Generation]) -> None:
        """With no hook point declared yet, as before a script runs, there is nothing to say."""
        declared = declared_hooks(self._state.registry)
        has_begun = any(not name.startswith("hotplug_") for name in declared)
        for generation in generations if has_begun else ():
            for hook in set(unmatched(generation, declared)) - generation.warned:
                generation.warned.add(hook)
                advice = did_you_mean(hook, declared) or "; it is called once one is declared"
                message = f"no hook point is named {hook!r}{advice}"
                problem = generation.impls[hook][0].place.problem("mismatch", message)
                headline = f"{generation.label}: an implementation is unmatched"
                log.warning(reports.render(headline, problem), in_status=True)

    def _kind(self, step: Transition) -> Kind | None:
        if step.after is not step.before:
            if step.after:
                return "reloaded" if step.before else "loaded"
            return "disabled" if step.name in self._state.disabled else "unloaded"
        return "restored" if step.earlier and step.after else None

    def _is_rolled_back(self, name: str) -> bool:
        """By an operator. A new worker borrows earlier source in the same way, over nothing."""
        rollback = self._state.rollbacks.get(name)
        return bool(rollback and rollback.over)

    def _is_news(self, record: PluginRecord, failure: Failure) -> bool:
        unit = self._state.units.get(record.name)
        culprit = self._state.units.get(failure.culprit or "")
        key = (failure.problem[:4], unit and unit.sha256, culprit and culprit.sha256)
        is_news, record.reported = key != record.reported, key
        return is_news

    def _emit(self, kind: Kind, step: Transition) -> None:
        problem = shown_problem(step.failure, self._state)
        count, is_back = self._state.counts.get(step.name, 0), self._is_rolled_back(step.name)
        event = Event(kind, step.name, count, time.time(), problem, is_back and bool(step.after))
        self._event_log.history.append(event)
        for subscriber in self._event_log.subscribers:
            self._scheduler.add(self._deliver(subscriber, event))

    def _deliver(self, subscriber: Callable[[Event], object], event: Event) -> Task:
        """Each subscriber gets one event at a time, in order, and holds up no other."""
        queue = self._undelivered.setdefault(id(subscriber), deque())
        queue.append(event)
        if len(queue) == 1:
            while queue:
                yield from self._callbacks.call(None, "a subscriber", subscriber, queue[0])
                queue.popleft()
            del self._undelivered[id(subscriber)]


def _is_waiting(step: Transition) -> bool:
    return bool(step.failure and step.failure.problem.reason == "requirement" and not step.after)


def _describe(kind: Kind, step: Transition, is_rolled_back: bool) -> str:
    if step.after is None:
        return f"{step.name}: {kind}"
    if kind == "restored":
        return f"{step.name}: back as it was, generation {step.after.number} keeps serving"
    return f"{step.name}: generation {step.after.number} is live{' (rolled back)' * is_rolled_back}"


def _report(group: list[Transition]) -> None:
    """One report for all the plugins that a problem stopped, led by the one that has it."""
    lead = min(group, key=lambda step: bool(step.failure and step.failure.culprit))
    assert lead.failure is not None
    serving = lead.record.serving
    if serving:
        headline = f"{lead.name}: reload failed, generation {serving.number} keeps serving"
    elif _is_waiting(lead):
        headline = f"{lead.name}: {'unloaded, ' if lead.before else ''}waiting"
    else:
        headline = f"{lead.name}: load failed"
    text = reports.render(headline, lead.failure.problem)
    if others := [step.name for step in group if step is not lead]:
        text += f"\n  held back with it: {some(others, _MOST_NAMES)}"
    (log.warning if _is_waiting(lead) else log.error)(text, in_status=True)
