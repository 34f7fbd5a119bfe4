"""Tells a copy from a file that was renamed during a scan, and so was read under two names."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Callable, Collection

from hotplug.sources.unit import Unit


def sort_out(
    known: Collection[Unit], new: Collection[Unit], place: Callable[[Unit], str]
) -> tuple[list[str], list[str]]:
    """Among units with the same bytes: the known ones that are gone, and new ones to leave for now.

    A new one is left if it is gone too, or is the very file that another name had a moment ago.
    `place` gives the path at which a unit is read.
    """
    counts = Counter(unit.sha256 for units in (known, new) for unit in units)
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
        for units in (known, new)
    )
    return gone, passing
