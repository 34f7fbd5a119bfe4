"""Finds the renames among a scan's changes, so that a plugin is never missing or live twice.

A scan is not one moment: a file that is renamed meanwhile may be read under both names, or under
neither. A change that is in doubt is put off until the next scan.
"""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Set

from hotplug.sources.unit import Unit

_MAX_TWINS = 20


class UnitsByDigest:
    """The names of a folder's units, by the SHA-256 of their files."""

    def __init__(self) -> None:
        self._names: dict[str, set[str]] = {}

    def replace(self, old: Unit | None, new: Unit | None) -> None:
        if old and old.sha256:
            self._names[old.sha256].remove(old.name)
            if not self._names[old.sha256]:
                del self._names[old.sha256]
        if new and new.sha256:
            self._names.setdefault(new.sha256, set()).add(new.name)

    def twins(self, units: Iterable[Unit], scanned: Set[str]) -> list[str]:
        """The known units that have the same bytes as one of these.

        Where many do, only those in the present scan count. Otherwise one more copy would cost a
        system call for each earlier copy.
        """
        twins: set[str] = set()
        for sha256 in {unit.sha256 for unit in units}:
            names = self._names.get(sha256, set())
            twins |= names if len(names) <= _MAX_TWINS else names & scanned
        return sorted(twins)


class RenameDetector:
    """Pairs the units that one scan lost with those that it found.

    It edits `updates`, which has `None` for a removal, and adds what it puts off to `unsettled`.
    """

    def __init__(
        self,
        known: Mapping[str, Unit],
        updates: dict[str, Unit | None],
        unsettled: dict[str, float],
        soon: float,
    ) -> None:
        self.renames: dict[str, str] = {}
        """The old name of each unit that was renamed, by its new name."""
        self._known, self._updates, self._unsettled, self._soon = known, updates, unsettled, soon

    def new_units(self) -> list[Unit]:
        return [unit for name, unit in self._updates.items() if unit and name not in self._known]

    def pair(self, missing: list[str], twins: list[str], locate: Callable[[Unit], str]) -> None:
        """Find the renames.

        `missing` are the units in their grace period, and `twins` are those with the same bytes as
        a new unit. `locate` gives the path at which a unit is read.
        """
        leaving = dict.fromkeys([*missing, *self._removed(), *self._moved_twins(twins, locate)])
        by_digest: dict[str, list[str]] = {}
        for name in reversed(leaving):
            by_digest.setdefault(self._known[name].sha256, []).append(name)
        unpaired = []
        for unit in list(filter(None, self._updates.values())):
            if unit.sha256 and by_digest.get(unit.sha256):
                old = by_digest[unit.sha256].pop()
                self._updates[old], self.renames[unit.name] = None, old
                self._unsettled.pop(old, None)
            elif unit.is_plugin and unit.name not in self._known:
                unpaired.append(unit.name)
        # A new plugin waits for the missing ones, as it may be one of them, renamed and edited.
        if waits := [self._unsettled[n] for n in leaving if n in self._unsettled and n[0] != "_"]:
            until = min(waits)
            for name in unpaired:
                self._put_off(name, until)

    def doubt_removals(self, listed: Iterable[str]) -> None:
        """Put off the removals if a listed path is already gone: it may have been renamed again."""
        removed = set(self._removed()) - set(self.renames.values())
        if removed and not all(map(os.path.lexists, listed)):
            for name in removed:
                self._put_off(name, self._soon)

    def _moved_twins(self, twins: list[str], locate: Callable[[Unit], str]) -> list[str]:
        """Among units with the same bytes, return the known ones that are gone.

        A new one is put off if it is gone too, or is the file that another name had a moment ago.
        """
        known, new = [self._known[name] for name in twins], self.new_units()
        counts = Counter(unit.sha256 for unit in (*known, *new) if unit.sha256)
        seen: dict[tuple[int, int], str] = {}

        def has_moved(unit: Unit) -> bool:
            try:
                status = os.lstat(path := locate(unit))
            except OSError as error:
                return isinstance(error, FileNotFoundError | NotADirectoryError)
            earlier = seen.setdefault((status.st_dev, status.st_ino), path)
            return earlier != path and not os.path.lexists(earlier)  # If both exist, it is a link.

        gone = [unit.name for unit in known if has_moved(unit)]
        for unit in new:
            if counts[unit.sha256] > 1 and has_moved(unit):
                self._put_off(unit.name, self._soon)
        return gone

    def _removed(self) -> list[str]:
        return [name for name, unit in self._updates.items() if unit is None]

    def _put_off(self, name: str, until: float) -> None:
        del self._updates[name]
        self._unsettled[name] = until
