"""Leads from a frame or function back to its plugin, generation and source."""

from __future__ import annotations

import linecache
import time
from collections.abc import Mapping
from typing import Any

MARK = "__hotplug__"
"""The global under which each of a generation's modules holds its `Origin`."""
IMPORTED_AT = time.time()
"""When the host's code was imported, here or in the process that this one was forked from."""
WITHHELD = "the details are withheld, as the file is encrypted; check its plain text, and the key"


class DecryptedSource(bytes):
    """Decrypted source. It compiles like any other, but has no lines to show."""

    def __repr__(self) -> str:
        return "<withheld>"

    __str__ = __repr__


class Origin:
    """One generation of a plugin or helper, as reports and instruments see it."""

    def __init__(self, label: str, number: int, sources: Mapping[str, bytes]) -> None:
        self.label = label
        """The plugin's name. Modules of an installed package carry that of its entry point."""
        self.number = number
        self.sources = sources
        """The bytes that were loaded, by `co_filename`."""

    def __repr__(self) -> str:
        return f"<{self.label} generation {self.number}>"

    def lines(self, filename: str) -> list[str]:
        """The lines of one file as this generation loaded it, or else as Python finds them."""
        data = self.sources.get(filename)
        return linecache.getlines(filename) if data is None else source_lines(data)


def origin_of(namespace: Mapping[str, Any]) -> Origin | None:
    """The generation that owns a frame's or a function's globals, if any does."""
    origin = namespace.get(MARK)
    return origin if isinstance(origin, Origin) else None


def source_lines(data: bytes) -> list[str]:
    """Decode and split source as the compiler does, making the best of a bad encoding."""
    if isinstance(data, DecryptedSource):
        return []
    import io
    from importlib.util import decode_source

    try:
        text = decode_source(data)
    except (SyntaxError, ValueError, LookupError):
        text = data.decode("utf-8", "replace")
    return io.StringIO(text, newline=None).readlines()
