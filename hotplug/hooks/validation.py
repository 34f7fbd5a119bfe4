"""Checks plugins against hook points, and declarations against each other. It changes nothing."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping

from hotplug.base import log
from hotplug.base.errors import Problem
from hotplug.base.reports import Place
from hotplug.hooks.model.impls import mismatch
from hotplug.hooks.model.lineup import Lineup
from hotplug.hooks.model.provider import Impl, Provider
from hotplug.hooks.model.spec import Spec

Problems = dict[Provider, Problem]


def conflict(spec: Spec, existing: Spec | None) -> str | None:
    """Return why a hook point may not be declared over an existing one, if it may not."""
    if existing is None or existing.body is None:
        return None
    classes = {existing.home, spec.home} - {spec.module}
    if existing.module == spec.module and len(classes) < 2:
        return None
    return (
        f"the hook point {spec.name!r} is declared in {existing.home} "
        f"({log.short_path(existing.file)}:{existing.line}) and again in {spec.home} "
        f"({log.short_path(spec.file)}:{spec.line}); import the first, or pass another name="
    )


def changed_specs(
    specs: Mapping[str, Spec], joining: Collection[Provider], leaving: Collection[Provider]
) -> tuple[dict[str, Spec], Problems]:
    """Return the hook points that a commit would declare or withdraw, and the conflicts."""
    changed: dict[str, Spec] = {}
    conflicts: Problems = {}
    for provider in leaving:
        for name, spec in provider.declared.items():
            if specs.get(name) is spec:
                changed[name] = spec.withdrawn()
    for provider in joining:
        for name, spec in provider.declared.items():
            if message := conflict(spec, changed.get(name) or specs.get(name)):
                place = Place(spec.file, spec.line, origin=provider)
                conflicts[provider] = place.problem("conflict", message)
            else:
                changed[name] = spec
    return changed, conflicts


def mismatches(providers: Iterable[Provider], specs: Mapping[str, Spec]) -> Problems:
    """Return the plugins that have an implementation which does not fit its hook point."""
    impls = (impl for each in providers for own in each.impls.values() for impl in own)
    return _first_mismatches(impls, specs)


def live_mismatches(
    lineup: Lineup, specs: Mapping[str, Spec], leaving: Collection[Provider] = ()
) -> Problems:
    """Return the plugins that stay in a lineup, and would not fit these new hook points."""
    impls = (impl for name in specs for impl in lineup.impls.get(name, ()))
    return _first_mismatches((impl for impl in impls if impl.provider not in leaving), specs)


def _first_mismatches(impls: Iterable[Impl], specs: Mapping[str, Spec]) -> Problems:
    found: Problems = {}
    for impl in impls:
        spec = specs.get(impl.hook)
        if spec and impl.provider not in found and (problem := mismatch(impl, spec)):
            found[impl.provider] = problem
    return found
