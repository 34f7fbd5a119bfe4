"""Decides what of a prepared change goes live. Runs under the ledger's lock.

Every live generation imports only live generations. So a fresh generation goes ahead only with
all that it imports, and one that stays holds on to all that it imports. Faults spread along those
two rules until nothing changes; whatever they do not reach goes live.
"""

from __future__ import annotations

from typing import NamedTuple

from hotplug.base.errors import Problem
from hotplug.hooks.model.provider import GenerationState
from hotplug.host.reload import checks
from hotplug.host.reload.prepare import Preparation, watched
from hotplug.host.state.host_state import Failure
from hotplug.loading.generation import Generation


class CommitPlan(NamedTuple):
    joining: list[Generation]
    leaving: list[Generation]
    failures: dict[str, Failure]


def settle(prepared: Preparation) -> CommitPlan:
    return _Settlement(prepared).run()


class _Settlement:
    def __init__(self, prepared: Preparation) -> None:
        self.state, self.units, self.fresh = prepared.state, prepared.units, prepared.fresh
        self.failures = dict(prepared.failures)
        self.old = {name: live for name in prepared.names if (live := self.state.live(name))}
        self.held: set[str] = set()
        """Plugins that would be unloaded, and stay because they are required or imported."""
        self.unloading: dict[str, Failure | None] = {}

    def run(self) -> CommitPlan:
        self._hold_required()
        progress = -1
        while progress != (progress := len(self.failures) + len(self.held)):
            self._find_unloading()
            for generation in self._going_ahead():
                self._check_fresh(generation)
            self._hold_imports()
        for name, failure in self.unloading.items():
            if name not in self.units:
                self.failures.pop(name, None)
            elif failure and (name not in self.failures or self.failures[name].culprit):
                self.failures[name] = failure
        plugins = [generation for generation in self._going_ahead() if generation.is_plugin]
        joining = {
            g.name: g
            for plugin in plugins
            for g in plugin.import_closure()
            if g.state is GenerationState.LOADING
        }
        leaving = [g for name, g in self.old.items() if name in joining or name in self.unloading]
        return CommitPlan(
            list(joining.values()), leaving + self._unused(joining, leaving), self.failures
        )

    def _going_ahead(self) -> list[Generation]:
        return [generation for name, generation in self.fresh.items() if name not in self.failures]

    def _is_replaced(self, name: str) -> bool:
        return name in self.fresh and name not in self.failures

    def _will_serve(self, name: str) -> bool:
        record = self.state.records.get(name)
        stays = bool(record and record.is_plugin and record.serving) and name not in self.unloading
        return stays or self._is_replaced(name)

    def _hold_required(self) -> None:
        for name, live in self.old.items():
            if live.required:
                self.held.add(name)
                if name not in self.units:
                    message = "its source is gone, and it is required; put the source back"
                    self.failures[name] = Failure(Problem("requirement", message, live.unit.path))

    def _find_unloading(self) -> None:
        """Plugins that end with no successor: removed, unfit, or left without one they need."""
        self.unloading = {}
        staying = {
            name: live
            for name, live in self.old.items()
            if live.is_plugin and not self._is_replaced(name) and name not in self.held
        }
        count = -1
        while count != (count := len(self.unloading)):
            for name in staying.keys() - self.unloading.keys():
                live = staying[name]
                if name not in self.units:
                    self.unloading[name] = None
                elif failure := self._unfit(live):
                    self.unloading[name] = failure

    def _unfit(self, generation: Generation) -> Failure | None:
        if generation.mismatch:
            return mismatch_failure(generation, generation.mismatch)
        if absent := [name for name in generation.needs.plugins if not self._will_serve(name)]:
            problem = checks.missing_plugins(self.state, generation, absent)
            return Failure(problem, watched(generation))
        return None

    def _check_fresh(self, generation: Generation) -> None:
        # An import that failed and was caught still counts, if it used to work.
        caught = (
            name for name in generation.failed_imports if name in self.old and name in self.fresh
        )
        failed = [
            n for n in (*generation.imports, *caught) if n in self.failures and n in self.fresh
        ]
        if failed:
            self._hold_back(generation.name, failed[0], watched(generation))
        elif failure := self._unfit(generation) or self._doubled(generation):
            self.failures[generation.name] = failure

    def _doubled(self, generation: Generation) -> Failure | None:
        """A renamed plugin is never live under both names."""
        old = self.state.former.get(generation.name)
        if not (old and generation.is_plugin and self._will_serve(old)):
            return None
        why = "is required" if old in self.state.settings.require else "is still imported"
        message = f"it was renamed from {old}, which {why}; mend that, or rename it back"
        return Failure(Problem("conflict", message, generation.unit.path), frozenset([old]))

    def _hold_imports(self) -> None:
        stayers = [
            live
            for name, live in self.old.items()
            if live.is_plugin and not self._is_replaced(name) and name not in self.unloading
        ]
        for importer in (*stayers, *self._going_ahead()):
            for imported in importer.import_closure()[1:]:
                name = imported.name
                if imported.state is not GenerationState.LIVE:
                    continue
                if self._is_replaced(name) and importer.name in self.failures:
                    self._hold_back(name, importer.name, watched(self.fresh[name]))
                elif name in self.unloading and name not in self.held:
                    self.held.add(name)
                    self.failures[name] = self.unloading[name] or _imported_by(importer, imported)

    def _hold_back(self, name: str, by: str, watches: frozenset[str]) -> None:
        failure = self.failures[by]
        self.failures[name] = Failure(
            failure.problem, watches | failure.watches | {by}, None, failure.culprit or by
        )

    def _unused(
        self, joining: dict[str, Generation], leaving: list[Generation]
    ) -> list[Generation]:
        """The live helpers that no plugin will import any more."""
        if not any(generation.imports for generation in leaving) and all(
            generation.is_plugin for generation in self.old.values()
        ):
            return []
        gone = set(leaving)
        live = [r.live for r in self.state.records.values() if r.live and r.live not in gone]
        users = [g for g in (*live, *joining.values()) if g.is_plugin and g.imports]
        used = {imported for user in users for imported in user.import_closure()}
        return [g for g in live if not g.is_plugin and g not in used]


def mismatch_failure(generation: Generation, problem: Problem) -> Failure:
    """A plugin that did not fit is tried again once one of its hook points or targets changes."""
    registry, names = generation.registry, [*generation.impls, *generation.declared]
    targets = [wrapper.hook for wrapper in generation.wrappers]

    def shapes() -> list[object]:
        specs = map(registry.current.specs.get, names)
        found: list[object] = [s and (s.params, s.is_async, s.historic, s.module) for s in specs]
        if targets:
            from hotplug.patching.lookup import state

            found += map(state, targets)
        return found

    then = shapes()
    return Failure(problem, watched(generation), lambda: shapes() != then)


def _imported_by(importer: Generation, imported: Generation) -> Failure:
    message = f"it stays live because {importer.label} imports it; change or remove that first"
    return Failure(Problem("conflict", message, imported.unit.path), frozenset([importer.name]))
