"""Serves stored source where a plugin's files fail at the start, so that it is only stale."""

from __future__ import annotations

from collections.abc import Mapping

from hotplug.base import log
from hotplug.base.errors import HotplugError
from hotplug.base.text import some
from hotplug.host.engine import Engine
from hotplug.host.state.history import GoodSource
from hotplug.host.state.host_state import HostState

Histories = Mapping[str, list[GoodSource]]


def is_current(state: HostState, source: GoodSource) -> bool:
    """Whether a source is the one that would load now."""
    state.follow_resources(source.digests)
    return source.is_in(state.units)


def consistent(state: HostState, histories: Histories) -> Histories:
    """Leave out each plugin that last served with an older helper than another plugin has since.

    A helper has one version at a time, so its stored source would take the others back with it.
    """
    last = {name: it[-1] for name, it in histories.items() if it and name in state.units}
    newest: dict[str, str] = {}
    for name in sorted(last, key=lambda it: last[it].time or 0):
        newest |= last[name].digests
    return {name: histories[name] for name in last if last[name].digests.items() <= newest.items()}


def begin(engine: Engine, sources: Mapping[str, GoodSource], otherwise: str) -> list[str]:
    """Queue these sources in place of the files, and return the plugins whose could be read."""
    state, found, causes = engine.state, {}, {}
    for name, source in sources.items():
        try:
            found[name] = state.units_of(name, source)
        except HotplugError as error:
            causes[name] = error
    if causes:
        log.warning(f"{some(causes)}: {otherwise}: {next(iter(causes.values()))}")
    with state.lock:
        names = [each for name in found for each in state.overrides.fall_back(name, found[name])]
        engine.runtime.queue.add(state.reconsider(names))
    return list(found)


def serve_last_good(engine: Engine, histories: Histories) -> None:
    """After the first load, put each plugin that does not serve on its last good source."""
    state, runtime = engine.state, engine.runtime
    histories = consistent(state, histories)
    histories = {n: it for n, it in histories.items() if not state.overrides.has_earlier_source(n)}
    idle = (name for name in histories if name in state.failures and not state.live(name))
    sources = {name: it for name in idle if (it := _worth_trying(state, name, histories[name]))}
    if not sources:
        return
    sources |= _sharing_changed_helpers(state, sources, histories)
    records = [state.records[name] for name in begin(engine, sources, "nothing serves")]
    reported = {record: record.reported for record in records}
    with state.lock:
        for record in records:
            state.set_history(record.name, histories[record.name])  # No call reached the files.
    runtime.load_queued()
    with state.lock:
        for record in records:
            record.reported = reported[record]  # The problem of its files is in the log already.
        runtime.queue.add(state.use_disk(sources))
    runtime.load_queued()  # The files fail again, and so the plugins become stale.
    for record in records:
        if record.failure and record.serving:
            serves = f"its last good source, {sources[record.name].short}, serves"
            log.warning(f"{record.name}: {serves} until its files are mended", in_status=True)


def _worth_trying(state: HostState, name: str, history: list[GoodSource]) -> GoodSource | None:
    """Only a mismatch or a rejection reaches past the last source: they may show after a load."""
    reaches_back = state.failures[name].problem.reason in ("mismatch", "rejected")
    sources = reversed(history if reaches_back else history[-1:])
    return next((each for each in sources if not is_current(state, each)), None)


def _sharing_changed_helpers(
    state: HostState, sources: Mapping[str, GoodSource], histories: Histories
) -> dict[str, GoodSource]:
    """A helper has one version at a time. So all its importers go back with it, as in a reload."""
    others = {name: it[-1] for name, it in histories.items()}
    found, unvisited = dict(sources), list(sources.values())
    while unvisited:
        digests = unvisited.pop().digests.items()
        changed = {n for n, it in digests if n not in state.units or state.units[n].sha256 != it}
        for name, source in others.items():
            if name not in found and not changed.isdisjoint(source.digests):
                found[name] = source
                unvisited.append(source)
    return found
