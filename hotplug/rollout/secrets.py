"""Gives a changed secret to the serving code while the file on disk is on trial or rejected.

A reload loads what is on disk, so only the candidate would get it, and the old secret may already
be revoked. So the serving source is loaded once more. Trials then begin again.
"""

from __future__ import annotations

from weakref import WeakKeyDictionary

from hotplug.concurrency.scheduler import Task, Wait
from hotplug.host.engine import Engine
from hotplug.loading import resources
from hotplug.loading.generation import Generation
from hotplug.sources.unit import Unit, same

Secrets = dict[str, Unit | None]


class SecretRenewal:
    """The task that does so, on the loader."""

    def __init__(self, engine: Engine) -> None:
        self._engine, self._state = engine, engine.state
        self._tried: WeakKeyDictionary[Generation, Secrets] = WeakKeyDictionary()
        """The load may fail, so a generation gets only one for each change."""

    def run(self) -> Task:
        is_stopping = self._engine.is_stopping
        while True:
            yield Wait(lambda: is_stopping() or self._outdated())
            if is_stopping():
                return
            yield from self._renew()

    def _outdated(self) -> dict[Generation, Secrets]:
        """Return the serving generations that no reload will renew, with their present secrets."""
        state, found = self._state, {}
        if any(each.verdict == "promoted" for each in state.candidates.current):
            return {}  # What serves is about to change, and falling back to it would undo that.
        names = {plugin.name for each in state.candidates.current for plugin in each.plugins}
        rejected = {each.plugin for each in state.overrides.rejections}
        names |= {name for name in rejected if state.overrides.rejection_of(name, state.units)}
        for plugin in filter(None, map(state.live, names)):
            held = self._tried.get(plugin) or resources.secrets_of(plugin.import_closure())
            now = {name: state.units.get(name) for name in held}
            if not all(same(unit, now[name]) for name, unit in held.items()):
                found[plugin] = now
        return found

    def _renew(self) -> Task:
        state, runtime = self._state, self._engine.runtime
        ticket = self._fall_back()
        runtime.wake()
        yield Wait(lambda: self._engine.is_stopping() or runtime.queue.is_done(ticket))
        with state.lock:
            runtime.queue.add(state.use_disk())
        runtime.wake()

    def _fall_back(self) -> int:
        state = self._state
        with state.lock:
            self._tried.update(outdated := self._outdated())
            names = state.use_last_good(plugin.name for plugin in outdated)
            return self._engine.runtime.queue.add(names | state.use_serving())
