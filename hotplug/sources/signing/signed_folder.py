"""A plugins folder that holds signed releases: all of one is taken, or none of it.

Each source file is read once, and those bytes are both compared with the manifest and handed to
the host. The manifest says when a release is whole, so nothing here waits for writers.
"""

from __future__ import annotations

import hashlib
import os
from typing import NamedTuple

from hotplug.base import log
from hotplug.base.errors import LoadError, Problem
from hotplug.sources.files import permissions, reading
from hotplug.sources.files.listing import Listing
from hotplug.sources.files.reading import FileContents
from hotplug.sources.folder import Folder
from hotplug.sources.signing import import_blocker, verification
from hotplug.sources.signing.manifest import MANIFEST, SIGNATURE
from hotplug.sources.trust import Trust
from hotplug.sources.unit import ScanContext, SignedManifest, Unit, same

_COPYING = 0.5
"""Seconds for which a release must stay wrong in the same way before that is reported."""


class AcceptedRelease(NamedTuple):
    units: dict[str, Unit]
    proof: SignedManifest | None = None
    signers: bytes = b""
    signer: str = ""


class SignedFolder(Folder):
    def __init__(self, path: str, trust: Trust) -> None:
        super().__init__(path, trust)
        import_blocker.block_imports_from(self.path)
        self.refusal: Problem | None = None
        """Why the release on disk is not taken."""
        self.accepted = AcceptedRelease({})
        """The last release that passed, here or in the process that spawned this one."""
        self._verifier = verification.Verifier(trust, self.path)
        self._signers = b""
        self._listed: dict[str, str] = {}
        self._readings: dict[str, FileContents] = {}
        self._doubt: tuple[Problem, float] | None = None
        self._is_deferred = False
        """Whether a refusal waits for the next scan, so that an inherited release loads first."""

    def note(self, path: str) -> bool:
        inside = path.removeprefix(f"{self._real}{os.sep}")
        matters = super().note(path) or inside in self._listed or inside in (MANIFEST, SIGNATURE)
        self._rescan |= matters
        return matters

    def scan(self, context: ScanContext) -> set[str]:
        is_due = any(due <= context.now for due in self.unsettled.values())
        self._hinted.clear()
        return super().scan(context._replace(everything=context.everything or is_due))

    def _take(self, context: ScanContext, grace: float, fault: Problem | None) -> set[str]:
        self.unsettled.clear()
        self.moved, self._is_deferred = self.moved or self._is_deferred, False
        for name in [name for name, item in self._items.items() if not item.is_there]:
            self._count -= len(self._items.pop(name).listing.files)
        try:
            self._accept(self._verify(context, fault))
        except LoadError as refusal:
            return self._refuse(refusal.problem, context)
        except OSError as error:
            path = os.fsdecode(error.filename or self.path)
            message = (
                f"cannot read {log.short_path(path)} ({error.strerror}); check its permissions"
            )
            return self._refuse(Problem("untrusted", message, path), context)
        self.moved |= self.refusal is not None  # time alone can mend a release, with no event
        self.problem = self.refusal = self._doubt = None
        return self._show(self.accepted.units)

    def _verify(self, context: ScanContext, fault: Problem | None) -> AcceptedRelease:
        assert self._real is not None
        self._signers = b""
        self._signers = signers = verification.read_signers(self._trust)
        if fault:
            raise LoadError(fault)
        stored, checksums = self._read_sources()
        last = self.accepted
        if not (checksums or last.proof or os.path.lexists(os.path.join(self._real, MANIFEST))):
            return last  # the first release has yet to arrive
        proof = self._verifier.proof(self._real)
        is_known = (proof, signers) == (last.proof, last.signers)
        signer = last.signer if is_known else self._verifier.signer(proof, signers, context)
        self._listed = self._verifier.listed(proof)
        self._verifier.compare(self._real, self._listed, checksums, self._decryptors)
        units = {name: self._assemble(name, files) for name, files in stored.items() if files}
        return AcceptedRelease(units, proof, signers, signer)

    def _read_sources(self) -> tuple[dict[str, dict[str, bytes]], dict[str, str]]:
        """Each unit's files, and each file's SHA-256 by its path in the manifest."""
        stored: dict[str, dict[str, bytes]] = {}
        checksums: dict[str, str] = {}
        readings: dict[str, FileContents] = {}
        for name, item in self._items.items():
            listing, files = self._relist(name, item), stored.setdefault(name, {})
            for key, real in listing.files.items():
                path = _in_manifest(name, key, listing)
                if found := self._read(real, path):
                    readings[real], checksums[path] = found, hashlib.sha256(found.data).hexdigest()
                    files.update({key: found.data} if key or found.data else {})
            if files and not self._trust.allow_world_writable:
                permissions.check_listing(listing)
        self._readings = readings
        return stored, checksums

    def _read(self, real: str, path: str) -> FileContents | None:
        found = self._readings.get(real)
        if not (found and reading.is_current(found, real)):
            found = reading.read(real, f"{self.path}{os.sep}{path}")
        if found and found.exposed and not self._trust.allow_world_writable:
            raise permissions.refusal(real, "file")
        return found

    def _assemble(self, name: str, stored: dict[str, bytes]) -> Unit:
        item = self._items[name]
        shown, encrypted = self._shown(name, item), item.listing.encrypted
        return item.assembly.unit(name, shown, stored, encrypted, self._decryptors)

    def _accept(self, found: AcceptedRelease) -> None:
        last, units = self.accepted, {}
        if found.proof is None:
            return
        for name, unit in found.units.items():
            known = last.units.get(name)
            # An unchanged unit stays one object, which gathers the proofs of all who signed it.
            units[name] = known if known and same(known, unit) else unit._replace(proofs={})
            proofs = units[name].proofs
            assert proofs is not None
            proofs[found.signer] = found.proof
        gone = {unit.sha256: name for name, unit in last.units.items() if name not in units}
        for name in sorted(units.keys() - last.units.keys()) if gone else ():
            if old := gone.pop(units[name].sha256, None):
                self.renamed[name] = old
        if found.proof != last.proof or self.refusal:
            log.info(f"{log.short_path(self.path)}: release verified, signed by {found.signer}")
        self.accepted = found._replace(units=units)

    def _refuse(self, cause: Problem, context: ScanContext) -> set[str]:
        """Plugins are given the problem, so their generations serve on and no new one loads."""
        problem = cause._replace(message=f"the release is refused: {cause.message}")
        if self._doubt is None or self._doubt[0] != problem:
            self._doubt = (problem, context.now + _COPYING)
        if context.first and self.accepted.proof:
            self._is_deferred = True
            return self._show(self.accepted.units)
        if not context.asked and context.now < self._doubt[1] and problem != self.refusal:
            self.unsettled[MANIFEST] = self._doubt[1]
            return set()
        # Serving code may still import a helper of its release, unless that is in doubt as well.
        helpers_stand = self._signers == self.accepted.signers
        units = {
            name: unit if helpers_stand and not unit.is_plugin else unit._replace(problem=problem)
            for name, unit in self.accepted.units.items()
        }
        for name, item in self._items.items():
            has_source = item.entry.as_files or item.listing.holders
            if has_source and name not in units and name[0] != "_":
                units[name] = Unit(name, True, self._shown(name, item), "", problem=problem)
        if context.first or any(unit.is_plugin for unit in units.values()):
            self.problem = problem  # the start, or the plugins, will report it
        self._set_problem(problem, "")
        self.refusal = problem
        return self._show(units)

    def _show(self, units: dict[str, Unit]) -> set[str]:
        before, self.units = self.units, dict(units)
        return {name for name in {*before, *units} if not same(before.get(name), units.get(name))}

    def _map(self) -> None:
        """Files that are listed but are not source complete a release too."""
        super()._map()
        if self._real and self._identity:
            folders = {os.path.dirname(path) for path in self._listed} - {""}
            while folders:
                self._inside.update(os.path.join(self._real, folder) for folder in folders)
                folders = {os.path.dirname(folder) for folder in folders} - {""}
            self._directories.update(dict.fromkeys(self._inside, True))


def _in_manifest(name: str, key: str, listing: Listing) -> str:
    path = f"{name}/{key}" if key else f"{name}.py"
    return f"{path}.{listing.encrypted[key]}" if key in listing.encrypted else path
