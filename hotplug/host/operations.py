"""What an operator can do to a running host. Each waits for its effect."""

from __future__ import annotations

from collections.abc import Callable

from hotplug.base import reports
from hotplug.base.errors import HotplugError, Problem, UsageError, did_you_mean
from hotplug.host.engine import Engine
from hotplug.host.state.host_state import Ledger, Record, Rollback
from hotplug.host.state.status import shown_problem
from hotplug.sources.unit import Unit, same_source


def reload(engine: Engine, name: str | None) -> bool:
    ledger = engine.ledger
    if name is None:
        engine.sync(set())
        with ledger.lock:
            faults = [(r.fault.problem, r.live) for r in ledger.records.values() if r.fault]
        for folder in engine.catalog.folders:
            # A folder that is not there is no failure, unless plugins from it are still serving.
            if folder.problem and (folder.problem.reason != "requirement" or folder.units):
                return False
        return all(problem.reason == "requirement" and not live for problem, live in faults)
    if is_new := name not in ledger.disk:
        engine.sync(set())
    expect_plugin(engine, name)
    with ledger.lock:
        if name in ledger.disabled:
            raise HotplugError(f"{name} is disabled; enable it first")
        undone = ledger.rollbacks.pop(name, None)
        forced = ledger.reconsider(undone.units) if undone else set()
        live = ledger.live(name)
        forced |= {name, *(n for n in (live.links if live and live.unit.entry else ()))}
        if name in ledger.records:
            ledger.records[name].reported = None
    engine.sync(set() if is_new else forced)
    return _problem(ledger, name) is None


def rollback(engine: Engine, name: str) -> None:
    ledger = engine.ledger
    settle(engine)  # a save that was noticed only afterwards would end the rollback
    expect_plugin(engine, name)
    with ledger.lock:
        record = ledger.records.get(name)
        if name in ledger.disabled:
            raise HotplugError(f"{name} is disabled; enable it first")
        earlier = _earlier(ledger, record) if record else None
        if not earlier:
            raise HotplugError(f"{name} has no earlier good source in this process to go back to")
        before = ledger.rollbacks.get(name)
        target = Rollback(earlier, {each: ledger.disk.get(each) for each in earlier})

    engine.catalog.check_again(target.units.values())

    def choose(chosen: Rollback | None) -> set[str]:
        ledger.rollbacks.update({name: chosen}) if chosen else ledger.rollbacks.pop(name, None)
        return {*target.units, *(before.units if before else ())}

    _try(engine, name, "rolled back", lambda: choose(target), lambda: choose(before))


def _earlier(ledger: Ledger, record: Record) -> dict[str, Unit] | None:
    """The latest good source that is neither serving, nor on disk and failing."""
    for source in reversed(record.good[:-1] if record.serving else record.good):
        if record.serving or not all(same_source(ledger.disk.get(n), source[n]) for n in source):
            return source
    return None


def disable(engine: Engine, name: str) -> None:
    expect_plugin(engine, name)
    if name in engine.settings.require:
        raise HotplugError(f"{name} is required, so it cannot be disabled")
    _try(
        engine,
        name,
        "disabled",
        lambda: _switch(engine.ledger, name, on=False),
        lambda: _switch(engine.ledger, name, on=True),
    )


def enable(engine: Engine, name: str) -> bool:
    if name not in engine.ledger.disabled:
        expect_plugin(engine, name)
    elif pinned := engine.ledger.rollbacks.get(name):
        try:
            engine.catalog.check_again(pinned.units.values())
        except HotplugError:  # its signer has been removed since, so what is on disk wins
            with engine.ledger.lock:
                engine.ledger.rollbacks.pop(name, None)
                engine.changes.queue(engine.ledger.reconsider(pinned.units))
    _apply(engine, lambda: _switch(engine.ledger, name, on=True))
    return _problem(engine.ledger, name) is None


def settle(engine: Engine) -> None:
    """Wait for all changes. If the host does not watch, those on disk are left for `reload`."""
    engine.sync(set(), looks=engine.settings.watch)


def _switch(ledger: Ledger, name: str, on: bool) -> set[str]:
    (ledger.disabled.discard if on else ledger.disabled.add)(name)
    return {name}


def _apply(engine: Engine, edit: Callable[[], set[str]]) -> None:
    with engine.ledger.lock:
        engine.changes.queue(engine.ledger.reconsider(edit()))
    settle(engine)


def _try(
    engine: Engine, name: str, verb: str, do: Callable[[], set[str]], undo: Callable[[], set[str]]
) -> None:
    _apply(engine, do)
    if problem := _problem(engine.ledger, name):
        _apply(engine, undo)
        raise HotplugError(reports.render(f"{name} cannot be {verb}", problem))


def _problem(ledger: Ledger, name: str) -> Problem | None:
    with ledger.lock:
        record = ledger.records.get(name)
        return shown_problem(record.fault if record else None, ledger)


def expect_plugin(engine: Engine, name: str) -> None:
    if name not in _plugins(engine.ledger):
        settle(engine)  # it may have been saved a moment ago
    if name not in (known := _plugins(engine.ledger)):
        advice = did_you_mean(name, known) or "; `hotplug status` lists them"
        raise UsageError(f"there is no plugin named {name!r}{advice}")


def _plugins(ledger: Ledger) -> set[str]:
    with ledger.lock:
        found = [*ledger.disk.values(), *(r.live.unit for r in ledger.records.values() if r.live)]
    return {unit.name for unit in found if unit.is_plugin}
