"""Follows the files of one unit, and says when a change to them has settled."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import NamedTuple

from hotplug.sources.files import reading
from hotplug.sources.files.listing import Listing
from hotplug.sources.files.reading import FileContents, Signature
from hotplug.sources.unit import Pending, ScanContext, SourceFile

GRACE = 0.25
"""Seconds for which a file may be missing or empty, as it is while some editors save."""
QUIET = 0.02
"""Seconds for which a package must stop changing, so that a copy of many files is one reload."""
_STEP = 0.025


class _OpenFile(NamedTuple):
    """A file that a writer may have open, and when it was first seen in this state."""

    signature: Signature
    since: float


class Debouncer:
    """Keeps the last whole state of one unit's files. Its only clock is `ScanContext.now`."""

    def __init__(self, limit: int = reading.MAX_BYTES) -> None:
        self._limit = limit
        self.settled: dict[str, bytes] = {}
        """The last whole state of the files, by relative path."""
        self.exposed: str | None = None
        """One of the settled files that every user can write to, if there is one."""
        self.missing_since: float | None = None
        self._contents: dict[str, FileContents] = {}
        self._open: dict[str, _OpenFile] = {}
        self._candidate: tuple[dict[str, bytes], Pending] | None = None

    def refresh(
        self, listing: Listing, shown: str, context: ScanContext, grace: float
    ) -> Pending | None:
        """Update `settled`, or else return when to try again."""
        current: dict[str, bytes] = {}
        waits = []
        for name, path in listing.files.items():
            found = self._read(name, path, _shown(shown, name, listing.encrypted), context)
            if isinstance(found, Pending):
                waits.append(found)
            elif found is not None and (found or name):
                current[name] = found
        if waits:
            self.missing_since = None
            return min(waits)
        pending = self._wait_for_missing(current, context.now, grace)
        if not pending and grace and not context.asked:
            pending = self._wait_for_quiet(current, context.now)
        if not pending:
            self._settle(current)
        return pending

    def _wait_for_missing(
        self, current: dict[str, bytes], now: float, grace: float
    ) -> Pending | None:
        """Give a file that has vanished or turned empty `grace` seconds to come back."""
        if all(n in current and (current[n] or not data) for n, data in self.settled.items()):
            self.missing_since = None
            return None
        if self.missing_since is None:
            self.missing_since = now
        end = self.missing_since + grace
        return Pending(min(now + _STEP, end)) if now < end else None

    def _wait_for_quiet(self, current: dict[str, bytes], now: float) -> Pending | None:
        """Wait until a package has stopped changing. A single file has nothing to wait for."""
        if "" in current or not current or current == self.settled:
            return None
        if self._candidate is None or self._candidate[0] != current:
            self._candidate = (current, Pending(now + QUIET))
        pending = self._candidate[1]
        return pending if now < pending.until else None

    def _settle(self, current: dict[str, bytes]) -> None:
        self.settled, self._candidate, self.missing_since = current, None, None
        if len(self._contents) != len(current):
            self._contents = {name: self._contents[name] for name in current}
        self.exposed = None
        for name, known in self._contents.items():
            if known.exposed:
                self.exposed = name
        self._open.clear()

    def _read(
        self, name: str, path: str, shown: str, context: ScanContext
    ) -> bytes | Pending | None:
        """The file's bytes, `None` if it is absent, or when to try again if it is not whole."""
        known = self._contents.get(name)
        if known and path not in context.writing and reading.is_current(known, path):
            return known.data
        found = reading.read(path, shown, self._limit)
        if found is None:
            return None
        if known and known.data == found.data:
            found = found._replace(data=known.data)  # Generations hold that copy already.
        # The kernel knows best whether a writer is at work, and the last event knows next best.
        evidence = (found.open, context.writing.get(path), not context.asked)
        is_open = next(answer for answer in evidence if answer is not None)
        if is_open and not (known and (known.data, known.signature) == found[:2]):
            state = self._open.get(name)
            if state is None or state.signature != found.signature:
                state = self._open[name] = _OpenFile(found.signature, context.now)
            waited = context.now - state.since
            if waited < reading.STILL:
                return Pending(context.now + min(max(waited, 0.001), 2 * _STEP))
        self._contents[name] = found
        return found.data


def _shown(unit: str, name: str, encrypted: Mapping[str, str]) -> str:
    """The path by which the user knows one of a unit's files."""
    if not name:
        return unit
    return os.path.join(unit, f"{name}.{encrypted[name]}" if name in encrypted else name)


def as_modules(
    settled: dict[str, bytes], shown: str, encrypted: Mapping[str, str] = {}
) -> dict[str, SourceFile]:
    """Name a unit's files as its modules. A package hides a file of the same name."""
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
