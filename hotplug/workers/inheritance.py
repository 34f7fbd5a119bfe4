"""What a spawned worker takes from its parent, because the disk may no longer have it."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from hotplug.sources.catalog import Catalog

if TYPE_CHECKING:
    from hotplug.sources.signing.signed_folder import AcceptedRelease
    from hotplug.sources.trust import Identity


class Inheritance(NamedTuple):
    identity: Identity
    releases: dict[str, AcceptedRelease]
    """By folder. A worker that starts in the middle of a copy serves what its parent serves."""


def of(catalog: Catalog) -> Inheritance:
    releases = {folder.path: folder.accepted for folder in catalog.signed_folders}
    return Inheritance(catalog.trust.identity_in_use(), releases)


def adopt(catalog: Catalog, inheritance: Inheritance) -> None:
    """Before the first scan."""
    catalog.trust.use_identity(inheritance.identity)
    for folder in catalog.signed_folders:
        folder.accepted = inheritance.releases.get(folder.path, folder.accepted)
