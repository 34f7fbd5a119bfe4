"""What a host has of one plugin at one moment, and the entry that this becomes."""

from __future__ import annotations

from typing import NamedTuple

from hotplug.host.state.history import GoodSource
from hotplug.host.state.host_state import HostState
from hotplug.host.state.overrides import Rejection
from hotplug.persistence.entries import Entry, StoredRollback
from hotplug.persistence.stored_source import Packer
from hotplug.sources.packing import Packed


class Snapshot(NamedTuple):
    """It is quick to take, since that is done for many plugins under the state's lock."""

    plugin: str
    history: list[GoodSource]
    is_disabled: bool
    rollback: StoredRollback | None
    rejections: tuple[Rejection, ...]

    @classmethod
    def of(cls, state: HostState, plugin: str, waiting: StoredRollback | None) -> Snapshot:
        overrides, rollback = state.overrides, waiting
        with state.lock:
            if rolled_back := overrides.rollback_of(plugin):
                over = {name: it.sha256 if it else "" for name, it in rolled_back.over.items()}
                rollback = StoredRollback(GoodSource.of(plugin, rolled_back.units), over)
            history = state.records[plugin].good if plugin in state.records else []
            rejections = overrides.rejections_of(plugin)
            return cls(plugin, history, overrides.is_disabled(plugin), rollback, rejections)

    def as_entry(self, packer: Packer) -> Entry:
        """The entry has no contents, and keeps no unit in memory."""
        rollback = self.rollback
        return Entry(
            self.plugin,
            [each._replace(units={}) for each in self.history],
            self.is_disabled,
            rollback and rollback._replace(source=rollback.source._replace(units={})),
            tuple(map(packer.pack_rejection, self.rejections)),
        )

    def contents(self, packer: Packer) -> dict[str, Packed]:
        """Pack the sources that are in memory. Those of an earlier run are not."""
        sources = [self.rollback.source, *self.history] if self.rollback else self.history
        return {each.sha256: packer.pack(each.units) for each in sources if each.units}
