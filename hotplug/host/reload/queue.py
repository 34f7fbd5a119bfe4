"""The batches that wait and the reloads that run: starts them, splits slow ones, gives up hangs."""

from __future__ import annotations

import itertools
import math
import time
import traceback
from collections.abc import Callable

from hotplug.base import reports
from hotplug.base.origin import origin_of
from hotplug.concurrency import threads
from hotplug.host.events import EventPublisher
from hotplug.host.lifecycle.handover import Handover
from hotplug.host.reload.prepare import Restart
from hotplug.host.reload.transaction import Batch, Reload, ReloadContext, ReloadState
from hotplug.host.state.host_state import HostState
from hotplug.loading.generation import Generation

_OVERTAKE_AFTER = 0.1
"""After this many seconds, a reload no longer holds up those that touch other names."""
_SPLIT_AFTER = 0.25
"""After this many seconds, a unit that is still loading no longer holds up its batch."""
_MANY_RELOADS = 16
_SPLIT_LATER = 1.0
"""This takes the place of `_SPLIT_AFTER` beside many reloads, as each of them has a thread."""
_SUPERSEDE_AFTER = 1.0
"""After this many seconds, a load is given up if a newer save of the same source is waiting."""
_TO_UNWIND = 0.25
"""An interrupted load has this long for its `finally` blocks, before it is interrupted again."""


class ReloadQueue:
    """Decides which reload runs when. Any thread may `add`; the rest is the loader's."""

    def __init__(
        self,
        state: HostState,
        handover: Handover,
        publisher: EventPublisher,
        wake: Callable[[], None],
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.running: list[Reload] = []
        self._state, self._clock = state, clock
        self._context = ReloadContext(state, handover, publisher, self._requeue, wake)
        self._queued: list[Batch] = []
        self._split_off: list[Reload] = []
        self._tickets = itertools.count(1)
        self._abandoned: dict[Reload, float] = {}
        """The threads of these reloads have not returned. Each is next interrupted at its time."""

    def add(self, names: set[str], forced: set[str] | None = None, is_release: bool = False) -> int:
        """Queue a batch. Once `is_done(result)`, all that was queued so far has been tried."""
        with self._state.lock:
            ticket = next(self._tickets)
            if names:
                self._queued.append(Batch(names, forced or set(), ticket, is_release))
            return ticket

    def add_verdicts(self) -> None:
        """Queue the reloads that end the trials which have been decided."""
        if self._state.candidates.current:
            with self._state.lock:
                self.add(self._state.take_verdicts())

    def is_done(self, ticket: int, name: str | None = None) -> bool:
        """Whether all batches up to a ticket have been tried, or all of them that affect `name`."""
        with self._state.lock:
            running = [reload.batch for reload in self.running if reload.is_undecided]
            earlier = [batch for batch in (*self._queued, *running) if batch.ticket <= ticket]
            if name is None:
                return not earlier
            return not any(name in self._reach(batch) for batch in earlier)

    def is_reporting(self) -> bool:
        """Whether a reload has committed, and has yet to finish what follows."""
        return any(reload.state is ReloadState.COMMITTED for reload in self.running)

    def is_hurried(self) -> bool:
        """Whether a reload is running that has not yet turned out to be slow."""
        recently = self._clock() - _OVERTAKE_AFTER
        return any(reload.began > recently for reload in self.running if _is_active(reload))

    def claim_next(self) -> Reload | None:
        """Return the next reload that can run beside the running ones, with its names claimed."""
        with self._state.lock:
            if self._split_off:
                return self._split_off.pop()
            if not self._queued or self.is_hurried() or not (ready := self._unblocked()):
                return None
            taken = set(map(id, ready))
            self._queued = [batch for batch in self._queued if id(batch) not in taken]
            reload = Reload(_merged(ready), self._context)
            reload.prepared.claim(self._reach(reload.batch))
            self.running.append(reload)
            return reload

    def _reach(self, batch: Batch) -> set[str]:
        """Return the names that a batch could alter, with those of the trials that it ends."""
        state, count = self._state, 0
        names = state.affected(batch.names)
        while state.candidates.current and count != (count := len(names)):
            ended = state.candidates.watching(names)
            names = state.affected(names.union(*(candidate.names for candidate in ended)))
        return names

    def _unblocked(self) -> list[Batch]:
        """Return the batches that share no name with a running reload, or with one that must wait.

        A reload loads the latest source of its names. So even an earlier batch would take half of
        a later one, such as the old name of a rename without the new.
        """
        blocked = set(self._state.claimed)
        if not blocked:
            return self._queued
        free = [(batch, self._reach(batch)) for batch in self._queued]
        while waiting := [affected for _, affected in free if affected & blocked]:
            free = [(batch, affected) for batch, affected in free if not affected & blocked]
            blocked.update(*waiting)
        return [batch for batch, _ in free]

    def tick(self) -> float:
        """Deal with slow loads, forget finished reloads, and return when to call again."""
        with self._state.lock:
            for reload in list(self.running):
                self._check_progress(reload)
            self.running = list(filter(_is_active, self.running))
            self._interrupt_abandoned()
            if self._split_off:
                return 0.0
            pause = min(_OVERTAKE_AFTER, self._state.settings.load_timeout)
            due = self._clock() + pause if self.running else math.inf
            return min([due, *self._abandoned.values()])

    def abandon_all(self) -> None:
        with self._state.lock:
            self._queued.clear()
            for reload in self.running:
                if reload.abandon(again=False):
                    _interrupt(reload)

    def withdraw(self) -> list[Batch]:
        """Empty the queue, for `inherit` to fill this or another one."""
        batches, self._queued = self._queued, []
        return batches

    def inherit(self, batches: list[Batch]) -> None:
        for batch in batches:
            self.add(batch.names, batch.forced, batch.is_release)

    def _requeue(self, batch: Batch) -> None:
        self._queued.insert(0, batch)

    def _check_progress(self, reload: Reload) -> None:
        name, since = reload.prepared.current
        age = self._clock() - since
        if not (name and reload.is_undecided):
            return
        if age >= self._state.settings.load_timeout:
            self._time_out(reload)
        elif age >= _SUPERSEDE_AFTER and self._is_superseded(reload, name):
            self._abandon(reload)
        elif self._may_split(reload, age) and (rest := reload.split()):
            self.running.append(rest)
            self._split_off.append(rest)

    def _may_split(self, reload: Reload, age: float) -> bool:
        is_waiting_for_all = reload.batch.is_release or reload.prepared.interruptible
        limit = _SPLIT_AFTER if len(self.running) < _MANY_RELOADS else _SPLIT_LATER
        return age >= limit and not is_waiting_for_all

    def _is_superseded(self, reload: Reload, name: str) -> bool:
        then, now = reload.prepared.units, self._state.units
        involved = {name, *(generation.name for generation in _running_in(reload))}
        return any(then.get(each) is not now.get(each) for each in involved)

    def _time_out(self, reload: Reload) -> None:
        """Give up a hung load, and leave a problem for the reload that takes over."""
        stack = reload.thread.places() if reload.thread else []
        stack = list(itertools.dropwhile(lambda place: not place.origin, stack))
        loading = [place.origin for place in stack if place.function == "<module>"]
        hung = next((g for g in reversed(loading) if g in reload.prepared.fresh.values()), None)
        name = hung.name if isinstance(hung, Generation) else reload.prepared.current[0]
        message = (
            f"it was still loading after {self._state.settings.load_timeout:g} s (load_timeout); "
            "move slow work into @background, or raise the limit"
        )
        problem = reports.from_stack("timeout", message, stack)
        self._state.records[name].timed_out = (reload.prepared.units[name], problem)
        # A release that has lost a plugin is not whole anyway, so it waits for no second hang.
        reload.batch = reload.batch._replace(is_release=False)
        self._abandon(reload)

    def _abandon(self, reload: Reload) -> None:
        reload.abandon(again=True)
        self._abandoned[reload] = 0.0

    def _interrupt_abandoned(self) -> None:
        self._abandoned = {reload: at for reload, at in self._abandoned.items() if reload.thread}
        for reload, at in self._abandoned.items():
            if self._clock() >= at:
                _interrupt(reload)
                self._abandoned[reload] = self._clock() + _TO_UNWIND


def _is_active(reload: Reload) -> bool:
    return reload.state not in (ReloadState.DONE, ReloadState.ABANDONED)


def _merged(batches: list[Batch]) -> Batch:
    names, forced, tickets, releases = zip(*batches, strict=True)
    return Batch(set().union(*names), set().union(*forced), min(tickets), any(releases))


def _running_in(reload: Reload) -> list[Generation]:
    frame = thread.frame() if (thread := reload.thread) else None
    origins = (origin_of(f.f_globals) for f, _ in traceback.walk_stack(frame)) if frame else ()
    return [origin for origin in origins if isinstance(origin, Generation)]


def _interrupt(reload: Reload) -> None:
    """End a load that spins, but only in its own code: a library may not survive an interrupt."""
    frame = thread.running() if (thread := reload.thread) else None
    if thread and frame and origin_of(frame.f_globals) in reload.prepared.fresh.values():
        threads.interrupt(thread.thread, Restart)
