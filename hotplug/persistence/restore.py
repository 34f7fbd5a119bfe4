"""Starts a host where its last run left off: with its histories, overrides and good source."""

from __future__ import annotations

from collections.abc import Set

from hotplug.base import log
from hotplug.base.text import some
from hotplug.host.engine import Engine, Service
from hotplug.host.state import history
from hotplug.host.state.overrides import Rejection
from hotplug.persistence import fallback
from hotplug.persistence.entries import Entry
from hotplug.persistence.rollbacks import Rollbacks
from hotplug.persistence.store import StateStore


class Restore(Service):
    """A service that takes part in the first load, on the thread that starts the host.

    With trials on, it leaves changed plugins on their last good source, and new ones unloaded. The
    start ends that with `HostState.use_disk`, which puts their files on trial.
    """

    def __init__(self, engine: Engine) -> None:
        self.postpones_changes = engine.settings.has_trials
        self._engine, self._state = engine, engine.state
        self._store = engine.service(StateStore)
        self._rollbacks = Rollbacks(engine, self._store)
        self._histories: dict[str, list[history.GoodSource]] = {}
        self._held_back: list[str] = []
        engine.before_first_load, engine.after_first_load = self._before_load, self._after_load

    def _before_load(self) -> None:
        state, inherited = self._state, self._engine.role.inherited
        found, served_last = self._store.read_all()
        with state.lock:
            for entry in found:
                record = state.records.get(entry.plugin)
                sources = history.joined(entry.history, record.good if record else [])
                state.set_history(entry.plugin, sources)
                self._histories[entry.plugin] = sources
        if inherited is None:
            self._restore_rejections(self._store.rejections_in(found))
            for entry in found:
                self._restore_overrides(entry)
        else:
            for entry in found:
                if entry.rollback and inherited.get(entry.plugin, "disabled") != "disabled":
                    # Signed and encrypted source is not in the orders file that workers share.
                    self._rollbacks.restore(entry.plugin, entry.rollback)
            self._store.take_as_stored([entry.plugin for entry in found])
        if self.postpones_changes:
            self._hold_back_changes(fallback.consistent(state, self._histories))
            if served_last is not None and inherited is None:
                self._postpone_new(served_last)

    def _restore_rejections(self, rejections: list[Rejection]) -> None:
        state = self._state
        state.follow_resources(set[str]().union(*(each.digests for each in rejections)))
        with state.lock:
            for rejection in rejections:
                state.overrides.reject(rejection)

    def _restore_overrides(self, entry: Entry) -> None:
        name, state = entry.plugin, self._state
        if entry.is_disabled:
            log.info(f"{name}: still disabled; `hotplug enable {name}` loads it")
            with state.lock:
                self._queue(state.overrides.set_disabled(name, True))
        if entry.rollback:
            self._rollbacks.restore(name, entry.rollback)

    def _hold_back_changes(self, histories: fallback.Histories) -> None:
        state, changed = self._state, {}
        for name, sources in histories.items():
            is_free = not (state.units[name].entry or state.overrides.has_earlier_source(name))
            if is_free and not fallback.is_current(state, sources[-1]):
                changed[name] = sources[-1]
        self._held_back = fallback.begin(self._engine, changed, "there is no trial")
        state.candidates.postponed = {name: state.disk[name].sha256 for name in self._held_back}

    def _postpone_new(self, served_last: Set[str]) -> None:
        """A plugin is not new if it was only renamed, or if there was no room for its source."""
        state = self._state
        served = {name: it[-1].digests[name] for name, it in self._histories.items() if it}
        gone = {digest for name, digest in served.items() if name not in state.disk}
        with state.lock:
            plugins = {n for n, it in state.units.items() if it.is_plugin and it.sha256 not in gone}
            if new := plugins.difference(served, served_last, state.settings.require):
                state.overrides.postpone(new.__contains__)
                self._queue(new)

    def _after_load(self) -> None:
        """Serve the files where stored source has failed, and stored source where they have."""
        state, runtime = self._state, self._engine.runtime
        if failed := [name for name in self._held_back if not state.live(name)]:
            log.warning(f"{some(failed)}: there is no trial, as the last good source does not load")
            with state.lock:
                runtime.queue.add(state.use_disk(failed))
            runtime.load_queued()
        histories = {name: it for name, it in self._histories.items() if name not in failed}
        fallback.serve_last_good(self._engine, histories)
        while self._free_required():
            runtime.load_queued()
        self._histories = {}

    def _free_required(self) -> bool:
        """End the overrides that keep a required plugin from loading, and say whether any did.

        Only a running program takes commands, so nobody could end them otherwise.
        """
        state, overrides = self._state, self._state.overrides
        note = self._engine.runtime.publisher.note
        with state.lock:
            if not (missing := [name for name in state.settings.require if not state.live(name)]):
                return False
            failures = filter(None, map(state.failures.get, missing))
            if names := state.use_disk():
                note(f"{some(sorted(names))}: no trial, because the start needs {some(missing)}")
            for name in sorted(set(missing).union(*(each.watches for each in failures))):
                if not (ended := self._override_of(name)):
                    continue
                note(f"{name}: no longer {ended}, because the start needs {some(missing)}")
                names |= overrides.set_disabled(name, False) | overrides.set_rollback(name, None)
                names |= state.reconsider(names) | overrides.forget_rejections(name, state.units)
            self._engine.runtime.queue.add(names)
            return bool(names)

    def _override_of(self, name: str) -> str | None:
        overrides = self._state.overrides
        if overrides.is_disabled(name):
            return "disabled"
        if overrides.rollback_of(name):
            return "rolled back"
        return "rejected" if overrides.rejection_of(name, self._state.units) else None

    def _queue(self, names: set[str]) -> None:
        self._engine.runtime.queue.add(self._state.reconsider(names))
