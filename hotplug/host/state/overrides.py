"""What a new worker cannot learn from the disk: the operator's orders, and earlier good source."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from hotplug.concurrency import threads
from hotplug.hooks.model.provider import Provider
from hotplug.host.engine import Engine
from hotplug.host.lifecycle import slow_log
from hotplug.host.state.host_state import HostState, Rollback
from hotplug.sources.unit import Unit


class OverridesSnapshot(NamedTuple):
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


def of(state: HostState) -> OverridesSnapshot:
    with state.lock:
        records = [record for record in state.records.values() if record.is_plugin]
        return OverridesSnapshot(
            set(state.disabled),
            dict(state.rollbacks),
            {r.name: r.good for r in records if len(r.good) > 1 or (r.good and r.failure)},
            {record.name for record in records if record.failure and record.serving},
        )


def adopt(engine: Engine, orders: OverridesSnapshot) -> dict[str, Rollback]:
    """Before the first load. The result is for `take_back`, after it."""
    state = engine.state
    with state.lock:
        state.disabled |= orders.disabled
        state.rollbacks |= orders.rollbacks
        for name, good in orders.good.items():
            state.record(good[-1][name]).good = list(good)
        lent = _lend(state, orders.stale)
        pinned = {name for rollback in state.rollbacks.values() for name in rollback.units}
        state.reconsider(pinned)
        engine.queue.queue(pinned)
        return lent


def lend_last_good(state: HostState, names: Iterable[str]) -> dict[str, Rollback]:
    """Have those of these plugins whose file is broken load the source that serves now."""
    records = filter(None, map(state.records.get, names))
    return _lend(state, [r.name for r in records if r.is_plugin and r.failure and r.serving])


def take_back(engine: Engine, lent: Mapping[str, Rollback]) -> None:
    """Try the files on disk again, which leaves these plugins stale as they are in the parent."""
    state = engine.state
    with state.lock:
        for name, rollback in lent.items():
            state.rollbacks.pop(name, None)
            engine.queue.queue(state.reconsider(rollback.units))
    engine.reload_loop.wake()


def guard_against_misfits(engine: Engine) -> None:
    """In a worker. A parent that declares no hook points takes a save that does not fit for good.

    The worker finds out when it declares them, and then goes back to the source before that save.
    """
    state, report = engine.state, engine.registry.on_declare

    def on_declare(rejected: list[Provider]) -> None:
        with state.lock:
            found = filter(None, (state.records.get(provider.label) for provider in rejected))
            records = [r for r in found if len(r.good) > 1 and engine.is_following]
            for record in records:
                record.good = record.good[:-1]
            lent = _lend(state, [record.name for record in records])
            engine.queue.queue({name for each in lent.values() for name in each.units})
        report(rejected)
        if lent:
            loading = threads.spawn("fall-back", lambda: _load_lent(engine, lent))
            # Not for long: a plugin may import the module that this thread is running.
            loading.join(0 if threads.is_ours() else slow_log.SLOW)

    engine.registry.on_declare = on_declare


def _load_lent(engine: Engine, lent: Mapping[str, Rollback]) -> None:
    engine.sync(set(), looks=False)
    take_back(engine, lent)


def _lend(state: HostState, names: Iterable[str]) -> dict[str, Rollback]:
    lent = {
        name: Rollback(state.records[name].good[-1], {})
        for name in names
        if name not in state.rollbacks
    }
    state.rollbacks |= lent
    state.reconsider({each for rollback in lent.values() for each in rollback.units})
    return lent
