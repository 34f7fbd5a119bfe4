"""Finds the renames among a scan's changes, so that a plugin is never missing or live twice.

A scan is not one moment: a file that is renamed meanwhile may be read under both names, or under
neither. What is in doubt is put off until the next look.
"""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Callable, Iterable, Mapping

from hotplug.sources.unit import Unit


class RenameDetector:
    """Edits `updates`, which is by name and has `None` for a removal, and adds to `unsettled`."""

    def __init__(
        self,
        known: Mapping[str, Unit],
        updates: dict[str, Unit | None],
        unsettled: dict[str, float],
        soon: float,
    ) -> None:
        self.renamed: dict[str, str] = {}
        """New name to old."""
        self._known, self._updates, self._unsettled, self._soon = known, updates, unsettled, soon

    def pair(self, missing: list[str], place: Callable[[Unit], str]) -> None:
        """`missing` are the units that wait out their grace. `place` is where a unit is read."""
        leaving = list(dict.fromkeys([*missing, *self._removed(), *self._sort_out_twins(place)]))
        strangers = []
        for unit in list(filter(None, self._updates.values())) if leaving else ():
            old = next((n for n in leaving if self._known[n].sha256 == unit.sha256 != ""), None)
            if old is not None:
                leaving.remove(old)
                self._updates[old], self.renamed[unit.name] = None, old
                self._unsettled.pop(old, None)
            elif unit.is_plugin and unit.name not in self._known:
                strangers.append(unit.name)
        waits = [self._unsettled[n] for n in leaving if n in self._unsettled and n[0] != "_"]
        for name in strangers if waits else ():  # it may be a leaving one, edited on the way
            self._put_off(name, min(waits))

    def doubt_removals(self, listed: Iterable[str]) -> None:
        """If a path that was listed is already gone, a removed unit may have a newer name."""
        removed = set(self._removed()) - set(self.renamed.values())
        if removed and not all(map(os.path.lexists, listed)):
            for name in removed:
                self._put_off(name, self._soon)

    def _sort_out_twins(self, place: Callable[[Unit], str]) -> list[str]:
        """Among units with the same bytes, return the known ones that are gone.

        A new one is put off if it is gone too, or is the file that another name had a moment ago.
        """
        new = [unit for name, unit in self._updates.items() if unit and name not in self._known]
        if not new:
            return []
        counts = Counter(unit.sha256 for units in (self._known.values(), new) for unit in units)
        doubled = {unit.sha256 for unit in new if unit.sha256 and counts[unit.sha256] > 1}
        seen: dict[tuple[int, int], str] = {}

        def has_moved(unit: Unit) -> bool:
            try:
                status = os.lstat(path := place(unit))
            except OSError as error:
                return isinstance(error, FileNotFoundError | NotADirectoryError)
            earlier = seen.setdefault((status.st_dev, status.st_ino), path)
            return earlier != path and not os.path.lexists(earlier)  # or else it is a link

        gone, passing = (
            [unit.name for unit in units if unit.sha256 in doubled and has_moved(unit)]
            for units in (self._known.values(), new)
        )
        for name in passing:
            self._put_off(name, self._soon)
        return gone

    def _removed(self) -> list[str]:
        return [name for name, unit in self._updates.items() if unit is None]

    def _put_off(self, name: str, until: float) -> None:
        del self._updates[name]
        self._unsettled[name] = until
