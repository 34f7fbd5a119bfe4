"""The queue of batches, and the changes that are running: starts them, and gives up on hangs."""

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
from hotplug.host.reload.transaction import Batch, Reload
from hotplug.host.state.host_state import HostState
from hotplug.loading.generation import Generation

SLOW = 0.1
"""Seconds after which a change no longer holds up those that touch other names."""
_SUPERSEDE = 1.0
"""Seconds after which a load is given up because a newer save of the same source is waiting."""
_TO_UNWIND = 0.25
"""Seconds that an interrupted load has for its `finally` blocks, before it is interrupted again."""


class ReloadQueue:
    """Any thread may `queue`. The rest is the loader's."""

    def __init__(self, state: HostState, handover: Handover, publisher: EventPublisher) -> None:
        self.wake: Callable[[], None] = lambda: None
        self.running: list[Reload] = []
        self._state, self._handover, self._publisher = state, handover, publisher
        self._queued: list[Batch] = []
        self._tickets = itertools.count(1)
        self._strays: dict[Reload, float] = {}
        """Given up, but their threads have not returned: when each is next interrupted."""

    def queue(self, names: set[str], forced: set[str] | None = None) -> int:
        """Return a ticket: once `is_done(ticket)`, all that was queued so far has been tried."""
        with self._state.lock:
            ticket = next(self._tickets)
            if names:
                self._queued.append(Batch(names, forced or set(), ticket))
            return ticket

    def is_done(self, ticket: int) -> bool:
        with self._state.lock:
            batches = [*self._queued, *(reload.batch for reload in self.running)]
            return all(batch.ticket > ticket for batch in batches)

    def take(self) -> Reload | None:
        """The next change that can run beside the running ones."""
        with self._state.lock:
            if not self._queued or self.is_hurried():
                return None
            if not (ready := self._unblocked()):
                return None
            names, forced, tickets = zip(*ready, strict=True)
            taken = set(map(id, ready))
            self._queued = [batch for batch in self._queued if id(batch) not in taken]
            merged = Batch(set().union(*names), set().union(*forced), min(tickets))
            reload = Reload(merged, self._state, self._handover, self._publisher, self._requeue)
            self.running.append(reload)
            return reload

    def _unblocked(self) -> list[Batch]:
        """The batches that share no name with a running change, or with a batch that must wait.

        A change loads the latest source of its names. So even an earlier batch would take half of
        a later one, such as the old name of a rename without the new.
        """
        blocked = set(self._state.claimed)
        if not blocked:
            return self._queued
        free = [(batch, self._state.affected(batch.names)) for batch in self._queued]
        while waiting := [affected for _, affected in free if affected & blocked]:
            free = [(batch, affected) for batch, affected in free if not affected & blocked]
            blocked.update(*waiting)
        return [batch for batch, _ in free]

    def run(self, reload: Reload, first: bool = False) -> None:
        try:
            reload.run(first)
        finally:
            with self._state.lock:  # so that no interrupt can reach this thread's next job
                reload.where = None
            self.wake()

    def is_hurried(self) -> bool:
        now = time.monotonic()
        return any(not reload.over and now < reload.began + SLOW for reload in self.running)

    def tend(self) -> float:
        """Forget finished changes, give up on hung ones, and return when to look again."""
        now, due = time.monotonic(), math.inf
        for reload in self.running:
            name, since = reload.prepared.current
            limit = self._state.settings.load_timeout
            if now >= since + limit:
                self._give_up(reload, f"it was still loading after {limit:g} s (load_timeout)")
            elif now >= since + _SUPERSEDE and self._is_superseded(reload, name):
                self._give_up(reload, None)
            elif not reload.over:
                due = min(due, now + min(SLOW, limit))
        self.running = [reload for reload in self.running if not reload.over]
        self._strays = {reload: at for reload, at in self._strays.items() if reload.where}
        for reload in [reload for reload, at in self._strays.items() if now >= at]:
            with self._state.lock:
                _interrupt(reload)
            self._strays[reload] = time.monotonic() + _TO_UNWIND
        return min([due, *self._strays.values()])

    def give_up_all(self) -> None:
        with self._state.lock:
            self._queued.clear()
            for reload in self.running:
                if reload.give_up(again=False):
                    _interrupt(reload)

    def withdraw(self) -> list[Batch]:
        """Empty the queue, for `inherit` to fill this or another one."""
        batches, self._queued = self._queued, []
        return batches

    def inherit(self, batches: list[Batch]) -> None:
        for batch in batches:
            self.queue(batch.names, batch.forced)

    def _requeue(self, batch: Batch) -> None:
        self._queued.insert(0, batch)

    def _is_superseded(self, reload: Reload, name: str) -> bool:
        then, now = reload.prepared.units, self._state.units
        involved = {name, *(generation.name for generation in _running_in(reload))}
        return any(then.get(each) is not now.get(each) for each in involved)

    def _give_up(self, reload: Reload, why: str | None) -> None:
        with self._state.lock:
            name, where = reload.prepared.current[0], reload.where
            stack = where.places() if where else []
            stack = list(itertools.dropwhile(lambda place: not place.origin, stack))
            loading = [p.origin for p in stack if p.function == "<module>"]
            hung = next((g for g in reversed(loading) if g in reload.prepared.fresh.values()), None)
            if not name or not reload.give_up(again=True):
                return
            self._strays[reload] = 0.0
            name = hung.name if isinstance(hung, Generation) else name
            if why:
                message = f"{why}; move slow work into @background, or raise the limit"
                problem = reports.from_stack("timeout", message, stack)
                self._state.records[name].verdict = (reload.prepared.units[name], problem)


def _running_in(reload: Reload) -> list[Generation]:
    frame = where.frame() if (where := reload.where) else None
    origins = (origin_of(f.f_globals) for f, _ in traceback.walk_stack(frame)) if frame else ()
    return [origin for origin in origins if isinstance(origin, Generation)]


def _interrupt(reload: Reload) -> None:
    """End a load that spins, but only in its own code: a library may not survive an interrupt."""
    frame = where.running() if (where := reload.where) else None
    if where and frame and origin_of(frame.f_globals) in reload.prepared.fresh.values():
        threads.interrupt(where.thread, Restart)
