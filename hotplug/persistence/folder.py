"""One program's part of the state folder.

    lock, draft                    one writer at a time, and the file that it is writing
    PROGRAM/plugins/PLUGIN.json    a plugin's entry, so that a save rewrites no other's
    PROGRAM/complete               says that a run has stored all its plugins, so any other is new
    PROGRAM/blobs/SHA256           the bytes of one file of a source, or of a signature

Each file appears in one step, and blobs come before the entry that refers to them. So whenever a
writer is killed or the disk is full, every entry is whole, and readers need no lock.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
from collections.abc import Iterator, Mapping

from hotplug.base import files
from hotplug.persistence import entries, private_files, pruning
from hotplug.persistence.entries import Damaged, Entry

MAX_REMEMBERED = 256
_PLUGINS_PER_DROP = 100
"""A sweep reads every entry, so with 10,000 plugins it waits for 100 sources to be dropped."""


class StateFolder:
    """The stored entries of one program. Its methods raise `OSError`, or what `parse` does."""

    def __init__(self, root: str, program: str, plugin_folders: tuple[str, ...]) -> None:
        self.root = root
        self._path = os.path.join(root, _file_name(program, sorted(plugin_folders)))
        self._plugins = os.path.join(self._path, pruning.PLUGINS)
        self._blobs = os.path.join(self._path, pruning.BLOBS)
        self._mark = os.path.join(self._path, "complete")
        self._bound = pruning.SizeBound(root)
        self._intact: set[str] = set()
        """This process has written these blobs, or has compared them with the bytes it has."""
        self._drops_until_sweep = 0

    def entry_paths(self) -> list[str]:
        try:
            self._check_folders(make=False)
        except FileNotFoundError:
            return []
        return pruning.entry_paths(self._path)

    def is_complete(self) -> bool:
        return os.path.exists(self._mark)

    def mark_complete(self) -> None:
        """Without the mark, a later start merely takes no plugin to be new."""
        with contextlib.suppress(OSError):
            if not self.is_complete():
                self._check_folders(make=True)
                files.replace(self._mark, b"", mode=0o600, durable=False)

    def path_of(self, plugin: str) -> str:
        return os.path.join(self._plugins, f"{_file_name(plugin)}.json")

    def read(self, path: str) -> Entry:
        entry = entries.parse(private_files.read(path, pruning.MAX_BYTES))
        if path != self.path_of(entry.plugin):
            raise Damaged
        return entry

    def read_blob(self, digest: str) -> bytes:
        if not re.fullmatch("[0-9a-f]{64}", digest):
            raise Damaged
        data = private_files.read(os.path.join(self._blobs, digest), pruning.MAX_BYTES)
        if hashlib.sha256(data).hexdigest() != digest:
            self._intact.discard(digest)
            raise Damaged
        return data

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        """Surround `update`. The folders are made again if someone has removed them."""
        self._check_folders(make=True)
        with private_files.locked(os.path.join(self.root, "lock")):
            yield

    def update(self, before: Entry, now: Entry, blobs: Mapping[str, bytes]) -> None:
        """Store what has changed between `before` and `now`. `blobs` has the bytes of `now`."""
        path = self.path_of(now.plugin)
        stored, entry = self._merge(path, before, now)
        if self._bound.make_room(sum(map(len, self._lacking(entry, blobs).values()))):
            stored, entry = self._merge(path, before, now)
        # Waiting for the disk is slow, and a power cut takes nothing from a plugin that is new.
        is_durable = stored is not None or entry.has_overrides
        for digest, data in self._lacking(entry, blobs).items():
            self._write(os.path.join(self._blobs, digest), data, is_durable)
            self._intact.add(digest)
        if not (entry.history or entry.has_overrides):
            with contextlib.suppress(FileNotFoundError):
                os.unlink(path)
        elif (rendered := entries.render(entry)) != (stored and entries.render(stored)):
            self._write(path, rendered, is_durable)
        if stored and stored.contents.keys() - entry.contents.keys():
            self._sweep_if_due()

    def _merge(self, path: str, before: Entry, now: Entry) -> tuple[Entry | None, Entry]:
        """Return the stored entry, and what it is to become. One that is lost is written anew."""
        try:
            stored = self.read(path)
        except (FileNotFoundError, Damaged, private_files.Untrusted):
            return None, now.with_history([it for it in now.history if it.sha256 in now.contents])
        return stored, entries.merged(stored, before, now)

    def _lacking(self, entry: Entry, blobs: Mapping[str, bytes]) -> dict[str, bytes]:
        needed = entries.digests_in(entries.render(entry)) & blobs.keys()
        return {digest: blobs[digest] for digest in needed if not self._has(digest)}

    def _has(self, digest: str) -> bool:
        if len(self._intact) > MAX_REMEMBERED:
            self._intact.clear()  # It never hears of the blobs that other processes delete.
        if digest in self._intact:
            return os.path.exists(os.path.join(self._blobs, digest))
        try:
            self.read_blob(digest)
        except (OSError, Damaged):
            return False
        self._intact.add(digest)
        return True

    def _write(self, path: str, data: bytes, is_durable: bool) -> None:
        draft = os.path.join(self.root, pruning.DRAFT)
        files.replace(path, data, draft, mode=0o600, durable=is_durable)
        self._bound.count(len(data))

    def _sweep_if_due(self) -> None:
        self._drops_until_sweep -= 1
        if self._drops_until_sweep < 0:
            with contextlib.suppress(OSError):  # The entry is stored, and a later sweep will do.
                self._intact -= pruning.sweep(self._path)
                self._drops_until_sweep = len(os.listdir(self._plugins)) // _PLUGINS_PER_DROP

    def _check_folders(self, make: bool) -> None:
        for path in (self.root, self._path, self._plugins, self._blobs):
            if make and not os.path.isdir(path):
                os.makedirs(path, 0o700, exist_ok=True)
            private_files.check(path, os.stat(path))


def _file_name(name: str, *more: object) -> str:
    """Return a name that a person can recognise, and that differs even where case is ignored."""
    digest = hashlib.sha256(ascii((name, *more)).encode()).hexdigest()
    return f"{re.sub(r'[^A-Za-z0-9_]', '_', name)[:40]}-{digest[:16]}"
