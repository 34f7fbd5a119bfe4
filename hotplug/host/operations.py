"""What an operator can do to a running host. Each waits for its effect."""

from __future__ import annotations

from collections.abc import Callable

from hotplug.base import reports
from hotplug.base.errors import HotplugError, Problem, UsageError, did_you_mean
from hotplug.host.engine import Engine
from hotplug.host.state.host_state import HostState, PluginRecord, Rollback
from hotplug.host.state.status import shown_problem
from hotplug.sources.unit import Unit, same_source


def reload(engine: Engine, name: str | None) -> bool:
    state = engine.state
    if name is None:
        engine.sync(set())
        with state.lock:
            failures = [(r.failure.problem, r.live) for r in state.records.values() if r.failure]
        for folder in engine.catalog.folders:
            # A folder that is not there is no failure, unless plugins from it are still serving.
            if folder.problem and (folder.problem.reason != "requirement" or folder.units):
                return False
        return all(problem.reason == "requirement" and not live for problem, live in failures)
    if is_new := name not in state.disk:
        engine.sync(set())
    expect_plugin(engine, name)
    with state.lock:
        if name in state.disabled:
            raise HotplugError(f"{name} is disabled; enable it first")
        undone = state.rollbacks.pop(name, None)
        forced = state.reconsider(undone.units) if undone else set()
        live = state.live(name)
        forced |= {name, *(n for n in (live.imports if live and live.unit.entry else ()))}
        if name in state.records:
            state.records[name].reported = None
    engine.sync(set() if is_new else forced)
    return _problem(state, name) is None


def rollback(engine: Engine, name: str) -> None:
    state = engine.state
    settle(engine)  # a save that was noticed only afterwards would end the rollback
    expect_plugin(engine, name)
    with state.lock:
        record = state.records.get(name)
        if name in state.disabled:
            raise HotplugError(f"{name} is disabled; enable it first")
        earlier = _earlier(state, record) if record else None
        if not earlier:
            raise HotplugError(f"{name} has no earlier good source in this process to go back to")
        before = state.rollbacks.get(name)
        target = Rollback(earlier, {each: state.disk.get(each) for each in earlier})

    engine.catalog.check_again(target.units.values())

    def choose(chosen: Rollback | None) -> set[str]:
        state.rollbacks.update({name: chosen}) if chosen else state.rollbacks.pop(name, None)
        return {*target.units, *(before.units if before else ())}

    _try(engine, name, "rolled back", lambda: choose(target), lambda: choose(before))


def _earlier(state: HostState, record: PluginRecord) -> dict[str, Unit] | None:
    """The latest good source that is neither serving, nor on disk and failing."""
    for source in reversed(record.good[:-1] if record.serving else record.good):
        if record.serving or not all(same_source(state.disk.get(n), source[n]) for n in source):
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
        lambda: _switch(engine.state, name, on=False),
        lambda: _switch(engine.state, name, on=True),
    )


def enable(engine: Engine, name: str) -> bool:
    if name not in engine.state.disabled:
        expect_plugin(engine, name)
    elif pinned := engine.state.rollbacks.get(name):
        try:
            engine.catalog.check_again(pinned.units.values())
        except HotplugError:  # its signer has been removed since, so what is on disk wins
            with engine.state.lock:
                engine.state.rollbacks.pop(name, None)
                engine.queue.queue(engine.state.reconsider(pinned.units))
    _apply(engine, lambda: _switch(engine.state, name, on=True))
    return _problem(engine.state, name) is None


def settle(engine: Engine) -> None:
    """Wait for all changes. If the host does not watch, those on disk are left for `reload`."""
    engine.sync(set(), looks=engine.settings.watch)


def _switch(state: HostState, name: str, on: bool) -> set[str]:
    (state.disabled.discard if on else state.disabled.add)(name)
    return {name}


def _apply(engine: Engine, edit: Callable[[], set[str]]) -> None:
    with engine.state.lock:
        engine.queue.queue(engine.state.reconsider(edit()))
    settle(engine)


def _try(
    engine: Engine, name: str, verb: str, do: Callable[[], set[str]], undo: Callable[[], set[str]]
) -> None:
    _apply(engine, do)
    if problem := _problem(engine.state, name):
        _apply(engine, undo)
        raise HotplugError(reports.render(f"{name} cannot be {verb}", problem))


def _problem(state: HostState, name: str) -> Problem | None:
    with state.lock:
        record = state.records.get(name)
        return shown_problem(record.failure if record else None, state)


def expect_plugin(engine: Engine, name: str) -> None:
    if name not in _plugins(engine.state):
        settle(engine)  # it may have been saved a moment ago
    if name not in (known := _plugins(engine.state)):
        advice = did_you_mean(name, known) or "; `hotplug status` lists them"
        raise UsageError(f"there is no plugin named {name!r}{advice}")


def _plugins(state: HostState) -> set[str]:
    with state.lock:
        found = [*state.disk.values(), *(r.live.unit for r in state.records.values() if r.live)]
    return {unit.name for unit in found if unit.is_plugin}
