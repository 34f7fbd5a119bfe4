"""Follows the files of one unit, and says when a change to them has settled."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import NamedTuple

from hotplug.sources.files import reading
from hotplug.sources.files.listing import Listing
from hotplug.sources.files.reading import FileContents, Signature
from hotplug.sources.unit import ScanContext, SourceFile

GRACE = 0.25
"""Seconds for which a file may be missing or empty, as it is while some editors save."""
QUIET = 0.02
"""Seconds for which a package must stop changing, so that a copy of many files is one reload."""
_STEP = 0.025


class _Open(NamedTuple):
    signature: Signature
    since: float


class Debouncer:
    def __init__(self) -> None:
        self.settled: dict[str, bytes] = {}
        """The last whole state of the files, by relative path."""
        self.exposed: str | None = None
        """One of the settled files that every user can write to, if there is one."""
        self.missing_since: float | None = None
        self._readings: dict[str, FileContents] = {}
        self._open: dict[str, _Open] = {}
        self._candidate: tuple[dict[str, bytes], float] | None = None

    def refresh(
        self, listing: Listing, shown: str, context: ScanContext, grace: float
    ) -> float | None:
        """Update `settled`, or else return when to try again."""
        current: dict[str, bytes] = {}
        waits = []
        for name, path in listing.files.items():
            found = self._read(name, path, _shown(shown, name, listing.encrypted), context)
            if isinstance(found, float):
                waits.append(found)
            elif found is not None and (found or name):
                current[name] = found
        if waits:
            self.missing_since = None
            return min(waits)
        if self._has_lost(current):
            self.missing_since = self.missing_since or context.now
            if context.now < self.missing_since + grace:
                return min(context.now + _STEP, self.missing_since + grace)
        else:
            self.missing_since = None
        if (
            grace
            and not context.asked
            and "" not in current
            and current
            and current != self.settled
        ):
            if self._candidate is None or self._candidate[0] != current:
                self._candidate = (current, context.now + QUIET)
            if context.now < self._candidate[1]:
                return self._candidate[1]
        self.settled, self._candidate, self.missing_since = current, None, None
        if len(self._readings) != len(current):
            self._readings = {name: self._readings[name] for name in current}
        self.exposed = None
        for name, known in self._readings.items():
            if known.exposed:
                self.exposed = name
        self._open.clear()
        return None

    def _has_lost(self, current: dict[str, bytes]) -> bool:
        return any(
            name not in current or (data and not current[name])
            for name, data in self.settled.items()
        )

    def _read(self, name: str, path: str, shown: str, context: ScanContext) -> bytes | float | None:
        """The file's bytes, `None` if it is absent, or when to try again if it is not whole."""
        known = self._readings.get(name)
        if known and path not in context.writing and reading.is_current(known, path):
            return known.data
        found = reading.read(path, shown)
        if found is None:
            return None
        evidence = (found.open, context.writing.get(path), not context.asked)
        is_open = next(answer for answer in evidence if answer is not None)
        if is_open and not (known and known[:2] == found[:2]):
            state = self._open.get(name)
            if state is None or state.signature != found.signature:
                state = self._open[name] = _Open(found.signature, context.now)
            waited = context.now - state.since
            if waited < reading.STILL:
                return context.now + min(max(waited, 0.001), 2 * _STEP)
        self._readings[name] = found
        return found.data


def _shown(unit: str, name: str, encrypted: Mapping[str, str]) -> str:
    """The path by which the user knows one of a unit's files."""
    if not name:
        return unit
    return os.path.join(unit, f"{name}.{encrypted[name]}" if name in encrypted else name)


def as_modules(
    settled: dict[str, bytes], shown: str, encrypted: Mapping[str, str] = {}
) -> dict[str, SourceFile]:
    """Name a tree's files as the modules of a unit. A package hides a file of the same name."""
    if "" in settled:
        return {"": SourceFile(shown, settled[""])}
    files: dict[str, SourceFile] = {}
    for name in sorted(settled):
        *folders, filename = name.split("/")
        path, is_package = _shown(shown, name, encrypted), filename == "__init__.py"
        module = "".join(
            f".{part}" for part in (folders if is_package else [*folders, filename[:-3]])
        )
        if is_package or module not in files:
            files[module] = SourceFile(path, settled[name], is_package)
    for name in settled:
        folders = name.split("/")[:-1]
        for depth in range(len(folders) + 1):
            path = os.path.join(shown, *folders[:depth], "__init__.py")
            module = "".join(f".{part}" for part in folders[:depth])
            files.setdefault(module, SourceFile(path, b"", True, True))
    return files
