"""Builds the commits of the trials, each time that the serving commit changes.

All of it runs under the registry's lock. A candidate's commit is a copy of the serving one, with
new entries only for the hook points that the candidate touches.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

from hotplug.hooks import validation
from hotplug.hooks.dispatch.call_sites import CallSites
from hotplug.hooks.dispatch.commit import Commit, Entry
from hotplug.hooks.dispatch.pinning import current_pin
from hotplug.hooks.model.provider import GenerationState, Impl, Provider
from hotplug.hooks.model.spec import Spec
from hotplug.hooks.registry import Registry
from hotplug.loading.generation import Generation
from hotplug.rollout import proxies
from hotplug.rollout.comparison import Comparison
from hotplug.rollout.fallback import with_fallback
from hotplug.rollout.shadow import shadowed
from hotplug.rollout.split import Side, TrialSplit
from hotplug.rollout.trial import Trial


def answered(registry: Registry, plugin: Provider | None) -> set[str]:
    """Return the names of the hooks and functions that a plugin has code for."""
    if plugin is None:
        return set()
    others = (extension.answered(plugin) for extension in registry.extensions.values())
    return {*plugin.impls, *registry.extension_impls(plugin)}.union(*others)


class TrialCommits:
    """The interceptor and the splitter for one set of trials."""

    def __init__(
        self,
        registry: Registry,
        trials: list[Trial],
        predecessors: Mapping[Generation, Generation],
        share: float,
    ) -> None:
        self._registry, self._trials, self._share = registry, trials, share
        self._predecessors = predecessors
        self._trial_of: dict[Provider, Trial] = {
            plugin: trial for trial in trials for plugin in trial.candidate.plugins
        }
        self._successors: dict[Provider, Generation] = {
            old: new for new, old in predecessors.items()
        }

    def hooks(self) -> set[str]:
        """Return the hook points whose serving implementations are metered."""
        return {hook for plugin in (*self._trial_of, *self._successors) for hook in plugin.impls}

    def intercept(self, impl: Impl) -> Impl:
        """Meter the candidates' implementations, and those that they would replace."""
        spec = self._registry.current.specs.get(impl.hook)
        if spec and spec.historic and impl.hook in impl.provider.impls:
            return impl
        if trial := self._trial_of.get(impl.provider):
            return proxies.metered_impl(impl, trial.meter_of(impl))
        new = self._successors.get(impl.provider)
        if new is None or impl.hook not in answered(self._registry, new):
            return impl
        if self._trial_of[new].is_shadow and not (spec is None or spec.pure):
            return impl
        compared = self._trial_of[new].comparison(new, impl.hook)
        compared.has_serving_code = True
        return proxies.metered_impl(impl, compared.serving)

    def split(self, current: Commit) -> TrialSplit | None:
        trials = [trial for trial in self._trials if _is_ready(trial, current)]
        if not trials:
            return None
        current = current.with_tokens()
        serving = current._replace(table=current.table.copy())
        for trial in trials:
            self._meter_whole_calls(trial, serving)
        sides = [Side(trial, self._beside(trial, current, serving)) for trial in trials]
        return TrialSplit(self._registry, serving, sides, self._share)

    def _meter_whole_calls(self, trial: Trial, serving: Commit) -> None:
        """Give the candidate's new implementations something to be compared with."""
        registry, sites = self._registry, serving.table[0]
        for plugin in trial.candidate.plugins:
            old = self._predecessors.get(plugin)
            for hook in answered(registry, plugin) - answered(registry, old):
                if hook not in plugin.impls and not trial.is_shadow:
                    observer = functools.partial(_observe, trial.comparison(plugin, hook))
                    sites.observers.append((hook, observer))
                elif (spec := serving.specs.get(hook)) and _is_reached(spec, trial):
                    compared = trial.comparison(plugin, hook)
                    compared.has_serving_code = bool(serving.lineup.impls.get(hook))
                    index = registry.builder.index_of(spec.slot)
                    call, tokens = serving.table[index]
                    flags = inspect.CO_COROUTINE * spec.is_async
                    call = proxies.metered_call(compared.serving, call, flags)
                    serving.table[index] = (call, tokens)

    def _beside(self, trial: Trial, current: Commit, serving: Commit) -> Commit:
        registry, builder, candidate = self._registry, self._registry.builder, trial.candidate
        declared, _ = validation.changed_specs(current.specs, candidate.joining, candidate.leaving)
        specs = {**current.specs, **declared}
        unfit = validation.live_mismatches(current.lineup, declared, candidate.leaving)
        lineup, touched = current.lineup.changed(candidate.joining, [*candidate.leaving, *unfit])
        table = (serving if trial.is_shadow else current).table.copy()
        entries: dict[str, Entry] = {}
        for spec in (specs[name] for name in {*touched, *declared} if name in specs):
            if _is_reached(spec, trial) or (spec.name in declared and not spec.historic):
                entries[spec.name] = builder.entry(spec, lineup.impls.get(spec.name, []))
            if _is_reached(spec, trial):
                builder.put(table, spec, entries[spec.name])
                self._join_pure(trial, spec, table, serving)
        for generation in candidate.joining:
            generation.private_calls = {
                n: entries[n][0] for n in generation.declared if n in entries
            }
        trial.is_behind = _history_test(registry, candidate.plugins, specs)
        if trial.is_shadow:
            return serving._replace(table=table)
        table[0] = CallSites(lineup.providers if registry.extensions else (), builder.interceptors)
        return Commit(lineup, specs, table).with_tokens()

    def _join_pure(self, trial: Trial, spec: Spec, table: list[Entry], serving: Commit) -> None:
        """Have the entry of a `pure` hook point run the serving code too: first, or if need be."""
        if not (spec.pure and (known := serving.specs.get(spec.name)) and known.module):
            return
        index = self._registry.builder.index_of(known.slot)
        (ours, our_tokens), (theirs, their_tokens) = table[index], serving.table[index]
        if trial.is_shadow:
            call = shadowed(theirs, ours, known, trial.differences)
        else:
            leave = functools.partial(_move_pin, self._registry, serving)
            call = with_fallback(ours, theirs, leave, known.is_async)
        table[index] = (call, our_tokens + their_tokens)


def _is_ready(trial: Trial, current: Commit) -> bool:
    """A candidate that has gone live, or does not fit a new hook point, gets no commit."""
    joining, leaving = trial.candidate.joining, trial.candidate.leaving
    if any(generation.state is not GenerationState.CANDIDATE for generation in joining):
        return False
    declared, conflicts = validation.changed_specs(current.specs, joining, leaving)
    if conflicts or validation.mismatches(joining, {**current.specs, **declared}):
        trial.decide("outdated")
        return False
    return True


def _is_reached(spec: Spec, trial: Trial) -> bool:
    return not spec.historic and (spec.pure or not trial.is_shadow)


def _history_test(
    registry: Registry, plugins: list[Generation], specs: Mapping[str, Spec]
) -> Callable[[], bool] | None:
    """Return a test of whether any of these plugins has missed a historic call, if one could."""
    historic = {name for name, spec in specs.items() if spec.historic}
    found = [
        each for each in plugins if historic & each.impls.keys() or registry.extension_impls(each)
    ]
    return (lambda: any(registry.is_behind(each, specs) for each in found)) if found else None


def _observe(compared: Comparison, call: Callable[..., Any], flags: int) -> Callable[..., Any]:
    compared.has_serving_code = True
    return proxies.metered_call(compared.serving, call, flags)


def _move_pin(registry: Registry, serving: Commit) -> None:
    if pin := current_pin():
        pin.move(registry, serving)
