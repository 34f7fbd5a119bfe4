"""Stores the changes to several entries in one step."""

from __future__ import annotations

from collections.abc import Mapping

from hotplug.persistence import entries
from hotplug.persistence.entries import Damaged, Entry
from hotplug.persistence.entries_file import EntriesFile
from hotplug.persistence.folder import StateFolder


class Update:
    """`add` writes blobs, and `commit` then writes the entries. They raise what the folder does.

    The slow part is done plugin by plugin, so that other processes never wait long for the lock.
    """

    def __init__(self, folder: StateFolder) -> None:
        self._folder, self._stored = folder, folder.read_for_update()
        self._changes: list[tuple[Entry, Entry]] = []
        self._blobs: dict[str, bytes] = {}
        """The new entries refer to these."""

    def add(self, before: Entry, now: Entry, blobs: Mapping[str, bytes]) -> None:
        """Take in what has changed between `before` and `now`. `blobs` has the bytes of `now`."""
        stored, entry = _merge(self._stored, before, now)
        rendered = entries.render(entry)
        needed = {it: blobs[it] for it in entries.digests_in(rendered) if it in blobs}
        if lacking := {it: data for it, data in needed.items() if not self._folder.is_intact(it)}:
            # Waiting for the disk is slow, and a power cut takes nothing from a plugin that is new.
            is_durable = stored is not None or entry.has_overrides
            with self._folder.writing():
                if self._folder.make_room(sum(map(len, lacking.values())), self._blobs.keys()):
                    self._stored = self._folder.read_for_update()
                self._folder.write_blobs(lacking, is_durable)
        if self._stored.lines.get(now.plugin) != (None if entry.is_empty else rendered):
            self._changes.append((before, now))
            self._blobs |= needed

    def commit(self, serving: Mapping[str, str]) -> None:
        known = self._stored.serving
        is_listed = known is not None and serving.keys() <= known.keys()
        if is_listed and not (self._changes or self._stored.has_lost_lines):
            return
        with self._folder.writing():
            file, drops, needed = self._folder.read_for_update(), 0, set[str]()
            for before, now in self._changes:
                stored, entry = _merge(file, before, now)
                file.put(entry)
                needed |= entries.digests_in(file.lines.get(now.plugin, b""))
                drops += bool(stored and stored.contents.keys() - entry.contents.keys())
            file.serving = serving
            # Another process may have swept them up, while no entry referred to them.
            swept = filter(self._folder.lacks_blob, needed & self._blobs.keys())
            self._folder.write_blobs({it: self._blobs[it] for it in swept}, is_durable=True)
            self._folder.write(file, drops)


def _merge(file: EntriesFile, before: Entry, now: Entry) -> tuple[Entry | None, Entry]:
    """Return the stored entry, and what it is to become. One that is lost is written anew."""
    try:
        stored = file.entry(now.plugin)
    except Damaged:
        return None, now.with_history([it for it in now.history if it.sha256 in now.contents])
    return stored, entries.merged(stored, before, now)
