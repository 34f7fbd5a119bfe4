"""Reads and writes `SHA256SUMS`, in the format of `sha256sum`."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping

MANIFEST = "SHA256SUMS"
SIGNATURE = "SHA256SUMS.sig"

_PLAIN = re.compile(rb"(?P<sum>[0-9a-fA-F]{64}) [ *]?(?P<path>.+)")
_TAGGED = re.compile(rb"SHA256 \((?P<path>.+)\) = (?P<sum>[0-9a-fA-F]{64})")
_ESCAPES = {b"\\\\": b"\\", b"\\n": b"\n", b"\\r": b"\r"}


class MalformedManifest(ValueError):
    """A line of a manifest cannot be understood."""

    def __init__(self, message: str, line: int) -> None:
        super().__init__(message)
        self.line = line


def too_large(name: str) -> str:
    return f"{name} is past the limit of 8 MiB; move data files out of the folder, and sign again"


def parse(data: bytes) -> dict[str, str]:
    """Each file's SHA-256, by its path inside the folder. Raises `MalformedManifest`."""
    sums: dict[str, str] = {}
    for number, line in enumerate(data.removeprefix(b"\xef\xbb\xbf").split(b"\n"), 1):
        if not line.strip() or line.startswith(b"#"):
            continue
        path, checksum = _entry(line.removesuffix(b"\r"), number)
        # `sha256sum * > SHA256SUMS` lists these two as well, as they were beforehand.
        if path not in (MANIFEST, SIGNATURE) and sums.setdefault(path, checksum) != checksum:
            raise MalformedManifest(f"{path!r} is listed twice, with different checksums", number)
    return sums


def render(sums: Mapping[str, str]) -> bytes:
    lines = []
    for path in sorted(sums):
        name = escaped = os.fsencode(path)
        for escape, character in _ESCAPES.items():
            escaped = escaped.replace(character, escape)
        mark = b"" if escaped == name else b"\\"
        lines.append(b"%s%s  %s\n" % (mark, sums[path].encode(), escaped))
    return b"".join(lines)


def _entry(line: bytes, number: int) -> tuple[str, str]:
    body = line.removeprefix(b"\\")
    match = _PLAIN.fullmatch(body) or _TAGGED.fullmatch(body)
    if match is None:
        raise MalformedManifest(
            "it is not a SHA-256 and a path, as `sha256sum` writes them", number
        )
    name = match["path"]
    if body != line:
        try:
            name = re.sub(rb"\\.?", lambda escape: _ESCAPES[escape[0]], name)
        except KeyError:
            raise MalformedManifest("the path has an unknown escape", number) from None
    return _inside(os.fsdecode(name), number), match["sum"].decode().lower()


def _inside(path: str, number: int) -> str:
    parts = [part for part in path.split("/") if part not in ("", ".")]
    if path.startswith("/") or ".." in parts:
        raise MalformedManifest(f"the path {path[:200]!r} leaves the folder", number)
    if not parts or "\0" in path:
        raise MalformedManifest(f"{path[:200]!r} is not the name of a file", number)
    return "/".join(parts)
