"""Decides which of a reload's generations go live. It runs under the state's lock.

Every live generation imports only live generations. So a fresh generation goes ahead only with
all that it imports, and one that stays holds on to all that it imports. Failures spread along those
two rules until nothing changes; whatever they do not reach goes live.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from hotplug.base.errors import Problem, closest
from hotplug.hooks.model.provider import GenerationState, Impl, Provider, owner_of
from hotplug.hooks.model.spec import Spec
from hotplug.hooks.registry import Registry
from hotplug.host.reload import checks
from hotplug.host.reload.prepare import Preparation, watched
from hotplug.host.state.host_state import Failure
from hotplug.loading.generation import Generation


class CommitPlan(NamedTuple):
    """The generations that a commit makes live and retires, and the failures that it records."""

    joining: list[Generation]
    leaving: list[Generation]
    failures: dict[str, Failure]


def resolve(prepared: Preparation) -> CommitPlan:
    return _Resolver(prepared).run()


class _Resolver:
    """The working state of one `resolve`."""

    def __init__(self, prepared: Preparation) -> None:
        self.state, self.units, self.fresh = prepared.state, prepared.units, prepared.fresh
        self.failures = dict(prepared.failures)
        self.old = {name: live for name in prepared.names if (live := self.state.live(name))}
        self.held: set[str] = set()
        """These plugins would be unloaded, and stay because they are required or imported."""
        self.unloading: dict[str, Failure | None] = {}

    def run(self) -> CommitPlan:
        self._hold_required()
        progress = -1
        while progress != (progress := len(self.failures) + len(self.held)):
            self._find_unloading()
            for generation in self._going_ahead():
                self._check_fresh(generation)
            self._hold_imports()
            self._hold_last_answers()
        for name, failure in self.unloading.items():
            if name not in self.units:
                self.failures.pop(name, None)
            elif failure and (name not in self.failures or self.failures[name].culprit):
                self.failures[name] = failure
        plugins = [generation for generation in self._going_ahead() if generation.is_plugin]
        reached = _with_imports(plugins, set())
        joining = {each.name: each for each in reached if each.is_pending}
        leaving = [g for name, g in self.old.items() if name in joining or name in self.unloading]
        return CommitPlan(
            list(joining.values()), leaving + self._unused(plugins, leaving), self.failures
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
        """Find the plugins with no successor: removed, unfit, or left without one they need."""
        self.unloading = {}
        staying = {
            name: live
            for name, live in self.old.items()
            if live.is_plugin and not self._is_replaced(name) and name not in self.held
        }
        needed_by: dict[str, list[str]] = {}
        for name, live in staying.items():
            for needed in live.needs.plugins:
                needed_by.setdefault(needed, []).append(name)
        to_check = list(staying)
        for name in to_check:
            if name in self.unloading:
                continue
            failure = self._unfit(staying[name]) if name in self.units else None
            if failure or name not in self.units:
                self.unloading[name] = failure
                to_check += needed_by.get(name, ())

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
        """Return a failure if a renamed plugin would be live under both its names."""
        old = self.state.former.get(generation.name)
        if not (old and generation.is_plugin and self._will_serve(old)):
            return None
        why = "is required" if old in self.state.settings.require else "is still imported"
        message = f"it was renamed from {old}, which {why}; mend that, or rename it back"
        return Failure(Problem("conflict", message, generation.unit.path), frozenset([old]))

    def _hold_last_answers(self) -> None:
        """Keep the plugins without which a required hook point would have no answer."""
        commit = self.state.registry.current
        leaving = {
            live
            for name, live in self.old.items()
            if not live.mismatch and (name in self.unloading or self._is_replaced(name))
        }
        for hook in {hook for live in leaving for hook in live.impls}:
            spec = commit.specs.get(hook)
            if spec and spec.required and spec.module and not self._is_withdrawn(spec):
                answering = _answering(commit.lineup.impls.get(hook, ()))
                will_answer = any(_answering(g.impls.get(hook, ())) for g in self._going_ahead())
                if not will_answer and answering <= leaving:
                    for live in leaving & answering:
                        self._hold_answer(live, hook)

    def _is_withdrawn(self, spec: Spec) -> bool:
        owner = owner_of(spec.body)
        return isinstance(owner, Generation) and owner.name in self.unloading

    def _hold_answer(self, live: Generation, hook: str) -> None:
        name, why = live.name, f"the required hook point {hook} would have no answer"
        if self._is_replaced(name):
            fresh = self.fresh[name]
            guess = closest(hook, fresh.impls.keys() - live.impls.keys())
            advice = f"is {guess!r} misspelt?" if guess else "put the implementation back"
            failure = Failure(
                Problem("mismatch", f"{why}; {advice}", live.unit.path), watched(fresh)
            )
        else:
            self.held.add(name)
            message = f"it stays live because {why}; add another plugin that answers it first"
            failure = self.unloading[name] or Failure(
                Problem("requirement", message, live.unit.path)
            )
        retry = _once_answered_by_another(self.state.registry, hook)
        self.failures[name] = failure._replace(retry=retry)

    def _hold_imports(self) -> None:
        stayers = [
            live
            for name, live in self.old.items()
            if live.is_plugin and not self._is_replaced(name) and name not in self.unloading
        ]
        seen: set[Generation] = set()
        # Those that failed come first, since only they hold back what they import.
        importers = sorted(
            (*stayers, *self._going_ahead()), key=lambda g: g.name not in self.failures
        )
        for importer in importers:
            for imported in _with_imports(importer.imports.copy().values(), seen):
                if imported.state is GenerationState.LIVE:
                    self._hold_import(importer, imported)

    def _hold_import(self, importer: Generation, imported: Generation) -> None:
        name = imported.name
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

    def _unused(self, arriving: list[Generation], leaving: list[Generation]) -> list[Generation]:
        """Return the live helpers that no plugin will import any more."""
        gone, used = set(leaving), set(_with_imports(arriving, set()))
        old_helpers = [each for each in self.old.values() if not each.is_plugin]
        unused: list[Generation] = []
        for helper in _with_imports([*leaving, *old_helpers], set()):
            is_live_helper = not helper.is_plugin and helper.state is GenerationState.LIVE
            if is_live_helper and helper not in gone and helper not in used:
                if plugin := self._staying_importer(helper, gone):
                    used.update(_with_imports([plugin], set()))
                else:
                    unused.append(helper)
                    gone.add(helper)
        return unused

    def _staying_importer(self, helper: Generation, gone: set[Generation]) -> Generation | None:
        """Return a plugin that stays live and imports a helper, directly or not."""
        index, found, seen = self.state.dependencies(), [helper], {helper}
        for imported in found:
            for name in index.dependents_of(imported.name):
                live = self.state.live(name)
                if live is None or live in gone or live in seen:
                    continue
                if live.imports.get(imported.name) is imported:
                    if live.is_plugin:
                        return live
                    seen.add(live)
                    found.append(live)
        return None


def _with_imports(generations: Iterable[Generation], seen: set[Generation]) -> Iterator[Generation]:
    """Yield these generations and all that they import, except those in `seen`, and add to that."""
    found = list(generations)
    for generation in found:
        if generation not in seen:
            seen.add(generation)
            found += generation.imports.copy().values()
            yield generation


def _answering(impls: Iterable[Impl]) -> set[Provider]:
    return {impl.provider for impl in impls if not impl.wraps}


def _once_answered_by_another(registry: Registry, hook: str) -> Callable[[], bool]:
    """Return a test of whether a required hook point no longer depends on its present plugins."""

    def labels() -> set[str]:
        return {each.label for each in _answering(registry.current.lineup.impls.get(hook, ()))}

    def is_required() -> bool:
        return bool((spec := registry.current.specs[hook]).required and spec.module)

    then = labels()
    return lambda: not (is_required() and labels() <= then)


def mismatch_failure(generation: Generation, problem: Problem) -> Failure:
    """Return a failure that is retried once something that the plugin answers has changed."""
    registry, names = generation.registry, [*generation.impls, *generation.declared]
    keys = [extension.retry_key(generation) for extension in registry.extensions.values()]

    def shapes() -> list[object]:
        specs = map(registry.current.specs.get, names)
        found: list[object] = [s and (s.params, s.is_async, s.historic, s.module) for s in specs]
        return found + [key() for key in keys]

    then = shapes()
    return Failure(problem, watched(generation), lambda: shapes() != then)


def _imported_by(importer: Generation, imported: Generation) -> Failure:
    message = f"it stays live because {importer.label} imports it; change or remove that first"
    return Failure(Problem("conflict", message, imported.unit.path), frozenset([importer.name]))
