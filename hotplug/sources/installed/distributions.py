"""What is installed, and whether an installer is at work.

pip and uv both write `INSTALLER` and the final `RECORD` last. pip keeps what it replaces in a
`~name` folder until it is done, and uv holds a lock on the environment.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import re
import sys
import time
from types import ModuleType
from typing import NamedTuple

from hotplug.base.exhaustion import is_shortage
from hotplug.sources.files import reading
from hotplug.sources.files.listing import entries

STALL_TIMEOUT = 10.0
"""Seconds after which an install that shows no progress is no longer waited for."""
_SITE_NAMES = ("site-packages", "dist-packages")
_CODE_SUFFIXES = (".py", ".pyc", ".so")
NOT_RUN = frozenset({"test", "tests", "testing", "doc", "docs", "example", "examples"})
"""Folders that container images often delete from their packages, to save space."""
_MAX_BACKUP_AGE = 120.0
"""Seconds after which a `~name` folder is taken for the remains of a pip that was killed."""


def metadata() -> ModuleType:
    """Import importlib-metadata without letting it replace the standard library's finder."""
    if "importlib_metadata" not in sys.modules:
        from importlib.machinery import PathFinder

        standard = vars(PathFinder).get("find_distributions")
        import importlib_metadata

        if standard is not None:
            PathFinder.find_distributions = standard  # type: ignore[method-assign]
            backport = importlib_metadata.MetadataPathFinder
            sys.meta_path[:] = [f for f in sys.meta_path if not isinstance(f, backport)]
    import importlib_metadata

    return importlib_metadata


def read_file(path: str) -> bytes:
    """A file's contents, or nothing if there is no such file to read."""
    try:
        with open(path, "rb") as file:
            return file.read(reading.MAX_BYTES)
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError, PermissionError):
        return b""


def _normalise(project: str) -> str:
    """As `packaging.utils.canonicalize_name`, whose import would slow every program's start."""
    return re.sub(r"[-_.]+", "-", project).lower()


class Distribution(NamedTuple):
    """One `.dist-info` or `.egg-info` folder, or the `EGG-INFO` of an unpacked egg."""

    path: str

    @property
    def site(self) -> str:
        return os.path.dirname(self.path)

    @property
    def project(self) -> str:
        return _normalise(self._name_parts()[0])

    @property
    def version(self) -> str:
        if len(parts := self._name_parts()) > 1:
            return parts[1]
        found = re.search(rb"^Version: *(\S+)", self.read("PKG-INFO"), re.MULTILINE)
        return os.fsdecode(found[1]) if found else ""

    def _name_parts(self) -> list[str]:
        folder = self.site if self.path.endswith("EGG-INFO") else self.path
        return os.path.basename(folder).rpartition(".")[0].split("-")

    @property
    def is_in_source_folder(self) -> bool:
        """Whether `setup.py develop` installed it, which leaves the metadata beside the source."""
        return self.path.endswith(".egg-info") and os.path.basename(self.site) not in _SITE_NAMES

    def has(self, filename: str) -> bool:
        return os.path.exists(os.path.join(self.path, filename))

    def read(self, filename: str) -> bytes:
        return read_file(os.path.join(self.path, filename))

    def recorded(self) -> list[str]:
        """The files that were installed, relative to `site`."""
        import csv

        lines = self.read("RECORD").decode("utf-8", "replace").splitlines()
        try:
            return [row[0] for row in csv.reader(lines) if row]
        except csv.Error:
            return []

    def modules(self) -> set[str]:
        """The names of its modules. Of an editable install, only the top ones are known."""
        names = set()
        for path in self.recorded():
            folder, filename = os.path.split(path)
            if filename.endswith(_CODE_SUFFIXES) and not filename.startswith("__editable__"):
                name = os.path.join(folder, filename.partition(".")[0]).replace("/", ".")
                names.add(name.removesuffix(".__init__"))
        names = {name for name in names if name[:1] != "." and "__pycache__" not in name}
        tops = set(os.fsdecode(self.read("top_level.txt")).split())
        return names or tops or {self.project.replace("-", "_")}

    def is_complete(self) -> bool:
        """Whether all the code that it needs to run is there, as far as its metadata tells."""
        if self.has("RECORD"):
            code = (name for name in self.recorded() if name.endswith((".py", ".so", ".pth")))
            needed = (name for name in code if NOT_RUN.isdisjoint(name.split("/")[:-1]))
            inside = (name for name in needed if not name.startswith(".."))
            return all(os.path.exists(os.path.join(self.site, name)) for name in inside)
        # Operating systems' packages often have no RECORD.
        return self.has("INSTALLER") or not self.has("WHEEL") or self.site.startswith("/usr/lib")

    def is_finished(self) -> bool:
        """Whether its installer has written the files that it writes last."""
        if self.is_in_source_folder:
            return True  # It is found through its `.egg-link`, which comes after the metadata.
        return self.has("INSTALLER") and self.has("RECORD") and self.is_complete()

    def age(self) -> float:
        try:
            return time.time() - os.stat(self.path).st_ctime
        except OSError:
            return 0.0


class SiteListing(NamedTuple):
    """One listing of a folder on `sys.path`."""

    distributions: list[Distribution]
    backups: list[str]
    """The `~name` folders in which pip keeps what it is replacing."""


def list_site(directory: str) -> SiteListing:
    # A removed editable install leaves an .egg-info in its source folder, which means nothing.
    is_site = os.path.basename(directory) in _SITE_NAMES
    endings = (".dist-info", ".egg-info") if is_site else (".dist-info",)
    site = SiteListing([], [])
    with contextlib.suppress(PermissionError):
        for entry in sorted(entries(directory), key=lambda entry: entry.name):
            if entry.name.startswith("~") and (is_site or entry.name.endswith(endings)):
                site.backups.append(entry.path)
            elif entry.name.endswith(endings):
                site.distributions.append(Distribution(entry.path))
            elif entry.name.endswith(".egg-link"):
                site.distributions.extend(_follow_egg_link(entry.path))
            elif entry.name == "EGG-INFO" and directory.endswith(".egg"):
                site.distributions.append(Distribution(entry.path))
    return site


def _follow_egg_link(path: str) -> list[Distribution]:
    """The first line of `NAME.egg-link` is the source folder that holds `NAME.egg-info`."""
    line = os.fsdecode(read_file(path)).partition("\n")[0].strip()
    if not line or "\0" in line:
        return []
    folder = os.path.normpath(os.path.join(os.path.dirname(path), line))
    name = _normalise(os.path.basename(path).removesuffix(".egg-link"))
    found = [Distribution(e.path) for e in entries(folder) if e.name.endswith(".egg-info")]
    return [distribution for distribution in found if distribution.project == name]


def find(project: str) -> Distribution | None:
    """The first distribution of a project on `sys.path`."""
    listed = (each for folder in site_folders() for each in list_site(folder).distributions)
    return next((distribution for distribution in listed if distribution.project == project), None)


def site_folders() -> list[str]:
    folders = []
    for entry in list(sys.path):
        with contextlib.suppress(
            OSError, TypeError
        ):  # The current folder is gone, or it is no path.
            folders.append(os.path.abspath(entry))
    return list(dict.fromkeys(folders))


def is_site_folder(directory: str, site: SiteListing) -> bool:
    return bool(site.distributions) or os.path.basename(directory) in _SITE_NAMES


def installer_at_work(directory: str, site: SiteListing) -> bool:
    if any(Distribution(backup).age() < _MAX_BACKUP_AGE for backup in site.backups):
        return True
    above = os.path.normpath(os.path.join(directory, "..", "..", ".."))
    roots = [above] if os.path.basename(directory) in _SITE_NAMES else [directory]
    return is_site_folder(directory, site) and any(_is_locked(root) for root in roots)


def _is_locked(root: str) -> bool:
    try:
        descriptor = os.open(os.path.join(root, ".lock"), os.O_RDONLY | os.O_NONBLOCK)
    except OSError as error:
        return is_shortage(error)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
        fcntl.flock(descriptor, fcntl.LOCK_UN)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    finally:
        os.close(descriptor)
    return False
