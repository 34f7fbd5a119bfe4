"""What a new worker cannot learn from the disk: the operator's orders, and earlier good source."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from hotplug.concurrency import threads
from hotplug.hooks.model.provider import Member
from hotplug.host.engine import Engine
from hotplug.host.lifecycle import slow_log
from hotplug.host.state.host_state import Ledger, Rollback
from hotplug.sources.unit import Unit


class Orders(NamedTuple):
    disabled: set[str]
    rollbacks: dict[str, Rollback]
    good: dict[str, list[dict[str, Unit]]]
    stale: set[str]
    """The plugins of which an older generation serves."""

    @property
    def standing(self) -> dict[str, str]:
        """For each overruled plugin: "disabled", or the digest that it is rolled back to."""
        digests = {name: rollback.units[name].sha256 for name, rollback in self.rollbacks.items()}
        return digests | dict.fromkeys(self.disabled, "disabled")


def of(ledger: Ledger) -> Orders:
    with ledger.lock:
        records = [record for record in ledger.records.values() if record.is_plugin]
        return Orders(
            set(ledger.disabled),
            dict(ledger.rollbacks),
            {r.name: r.good for r in records if len(r.good) > 1 or (r.good and r.fault)},
            {record.name for record in records if record.fault and record.serving},
        )


def adopt(engine: Engine, orders: Orders) -> dict[str, Rollback]:
    """Before the first load. The result is for `take_back`, after it."""
    ledger = engine.ledger
    with ledger.lock:
        ledger.disabled |= orders.disabled
        ledger.rollbacks |= orders.rollbacks
        for name, good in orders.good.items():
            ledger.record(good[-1][name]).good = list(good)
        lent = _lend(ledger, orders.stale)
        pinned = {name for rollback in ledger.rollbacks.values() for name in rollback.units}
        ledger.reconsider(pinned)
        engine.changes.queue(pinned)
        return lent


def lend_last_good(ledger: Ledger, names: Iterable[str]) -> dict[str, Rollback]:
    """Have those of these plugins whose file is broken load the source that serves now."""
    records = filter(None, map(ledger.records.get, names))
    return _lend(ledger, [r.name for r in records if r.is_plugin and r.fault and r.serving])


def take_back(engine: Engine, lent: Mapping[str, Rollback]) -> None:
    """Try the files on disk again, which leaves these plugins stale as they are in the parent."""
    ledger = engine.ledger
    with ledger.lock:
        for name, rollback in lent.items():
            ledger.rollbacks.pop(name, None)
            engine.changes.queue(ledger.reconsider(rollback.units))
    engine.loader.wake()


def guard_against_misfits(engine: Engine) -> None:
    """In a worker. A parent that declares no hook points takes a save that does not fit for good.

    The worker finds out when it declares them, and then goes back to the source before that save.
    """
    ledger, report = engine.ledger, engine.registry.on_declare

    def on_declare(rejected: list[Member]) -> None:
        with ledger.lock:
            found = filter(None, (ledger.records.get(member.label) for member in rejected))
            records = [r for r in found if len(r.good) > 1 and engine.is_following]
            for record in records:
                record.good = record.good[:-1]
            lent = _lend(ledger, [record.name for record in records])
            engine.changes.queue({name for each in lent.values() for name in each.units})
        report(rejected)
        if lent:
            loading = threads.spawn("fall-back", lambda: _load_lent(engine, lent))
            # Not for long: a plugin may import the module that this thread is running.
            loading.join(0 if threads.is_ours() else slow_log.SLOW)

    engine.registry.on_declare = on_declare


def _load_lent(engine: Engine, lent: Mapping[str, Rollback]) -> None:
    engine.sync(set(), looks=False)
    take_back(engine, lent)


def _lend(ledger: Ledger, names: Iterable[str]) -> dict[str, Rollback]:
    lent = {
        name: Rollback(ledger.records[name].good[-1], {})
        for name in names
        if name not in ledger.rollbacks
    }
    ledger.rollbacks |= lent
    ledger.reconsider({each for rollback in lent.values() for each in rollback.units})
    return lent
