"""All of a host's sources as one set of units."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import TYPE_CHECKING

from hotplug.base import log
from hotplug.base.errors import Problem
from hotplug.sources.folder import Folder, is_gone
from hotplug.sources.installed.entry_points import EntryPoints
from hotplug.sources.installed.environment import Environment
from hotplug.sources.resources.source import Resources
from hotplug.sources.trust import Trust
from hotplug.sources.unit import Findings, ScanContext, Source, Unit

if TYPE_CHECKING:
    from hotplug.sources.signing.signed_folder import SignedFolder


class Catalog:
    """A host's folders and entry points. It collects their changes until those are taken."""

    def __init__(self, group: str | None, trust: Trust) -> None:
        self.trust = trust
        self.environment = Environment()
        self.folders: list[Folder | SignedFolder] = []
        self.signed_folders: list[SignedFolder] = []
        """All the folders if the host has allowed signers, and otherwise none."""
        self.entry_points = EntryPoints(group, self.environment)
        self.resources = Resources(trust, lambda: self.folders, self.entry_points)
        self.changed: set[str] = set()
        """The names that `take_changes` will return."""
        self.is_release = False
        """Whether the changes that `take_changes` will return must go live in one commit."""
        self._renames: dict[str, str] = {}
        self._installed_directories: dict[str, bool] = {}

    @property
    def sources(self) -> list[Source]:
        return [*self.folders, self.entry_points, self.resources]

    @property
    def unsettled(self) -> dict[str, float]:
        return {name: due for source in self.sources for name, due in source.unsettled.items()}

    def add_folder(self, path: str) -> None:
        if any(known.path == os.path.abspath(path) for known in self.folders):
            return
        if self.trust.allowed_signers:
            from hotplug.sources.signing.signed_folder import SignedFolder

            self.signed_folders = [*self.signed_folders, SignedFolder(path, self.trust)]
            self.folders = list(self.signed_folders)
        else:
            self.folders = [*self.folders, Folder(path, self.trust)]

    def directories(self) -> dict[str, bool]:
        """Where to watch, and whether writes matter there or only names that come and go."""
        watched: dict[str, bool] = {}
        for source in self.sources:
            for path, writes in source.directories().items():
                watched[path] = writes or watched.get(path, False)
        return watched

    def take_watch_changes(self, renew_installed: bool) -> dict[str, bool | None]:
        """The part of `directories` that needs attention, with `None` for a watch to remove."""
        touched = self.resources.watches.take_touched()
        for folder in self.folders:
            touched |= folder.index.watches.take_touched()
        installed = self.entry_points.directories()
        if renew_installed or installed != self._installed_directories:
            touched.update(installed, self._installed_directories)
            self._installed_directories = dict(installed)
        wanted = [source.directories() for source in self.sources]
        return {
            path: max((each[path] for each in wanted if path in each), default=None)
            for path in touched
        }

    def note(self, path: str) -> bool:
        """Tell every source of an event. Return false if it is of interest to none."""
        answers = [source.note(path) for source in self.sources]
        return any(answers)

    def scan(self, context: ScanContext) -> bool:
        """Bring the sources up to date, and return whether any unit has changed."""
        if context.first:
            self.trust.check_identity()
        found = False
        for folder in self.folders:
            if changed := folder.scan(context):
                self.changed |= changed
                self._add_findings(folder.findings, context)
                found = True
        changed = self.entry_points.scan(context)
        if files := self.resources.scan(context):
            changed = changed | files
            self._add_findings(self.resources.findings, context)
        self.changed |= changed
        return found or bool(changed)

    def _add_findings(self, findings: Findings, context: ScanContext) -> None:
        self.is_release |= findings.is_release and not context.first
        for new, old in findings.renames.items():
            self._renames[new] = self._renames.pop(old, old)  # It may have been renamed before.

    def take_changes(self) -> dict[str, Unit | None]:
        """What is now on disk under each name that has changed, even in a scan that then failed."""
        changed, self.changed, self.is_release = self.changed, set(), False
        return {name: self._unit(name) for name in changed}

    def take_renames(self) -> dict[str, str]:
        """The old name of each unit that was renamed, by its new name."""
        renames, self._renames = self._renames, {}
        return {new: old for new, old in renames.items() if self._unit(new) and not self._unit(old)}

    def check_start(self) -> None:
        """After the first scan: raise `HotplugError` if the host must not start."""
        if self.trust.allowed_signers:
            from hotplug.sources.signing import ssh_keygen, verification

            ssh_keygen.program()
            verification.read_signers(self.trust)
        for folder in self.signed_folders:
            folder.check_start()

    def check_again(self, units: Iterable[Unit]) -> None:
        """Before a rollback: raise `HotplugError` if earlier source may no longer be loaded."""
        if self.trust.allowed_signers:
            from hotplug.sources.signing import verification

            verification.check_signers(self.trust, units)

    def check_stored(self, units: list[Unit]) -> None:
        """As `check_again`, for units that have been on a disk since they were verified."""
        if self.trust.allowed_signers:
            from hotplug.sources.signing import stored

            stored.check(self.trust, [folder.path for folder in self.folders], units)

    def _unit(self, name: str) -> Unit | None:
        if name in self.resources.units:
            return self.resources.units[name]
        found = [folder.units[name] for folder in self.folders if name in folder.units]
        if len(found) > 1:  # A file that was moved stays in its first folder for the grace period.
            found = [unit for unit in found if not is_gone(unit)] or found[:1]
        if len(found) < 2:
            return found[0] if found else self.entry_points.units.get(name)
        # Neither wins: picking one would let a dropped file silently replace another plugin.
        paths = " and ".join(log.short_path(unit.path) for unit in found)
        message = f"{paths} have the same name; remove or rename all but one"
        return found[0]._replace(problem=Problem("conflict", message, found[-1].path))
