"""Tells the log and the subscribers what each commit did, in the order of the commits."""

from __future__ import annotations

import functools
import time
from collections import deque
from collections.abc import Callable, Iterable
from typing import Literal, NamedTuple

from hotplug.base import files, log, reports
from hotplug.base.errors import Problem, did_you_mean
from hotplug.base.text import some
from hotplug.concurrency import locks
from hotplug.concurrency.scheduler import Scheduler, Task
from hotplug.configuration.status import not_taken_back
from hotplug.hooks.model.provider import Impl
from hotplug.host.lifecycle.callbacks import Callbacks
from hotplug.host.state.host_state import Failure, HostState, PluginRecord
from hotplug.host.state.status import declared_hooks, shown_problem, unmatched_in
from hotplug.loading import copies
from hotplug.loading.generation import Generation

Kind = Literal[
    "loaded",
    "reloaded",
    "unloaded",
    "disabled",
    "failed",
    "waiting",
    "restored",
    "trial",
    "rejected",
    "patched",
    "job-died",
]
_MAX_NAMES = 12


class Event(NamedTuple):
    """Something that happened to a plugin, or to a patched file, whose path is then `plugin`."""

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
    trial: str | None = None
    """If the commit has put it on trial, this is what the log says of that."""


class EventLog:
    """A host's subscribers and recent events. It outlasts a stop."""

    def __init__(self) -> None:
        self.subscribers: list[Callable[[Event], object]] = []
        self.history: deque[Event] = deque(maxlen=1000)


class EventPublisher:
    """Turns transitions into events and log lines. Each problem is reported once.

    Both are recorded under the state's lock, which fixes their order. The lines are written only
    afterwards, because a log handler is the program's code and may block.
    """

    def __init__(
        self, state: HostState, event_log: EventLog, scheduler: Scheduler, callbacks: Callbacks
    ) -> None:
        self._state, self._event_log = state, event_log
        self._scheduler, self._callbacks = scheduler, callbacks
        self._undelivered: dict[int, deque[Event]] = {}
        self._unwritten: deque[Callable[[], None]] = deque()
        self._writing = locks.native_lock()

    @property
    def is_writing(self) -> bool:
        return bool(self._unwritten) or self._writing.locked()

    def record(self, transitions: list[Transition], first: bool = False) -> None:
        """Record the events of one commit. The first load gets one line for all that went live."""
        failed: dict[object, list[Transition]] = {}
        loaded = []
        for step in transitions:
            if step.failure is None:
                step.record.reported = None
                if step.trial:
                    self._emit("trial", step)
                    self.note(f"{step.name}: {step.trial}")
                elif kind := self._kind(step):
                    event = self._emit(kind, step)
                    if first:
                        loaded.append(step.name)
                    else:
                        self._unwritten.append(_success_report(event, step.after))
                    if event.rolled_back and step.after:
                        self._warn_of_data_files(step.after)
            elif self._is_news(step.record, step.failure):
                self._emit(_kind_of_failure(step), step)
                failed.setdefault(step.failure.problem[:4], []).append(step)
        if loaded:
            self._unwritten.append(functools.partial(log.info, f"live: {some(loaded, _MAX_NAMES)}"))
        for group in failed.values():
            self._unwritten.append(_failure_report(max(group, key=self._blame), group))
        if new := [s.after for s in transitions if s.after and s.after is not s.before]:
            self._unwritten.append(functools.partial(self.warn_of_unmatched, new))

    def record_job_death(self, owner: Generation, problem: Problem) -> None:
        """Record the event. The job's own thread has written the log line."""
        with self._state.lock:
            self._publish(Event("job-died", owner.label, owner.number, time.time(), problem))

    def note(self, line: str) -> None:
        """Have a line written in its turn, by the next `write_log`."""
        self._unwritten.append(functools.partial(log.info, line))

    def write_log(self) -> None:
        """Write the recorded lines. If another thread is doing so, it writes these too."""
        while self._unwritten and self._writing.acquire(blocking=False):
            try:
                while self._unwritten:
                    self._unwritten.popleft()()
            finally:
                self._writing.release()
                self._scheduler.wake()

    def warn_of_unmatched(self, generations: Iterable[Generation]) -> None:
        """Warn of implementations that have no hook point, once the program has declared any."""
        declared = declared_hooks(self._state.registry)
        if all(name.startswith("hotplug_") for name in declared):
            return
        for generation in generations:
            for hook in set(unmatched_in(generation.impls, declared)) - generation.warned:
                advice = did_you_mean(hook, declared) or "; it is called once one is declared"
                message = f"no hook point is named {hook!r}{advice}"
                warn_of_unmatched(generation, generation.impls[hook][0], message)

    def _warn_of_data_files(self, plugin: Generation) -> None:
        for text in not_taken_back(plugin, self._state.disk):
            line = f"{plugin.name}: {text}"
            self._unwritten.append(functools.partial(log.warning, line, in_status=True))

    def _kind(self, step: Transition) -> Kind | None:
        if step.after is not step.before:
            if step.after:
                return "reloaded" if step.before else "loaded"
            return "disabled" if self._state.overrides.is_disabled(step.name) else "unloaded"
        return "restored" if step.earlier and step.after else None

    def _blame(self, step: Transition) -> tuple[bool, bool]:
        """Rank the plugins that one problem stopped. A trial rejects several for a line of one."""
        assert step.failure is not None
        unit, file = self._state.units.get(step.name), step.failure.problem.file
        return not step.failure.culprit, bool(unit and file and files.is_inside(file, unit.path))

    def _is_news(self, record: PluginRecord, failure: Failure) -> bool:
        unit = self._state.units.get(record.name)
        culprit = self._state.units.get(failure.culprit or "")
        key = (failure.problem[:4], unit and unit.sha256, culprit and culprit.sha256)
        is_news, record.reported = key != record.reported, key
        return is_news

    def _emit(self, kind: Kind, step: Transition) -> Event:
        state = self._state
        is_rolled_back = bool(step.after and state.overrides.rollback_of(step.name))
        problem, count = shown_problem(step.failure, state), state.counts.get(step.name, 0)
        event = Event(kind, step.name, count, time.time(), problem, is_rolled_back)
        self._publish(event)
        return event

    def _publish(self, event: Event) -> None:
        self._state.registry.totals.count_event(event.plugin, event.kind)
        self.announce(event)

    def announce(self, event: Event) -> None:
        """Add an event to the history, and queue it for the subscribers. Hold the state's lock."""
        self._event_log.history.append(event)
        for subscriber in self._event_log.subscribers:
            self._scheduler.add(self._deliver(subscriber, event))

    def _deliver(self, subscriber: Callable[[Event], object], event: Event) -> Task:
        """Give a subscriber its events one at a time and in order, holding up no other."""
        queue = self._undelivered.setdefault(id(subscriber), deque())
        queue.append(event)
        if len(queue) > 1:
            return  # The task for an earlier event delivers this one too.
        try:
            while queue:
                yield from self._callbacks.call(None, "a subscriber", subscriber, queue[0])
                queue.popleft()
        finally:
            del self._undelivered[id(subscriber)]


def warn_of_unmatched(generation: Generation, impl: Impl, message: str) -> None:
    generation.warned.add(impl.hook)
    headline = f"{generation.label}: an implementation is unmatched"
    log.warning(reports.render(headline, impl.place.problem("mismatch", message)), in_status=True)


def _kind_of_failure(step: Transition) -> Kind:
    if step.failure and step.failure.problem.reason == "rejected" and not step.failure.culprit:
        return "rejected"
    return "waiting" if _is_waiting(step) else "failed"


def _is_waiting(step: Transition) -> bool:
    return bool(step.failure and step.failure.problem.reason == "requirement" and not step.after)


def _success_report(event: Event, live: Generation | None) -> Callable[[], None]:
    """Return what logs a commit. It does not say "live" while a copy still runs the old code."""
    if live and (problem := copies.outdated_among_imports(live)):
        return functools.partial(log.warning, f"{event.plugin}: {problem.message}", in_status=True)
    return functools.partial(log.info, _describe(event))


def _describe(event: Event) -> str:
    name, number = event.plugin, event.generation
    if event.kind == "restored":
        return f"{name}: back as it was, generation {number} keeps serving"
    if event.kind in ("loaded", "reloaded"):
        return f"{name}: generation {number} is live{' (rolled back)' * event.rolled_back}"
    return f"{name}: {event.kind}"


def _failure_report(lead: Transition, group: list[Transition]) -> Callable[[], None]:
    """Return what logs one report for all the plugins that a problem stopped, led by its own."""
    assert lead.failure is not None
    serving, problem = lead.record.serving, lead.failure.problem
    if problem.reason == "rejected":
        counts, _, rest = problem.message.partition("\n")
        outcome = f"generation {serving.number} keeps serving" if serving else "so it is not live"
        headline = f"{lead.name}: rejected, {outcome}: {counts}"
        problem = problem._replace(message=rest)
    elif serving:
        headline = f"{lead.name}: reload failed, generation {serving.number} keeps serving"
    elif _is_waiting(lead):
        headline = f"{lead.name}: {'unloaded, ' if lead.before else ''}waiting"
    else:
        headline = f"{lead.name}: load failed"
    text = reports.render(headline, problem)
    if others := [step.name for step in group if step is not lead]:
        text += f"\n  held back with it: {some(others, _MAX_NAMES)}"
    return functools.partial(log.warning if _is_waiting(lead) else log.error, text, in_status=True)
