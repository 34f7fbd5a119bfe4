"""Keeps the state folder, with all its programs, within its size. Callers hold its lock."""

from __future__ import annotations

import contextlib
import errno
import math
import os
import re
from collections import Counter

from hotplug.base import files
from hotplug.persistence import entries, private_files

MAX_BYTES = 1 << 30
PLUGINS, BLOBS, DRAFT = "plugins", "blobs", "draft"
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

    def make_room(self, size: int) -> bool:
        """Drop earlier sources until `size` more bytes fit, and say whether any may have gone."""
        added = self._added + size
        if not size or (added < MAX_BYTES * _MEASURE_EVERY and self._measured + added < MAX_BYTES):
            return False
        if self._excess(size) <= 0:
            return False
        for program in _programs(self._root):
            sweep(program)
        _drop_sources(self._root, self._excess(size))
        return True

    def _excess(self, size: int) -> int:
        folders = (
            os.path.join(p, part) for p in _programs(self._root) for part in (PLUGINS, BLOBS)
        )
        self._measured, self._added = sum(sum(_sizes(each).values()) for each in folders), 0
        return self._measured + size - MAX_BYTES


def entry_paths(program: str) -> list[str]:
    folder = os.path.join(program, PLUGINS)
    return [os.path.join(folder, name) for name in os.listdir(folder) if name.endswith(".json")]


def sweep(program: str) -> set[str]:
    """Delete the blobs to which no entry refers, and return their names."""
    folder = os.path.join(program, BLOBS)
    unused = {name for name in os.listdir(folder) if re.fullmatch("[0-9a-f]{64}", name)}
    for path in entry_paths(program):
        unused -= entries.digests_in(private_files.read(path, MAX_BYTES))
    for name in unused:
        os.unlink(os.path.join(folder, name))
    return unused


def _drop_sources(root: str, excess: int) -> None:
    """Free `excess` bytes, or else raise `Full` and drop nothing.

    The plugins that take most room lose their oldest sources. Each keeps its last good source, and
    the one that it is rolled back to.
    """
    stored = {
        path: private_files.read(path, MAX_BYTES)
        for program in _programs(root)
        for path in entry_paths(program)
    }
    sizes: dict[str, int] = {}
    for program in _programs(root):
        sizes |= _sizes(os.path.join(program, BLOBS))
    blobs = {path: _blobs_of(path, data) for path, data in stored.items()}
    users = Counter(blob for own in blobs.values() for blob in own)
    shortened: dict[str, bytes] = {}
    for path in sorted(stored, key=lambda it: -sum(sizes.get(blob, 0) for blob in blobs[it])):
        while excess > 0 and (data := _without_oldest(stored[path])):
            dropped = _blobs_of(path, stored[path]) - _blobs_of(path, data)
            users.subtract(dropped)
            excess -= sum(sizes.get(blob, 0) for blob in dropped if not users[blob])
            stored[path] = shortened[path] = data
    if excess > 0:
        raise Full(errno.EDQUOT, f"it is at its limit of {MAX_BYTES >> 20:,} MiB", root)
    for path, data in shortened.items():
        files.replace(path, data, os.path.join(root, DRAFT), mode=0o600)
    for program in _programs(root):
        sweep(program)


def _without_oldest(data: bytes) -> bytes | None:
    with contextlib.suppress(entries.Damaged, entries.OtherVersion):
        if len((entry := entries.parse(data)).history) > 1:
            return entries.render(entry.with_history(entry.history[1:]))
    return None


def _blobs_of(path: str, data: bytes) -> set[str]:
    folder = os.path.join(os.path.dirname(os.path.dirname(path)), BLOBS)
    return {os.path.join(folder, digest) for digest in entries.digests_in(data)}


def _programs(root: str) -> list[str]:
    """The folder may have the user's own files too, which are neither counted nor touched."""
    names = (name for name in os.listdir(root) if re.fullmatch(r"\w*-[0-9a-f]{16}", name))
    paths = (os.path.join(root, name) for name in names)
    return [p for p in paths if all(os.path.isdir(os.path.join(p, it)) for it in (PLUGINS, BLOBS))]


def _sizes(folder: str) -> dict[str, int]:
    with os.scandir(folder) as found:
        return {each.path: each.stat(follow_symlinks=False).st_size for each in found}
