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
from hotplug.sources.installed import distributions, imported
from hotplug.sources.installed.distributions import STALL_TIMEOUT, Distribution, SiteListing


class Environment:
    """The installed distributions, as of the last moment when no installer was at work."""

    def __init__(self) -> None:
        self.installed: dict[Distribution, Signature] = {}
        """The first distribution of each project on `sys.path`. It is replaced, never edited."""
        self.busy = False
        """Whether an installer is at work, or may be. Meanwhile `installed` stays as it was."""
        self.arriving = False
        """Whether there is new metadata of an unfinished install, which `installed` awaits too."""
        self.directories: dict[str, bool] = {}
        self._sites: dict[str, tuple[Signature | None, SiteListing]] = {}
        self._seen: dict[Distribution, Signature] | None = None
        self.broken: dict[Distribution, Signature] = {}
        """Those that arrived while the host ran, and stalled with some of their code missing."""

    def refresh(self) -> None:
        try:
            self._refresh()
        except OSError as error:
            if not is_shortage(error):
                raise
            self.busy = True

    def _refresh(self) -> None:
        _add_user_site(run_path_files=self._seen is None)
        sites = {path: self._site(path) for path in distributions.site_folders()}
        listed = sites != self._sites or self._seen is None or self.broken
        self._sites = sites
        self.directories = {
            path: False for path, (_, s) in sites.items() if distributions.is_site_folder(path, s)
        }
        waited = self.busy or self.arriving
        self.busy = any(distributions.installer_at_work(p, s) for p, (_, s) in sites.items())
        if not self.busy and (listed or waited):
            self._take([d for _, site in sites.values() for d in site.distributions])

    def _site(self, path: str) -> tuple[Signature | None, SiteListing]:
        try:
            status = os.stat(path)
        except OSError:
            return (), SiteListing([], [])
        known = self._sites.get(path)
        if known and known[0] == reading.signature(status):
            return known
        # A second change within one clock tick leaves the signature the same. So a folder that
        # has only just changed gets a signature that never matches, and is listed again.
        reliable = time.time() - status.st_ctime > 0.02
        signature = reading.signature(status) if reliable else (time.monotonic_ns(),)
        return signature, distributions.list_site(path)

    def _take(self, found: list[Distribution]) -> None:
        seen = {d: signature for d in found if (signature := _signature(d))}
        new = [] if self._seen is None else [d for d in seen if self._seen.get(d) != seen[d]]
        new += [d for d in self.broken if d in seen and d not in new]
        unfinished = [d for d in new if not d.is_finished()]
        self.arriving = any(d.age() < STALL_TIMEOUT for d in unfinished)
        if self.arriving:
            return
        self.broken = {d: seen[d] for d in unfinished if not d.is_complete()}
        for distribution in new:
            if distribution not in self.broken:
                _run_path_files(distribution)
        if seen != self._seen:
            importlib.invalidate_caches()
        first: dict[str, Distribution] = {}
        for distribution in seen:
            first.setdefault(distribution.project, distribution)
        installed = {d: seen[d] for d in first.values()}
        if self._seen is None:
            imported.note_at_start(list(installed))
        else:
            for distribution, _ in installed.items() - self.installed.items():
                imported.note(distribution)
        self._seen, self.installed = seen, installed


def _add_user_site(*, run_path_files: bool) -> None:
    """Put the folder of `pip install --user` where Python would have, had it existed at start.

    A folder that Python has searched before, and that is not on `sys.path`, stays off it: the
    program has removed it.
    """
    folder = site_module.USER_SITE
    if not site_module.ENABLE_USER_SITE or not folder:
        return
    if folder in sys.path or folder in sys.path_importer_cache or not os.path.isdir(folder):
        return
    system = site_module.getsitepackages()
    after = (index for index, entry in enumerate(sys.path) if entry in system)
    sys.path.insert(next(after, len(sys.path)), folder)
    if run_path_files:
        site_module.addsitedir(folder)


def _signature(distribution: Distribution) -> Signature | None:
    try:
        return reading.signature(os.stat(distribution.path))
    except OSError:
        return None


def _run_path_files(distribution: Distribution) -> None:
    """Do for a new editable install what Python does for it at start."""
    if distribution.is_in_source_folder and distribution.site not in sys.path:
        sys.path.append(distribution.site)  # The installer adds this line to `easy-install.pth`.
    recorded = [name for name in distribution.recorded() if "/" not in name]
    for name in recorded:
        if name.startswith("__editable__") and name.endswith(".py"):
            sys.modules.pop(name[:-3], None)  # It may be setuptools' finder of an earlier install.
    for name in recorded:
        if name.endswith(".pth"):
            site_module.addpackage(distribution.site, name, None)
