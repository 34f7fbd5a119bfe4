"""All of a host's sources as one set of units."""

from __future__ import annotations

import os
from collections.abc import Iterable

from hotplug.base import log
from hotplug.base.errors import HotplugError, Problem
from hotplug.sources.folder import Folder
from hotplug.sources.installed.entry_points import EntryPoints
from hotplug.sources.installed.environment import Environment
from hotplug.sources.trust import Trust
from hotplug.sources.unit import ScanContext, Source, Unit


class Catalog:
    def __init__(self, group: str | None, trust: Trust) -> None:
        self.trust = trust
        self.environment = Environment()
        self.folders: list[Folder] = []
        self.entry_points = EntryPoints(group, self.environment)
        self._changed: set[str] = set()
        self._found_release = False

    @property
    def sources(self) -> list[Source]:
        return [*self.folders, self.entry_points]

    @property
    def unsettled(self) -> dict[str, float]:
        return {name: due for source in self.sources for name, due in source.unsettled.items()}

    def add_folder(self, path: str) -> None:
        folder = Folder(path, self.trust)
        if self.trust.allowed_signers:
            from hotplug.sources.signing.signed_folder import SignedFolder

            folder = SignedFolder(path, self.trust)
        if all(folder.path != known.path for known in self.folders):
            self.folders = [*self.folders, folder]

    def directories(self) -> dict[str, bool]:
        watched: dict[str, bool] = {}
        for source in self.sources:
            for path, writes in source.directories().items():
                watched[path] = writes or watched.get(path, False)
        return watched

    def note(self, path: str) -> bool:
        return any([source.note(path) for source in self.sources])  # noqa: C419 - tell them all

    def scan(self, context: ScanContext) -> None:
        if context.first:
            self.trust.check_identity()
        for source in self.sources:
            changed = source.scan(context)
            self._changed |= changed
            if changed and not context.first and isinstance(source, Folder):
                self._found_release |= source.moved or bool(self.trust.allowed_signers)

    def take_release_flag(self) -> bool:
        """Whether the changes found since the last call must go live in one commit."""
        found, self._found_release = self._found_release, False
        return found

    def take_changes(self) -> dict[str, Unit | None]:
        """What is now on disk under each name that has changed, even in a scan that then failed."""
        changed, self._changed = self._changed, set()
        return {name: self._unit(name) for name in changed}

    def check_start(self) -> None:
        """After the first scan: raise `HotplugError` if the host must not start."""
        if not (signers := self.trust.allowed_signers):
            return
        from hotplug.sources.signing import signed_folder, ssh_keygen, verification

        ssh_keygen.program()
        verification.read_signers(self.trust)
        for folder in self.folders:
            shown = log.short_path(folder.path)
            if isinstance(folder, signed_folder.SignedFolder) and folder.refusal:
                raise HotplugError(f"{shown}: {folder.refusal.message}")
            if signers.startswith(os.path.join(folder.path, "")):
                log.warning(
                    f"the allowed signers are inside {shown}, so whoever can add a plugin "
                    "can also add a key; move the file out"
                )

    def check_again(self, units: Iterable[Unit]) -> None:
        """Before a rollback: raise `HotplugError` if earlier source may no longer be loaded."""
        if self.trust.allowed_signers:
            from hotplug.sources.signing import verification

            verification.check_signers(self.trust, units)

    def take_renames(self) -> dict[str, str]:
        renames: dict[str, str] = {}
        for folder in self.folders:
            renames |= folder.renamed
            folder.renamed.clear()
        return renames

    def _unit(self, name: str) -> Unit | None:
        homes = [folder for folder in self.folders if name in folder.units]
        if len(homes) > 1:  # a file that is moved is still in its first folder's grace
            homes = [folder for folder in homes if not folder.is_gone(name)] or homes[:1]
        found = [folder.units[name] for folder in homes]
        if len(found) < 2:
            return found[0] if found else self.entry_points.units.get(name)
        # Neither wins: picking one would let a dropped file silently replace another plugin.
        paths = " and ".join(log.short_path(unit.path) for unit in found)
        message = f"{paths} have the same name; remove or rename all but one"
        return found[0]._replace(problem=Problem("conflict", message, found[-1].path))
