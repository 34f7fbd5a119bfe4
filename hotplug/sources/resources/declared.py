"""Follows the files that one entry of `data = [...]` matches.

The plugin opens them itself, so the unit holds only their checksums, as `sha256sum` writes them.
"""

from __future__ import annotations

import contextlib
import fnmatch
import hashlib
import os
import stat
import time
from typing import NamedTuple

from hotplug.base.errors import LoadError, Problem
from hotplug.sources import resource_names
from hotplug.sources.files import listing, reading
from hotplug.sources.files.debounce import QUIET
from hotplug.sources.files.listing import MAX_FILES, Listing
from hotplug.sources.resources.tracker import MAX_BYTES, Root, Tracker, check_signed
from hotplug.sources.signing import manifest
from hotplug.sources.unit import Pending, ScanContext, Unit


class _Checksum(NamedTuple):
    """A file's checksum, and the state in which the file was when that was taken."""

    text: str
    signature: reading.Signature
    reliable: bool


class PatternTracker(Tracker):
    """The files that match one pattern. A folder that matches stands for all that is in it."""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self._pattern = resource_names.pattern_in(name)
        self._checksums: dict[str, _Checksum] = {}
        self._seen: dict[str, reading.Signature] = {}
        self._seen_since = 0.0
        self._wanted: dict[str, set[str]] = {}

    def is_concerned(self, path: str) -> bool:
        directory, filename = os.path.split(path)
        return any(_matches(filename, part) for part in self._wanted.get(directory, ()))

    def _read(self, root: Root, context: ScanContext, grace: float) -> Unit | Pending:
        walk = _PatternWalk(os.path.join(self.path, self._pattern))
        walk.enter(root.resolve(self.path), "", self._pattern.split("/"))
        self.listing, self._wanted = Listing({}, list(walk.wanted), walk.links, []), walk.wanted
        if root.listed is not None:
            sums = {each: root.listed.get(root.relative(self._shown(each))) for each in walk.files}
            return self._unit_from({each: self._signed(root, each, sums[each]) for each in sums})
        if pending := self._wait_for_quiet(walk, context, grace):
            return pending
        checksums = {}
        for relative, (real, status) in walk.files.items():
            found = self._checksum(relative, real, status, context)
            if isinstance(found, Pending):
                return found
            checksums[relative] = self._checksums[relative] = found
        self._checksums = checksums
        return self._unit_from({relative: each.text for relative, each in checksums.items()})

    def _shown(self, relative: str) -> str:
        return os.path.join(self.path, relative)

    def _signed(self, root: Root, relative: str, checksum: str | None) -> str:
        """The folder has compared each listed file with its checksum. This refuses the others."""
        check_signed(root, self._shown(relative), checksum or "")
        return checksum or ""

    def _unit_from(self, sums: dict[str, str]) -> Unit:
        return self._unit_of(manifest.render(sums), self._shown(self._pattern))

    def _wait_for_quiet(
        self, walk: _PatternWalk, context: ScanContext, grace: float
    ) -> Pending | None:
        """A copy of many files is one change, and a file that has vanished may yet come back."""
        seen = {relative: reading.signature(each[1]) for relative, each in walk.files.items()}
        if seen != self._seen:
            self._seen, self._seen_since = seen, context.now
        if self._checksums.keys() - seen.keys():
            pause = grace
        else:
            pause = 0.0 if context.asked or not grace else QUIET
        end = self._seen_since + pause
        return Pending(min(end, context.now + QUIET)) if context.now < end else None

    def _checksum(
        self, relative: str, real: str, status: os.stat_result, context: ScanContext
    ) -> _Checksum | Pending:
        known, signature = self._checksums.get(relative), reading.signature(status)
        if known and known.reliable and known.signature == signature:
            return known
        is_reliable = reading.is_reliable(status, time.time())
        if status.st_size > MAX_BYTES:  # Reading it would hold up every other reload.
            data, is_open = repr((status.st_size, status.st_mtime_ns)).encode(), None
        elif contents := reading.read(real, self._shown(relative), MAX_BYTES):
            data, is_open = contents.data, contents.open
        else:
            return Pending(context.now + QUIET)
        evidence = (is_open, context.writing.get(real), not context.asked)
        is_whole = not next(answer for answer in evidence if answer is not None)
        if is_whole or context.now >= self._seen_since + reading.STILL:
            return _Checksum(hashlib.sha256(data).hexdigest(), signature, is_reliable)
        return Pending(context.now + QUIET)


class _PatternWalk:
    """One search for a pattern. Unlike `glob`, it notes where to watch, and ends in a loop."""

    def __init__(self, shown: str) -> None:
        self.files: dict[str, tuple[str, os.stat_result]] = {}
        """The real path and the status of each match, by its relative path."""
        self.wanted: dict[str, set[str]] = {}
        """For each directory that was searched, the parts of the pattern that apply in it."""
        self.links: list[str] = []
        self._shown = shown
        self._entered: set[tuple[str, int]] = set()

    def enter(self, directory: str, prefix: str, parts: list[str]) -> None:
        *links, real = listing.steps(directory)
        self.links += [*links, real]
        if (real, len(parts)) in self._entered:
            return
        self._entered.add((real, len(parts)))
        part, *rest = parts or ["**"]
        self.wanted.setdefault(real, set()).add(part)
        if part == "**" and rest:
            self.enter(real, prefix, rest)
        for entry in sorted(listing.entries(real), key=lambda each: each.name):
            if not _matches(entry.name, part):
                continue
            if listing.is_directory(entry):
                self.enter(entry.path, f"{prefix}{entry.name}/", parts if part == "**" else rest)
            elif not rest:
                self._add(entry, prefix + entry.name)

    def _add(self, entry: os.DirEntry[str], relative: str) -> None:
        real = entry.path
        if entry.is_symlink():
            self.links += listing.steps(real)
            real = self.links[-1]
        with contextlib.suppress(FileNotFoundError):
            if stat.S_ISREG((status := os.lstat(real)).st_mode):
                self.files[relative] = (real, status)
        if len(self.files) > MAX_FILES:
            message = f"the pattern matches more than {MAX_FILES:,} files, the limit; narrow it"
            raise LoadError(Problem("too-large", message, self._shown))


def _matches(filename: str, part: str) -> bool:
    """As in a shell, `*` skips hidden files. It also skips what tools and editors leave behind."""
    is_skipped = listing.is_left_over(filename) or filename.startswith(manifest.MANIFEST)
    return fnmatch.fnmatchcase(filename, part) and (not is_skipped or filename[0] == part[0])
