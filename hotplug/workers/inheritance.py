"""What a spawned worker takes from its parent, because the disk may no longer have it."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, NamedTuple

from hotplug.sources.catalog import Catalog
from hotplug.sources.unit import Unit

if TYPE_CHECKING:
    from hotplug.sources.signing.signed_folder import AcceptedRelease
    from hotplug.sources.trust import Identity


class Inheritance(NamedTuple):
    """The decryption identity and the verified files that a parent hands to a spawned worker."""

    identity: Identity
    releases: dict[str, AcceptedRelease]
    """By folder. A worker that starts in the middle of a copy serves what its parent serves."""
    resources: dict[str, Unit]
    """The configuration and data files of those releases that the parent's plugins use."""


def of(catalog: Catalog, live: Iterable[Unit]) -> Inheritance:
    releases = {folder.path: folder.accepted for folder in catalog.signed_folders}
    resources = {unit.name: unit for unit in live if unit.is_resource and unit.proofs}
    return Inheritance(catalog.trust.identity_in_use(), releases, resources)


def adopt(catalog: Catalog, inheritance: Inheritance) -> None:
    """Before the first scan."""
    catalog.trust.use_identity(inheritance.identity)
    catalog.resources.inherited = dict(inheritance.resources)
    for folder in catalog.signed_folders:
        folder.accepted = inheritance.releases.get(folder.path, folder.accepted)
