"""Decides which live generations a reload must replace."""

from __future__ import annotations

from collections.abc import Mapping, Set

from hotplug.host.state.host_state import HostState
from hotplug.loading.generation import Generation
from hotplug.sources.unit import Unit, same


class OutdatedCheck:
    """Compares live generations with the units of one reload, and remembers what it found."""

    def __init__(self, state: HostState, units: Mapping[str, Unit], forced: Set[str]) -> None:
        self._state, self.units, self._forced = state, units, forced
        self._known: dict[Generation, bool] = {}

    def is_outdated(self, name: str) -> bool:
        """Whether a name's live generation, or one that it imports, is not as a start would be."""
        if (live := self._state.live(name)) is None:
            return True
        importer_of: dict[Generation, Generation | None] = {live: None}
        found = [live]
        for generation in found:
            known = self._known.get(generation)
            if known or (known is None and self._differs(generation)):
                outdated: Generation | None = generation
                while outdated:
                    self._known[outdated], outdated = True, importer_of[outdated]
                return True
            if known is None:
                new = [
                    each for each in list(generation.imports.values()) if each not in importer_of
                ]
                importer_of.update(dict.fromkeys(new, generation))
                found += new
        self._known.update(dict.fromkeys(found, False))
        return False

    def _differs(self, live: Generation) -> bool:
        if live.name in self._forced or self._state.live(live.name) is not live:
            return True
        now = self.units.get(live.name)
        if not same(now and now._replace(fixed=live.unit.fixed or now.fixed), live.unit):
            return True
        if live.mismatch and not self._state.registry.check([live], [live]):
            return True  # The hook point that it did not fit has changed again.
        if any(not same(self.units.get(name), unit) for name, unit in list(live.retry_on.items())):
            return True
        return any(self._state.live(name) for name in list(live.failed_imports))
