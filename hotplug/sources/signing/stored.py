"""Checks units that were read back from a store, and so may have been changed since they loaded."""

from __future__ import annotations

import functools
import hashlib
import os
from collections.abc import Collection, Iterator, Mapping

from hotplug.base import log
from hotplug.base.errors import HotplugError
from hotplug.base.files import is_inside
from hotplug.sources import resource_names
from hotplug.sources.files import listing
from hotplug.sources.files.debounce import as_modules
from hotplug.sources.signing import manifest, verification
from hotplug.sources.trust import Trust
from hotplug.sources.unit import SourceFile, Unit, digest

_parse = functools.lru_cache(maxsize=1)(manifest.parse)


def check(trust: Trust, folders: list[str], units: list[Unit]) -> None:
    """Raise `HotplugError` unless each unit is just what an allowed signer has signed."""
    suffixes = trust.decryptors().keys()
    for unit in units:
        shown = log.short_path(unit.path)
        if not unit.proofs:
            raise HotplugError(f"{shown} was stored with no signature")
        for proof in unit.proofs.values():
            if not any(_is_listed(unit, each, proof.manifest, suffixes) for each in folders):
                raise HotplugError(f"the stored {shown} is not as its signed release had it")
    verification.check_signers(trust, units)


def _is_listed(unit: Unit, folder: str, data: bytes, suffixes: Collection[str]) -> bool:
    """Whether a manifest gives this very unit, with no file changed, added, moved or left out."""
    try:
        listed = _parse(data)
        if unit.is_resource:
            return _has_resource(unit, folder, listed)
    except manifest.MalformedManifest:
        return False
    found = {module: _with_checksum(file) for module, file in unit.files.items()}
    has_kind = unit.is_plugin != unit.name.startswith("_") and unit.sha256 == digest(unit.files)
    return has_kind and found in _forms(unit.name, folder, listed, suffixes)


def _has_resource(unit: Unit, folder: str, listed: Mapping[str, str]) -> bool:
    """A pattern's unit has the checksums of its files, and an absent file's has no bytes."""
    path, file = resource_names.path_in(unit.name), unit.files.get("")
    checksum = hashlib.sha256(file.data).hexdigest() if file else ""
    if checksum != unit.sha256 or unit.is_plugin or not is_inside(path, folder):
        return False
    checksums = {path: checksum}
    if file and unit.name.startswith(resource_names.PATTERN):
        checksums = {os.path.join(path, it): sum_ for it, sum_ in manifest.parse(file.data).items()}
    return all(listed.get(os.path.relpath(it, folder), "") == checksums[it] for it in checksums)


def _with_checksum(file: SourceFile) -> SourceFile:
    if file.is_namespace:
        return file
    return file._replace(data=hashlib.sha256(file.data).hexdigest().encode())


def _forms(
    name: str, folder: str, listed: Mapping[str, str], suffixes: Collection[str]
) -> Iterator[dict[str, SourceFile]]:
    """Yield the files that a manifest has under a name, with checksums in place of their bytes."""
    checksums, encrypted = {}, {}
    for path, checksum in listed.items():
        if path.startswith((f"{name}/", f"{name}.")) and listing.is_loaded(path, listed, suffixes):
            plain, suffix = listing.split_suffix(path, suffixes)
            if plain == f"{name}.py":
                yield {"": SourceFile(os.path.join(folder, path), checksum.encode())}
            elif key := plain.partition(f"{name}/")[2]:
                checksums[key] = checksum.encode()
                if suffix:
                    encrypted[key] = suffix
    if checksums:
        yield as_modules(checksums, os.path.join(folder, name), encrypted)
