"""One program's part of the state folder.

    lock, draft             one writer at a time, and the file that it is writing
    PROGRAM/entries         the entry of each plugin
    PROGRAM/blobs/SHA256    the bytes of one file of a source, a signature, or a rejection's digests

Each file appears in one step, and blobs come before the entries that refer to them. So whenever a
writer is killed or the disk is full, what is stored is whole, and readers need no lock.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
from collections.abc import Mapping, Set

from hotplug.base import files
from hotplug.persistence import private_files, pruning
from hotplug.persistence.entries import Damaged
from hotplug.persistence.entries_file import EntriesFile

MAX_REMEMBERED = 256
_PLUGINS_PER_DROP = 100
"""A sweep reads every entry, so with 10,000 plugins it waits for 100 sources to be dropped."""


class StateFolder:
    """The stored files of one program. Its methods raise `OSError` or `OtherVersion`."""

    def __init__(self, root: str, program: str, plugin_folders: tuple[str, ...]) -> None:
        self.root = root
        self._path = os.path.join(root, _folder_name(program, sorted(plugin_folders)))
        self.entries_path = os.path.join(self._path, pruning.ENTRIES)
        self._blobs = os.path.join(self._path, pruning.BLOBS)
        self._bound = pruning.SizeBound(root)
        self._intact: set[str] = set()
        """This process has written these blobs, or has compared them with the bytes it has."""
        self._drops_until_sweep = 0

    def read(self) -> EntriesFile:
        try:
            self._check_folders(make=False)
            return EntriesFile(private_files.read(self.entries_path, pruning.MAX_BYTES))
        except FileNotFoundError:
            return EntriesFile()

    def read_for_update(self) -> EntriesFile:
        """The folders are made if they are gone. A file that is not trusted counts as damaged."""
        self._check_folders(make=True)
        try:
            return self.read()
        except private_files.Untrusted:
            return EntriesFile(b"")

    def read_blob(self, digest: str) -> bytes:
        """It raises `Damaged` too."""
        if not re.fullmatch("[0-9a-f]{64}", digest):
            raise Damaged
        data = private_files.read(os.path.join(self._blobs, digest), pruning.MAX_BYTES)
        if hashlib.sha256(data).hexdigest() != digest:
            self._intact.discard(digest)
            raise Damaged
        return data

    def lacks_blob(self, digest: str) -> bool:
        return not os.path.exists(os.path.join(self._blobs, digest))

    def is_intact(self, digest: str) -> bool:
        if len(self._intact) > MAX_REMEMBERED:
            self._intact.clear()  # It never hears of the blobs that other processes delete.
        if digest in self._intact:
            return not self.lacks_blob(digest)
        try:
            self.read_blob(digest)
        except (OSError, Damaged):
            return False
        self._intact.add(digest)
        return True

    def writing(self) -> contextlib.AbstractContextManager[None]:
        """Surround the methods below."""
        return private_files.locked(os.path.join(self.root, "lock"))

    def make_room(self, size: int, spared: Set[str]) -> bool:
        return self._bound.make_room(size, spared)

    def write_blobs(self, blobs: Mapping[str, bytes], is_durable: bool) -> None:
        for digest, data in blobs.items():
            self._replace(os.path.join(self._blobs, digest), data, is_durable)
            self._bound.count(len(data))
            self._intact.add(digest)

    def write(self, file: EntriesFile, drops: int) -> None:
        """`drops` is the number of entries that have lost a source, whose blobs may now go."""
        try:
            self._replace(self.entries_path, data := file.render(), is_durable=True)
        except OSError:
            self._sweep()  # The disk may be full, and nothing refers to the new blobs.
            raise
        self._bound.count(max(len(data) - file.size, 0))
        self._drops_until_sweep -= drops
        if self._drops_until_sweep < 0:
            self._sweep()
            self._drops_until_sweep = len(file.lines) // _PLUGINS_PER_DROP

    def _sweep(self) -> None:
        with contextlib.suppress(OSError):  # A later sweep will do.
            self._intact -= pruning.sweep(self._path)

    def _replace(self, path: str, data: bytes, is_durable: bool) -> None:
        draft = os.path.join(self.root, pruning.DRAFT)
        files.replace(path, data, draft, mode=0o600, durable=is_durable)

    def _check_folders(self, make: bool) -> None:
        for path in (self.root, self._path, self._blobs):
            if make and not os.path.isdir(path):
                os.makedirs(path, 0o700, exist_ok=True)
            private_files.check(path, os.stat(path))


def _folder_name(name: str, plugin_folders: list[str]) -> str:
    """Return a name that a person can recognise, and that differs even where case is ignored."""
    digest = hashlib.sha256(ascii((name, plugin_folders)).encode()).hexdigest()
    return f"{re.sub(r'[^A-Za-z0-9_]', '_', name)[:40]}-{digest[:16]}"
