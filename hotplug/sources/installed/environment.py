"""Follows the distributions on `sys.path` as they are installed and removed."""

from __future__ import annotations

import importlib
import os
import site as site_module
import sys
import time

from hotplug.base.exhaustion import is_shortage
from hotplug.sources.files import reading
from hotplug.sources.files.reading import Signature
from hotplug.sources.installed import distributions
from hotplug.sources.installed.distributions import PATIENCE, Distribution, Site


class Environment:
    def __init__(self) -> None:
        self.installed: dict[Distribution, Signature] = {}
        """Whole distributions, the first of each project on `sys.path`. Replaced, never edited."""
        self.busy = False
        """An installer is at work, or there is no telling. `installed` stays as it was."""
        self.arriving = False
        """Metadata has appeared that no installer has signed off. `installed` waits for it too."""
        self.directories: dict[str, bool] = {}
        self._sites: dict[str, tuple[Signature | None, Site]] = {}
        self._seen: dict[Distribution, Signature] | None = None
        self._broken: dict[Distribution, Signature] = {}

    def refresh(self) -> None:
        try:
            self._refresh()
        except OSError as error:
            if not is_shortage(error):
                raise
            self.busy = True

    def _refresh(self) -> None:
        sites = {path: self._site(path) for path in distributions.site_folders()}
        listed = sites != self._sites or self._seen is None or self._broken
        self._sites = sites
        self.directories = {
            path: False for path, (_, s) in sites.items() if distributions.is_site_folder(path, s)
        }
        waited = self.busy or self.arriving
        self.busy = any(distributions.installer_at_work(p, s) for p, (_, s) in sites.items())
        if not self.busy and (listed or waited):
            self._take([d for _, site in sites.values() for d in site.distributions])

    def _site(self, path: str) -> tuple[Signature | None, Site]:
        try:
            status = os.stat(path)
        except OSError:
            return (), Site([], [])
        known = self._sites.get(path)
        if known and known[0] == reading.signature(status):
            return known
        # A listing made within a clock tick of a change cannot vouch for the signature.
        reliable = time.time() - status.st_ctime > 0.02
        signature = reading.signature(status) if reliable else (time.monotonic_ns(),)
        return signature, distributions.list_site(path)

    def _take(self, found: list[Distribution]) -> None:
        seen = {d: signature for d in found if (signature := _signature(d))}
        new = [] if self._seen is None else [d for d in seen if self._seen.get(d) != seen[d]]
        new += [d for d in self._broken if d in seen and d not in new]
        unfinished = [d for d in new if not d.is_finished()]
        self.arriving = any(d.age() < PATIENCE for d in unfinished)
        if self.arriving:
            return
        self._broken = {d: seen[d] for d in unfinished if not d.is_complete()}
        for distribution in new:
            if distribution not in self._broken:
                _run_path_files(distribution)
        if seen != self._seen:
            importlib.invalidate_caches()
        self._seen = seen
        first: dict[str, Distribution] = {}
        for distribution in seen:
            first.setdefault(distribution.project, distribution)
        self.installed = {d: seen[d] for d in first.values()}


def _signature(distribution: Distribution) -> Signature | None:
    try:
        return reading.signature(os.stat(distribution.path))
    except OSError:
        return None


def _run_path_files(distribution: Distribution) -> None:
    """Do for a new editable install what Python does for it at start."""
    recorded = [name for name in distribution.recorded() if "/" not in name]
    for name in recorded:
        if name.startswith("__editable__") and name.endswith(".py"):
            sys.modules.pop(name[:-3], None)  # setuptools' finder, from an earlier install
    for name in recorded:
        if name.endswith(".pth"):
            site_module.addpackage(distribution.site, name, None)
