"""Stores the changes to several entries in one step."""

from __future__ import annotations

import errno
from collections.abc import Mapping
from typing import NamedTuple

from hotplug.persistence import agreement, entries, pruning
from hotplug.persistence.entries import Damaged, Entry
from hotplug.persistence.entries_file import EntriesFile
from hotplug.persistence.folder import StateFolder


class _Edit(NamedTuple):
    """What one process's change from `before` to `now` makes of a stored line."""

    before: Entry
    now: Entry
    """This has no contents, which take far less memory in `line`."""
    old_hash: int
    """This is the `hash` of the line that it replaces, or of `None`."""
    line: bytes | None
    blobs: set[str]
    """The new line refers to these."""
    drops_source: bool

    @classmethod
    def of(cls, file: EntriesFile, before: Entry, now: Entry) -> _Edit:
        try:
            stored = file.entry(now.plugin)
            entry = entries.merged(stored, before, now)
        except Damaged:  # An entry that is lost is written anew.
            entry = now.with_history([it for it in now.history if it.sha256 in now.contents])
            stored = entry
        line = None if entry.is_empty else entries.render(entry)
        drops = not stored.contents.keys() <= entry.contents.keys()
        old_hash, now = hash(file.lines.get(now.plugin)), now._replace(contents={})
        return cls(before, now, old_hash, line, entries.digests_in(line or b""), drops)

    def applied_to(self, file: EntriesFile) -> _Edit:
        contents = entries.parse(self.now.plugin, self.line).contents if self.line else {}
        return _Edit.of(file, self.before, self.now._replace(contents=contents))


class Update:
    """`add` writes blobs, and `commit` then writes the entries. They raise what the folder does.

    The slow work is done without the folder's lock, so that other processes need not wait for it.
    """

    def __init__(self, folder: StateFolder) -> None:
        self._folder, self.stored = folder, folder.read_for_update()
        self._edits: dict[str, _Edit] = {}
        self._blobs: dict[str, bytes] = {}
        self._growth = 0
        """The lines will take this many more bytes."""
        self._refused: tuple[int, OSError] | None = None
        """No room was found for this many bytes, and it is slow to look again."""
        self._before: dict[str, Entry] = {}
        self.taken: dict[str, Entry] = {}
        """After the commit, this has each entry as far as it has been dealt with."""
        self.failures: dict[str, OSError] = {}
        """Of these plugins only the overrides are stored: there may be room for a command."""

    def add(self, before: Entry, now: Entry, blobs: Mapping[str, bytes]) -> None:
        """Take in what has changed between `before` and `now`. `blobs` has the bytes of `now`."""
        self._before[now.plugin], self.taken[now.plugin] = before, now._replace(contents={})
        if error := self._add(before, now, blobs):
            # What does not fit may be a source that has since been replaced.
            line = self.stored.lines.get(now.plugin, b"")
            earlier = [each for each in now.history[:-1] if each.sha256.encode() in line]
            shorter = now.with_history(earlier + now.history[-1:])
            if shorter.history == now.history or self._add(before, shorter, blobs):
                self.failures[now.plugin] = error
                self._blobs |= {it.blob: blobs[it.blob] for it in now.rejections}

    def _add(self, before: Entry, now: Entry, blobs: Mapping[str, bytes]) -> OSError | None:
        edit = self._edits[now.plugin] = _Edit.of(self.stored, before, now)
        needed = {it: blobs[it] for it in edit.blobs if it in blobs}
        growth = max(len(edit.line or b"") - len(self.stored.lines.get(now.plugin, b"")), 0)
        if lacking := {it: data for it, data in needed.items() if not self._folder.is_intact(it)}:
            # Waiting for the disk is slow, and a power cut takes nothing from a plugin that is new.
            is_durable = now.plugin in self.stored.lines or now.has_overrides
            if error := self._write_blobs(lacking, growth, is_durable):
                return error
        self._blobs |= needed
        self._growth += growth
        return None

    def _write_blobs(self, blobs: dict[str, bytes], more: int, is_durable: bool) -> OSError | None:
        size = sum(map(len, blobs.values())) + more + self._growth
        if self._refused and size >= self._refused[0]:
            return self._refused[1]
        with self._folder.writing():
            try:
                if self._folder.make_room(size, self._blobs.keys()):
                    self.stored = self._folder.read_for_update()
                self._folder.write_blobs(blobs, is_durable)
            except OSError as error:
                if isinstance(error, pruning.Full):
                    self._refused = size, error
                return error.with_traceback(None)
        return None

    def commit(self, serving: dict[str, str]) -> None:
        try:
            self._commit(serving)
        except OSError as error:
            moved = [
                name for name, it in self._edits.items() if it.before.history != it.now.history
            ]
            if error.errno not in (errno.ENOSPC, errno.EDQUOT) or not moved:
                raise
            self.failures |= dict.fromkeys(moved, error.with_traceback(None))
            self.stored = self._folder.read_for_update()
            self._commit(serving)  # The new blobs have taken the room that the entries need.

    def _commit(self, serving: dict[str, str]) -> None:
        if self.failures:
            serving = serving | self._leave_out_sources()
        self._rebase()
        is_listed = self.stored.is_whole and serving.keys() <= self.stored.serving.keys()
        if self._edits or not is_listed:
            with self._folder.writing():
                self._rebase()
                self._write(serving)

    def _leave_out_sources(self) -> dict[str, str]:
        """A reload is stored for all its plugins or for none. Return the sources that stay last."""
        old = {name: it.history[-1] for name, it in self._before.items() if it.history}
        new = {name: it.history[-1] for name, it in self.taken.items() if it.history}
        error = next(iter(self.failures.values()))
        for name in agreement.going_along(self.failures, old, new):
            self.failures.setdefault(name, error)
            before = self._before[name]
            self.taken[name] = self.taken[name]._replace(history=before.history)
            self._edits[name] = _Edit.of(self.stored, before, self.taken[name])
        return {name: old[name].short for name in self.failures if name in old}

    def _rebase(self) -> None:
        """Read the file again, and keep the edits that still change it."""
        del self.stored  # It may be large.
        file = self.stored = self._folder.read_for_update()
        for name, edit in list(self._edits.items()):
            if hash(file.lines.get(name)) not in (edit.old_hash, hash(edit.line)):
                self._edits[name] = edit.applied_to(file)
            if self._edits[name].line == file.lines.get(name):
                del self._edits[name]

    def _write(self, serving: dict[str, str]) -> None:
        file, edits = self.stored, self._edits.values()
        for edit in edits:
            file.put(edit.now.plugin, edit.line)
        file.serving = serving
        # Another process may have swept blobs up, while no entry referred to them.
        needed = self._blobs.keys() & set[str]().union(*(edit.blobs for edit in edits))
        swept = {it: self._blobs[it] for it in needed if self._folder.lacks_blob(it)}
        self._folder.write_blobs(swept, is_durable=True)
        self._folder.write(file, drops=sum(edit.drops_source for edit in edits))
