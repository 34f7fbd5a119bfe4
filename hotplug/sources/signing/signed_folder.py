"""A plugins folder that holds signed releases: all of one is taken, or none of it.

Each source file is read once, and those bytes are both compared with the manifest and handed to
the host. The manifest says when a release is whole, so nothing here waits for writers.
"""

from __future__ import annotations

import hashlib
import os
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from hotplug.base import log
from hotplug.base.errors import HotplugError, LoadError, Problem
from hotplug.sources.encryption.decrypt import UnitBuilder
from hotplug.sources.files import permissions, reading
from hotplug.sources.files.listing import ABSENT, NOTHING, Listing
from hotplug.sources.files.reading import FileContents
from hotplug.sources.index import FolderIndex
from hotplug.sources.signing import import_blocker, verification
from hotplug.sources.signing.manifest import MANIFEST, SIGNATURE
from hotplug.sources.trust import Trust
from hotplug.sources.unit import Findings, ScanContext, SignedManifest, Unit, same

_COPY_TIMEOUT = 0.5
"""Seconds for which a release must stay wrong in the same way before that is reported."""
_MAX_ROUNDS = 5
_DATA_FOLDERS = "/"
"""The name under which the folders of a release's data files are watched. No unit can have it."""


class AcceptedRelease(NamedTuple):
    """A release that passed its checks, with the signers file that it was checked against."""

    units: dict[str, Unit]
    proof: SignedManifest | None = None
    signers: bytes = b""
    signer: str = ""
    listed: Mapping[str, str] = {}
    """The checksum of each of its files, by path."""


class SignedFolder:
    """The source of the plugins and helpers in one folder, when the host has allowed signers."""

    def __init__(self, path: str, trust: Trust) -> None:
        self.index = FolderIndex(path, trust)
        self.path = self.index.path
        import_blocker.block_imports_from(self.path)
        self.units: dict[str, Unit] = {}
        self.unsettled: dict[str, float] = {}
        self.findings = Findings()
        self.refusal: Problem | None = None
        """Why the release on disk is not taken."""
        self.accepted = AcceptedRelease({})
        """The last release that passed, here or in the process that spawned this one."""
        self._trust = trust
        self._verifier = verification.Verifier(trust, self.path)
        self._builders: defaultdict[str, UnitBuilder] = defaultdict(UnitBuilder)
        self._signers = b""
        self._listed: dict[str, str] = {}
        self._contents: dict[str, FileContents] = {}
        self._had_event = False
        self._doubt: tuple[Problem, float] | None = None
        """A refusal that a copy in progress may yet mend, and when to report it."""
        self._is_deferred = False
        """Whether a refusal waits for the next scan, so that an inherited release loads first."""

    @property
    def problem(self) -> Problem | None:
        return self.index.problem

    @property
    def is_whole(self) -> bool:
        """Whether the release on disk is the accepted one."""
        return not (self.refusal or self._doubt) and os.path.isdir(self.index.real or self.path)

    def with_proof(self, unit: Unit) -> Unit:
        """Record in a resource's unit that the accepted release has it."""
        accepted = self.accepted
        if unit.proofs is None:
            unit = unit._replace(proofs={})
        if accepted.proof and unit.proofs is not None:
            unit.proofs[accepted.signer] = accepted.proof
        return unit

    def directories(self) -> dict[str, bool]:
        return self.index.watches.directories

    def note(self, path: str) -> bool:
        inside = path.removeprefix(f"{self.index.real}{os.sep}")
        matters = self.index.note(path) or inside in self._listed or inside in (MANIFEST, SIGNATURE)
        self._had_event |= matters
        return matters

    def scan(self, context: ScanContext) -> set[str]:
        self.findings = Findings()
        self.findings.is_release = True
        is_due = any(until <= context.now for until in self.unsettled.values())
        if not (context.everything or self._had_event or is_due):
            return set()
        self._had_event = False
        self.index.take_noted()  # Whatever changed, the whole release is checked.
        changed: set[str] = set()
        # A symlink may be swapped meanwhile, so go on until a round finds nothing new.
        for _ in range(_MAX_ROUNDS):
            found = self._scan_once(context)
            changed |= found
            if not found or not (self.index.watches.has_links or self.index.has_moved()):
                break
        return changed

    def check_start(self) -> None:
        """After the first scan: raise `HotplugError` if the host must not start."""
        shown = log.short_path(self.path)
        if self.refusal:
            raise HotplugError(f"{shown}: {self.refusal.message}")
        if (self._trust.allowed_signers or "").startswith(os.path.join(self.path, "")):
            log.warning(
                f"the allowed signers are inside {shown}, so whoever can add a plugin "
                "can also add a key; move the file out"
            )

    def _scan_once(self, context: ScanContext) -> set[str]:
        index = self.index
        self.unsettled.clear()
        if not index.list_all(has_units=bool(self.units)):
            return set()
        self.findings.needed_no_event |= index.was_replaced or self._is_deferred
        self._is_deferred = False
        for name in [name for name, forms in index.forms.items() if forms == ABSENT]:
            index.forget(name)
            self._builders.pop(name, None)
        changed = self._take_release(context._replace(asked=context.asked or index.was_swapped))
        self._watch_data_folders()
        return changed

    def _take_release(self, context: ScanContext) -> set[str]:
        try:
            self._accept(self._verify(context))
        except LoadError as refusal:
            return self._refuse(refusal.problem, context)
        except OSError as error:
            path = os.fsdecode(error.filename or self.path)
            message = (
                f"cannot read {log.short_path(path)} ({error.strerror}); check its permissions"
            )
            return self._refuse(Problem("untrusted", message, path), context)
        # Time alone can mend a release, because a key can come into force.
        self.findings.needed_no_event |= self.refusal is not None
        self.index.problem = self.refusal = self._doubt = None
        return self._set_units(self.accepted.units)

    def _verify(self, context: ScanContext) -> AcceptedRelease:
        index, last = self.index, self.accepted
        self._signers = b""  # It stays empty if the next line raises.
        self._signers = signers = verification.read_signers(self._trust)
        if problem := index.exposed or index.crowded:
            raise LoadError(problem)
        stored, checksums = self._read_sources()
        if not (checksums or last.proof or os.path.lexists(os.path.join(index.real, MANIFEST))):
            return last  # The first release has yet to arrive.
        proof = self._verifier.read_manifest(index.real)
        is_known = (proof, signers) == (last.proof, last.signers)
        signer = last.signer if is_known else self._verifier.signer(proof, signers, context)
        self._listed = self._verifier.listed(proof)
        self._verifier.compare(index.real, self._listed, checksums, index.decryptors)
        units = {name: self._build(name, files) for name, files in stored.items() if files}
        return AcceptedRelease(units, proof, signers, signer, self._listed)

    def _read_sources(self) -> tuple[dict[str, dict[str, bytes]], dict[str, str]]:
        """Each unit's files, and each file's SHA-256 by its path in the manifest."""
        stored: dict[str, dict[str, bytes]] = {}
        checksums: dict[str, str] = {}
        contents: dict[str, FileContents] = {}
        for name in self.index.forms:
            listing, files = self.index.list_unit(name), stored.setdefault(name, {})
            for key, real in listing.files.items():
                path = _in_manifest(name, key, listing)
                if found := self._read(real, path):
                    contents[real], checksums[path] = found, hashlib.sha256(found.data).hexdigest()
                    if key or found.data:  # An empty single file is no unit.
                        files[key] = found.data
            if files and not self._trust.allow_world_writable:
                permissions.check_listing(listing)
        self._contents = contents
        return stored, checksums

    def _read(self, real: str, path: str) -> FileContents | None:
        found = self._contents.get(real)
        if not (found and reading.is_current(found, real)):
            found = reading.read(real, f"{self.path}{os.sep}{path}")
        if found and found.exposed and not self._trust.allow_world_writable:
            raise permissions.refusal(real, "file")
        return found

    def _build(self, name: str, stored: dict[str, bytes]) -> Unit:
        shown, encrypted = self.index.shown_path(name), self.index.listing_of(name).encrypted
        return self._builders[name].unit(name, shown, stored, encrypted, self.index.decryptors)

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
        for name in sorted(units.keys() - last.units.keys()):
            if old := gone.pop(units[name].sha256, None):
                self.findings.renames[name] = old
        if found.proof != last.proof or self.refusal:
            log.info(f"{log.short_path(self.path)}: release verified, signed by {found.signer}")
        self.accepted = found._replace(units=units)

    def _refuse(self, cause: Problem, context: ScanContext) -> set[str]:
        problem = cause._replace(message=f"the release is refused: {cause.message}")
        if self._doubt is None or self._doubt[0] != problem:
            self._doubt = (problem, context.now + _COPY_TIMEOUT)
        if context.first and self.accepted.proof:
            self._is_deferred = True
            return self._set_units(self.accepted.units)
        if not context.asked and context.now < self._doubt[1] and problem != self.refusal:
            self.unsettled[MANIFEST] = self._doubt[1]
            return set()
        units = self._refused_units(problem)
        if context.first or any(unit.is_plugin for unit in units.values()):
            self.index.problem = problem  # The start or the plugins report it, so we need not.
        self.index.report(problem)
        self.refusal = problem
        return self._set_units(units)

    def _refused_units(self, problem: Problem) -> dict[str, Unit]:
        """Give each plugin the problem, so that its generation serves on and no new one loads.

        Live code may still import a helper of its release, unless the signers have changed too.
        """
        keep_helpers = self._signers == self.accepted.signers
        units = {
            name: unit if keep_helpers and not unit.is_plugin else unit._replace(problem=problem)
            for name, unit in self.accepted.units.items()
        }
        for name, forms in self.index.forms.items():
            has_source = forms.as_files or self.index.listing_of(name).holders
            if has_source and name not in units and name[0] != "_":
                units[name] = Unit(name, True, self.index.shown_path(name), "", problem=problem)
        return units

    def _set_units(self, units: dict[str, Unit]) -> set[str]:
        before, self.units = self.units, dict(units)
        return {name for name in {*before, *units} if not same(before.get(name), units.get(name))}

    def _watch_data_folders(self) -> None:
        """A file that is listed but is not source may be the one that completes a release."""
        directories: set[str] = set()
        folders = set(self._listed)
        while folders := {os.path.dirname(folder) for folder in folders} - {""}:
            directories.update(os.path.join(self.index.real, folder) for folder in folders)
        self.index.watches.set_unit(_DATA_FOLDERS, NOTHING._replace(directories=[*directories]))


def _in_manifest(name: str, key: str, listing: Listing) -> str:
    path = f"{name}/{key}" if key else f"{name}.py"
    return f"{path}.{listing.encrypted[key]}" if key in listing.encrypted else path
