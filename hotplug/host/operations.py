"""What an operator can do to a running host. Each command waits for its effect."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator

from hotplug.base import log, reports
from hotplug.base.errors import HotplugError, Problem, UsageError, did_you_mean
from hotplug.concurrency import threads
from hotplug.concurrency.locks import wait_until
from hotplug.host.engine import Engine
from hotplug.host.state import history
from hotplug.host.state.candidates import Verdict
from hotplug.host.state.history import GoodSource
from hotplug.host.state.host_state import HostState
from hotplug.host.state.overrides import Rollback
from hotplug.host.state.status import shown_problem

_Edit = Callable[[], set[str]]
"""An edit of the overrides returns the names that may now be different."""


@contextlib.contextmanager
def exclusive(engine: Engine) -> Iterator[None]:
    """Hold the lock that puts the commands which edit the overrides in order."""
    engine.refuse_if_loading_here()
    lock = engine.state.overrides.command_lock

    def try_acquire() -> bool:
        if not (has_it := lock.try_acquire()) and is_loop_awaited():
            raise HotplugError("another command is waiting for this event loop; use a thread")
        return has_it

    with engine.registry.loop.blocking() as is_loop_awaited:
        wait_until(try_acquire)
    try:
        yield
    finally:
        lock.release()


def reload(engine: Engine, name: str | None) -> bool:
    """Apply what is on disk, and load `name` even if it is unchanged. Say whether that worked."""
    if name is None:
        engine.sync()
        return _is_all_applied(engine)
    state = engine.state
    # A failed release leaves a plugin that it had deleted rolled back, with no file.
    if is_new := name not in state.disk and not state.overrides.rollback_of(name):
        engine.sync(only=name)
    expect_plugin(engine, name)
    with exclusive(engine), state.lock:
        _expect_enabled(state, name)
        forced = state.reconsider(state.overrides.set_rollback(name, None)) | {name}
        forced |= state.overrides.forget_rejections(name, state.units)
        if (live := state.live(name)) and live.unit.entry:
            forced.update(live.imports)  # An entry point's code is in its package.
        if name in state.records:
            state.records[name].reported = None
    engine.sync(None if is_new else forced, only=name)
    return _problem(state, name) is None


def rollback(engine: Engine, name: str, to: str | None = None) -> None:
    """Go back to the previous good source, or to the one whose digest begins with `to`."""
    state = engine.state
    settle(engine, name)  # A save that was noticed only afterwards would end the rollback.
    expect_plugin(engine, name)
    if to is None and reject(engine, name):
        return
    with exclusive(engine):
        with state.lock:
            _expect_enabled(state, name)
            source = _previous_source(state, name) if to is None else _named_source(state, name, to)
            over = {each: state.disk.get(each) for each in source.digests}
            before = state.overrides.rollback_of(name)
        target = Rollback(state.units_of(name, source), over)
        engine.catalog.check_again(target.units.values())
        choose = functools.partial(state.overrides.set_rollback, name)
        _try(engine, name, "rolled back", lambda: choose(target), lambda: choose(before))


def promote(engine: Engine, name: str, force: bool = False, may_have_ended: bool = False) -> bool:
    """End a plugin's trial now or, with `force`, overrule its rejection. Say whether it is live."""
    state = engine.state
    settle(engine, name)
    expect_plugin(engine, name)
    if not _decide(engine, name, "promoted"):
        rejection = state.overrides.rejection_of(name, state.units)
        if may_have_ended and not rejection:
            settle(engine, name)  # The promotion that has ended it may still be under way.
            return is_applied(engine, name)
        if not (rejection and force):
            raise HotplugError(not_on_trial(name, is_rejected=bool(rejection)))
        with state.lock:
            if policy := state.candidates.policy:
                policy.approve(rejection.digests)
            engine.runtime.queue.add(state.overrides.forget_rejections(name, state.units))
        settle(engine, name)
    return _problem(state, name) is None and state.candidates.of(name) is None


def reject(engine: Engine, name: str) -> bool:
    """Reject a plugin's candidate, and say whether it had one."""
    message = (
        "an operator rolled it back during its trial\n"
        f"save a fix, or try this source again with `hotplug reload {name}`"
    )
    unit = engine.state.units.get(name)
    return _decide(engine, name, Problem("rejected", message, unit and unit.path))


def not_on_trial(name: str, is_rejected: bool) -> str:
    if is_rejected:
        return (
            f"{name} has been rejected; `hotplug reload {name}` tries it again, and "
            f"`hotplug promote {name} --force` makes it live even so"
        )
    return f"{name} is not on trial; with --canary or --shadow, a save begins one"


def _decide(engine: Engine, name: str, verdict: Verdict) -> bool:
    """Give a plugin's candidate its verdict, and wait for the effect. Say whether it had one."""
    if (candidate := engine.state.candidates.of(name)) is None:
        return False
    candidate.decide(verdict)
    while candidate.is_replaying and candidate.verdict == "promoted" and not engine.is_stopping():
        threads.sleep(0.01)
    settle(engine, name)
    return True


def disable(engine: Engine, name: str) -> None:
    expect_plugin(engine, name)
    if name in engine.settings.require:
        raise HotplugError(f"{name} is required, so it cannot be disabled")
    set_disabled = functools.partial(engine.state.overrides.set_disabled, name)
    with exclusive(engine):
        _try(engine, name, "disabled", lambda: set_disabled(True), lambda: set_disabled(False))


def enable(engine: Engine, name: str) -> bool:
    overrides = engine.state.overrides
    if not overrides.is_disabled(name):
        expect_plugin(engine, name)
    with exclusive(engine):
        if overrides.is_disabled(name) and (rolled_back := overrides.rollback_of(name)):
            try:
                engine.catalog.check_again(rolled_back.units.values())
            except HotplugError:  # Its signer has been removed since, so what is on disk wins.
                _queue(engine, lambda: overrides.set_rollback(name, None))
        _queue(engine, lambda: overrides.set_disabled(name, False))
    settle(engine, name)
    return _problem(engine.state, name) is None


def settle(engine: Engine, name: str) -> None:
    """Wait for a plugin's changes. If the host does not watch, those on disk wait for `reload`."""
    engine.sync(scans=engine.settings.watch, only=name)


def expect_plugin(engine: Engine, name: str) -> None:
    """Raise `UsageError` unless a plugin of this name is live or on disk."""
    if not _is_plugin(engine.state, name):
        settle(engine, name)  # It may have been saved a moment ago.
    if not _is_plugin(engine.state, name):
        names = {*engine.state.disk, *engine.state.records}
        known = [each for each in names if _is_plugin(engine.state, each)]
        advice = did_you_mean(name, known) or "; `hotplug status` lists them"
        raise UsageError(f"there is no plugin named {name!r}{advice}")


def is_applied(engine: Engine, name: str | None) -> bool:
    """Whether a plugin has no problem or, with no name, none has."""
    return _is_all_applied(engine) if name is None else _problem(engine.state, name) is None


def _is_plugin(state: HostState, name: str) -> bool:
    found = state.disk.get(name) or state.live(name)
    return found is not None and found.is_plugin


def _expect_enabled(state: HostState, name: str) -> None:
    if state.overrides.is_disabled(name):
        raise HotplugError(f"{name} is disabled; enable it first")


def _is_all_applied(engine: Engine) -> bool:
    """Whether nothing has failed. What waits for a need, and never served, is no failure."""
    if any(each.problem for each in engine.patches()):
        return False
    for folder in engine.catalog.folders:
        if folder.problem and (folder.problem.reason != "requirement" or folder.units):
            return False
    failed = ((failure, live) for _, _, live, failure in engine.state.rows() if failure)
    return all(failure.problem.reason == "requirement" and not live for failure, live in failed)


def _previous_source(state: HostState, name: str) -> GoodSource:
    """Return the latest good source that is neither serving, nor on disk and failing."""
    if record := state.records.get(name):
        for source in reversed(record.good[:-1] if record.serving else record.good):
            if record.serving or not source.is_in(state.disk):
                return source
    raise HotplugError(f"{name} has no earlier good source in this process to go back to")


def _named_source(state: HostState, name: str, prefix: str) -> GoodSource:
    record = state.records.get(name)
    source = history.find(name, record.good if record else [], prefix)
    for other, rolled_back in state.overrides.rollbacks.items():
        for helper, unit in rolled_back.units.items():
            if other != name and source.digests.get(helper, unit.sha256) != unit.sha256:
                raise HotplugError(
                    f"{name} cannot be rolled back to {source.short}: {other} is rolled back to "
                    f"another version of {log.short_path(unit.path)}; "
                    f"end that with `hotplug reload {other}` first"
                )
    return source


def _queue(engine: Engine, edit: _Edit) -> None:
    with engine.state.lock:
        engine.runtime.queue.add(engine.state.reconsider(edit()))


def _try(engine: Engine, name: str, verb: str, edit: _Edit, undo: _Edit) -> None:
    """Apply an edit. If that leaves the plugin with a problem, undo it and raise."""
    _queue(engine, edit)
    settle(engine, name)
    if problem := _problem(engine.state, name):
        _queue(engine, undo)
        settle(engine, name)
        raise HotplugError(reports.render(f"{name} cannot be {verb}", problem))


def _problem(state: HostState, name: str) -> Problem | None:
    with state.lock:
        return shown_problem(state.failures.get(name), state)
