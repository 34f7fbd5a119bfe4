"""Makes a signed release of a folder."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterator

from hotplug.base import log
from hotplug.base.errors import HotplugError, LoadError
from hotplug.sources.files import listing
from hotplug.sources.files.reading import MAX_BYTES
from hotplug.sources.signing import manifest, ssh_keygen, verification
from hotplug.sources.signing.manifest import MANIFEST, SIGNATURE


def publish(folder: str, key: str) -> list[str]:
    """Write the manifest and its signature, and return the paths that they cover."""
    try:
        sums = _checksums(folder, key)
        if len(text := manifest.render(sums)) > MAX_BYTES:
            raise HotplugError(manifest.too_large(MANIFEST))
        with tempfile.TemporaryDirectory(prefix=".hotplug-sign-", dir=folder) as staging:
            with open(os.path.join(staging, MANIFEST), "wb") as file:
                file.write(text)
            ssh_keygen.sign(file.name, key)
            for name in (MANIFEST, SIGNATURE):
                os.replace(os.path.join(staging, name), os.path.join(folder, name))
    except LoadError as refusal:
        shown = log.short_path(folder)
        raise HotplugError(f"cannot sign: {shown}: {refusal.problem.message}") from None
    except OSError as error:
        place = log.short_path(os.fsdecode(error.filename or folder))
        raise HotplugError(f"cannot sign: {place}: {error.strerror}; check that path") from None
    return sorted(sums)


def _checksums(folder: str, key: str) -> dict[str, str]:
    sums = {}
    for path in list(_files(folder, "", (), listing.RevisitLimit(folder))):
        full = os.path.join(folder, path)
        if os.path.samefile(full, key):
            raise HotplugError(
                f"the key {log.short_path(key)} is inside the folder, and would be part of the "
                "release; move it out"
            )
        if path not in (MANIFEST, SIGNATURE) and (checksum := verification.file_checksum(full)):
            sums[path] = checksum
    return sums


def _files(
    directory: str, prefix: str, above: tuple[str, ...], limit: listing.RevisitLimit
) -> Iterator[str]:
    """Follow symlinks as a host does, and leave out what tools and editors leave behind."""
    real = os.path.realpath(directory)
    if real in above:
        return
    limit.enter(real)
    for entry in listing.entries(real):
        name = entry.name
        if listing.is_left_over(name):
            continue
        if listing.is_directory(entry):
            yield from _files(entry.path, f"{prefix}{name}/", (*above, real), limit)
        elif os.path.isfile(entry.path):
            yield prefix + name
