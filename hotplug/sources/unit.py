"""What a source hands to the host, and the interface that sources share."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from typing import NamedTuple, Protocol

from hotplug.base.errors import Problem


class SourceFile(NamedTuple):
    path: str
    data: bytes
    is_package: bool = False
    is_namespace: bool = False
    """A subfolder without an `__init__.py`. Its `path` is where that file would be."""


class SignedManifest(NamedTuple):
    """The two files by which a release is signed."""

    manifest: bytes
    signature: bytes


class Unit(NamedTuple):
    """Source that loads, and reloads, as a whole: a plugin, a helper or an installed package."""

    name: str
    is_plugin: bool
    path: str
    sha256: str
    """Of the files as they are on disk, so it tells nothing of an encrypted one's plain text."""
    files: Mapping[str, SourceFile] = {}
    """By module name relative to the unit: "" for its top, ".a.b" for `a/b.py`."""
    problem: Problem | None = None
    """Why it cannot be loaded at all."""
    module: str | None = None
    """An installed package's real name. Units in folders live under the host's prefix."""
    entry: str | None = None
    """An entry point's `module:attribute`. Its code is in its package's unit."""
    fixed: bool = False
    """An installed package that can be loaded only once in a process."""
    plain: bytes = b""
    """A digest of the decrypted files, which another key can change. It is never shown."""
    proofs: dict[str, SignedManifest] | None = None
    """In a signed folder: by signer, the latest release that had this very source."""


def same(one: Unit | None, other: Unit | None) -> bool:
    """Whether loading one unit in place of the other would change nothing."""
    if one is other or one is None or other is None:
        return one is other
    return one._replace(files={}, proofs=None) == other._replace(files={}, proofs=None)


def same_source(one: Unit | None, other: Unit | None) -> bool:
    """As `same`, whatever problem either has been given since it was read."""
    return same(one and one._replace(problem=None), other and other._replace(problem=None))


def package_unit(module: str) -> str:
    """The unit name of an installed package. No file can have it."""
    return f"/{module}"


def digest(files: Mapping[str, SourceFile]) -> str:
    """A single file's own SHA-256, or one over all the names and files of a package."""
    if len(files) == 1 and not files[""].is_package:
        return hashlib.sha256(files[""].data).hexdigest()
    total = hashlib.sha256()
    for name in sorted(files):
        total.update(ascii((name, files[name].is_package, len(files[name].data))).encode())
        total.update(files[name].data)
    return total.hexdigest()


class ScanContext(NamedTuple):
    """The circumstances of one scan."""

    now: float
    everything: bool = False
    """Check every file, not only those that events named."""
    asked: bool = False
    """Someone waits for the result, so a file counts as whole unless it is known to be open."""
    first: bool = False
    writing: Mapping[str, bool | None] = {}
    """For the paths that events named: whether a writer is still at work, if they tell."""


class Source(Protocol):
    units: dict[str, Unit]
    """What has settled."""
    unsettled: dict[str, float]
    """What is in the middle of a change, and when to scan again for it."""
    problem: Problem | None
    """A fault of the source as a whole."""

    def directories(self) -> dict[str, bool]:
        """Where to watch, and whether writes matter there or only names that come and go."""

    def note(self, path: str) -> bool:
        """Take an event as a hint for the next scan. False if the path is of no interest."""

    def scan(self, context: ScanContext) -> set[str]:
        """Bring `units` up to date, and return the names that changed."""
