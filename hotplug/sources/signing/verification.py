"""The checks on a signed release as a whole: its signature, and its files against its manifest."""

from __future__ import annotations

import hashlib
import math
import os
import stat
import time
from collections.abc import Collection, Iterable, Mapping

from hotplug.base import log
from hotplug.base.errors import HotplugError, LoadError, Problem
from hotplug.base.text import some
from hotplug.sources.files import listing, permissions, reading
from hotplug.sources.signing import manifest, ssh_keygen
from hotplug.sources.signing.manifest import MANIFEST, SIGNATURE
from hotplug.sources.trust import Trust
from hotplug.sources.unit import ScanContext, SignedManifest, Unit

_VERDICT_TIMEOUT = 10.0
"""Seconds for which a verdict stands. Keys come into force and expire with no file changing."""
_MAX_NAMES = 5


def untrusted(message: str, path: str, line: int | None = None) -> LoadError:
    return LoadError(Problem("untrusted", message, path, line))


def read_signers(trust: Trust) -> bytes:
    """Raises `LoadError` if the allowed signers cannot be relied on."""
    assert trust.allowed_signers is not None
    path = trust.allowed_signers
    try:
        found = reading.read(path, path)
        why = "it is not a regular file" if os.path.exists(path) else "there is no such file"
    except OSError as error:
        found, why = None, error.strerror or str(error)
    if found is None:
        message = f"cannot read the allowed signers {log.short_path(path)} ({why}); check the path"
        raise untrusted(message, path)
    if found.exposed and not trust.allow_world_writable:
        raise permissions.refusal(path, "signers file")
    return found.data


def check_signers(trust: Trust, units: Iterable[Unit]) -> None:
    """Raise `HotplugError` unless someone who is allowed now has signed each of these units."""
    assert trust.allowed_signers is not None
    read_signers(trust)
    faults: dict[SignedManifest, str | None] = {}
    for unit in units:
        proofs = list((unit.proofs or {}).values())
        for proof in set(proofs) - faults.keys():
            try:
                ssh_keygen.verify(proof, trust.allowed_signers)
                faults[proof] = None
            except ssh_keygen.Unverified as error:
                faults[proof] = str(error)
        if proofs and all(faults[proof] for proof in proofs):
            why = faults[proofs[-1]]
            raise HotplugError(f"the earlier source of {unit.name} is untrusted now: {why}")


class Verifier:
    """Checks one folder's releases on the loader thread, and repeats no work needlessly."""

    def __init__(self, trust: Trust, shown: str) -> None:
        self._trust, self._shown = trust, shown
        self._judged: tuple[SignedManifest, bytes] | None = None
        self._verdict: str | Problem = ""
        self._until = -math.inf
        self._parsed: tuple[bytes, dict[str, str]] = (b"", {})
        self._sums: dict[str, tuple[reading.Signature, str]] = {}

    def read_manifest(self, real: str) -> SignedManifest:
        def read(name: str) -> bytes:
            path = os.path.join(self._shown, name)
            try:
                found = reading.read(os.path.join(real, name), path)
            except LoadError:
                raise LoadError(Problem("too-large", manifest.too_large(name), path)) from None
            if found:
                return found.data
            message = f"{name} is missing; copy the whole release, or make one with `hotplug sign`"
            raise untrusted(message, path)

        return SignedManifest(read(MANIFEST), read(SIGNATURE))

    def signer(self, proof: SignedManifest, signers: bytes, context: ScanContext) -> str:
        """Who signed. Raises `LoadError` if it is nobody allowed."""
        retry = context.asked and isinstance(self._verdict, Problem)
        if retry or self._judged != (proof, signers) or context.now > self._until:
            assert self._trust.allowed_signers is not None
            try:
                self._verdict = ssh_keygen.verify(proof, self._trust.allowed_signers)
            except ssh_keygen.Unverified as error:
                path = os.path.join(self._shown, SIGNATURE)
                self._verdict = untrusted(str(error), path).problem
            self._judged, self._until = (proof, signers), context.now + _VERDICT_TIMEOUT
        if isinstance(self._verdict, Problem):
            raise LoadError(self._verdict)
        return self._verdict

    def listed(self, proof: SignedManifest) -> dict[str, str]:
        if proof.manifest != self._parsed[0]:
            try:
                self._parsed = (proof.manifest, manifest.parse(proof.manifest))
            except manifest.MalformedManifest as error:
                message = f"{MANIFEST}, line {error.line}: {error}; make it with `hotplug sign`"
                raise untrusted(message, os.path.join(self._shown, MANIFEST), error.line) from None
            self._sums = {p: known for p, known in self._sums.items() if p in self._parsed[1]}
        return self._parsed[1]

    def compare(
        self,
        real: str,
        listed: Mapping[str, str],
        sources: Mapping[str, str],
        suffixes: Collection[str],
    ) -> None:
        """`sources` has the SHA-256 of the very bytes that would run. Raises `LoadError`."""
        found = dict(sources)
        for path in listed.keys() - sources.keys():
            # Source that was not read is missing, even if it is back by now: or else moving a
            # plugin away for a moment would take it out of a release that still verifies.
            is_source = listing.is_loaded(path, listed, suffixes)
            if not is_source and (checksum := self._checksum(real, path)):
                found[path] = checksum
        if found == listed:
            return
        faults = {
            f"changed since {MANIFEST} was signed": [
                path for path in found if listed.get(path, found[path]) != found[path]
            ],
            f"listed in {MANIFEST} but missing": list(listed.keys() - found.keys()),
            f"not listed in {MANIFEST}": list(found.keys() - listed.keys()),
        }
        named = {why: some(sorted(paths), _MAX_NAMES) for why, paths in faults.items() if paths}
        causes = "; ".join(f"{why}: {paths}" for why, paths in named.items())
        first = next(min(paths) for paths in faults.values() if paths)
        advice = "make the folder match the release, or sign it again with `hotplug sign`"
        raise untrusted(f"{causes}; {advice}", os.path.join(self._shown, first))

    def _checksum(self, real: str, path: str) -> str | None:
        """A data file may be huge, so it is read again only if it has been touched."""
        try:
            status = os.stat(full := os.path.join(real, path))
        except (FileNotFoundError, NotADirectoryError):
            return None
        known = self._sums.get(path)
        if known and known[0] == reading.signature(status):
            return known[1]
        is_reliable = reading.is_reliable(status, time.time())
        checksum = file_checksum(full)
        if checksum and is_reliable:
            self._sums[path] = (reading.signature(status), checksum)
        return checksum


def file_checksum(path: str) -> str | None:
    """`None` for what is not a regular file. The file may be of any size."""
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
    try:
        if not stat.S_ISREG(os.fstat(descriptor).st_mode):
            return None
        with open(descriptor, "rb", closefd=False) as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    finally:
        os.close(descriptor)
