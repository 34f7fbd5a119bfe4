"""Keeps the plugins' last sources on one version of each helper, so that they serve together."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from hotplug.host.state.history import GoodSource
from hotplug.persistence.entries import Entry

Sources = Mapping[str, GoodSource]


def going_along(plugins: Iterable[str], to: Sources, otherwise: Sources) -> set[str]:
    """Return these plugins and all that must go `to` a source with them, or else would disagree."""
    found = latest = set(plugins)
    while latest:
        fixed = dict(pair for name in latest & to.keys() for pair in to[name].digests.items())
        latest = {name for name, it in otherwise.items() if _disagreements(it, fixed)} - found
        found = found | latest
    return found


def restored(found: list[Entry], serving: Mapping[str, str]) -> list[Entry]:
    """Where last sources disagree on a helper, put those last that were `serving` together.

    Processes skip different saves and store at their own pace, so their changes need not agree.
    """
    served = {e.plugin: it for e in found for it in e.history if it.short == serving.get(e.plugin)}
    last = {entry.plugin: entry.history[-1] for entry in found if entry.plugin in served}
    one_of_each = dict(pair for source in last.values() for pair in source.digests.items())
    disputed = {unit for source in last.values() for unit in _disagreements(source, one_of_each)}
    users = (name for name, source in last.items() if not disputed.isdisjoint(source.digests))
    moved = going_along(users, served, last)
    return [_ending_in(served[it.plugin], it) if it.plugin in moved else it for it in found]


def _disagreements(source: GoodSource, digests: Mapping[str, str]) -> list[str]:
    return [unit for unit, digest in source.digests.items() if digests.get(unit, digest) != digest]


def _ending_in(source: GoodSource, entry: Entry) -> Entry:
    return entry._replace(history=[*(it for it in entry.history if it is not source), source])
