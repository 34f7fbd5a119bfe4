"""What a new worker cannot learn from the disk: the overrides, and earlier good source."""

from __future__ import annotations

from typing import NamedTuple

from hotplug.host.state import overrides
from hotplug.host.state.history import GoodSource
from hotplug.host.state.host_state import HostState
from hotplug.host.state.overrides import Rejection, Rollback


class OverridesSnapshot(NamedTuple):
    """One process's overrides and earlier source, in a form that another can start from."""

    disabled: set[str]
    rollbacks: dict[str, Rollback]
    good: dict[str, list[GoodSource]]
    stale: set[str]
    """These plugins start on their last good source, as the disk may have a newer one."""
    rejections: tuple[Rejection, ...] = ()
    known: frozenset[str] | None = None
    """With trials on, only these plugins load at the start. Any other is new, and goes on trial."""

    @property
    def standing(self) -> dict[str, str]:
        return overrides.standing(self.disabled, self.rollbacks)


def take(state: HostState) -> OverridesSnapshot:
    with state.lock:
        records = [record for record in state.records.values() if record.is_plugin]
        good = {r.name: r.good for r in records if len(r.good) > 1 or (r.good and r.failure)}
        stale, known = (
            {record.name for record in records if record.failure and record.serving},
            None,
        )
        if state.settings.has_trials and records:
            # A worker must not start on source that is on trial here, or that has yet to be.
            stale = {record.name for record in records if record.serving}
            good |= {name: state.records[name].good for name in stale}
            known = frozenset(record.name for record in records if record.serving or record.failure)
        return OverridesSnapshot(
            set(state.overrides.disabled),
            state.overrides.rollbacks,
            good,
            stale,
            tuple(state.overrides.rejections),
            known,
        )


def restore(state: HostState, snapshot: OverridesSnapshot) -> set[str]:
    """Take a snapshot over before the first load, and return the names that need loading for it.

    Stale plugins fall back to their last good source. The caller ends that after the load.
    """
    with state.lock:
        # A worker of uWSGI has what its master took from a state folder, which may have ended.
        names, retried = state.overrides.end_fallbacks(snapshot.stale), set[str]()
        for ended in [it for it in state.overrides.rejections if it not in snapshot.rejections]:
            retried |= state.overrides.forget_rejections(ended.plugin, state.units)
        for name in snapshot.disabled:
            state.overrides.set_disabled(name, True)
        for name, rollback in snapshot.rollbacks.items():
            names |= state.overrides.set_rollback(name, rollback)
        for rejection in snapshot.rejections:
            state.overrides.reject(rejection)
        if (known := snapshot.known) is not None and state.settings.has_trials:
            loadable = known.union(state.settings.require)
            state.overrides.postpone(lambda name: name not in loadable)
        for name, good in snapshot.good.items():
            state.set_history(name, good)
        return retried | state.reconsider(names) | state.use_last_good(snapshot.stale)
