"""Keeps the plugins' last sources on one version of each helper, so that they serve together."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from hotplug.host.state.history import GoodSource
from hotplug.persistence.entries import Entry

Step = tuple[GoodSource, GoodSource]
"""A plugin goes from the one source to the other."""


def moving_with(plugins: Iterable[str], steps: Mapping[str, Step]) -> set[str]:
    """Return these plugins, and all whose steps change a helper that one of theirs changes."""
    changed = {
        name: {unit for unit, digest in new.digests.items() if old.digests.get(unit) != digest}
        for name, (old, new) in steps.items()
    }
    found = latest = set(plugins)
    while latest:
        units = set[str]().union(*(changed.get(name, ()) for name in latest))
        latest = {name for name, own in changed.items() if not own.isdisjoint(units)} - found
        found = found | latest
    return found


def restored(found: list[Entry], serving: Mapping[str, str]) -> list[Entry]:
    """Where last sources disagree on a helper, put those last that were `serving` together.

    Processes skip different saves and store at their own pace, so their changes need not agree.
    """
    steps = {
        entry.plugin: (entry.history[-1], source)
        for entry in found
        for source in entry.history
        if source.short == serving.get(entry.plugin)
    }
    last = {name: source.digests for name, (source, _) in steps.items()}
    one_of_each = dict(pair for digests in last.values() for pair in digests.items())
    disputed = {u for it in last.values() for u, digest in it.items() if one_of_each[u] != digest}
    moved = moving_with((name for name, it in last.items() if not disputed.isdisjoint(it)), steps)
    return [_ending_in(steps[it.plugin][1], it) if it.plugin in moved else it for it in found]


def _ending_in(source: GoodSource, entry: Entry) -> Entry:
    return entry._replace(history=[*(it for it in entry.history if it is not source), source])
