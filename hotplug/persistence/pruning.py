"""Keeps the state folder, with all its programs, within its size. Callers hold its lock."""

from __future__ import annotations

import contextlib
import errno
import io
import math
import os
import re
from collections import Counter
from collections.abc import Set

from hotplug.base import files
from hotplug.persistence import entries, private_files
from hotplug.persistence.entries_file import EntriesFile, OtherVersion

MAX_BYTES = 1 << 30
ENTRIES, BLOBS, DRAFT = "entries", "blobs", "draft"
_MEASURE_EVERY = 1 / 64
"""Other processes write too, so each measures again once it has added this share of the limit."""


class Full(OSError):
    """The folder is at its limit, and has nothing that may be dropped."""


class SizeBound:
    """One process's estimate of the folder's size, which spares it a listing for each save."""

    def __init__(self, root: str) -> None:
        self._root = root
        self._measured, self._added = 0, math.inf

    def count(self, size: int) -> None:
        self._added += size

    def make_room(self, size: int, spared: Set[str]) -> bool:
        """Drop earlier sources until `size` more bytes fit, and say whether any may have gone.

        The `spared` blobs stay, because entries are about to refer to them.
        """
        added = self._added + size
        if not size or (added < MAX_BYTES * _MEASURE_EVERY and self._measured + added < MAX_BYTES):
            return False
        if self._excess(size) <= 0:
            return False
        for program in _programs(self._root):
            sweep(program, spared)
        _drop_sources(self._root, self._excess(size), spared)
        return True

    def _excess(self, size: int) -> int:
        folders = (it for p in _programs(self._root) for it in (p, os.path.join(p, BLOBS)))
        self._measured, self._added = sum(sum(_sizes(each).values()) for each in folders), 0
        return self._measured + size - MAX_BYTES


def sweep(program: str, spared: Set[str] = frozenset()) -> set[str]:
    """Delete the blobs to which no entry refers, and return their names."""
    folder = os.path.join(program, BLOBS)
    unused = {name for name in os.listdir(folder) if re.fullmatch("[0-9a-f]{64}", name)} - spared
    for line in io.BytesIO(_read_entries(program)):  # One search of it all would hold the GIL.
        unused -= entries.digests_in(line)
    for name in unused:
        os.unlink(os.path.join(folder, name))
    return unused


def _drop_sources(root: str, excess: int, spared: Set[str]) -> None:
    """Free `excess` bytes, or else raise `Full` and drop nothing.

    The plugins that take most room lose their oldest sources. Each keeps its last good source, and
    the one that it is rolled back to.
    """
    stored: dict[str, EntriesFile] = {}
    sizes: dict[str, int] = {}
    for program in _programs(root):
        with contextlib.suppress(OtherVersion):
            stored[program] = EntriesFile(_read_entries(program))
            sizes |= _sizes(os.path.join(program, BLOBS))

    def blobs_of(program: str, plugin: str) -> set[str]:
        digests = entries.digests_in(stored[program].lines[plugin]) - spared
        return {os.path.join(program, BLOBS, digest) for digest in digests}

    blobs = {
        (p, plugin): blobs_of(p, plugin) for p, file in stored.items() for plugin in file.lines
    }
    users = Counter(blob for own in blobs.values() for blob in own)
    shortened = set()
    for program, plugin in sorted(blobs, key=lambda it: -sum(sizes.get(b, 0) for b in blobs[it])):
        kept = blobs[program, plugin]
        while excess > 0 and _drop_oldest(stored[program], plugin):
            dropped = kept - blobs_of(program, plugin)
            kept -= dropped
            users.subtract(dropped)
            excess -= sum(sizes.get(blob, 0) for blob in dropped if not users[blob])
            shortened.add(program)
    if excess > 0:
        raise Full(errno.EDQUOT, f"it is at its limit of {MAX_BYTES >> 20:,} MiB", root)
    for program in shortened:
        path, draft = os.path.join(program, ENTRIES), os.path.join(root, DRAFT)
        files.replace(path, stored[program].render(), draft, mode=0o600)
        sweep(program, spared)


def _drop_oldest(file: EntriesFile, plugin: str) -> bool:
    with contextlib.suppress(entries.Damaged):
        if len((entry := file.entry(plugin)).history) > 1:
            file.put(plugin, entries.render(entry.with_history(entry.history[1:])))
            return True
    return False


def _read_entries(program: str) -> bytes:
    try:
        return private_files.read(os.path.join(program, ENTRIES), MAX_BYTES)
    except FileNotFoundError:
        return b""


def _programs(root: str) -> list[str]:
    """The folder may have the user's own files too, which are neither counted nor touched."""
    names = (name for name in os.listdir(root) if re.fullmatch(r"\w*-[0-9a-f]{16}", name))
    paths = (os.path.join(root, name) for name in names)
    return [path for path in paths if os.path.isdir(os.path.join(path, BLOBS))]


def _sizes(folder: str) -> dict[str, int]:
    with os.scandir(folder) as found:
        return {it.path: it.stat().st_size for it in found if it.is_file(follow_symlinks=False)}
