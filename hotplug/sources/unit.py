"""What a source hands to the host, and the interface that sources share."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Iterable, Mapping
from typing import NamedTuple, Protocol

from hotplug.base.errors import Problem
from hotplug.sources import resource_names


class SourceFile(NamedTuple):
    """One module of a unit: its bytes, and the path by which the user knows it."""

    path: str
    data: bytes
    is_package: bool = False
    is_namespace: bool = False
    """A subfolder without an `__init__.py`. Its `path` is where that file would be."""
    encrypted: bytes | None = None
    """The bytes on disk, if `data` has been decrypted."""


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
    """The digest of the files as they are on disk. It tells nothing of decrypted text."""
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
    """For a unit of a signed folder: each signer's latest release that had this very source."""

    @property
    def is_resource(self) -> bool:
        """Whether it is configuration or data. Its bytes, unless it is absent, are `files[""]`."""
        return self.name.startswith(resource_names.PREFIXES)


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


def digest_with_resources(unit: Unit, others: Iterable[Unit]) -> str:
    """The `sha256` shown for a plugin: its own, unless `others` has configuration or data."""
    used = sorted(
        (os.path.relpath(each.path, os.path.dirname(unit.path)), each.sha256)
        for each in others
        if each.is_resource and each.sha256
    )
    return hashlib.sha256(ascii((unit.sha256, used)).encode()).hexdigest() if used else unit.sha256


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
    has_events: bool = False
    """Whether events can be trusted to name every path that changes."""
    is_backstop: bool = False
    """The scan only checks that no event was missed, so a large folder may do it in turns."""


class Pending(NamedTuple):
    """The answer for something that is in the middle of a change."""

    until: float
    """When to ask again, by `time.monotonic`."""


class Findings:
    """What one scan of a folder learnt, apart from which names changed."""

    def __init__(self) -> None:
        self.renames: dict[str, str] = {}
        """The old name of each unit that was renamed, by its new name."""
        self.is_release = False
        """Whether the changes must go live in one commit."""
        self.needed_no_event = False
        """Whether the changes are of a kind that no event would have announced."""


class Source(Protocol):
    """A place that units come from: a folder, or the installed entry points."""

    units: dict[str, Unit]
    """The units whose files have settled, by name."""
    unsettled: dict[str, float]
    """The names that are in the middle of a change, and when to scan again for each."""

    @property
    def problem(self) -> Problem | None:
        """A problem of the source as a whole."""

    def directories(self) -> dict[str, bool]:
        """Where to watch, and whether writes matter there or only names that come and go."""

    def note(self, path: str) -> bool:
        """Take an event as a hint for the next scan. False if the path is of no interest."""

    def scan(self, context: ScanContext) -> set[str]:
        """Bring `units` up to date, and return the names that changed."""
