"""The file that has all of a program's entries, so that a reload of several is stored in one step.

    {"version": 1, "serving": {"PLUGIN": "SHORT SHA256", ...}}
    "PLUGIN"<tab>{the entry}
    ...

With a line for each plugin, a save parses no other's entry, and damage to one line costs no other.
"""

from __future__ import annotations

import io
import json
from collections.abc import Iterator, Mapping

from hotplug.persistence import entries
from hotplug.persistence.entries import Damaged, Entry
from hotplug.sources.packing import MALFORMED, expect

VERSION = 1


class OtherVersion(Exception):
    """The file is in a later release's format, so it must be left as it is."""


class EntriesFile:
    """The file's content in memory. Raises `OtherVersion`."""

    def __init__(self, data: bytes | None = None) -> None:
        self.serving: Mapping[str, str] = {}
        """This is what served in the process that wrote last, at one moment."""
        self.lines: dict[str, bytes] = {}
        self.size = len(data or b"")
        self.exists = data is not None
        self.has_lost_lines = data is not None and not data.endswith(b"\n")
        if data is not None:
            self._parse(io.BytesIO(data))

    @property
    def is_whole(self) -> bool:
        return self.exists and not self.has_lost_lines

    def _parse(self, lines: Iterator[bytes]) -> None:
        try:
            if expect(int, (fields := json.loads(next(lines, b"")))["version"]) != VERSION:
                raise OtherVersion
            self.serving = expect(dict, fields["serving"])
        except MALFORMED:
            self.has_lost_lines = True
        for line in lines:
            name, _, entry = line.removesuffix(b"\n").partition(b"\t")
            try:
                self.lines[expect(str, json.loads(name.decode()))] = entry
            except MALFORMED:
                self.has_lost_lines = True

    def render(self) -> bytes:
        parts = [json.dumps({"version": VERSION, "serving": self.serving}).encode(), b"\n"]
        for name, line in self.lines.items():
            parts += json.dumps(name).encode(), b"\t", line, b"\n"
        return b"".join(parts)

    def entry(self, plugin: str) -> Entry:
        """Raises `Damaged`, also if there is none."""
        if plugin not in self.lines:
            raise Damaged
        return entries.parse(plugin, self.lines[plugin])

    def put(self, plugin: str, line: bytes | None) -> None:
        if line is None:
            self.lines.pop(plugin, None)
        else:
            self.lines[plugin] = line
