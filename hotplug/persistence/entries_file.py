"""The file that has all of a program's entries, so that a reload of several is stored in one step.

    {"version": 1, "id": "...", "crc32": OF THE REST, "serving": {"PLUGIN": "SHORT SHA256", ...}}
    "PLUGIN"<tab>{the entry}
    ...

With a line for each plugin, a save parses no other's entry, and damage to one line costs no other.
"""

from __future__ import annotations

import contextlib
import functools
import io
import json
import os
import zlib
from collections.abc import Mapping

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
        self.size, self.exists, self.is_whole = len(data or b""), data is not None, False
        self.id = os.urandom(8).hex()
        """A file that is written anew gets another, so each process knows to store all again."""
        if data is not None:
            self._parse_header((stream := io.BytesIO(data)).readline(), data)
            for line in stream:
                name, _, entry = line.removesuffix(b"\n").partition(b"\t")
                with contextlib.suppress(*MALFORMED):
                    self.lines[expect(str, json.loads(name.decode()))] = entry

    @property
    def is_damaged(self) -> bool:
        return self.exists and not self.is_whole

    def _parse_header(self, header: bytes, data: bytes) -> None:
        with contextlib.suppress(*MALFORMED):
            if expect(int, (fields := json.loads(header))["version"]) != VERSION:
                raise OtherVersion
            self.serving = expect(dict, fields["serving"])
            if fields["crc32"] == zlib.crc32(memoryview(data)[len(header) :]):
                self.id, self.is_whole = expect(str, fields["id"]), True

    def render(self) -> bytes:
        parts: list[bytes] = []
        for name, line in self.lines.items():
            parts += json.dumps(name).encode(), b"\t", line, b"\n"
        crc32 = functools.reduce(lambda so_far, part: zlib.crc32(part, so_far), parts, 0)
        header = {"version": VERSION, "id": self.id, "crc32": crc32, "serving": self.serving}
        return b"".join([json.dumps(header).encode(), b"\n", *parts])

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
