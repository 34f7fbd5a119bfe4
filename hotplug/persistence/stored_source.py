"""Puts sources and rejections into an entry and its blobs, and makes them whole again."""

from __future__ import annotations

import hashlib
import json

from hotplug.base.errors import HotplugError
from hotplug.base.files import is_inside
from hotplug.host.state.overrides import Rejection
from hotplug.persistence.entries import Damaged, StoredRejection, parse_digests
from hotplug.sources import packing
from hotplug.sources.catalog import Catalog
from hotplug.sources.encryption.decrypt import decrypted
from hotplug.sources.packing import Packed, UnpackBytes
from hotplug.sources.unit import SourceFile, Unit


class Packer:
    """Packs units, and gathers their bytes by digest. What several share is hashed once."""

    def __init__(self, folders: list[str]) -> None:
        self._folders = folders
        self.blobs: dict[str, bytes] = {}
        self._digests: dict[int, str] = {}
        """This is keyed by `id`, so the caller must hold on to what it has packed."""

    def pack(self, units: dict[str, Unit]) -> Packed:
        """Installed code is left out: it may not fit the rest of a later run's environment."""
        own = filter(self._is_in_folder, units.values())
        return {unit.name: packing.pack_unit(unit, self._pack_bytes) for unit in own}

    def pack_rejection(self, rejection: Rejection) -> StoredRejection:
        digests = rejection.digests
        if id(digests) not in self._digests:
            self._digests[id(digests)] = self._add(json.dumps(digests, sort_keys=True).encode())
        own = rejection._replace(digests={rejection.plugin: digests[rejection.plugin]})
        return StoredRejection(own, self._digests[id(digests)])

    def _is_in_folder(self, unit: Unit) -> bool:
        if unit.is_resource:
            return any(is_inside(unit.path, folder) for folder in self._folders)
        return not (unit.module or unit.entry)

    def _pack_bytes(self, data: bytes) -> str:
        if id(data) not in self._digests:
            self._digests[id(data)] = self._add(data)
        return self._digests[id(data)]

    def _add(self, data: bytes) -> str:
        self.blobs.setdefault(digest := hashlib.sha256(data).hexdigest(), data)
        return digest


def unpack_digests(blob: bytes) -> dict[str, str]:
    """Return the digests of a rejection. Raises `Damaged`."""
    try:
        return parse_digests(json.loads(blob))
    except packing.MALFORMED:
        raise Damaged from None


def unpack(contents: Packed, read_blob: UnpackBytes) -> list[tuple[Unit, bool]]:
    """Return each unit, and whether it is encrypted. Raises `Damaged`, or what `read_blob` does."""
    try:
        found = [(packing.unpack_unit(f, read_blob), "encrypted" in f) for f in contents.values()]
    except packing.MALFORMED:
        raise Damaged from None
    for name, (unit, _) in zip(contents, found, strict=True):
        is_whole = unit.is_resource or "" in unit.files
        if name != unit.name or not is_whole or unit.problem or unit.module or unit.entry:
            raise Damaged
    return found


def loadable(found: list[tuple[Unit, bool]], catalog: Catalog) -> dict[str, Unit]:
    """Verify and decrypt stored units as if they were new. Raises `HotplugError`."""
    catalog.check_stored([unit for unit, _ in found])
    decryptors, units = catalog.trust.decryptors(), {}
    for unit, is_encrypted in found:
        if is_encrypted:
            unit = decrypted(unit, decryptors)
        if unit.problem:
            raise HotplugError(unit.problem.message)
        if is_encrypted and any(map(_is_still_encrypted, unit.files.values())):
            raise HotplugError("it is encrypted; call register_decryptor before the start")
        units[unit.name] = unit
    return units


def _is_still_encrypted(file: SourceFile) -> bool:
    return file.encrypted is None and not file.path.endswith(".py")
