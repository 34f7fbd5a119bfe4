"""What a spawned worker takes from its parent, because the disk may no longer have it."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from hotplug.sources.catalog import Catalog

if TYPE_CHECKING:
    from hotplug.sources.signing.signed_folder import AcceptedRelease, SignedFolder
    from hotplug.sources.trust import Identity


class Inheritance(NamedTuple):
    identity: Identity
    releases: dict[str, AcceptedRelease]
    """By folder. A worker that starts in the middle of a copy serves what its parent serves."""


def of(catalog: Catalog) -> Inheritance:
    releases = {folder.path: folder.accepted for folder in _signed(catalog)}
    return Inheritance(catalog.trust.identity_in_use(), releases)


def adopt(catalog: Catalog, inheritance: Inheritance) -> None:
    """Before the first scan."""
    catalog.trust.use_identity(inheritance.identity)
    for folder in _signed(catalog):
        folder.accepted = inheritance.releases.get(folder.path, folder.accepted)


def _signed(catalog: Catalog) -> list[SignedFolder]:
    if not catalog.trust.allowed_signers:
        return []
    from hotplug.sources.signing.signed_folder import SignedFolder

    return [folder for folder in catalog.folders if isinstance(folder, SignedFolder)]
