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
from hotplug.host.events import Announcer
from hotplug.host.lifecycle.handover import Lives
from hotplug.host.reload.prepare import Restart
from hotplug.host.reload.transaction import Batch, Change
from hotplug.host.state.host_state import Ledger
from hotplug.loading.generation import Generation

SLOW = 0.1
"""Seconds after which a change no longer holds up those that touch other names."""
_SUPERSEDE = 1.0
"""Seconds after which a load is given up because a newer save of the same source is waiting."""
_TO_UNWIND = 0.25
"""Seconds that an interrupted load has for its `finally` blocks, before it is interrupted again."""


class Changes:
    """Any thread may `queue`. The rest is the loader's."""

    def __init__(self, ledger: Ledger, lives: Lives, announcer: Announcer) -> None:
        self.wake: Callable[[], None] = lambda: None
        self.running: list[Change] = []
        self._ledger, self._lives, self._announcer = ledger, lives, announcer
        self._queued: list[Batch] = []
        self._tickets = itertools.count(1)
        self._strays: dict[Change, float] = {}
        """Given up, but their threads have not returned: when each is next interrupted."""

    def queue(self, names: set[str], forced: set[str] | None = None) -> int:
        """Return a ticket: once `is_done(ticket)`, all that was queued so far has been tried."""
        with self._ledger.lock:
            ticket = next(self._tickets)
            if names:
                self._queued.append(Batch(names, forced or set(), ticket))
            return ticket

    def is_done(self, ticket: int) -> bool:
        with self._ledger.lock:
            batches = [*self._queued, *(change.batch for change in self.running)]
            return all(batch.ticket > ticket for batch in batches)

    def take(self) -> Change | None:
        """The next change that can run beside the running ones."""
        with self._ledger.lock:
            if not self._queued or self.is_hurried():
                return None
            if not (ready := self._unblocked()):
                return None
            names, forced, tickets = zip(*ready, strict=True)
            taken = set(map(id, ready))
            self._queued = [batch for batch in self._queued if id(batch) not in taken]
            merged = Batch(set().union(*names), set().union(*forced), min(tickets))
            change = Change(merged, self._ledger, self._lives, self._announcer, self._requeue)
            self.running.append(change)
            return change

    def _unblocked(self) -> list[Batch]:
        """The batches that share no name with a running change, or with a batch that must wait.

        A change loads the latest source of its names. So even an earlier batch would take half of
        a later one, such as the old name of a rename without the new.
        """
        blocked = set(self._ledger.claimed)
        if not blocked:
            return self._queued
        free = [(batch, self._ledger.affected(batch.names)) for batch in self._queued]
        while waiting := [affected for _, affected in free if affected & blocked]:
            free = [(batch, affected) for batch, affected in free if not affected & blocked]
            blocked.update(*waiting)
        return [batch for batch, _ in free]

    def run(self, change: Change, first: bool = False) -> None:
        try:
            change.run(first)
        finally:
            with self._ledger.lock:  # so that no interrupt can reach this thread's next job
                change.where = None
            self.wake()

    def is_hurried(self) -> bool:
        now = time.monotonic()
        return any(not change.over and now < change.began + SLOW for change in self.running)

    def tend(self) -> float:
        """Forget finished changes, give up on hung ones, and return when to look again."""
        now, due = time.monotonic(), math.inf
        for change in self.running:
            name, since = change.prepared.current
            limit = self._ledger.settings.load_timeout
            if now >= since + limit:
                self._give_up(change, f"it was still loading after {limit:g} s (load_timeout)")
            elif now >= since + _SUPERSEDE and self._is_superseded(change, name):
                self._give_up(change, None)
            elif not change.over:
                due = min(due, now + min(SLOW, limit))
        self.running = [change for change in self.running if not change.over]
        self._strays = {change: at for change, at in self._strays.items() if change.where}
        for change in [change for change, at in self._strays.items() if now >= at]:
            with self._ledger.lock:
                _interrupt(change)
            self._strays[change] = time.monotonic() + _TO_UNWIND
        return min([due, *self._strays.values()])

    def give_up_all(self) -> None:
        with self._ledger.lock:
            self._queued.clear()
            for change in self.running:
                if change.give_up(again=False):
                    _interrupt(change)

    def withdraw(self) -> list[Batch]:
        """Empty the queue, for `inherit` to fill this or another one."""
        batches, self._queued = self._queued, []
        return batches

    def inherit(self, batches: list[Batch]) -> None:
        for batch in batches:
            self.queue(batch.names, batch.forced)

    def _requeue(self, batch: Batch) -> None:
        self._queued.insert(0, batch)

    def _is_superseded(self, change: Change, name: str) -> bool:
        then, now = change.prepared.units, self._ledger.units
        involved = {name, *(generation.name for generation in _running_in(change))}
        return any(then.get(each) is not now.get(each) for each in involved)

    def _give_up(self, change: Change, why: str | None) -> None:
        with self._ledger.lock:
            name, where = change.prepared.current[0], change.where
            stack = where.places() if where else []
            stack = list(itertools.dropwhile(lambda place: not place.origin, stack))
            loading = [p.origin for p in stack if p.function == "<module>"]
            hung = next((g for g in reversed(loading) if g in change.prepared.fresh.values()), None)
            if not name or not change.give_up(again=True):
                return
            self._strays[change] = 0.0
            name = hung.name if isinstance(hung, Generation) else name
            if why:
                message = f"{why}; move slow work into @background, or raise the limit"
                problem = reports.from_stack("timeout", message, stack)
                self._ledger.records[name].verdict = (change.prepared.units[name], problem)


def _running_in(change: Change) -> list[Generation]:
    frame = where.frame() if (where := change.where) else None
    origins = (origin_of(f.f_globals) for f, _ in traceback.walk_stack(frame)) if frame else ()
    return [origin for origin in origins if isinstance(origin, Generation)]


def _interrupt(change: Change) -> None:
    """End a load that spins, but only in its own code: a library may not survive an interrupt."""
    frame = where.running() if (where := change.where) else None
    if where and frame and origin_of(frame.f_globals) in change.prepared.fresh.values():
        threads.interrupt(where.thread, Restart)
