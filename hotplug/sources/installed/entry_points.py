"""Installed entry points as a source of units.

Each entry point is a plugin with no code of its own. The package that it names is one more unit,
which the plugin imports as a folder plugin imports a helper. So entry points that share a package
share one copy of it, and an upgrade replaces all its modules in one commit.
"""

from __future__ import annotations

import hashlib
import os
import re
from typing import NamedTuple

from hotplug.base import log
from hotplug.base.errors import LoadError, Problem
from hotplug.base.exhaustion import is_shortage
from hotplug.sources.files import listing as listings
from hotplug.sources.files.debounce import GRACE, Debouncer, as_modules
from hotplug.sources.files.listing import NOTHING
from hotplug.sources.files.reading import Signature
from hotplug.sources.installed import imported
from hotplug.sources.installed.distributions import Distribution, metadata, site_folders
from hotplug.sources.installed.environment import Environment
from hotplug.sources.installed.locate import Location, locate, siblings
from hotplug.sources.unit import ScanContext, Unit, digest, package_unit, same

INSTALLING = "/"
"""The name under which an installer at work is listed as unsettled."""
_METADATA = ("-info", ".egg-link")
_STEP = 0.05
_REMOVAL_GRACE = 0.5
"""Seconds before a removal counts. uv upgrades a package by deleting and then installing it."""


class _EntryPoint(NamedTuple):
    """One line of a distribution's `entry_points.txt`, and where its module was found."""

    name: str
    value: str
    distribution: Distribution
    location: Location | None
    siblings: list[Location]
    """Other packages that are upgraded with it, because they share its namespace package."""


class _InstalledPackage:
    """A package that an entry point names, and what was last read of it."""

    def __init__(self, location: Location, distribution: Distribution) -> None:
        self.location, self.distribution = location, distribution
        self.tree = Debouncer()
        self.listing = NOTHING
        self.unit: Unit | None = None


class EntryPoints:
    """The source of the plugins that installed packages list in one entry-point group."""

    def __init__(self, group: str | None, environment: Environment) -> None:
        self.group = group
        self.units: dict[str, Unit] = {}
        self.unsettled: dict[str, float] = {}
        self.problem: Problem | None = None
        self._environment = environment
        self._points: dict[Distribution, tuple[Signature, list[_EntryPoint]]] = {}
        self._packages: dict[str, _InstalledPackage] = {}
        self._directories: dict[str, bool] = {}
        self._paths: set[str] = set()
        self._warned: set[Distribution] = set()
        self._hinted = False
        self._removal_at: float | None = None

    def directories(self) -> dict[str, bool]:
        return self._directories

    def note(self, path: str) -> bool:
        directory, filename = os.path.split(path)
        relevant = (
            path in self._paths
            or (directory in self._paths and listings.may_be_module(path))
            or (directory in self._environment.directories and filename.endswith(_METADATA))
        )
        self._hinted |= relevant
        return relevant

    def scan(self, context: ScanContext) -> set[str]:
        due = any(time <= context.now for time in self.unsettled.values())
        if not (context.everything or self._hinted or due):
            return set()
        self._hinted = False
        self.unsettled = {}
        try:
            units = self._read(context)
        except OSError as error:
            if not is_shortage(error):
                raise
            units, self.unsettled[INSTALLING] = None, context.now + GRACE
        self._update_watched_paths()
        if units is None:
            return set()
        names = units.keys() | self.units.keys()
        changed = {name for name in names if not same(units.get(name), self.units.get(name))}
        self.units = units
        if changed and imported.any_outdated():
            self._warn_of_old_modules()
        return changed

    def _warn_of_old_modules(self) -> None:
        """A distribution may have more packages than those that its entry points name."""
        reloaded = {package.location.module for package in self._packages.values()}
        for distribution, (_, points) in self._points.items():
            old = imported.outdated(distribution.project) if points else None
            if old and old.name not in reloaded and distribution not in self._warned:
                self._warned.add(distribution)
                log.warning(
                    f"{distribution.project} {distribution.version} is installed, but its module "
                    f"{old.name} is still that of {old.release.version}: only the package that an "
                    "entry point names is reloaded; restart the program"
                )

    def _read(self, context: ScanContext) -> dict[str, Unit] | None:
        """All the units, or `None` while anything is in the middle of a change."""
        if not self._is_quiet(context):
            return None
        if context.first:
            self._warn_of_zip_files()
        installed = self._environment.installed
        self._points = {d: self._points_of(d, signature) for d, signature in installed.items()}
        points = [point for _, found in self._points.values() for point in found]
        packages = self._read_packages(points, context)
        if self.unsettled:
            return None
        units = packages | _plugins(points, packages)
        if self.units.keys() - units.keys():
            self._removal_at = self._removal_at or context.now + _REMOVAL_GRACE
            if context.now < self._removal_at:
                self.unsettled[INSTALLING] = context.now + _STEP
                return None
        self._removal_at = None
        # The units may mix two versions if an installer began while they were being read.
        if units == self.units or (
            self._is_quiet(context) and self._environment.installed == installed
        ):
            return units
        self.unsettled.setdefault(INSTALLING, context.now)
        return None

    def _is_quiet(self, context: ScanContext) -> bool:
        """Whether no installer is at work. If one is, this plans the next scan."""
        environment = self._environment
        environment.refresh()
        if environment.busy or environment.arriving:
            self.unsettled[INSTALLING] = context.now + _STEP
            self._removal_at = None
        return not self.unsettled

    def _points_of(
        self, distribution: Distribution, signature: Signature
    ) -> tuple[Signature, list[_EntryPoint]]:
        known = self._points.get(distribution)
        if known and known[0] == signature and all(point.location for point in known[1]):
            return known
        if not self.group or not self._mentions_group(distribution.read("entry_points.txt")):
            return signature, []
        # A finished install from which files were deleted later, as in a slimmed image, is tried.
        is_whole = distribution.has("INSTALLER") or distribution.is_complete()
        if not is_whole or distribution in self._environment.broken:
            log.warning(f"{distribution.path}: the install is incomplete; install it again")
            return signature, known[1] if known else []
        try:
            return signature, _read_points(distribution, self.group)
        except Exception as error:
            if is_shortage(error):
                raise
            if not known or known[0] != signature:
                log.warning(
                    f"{distribution.path}: cannot read entry_points.txt "
                    f"({type(error).__name__}: {error}); mend the package and install it again"
                )
            return signature, known[1] if known else []

    def _mentions_group(self, listed: bytes) -> bool:
        """A quick test that spares most programs the import of importlib-metadata."""
        heading = rb"\[\s*" + re.escape((self.group or "").encode()) + rb"\s*\]"
        return re.search(heading, listed) is not None

    def _warn_of_zip_files(self) -> None:
        for path in site_folders():
            if self.group and os.path.isfile(path) and self._mentions_group(_zipped_points(path)):
                log.warning(
                    f"{path}: plugins in a zip file are not loaded; install the package unzipped"
                )

    def _read_packages(self, points: list[_EntryPoint], context: ScanContext) -> dict[str, Unit]:
        packages = {}
        located = [(point.location, point.distribution) for point in points]
        located += [(other, point.distribution) for point in points for other in point.siblings]
        for location, distribution in located:
            if location and (name := package_unit(location.module)) not in packages:
                known = self._packages.get(name)
                stays = known is not None and known.location == location
                packages[name] = (
                    known if known and stays else _InstalledPackage(location, distribution)
                )
                packages[name].distribution = distribution
        self._packages = packages
        read = {
            name: self._read_package(name, package, context) for name, package in packages.items()
        }
        return {name: unit for name, unit in read.items() if unit}

    def _read_package(
        self, name: str, package: _InstalledPackage, context: ScanContext
    ) -> Unit | None:
        module, path, is_package = package.location
        try:
            if is_package:
                package.listing = listings.list_package(os.path.realpath(path), path)
            elif path.endswith(".py"):
                package.listing = listings.list_file(os.path.realpath(path))
            top = os.path.join(path, "__init__.py") if is_package else path
            is_bytecode = os.path.exists(f"{top}c") and not os.path.exists(top)
            if package.listing.compiled or is_bytecode or not top.endswith(".py"):
                return _fixed(name, package)
            before = package.tree.settled
            due = package.tree.refresh(package.listing, path, context, GRACE)
        except LoadError:  # The package is too large to keep in memory, so Python imports it.
            return _fixed(name, package)
        except OSError as error:
            if is_shortage(error):
                raise
            message = f"cannot read the package ({error.strerror}); check its permissions"
            problem = Problem("exception", message, path)
            return Unit(name, False, path, "", problem=problem, module=module)
        if due is not None:
            self.unsettled[name] = due.until
            return None
        if package.unit is None or package.tree.settled != before:
            files = as_modules(package.tree.settled or {"": b""}, path)
            package.unit = Unit(name, False, files[""].path, digest(files), files, module=module)
        return package.unit

    def _update_watched_paths(self) -> None:
        self._directories = dict(self._environment.directories)
        self._paths = set()
        for package in self._packages.values():
            listing = package.listing
            files = [*listing.links, *([listing.files[""]] if "" in listing.files else [])]
            self._paths.update(listing.directories, files)
            self._directories.update(dict.fromkeys(listing.directories, True))
            self._directories.update((os.path.dirname(path), True) for path in files)


def _read_points(distribution: Distribution, group: str) -> list[_EntryPoint]:
    import pathlib

    listed = metadata().PathDistribution(pathlib.Path(distribution.path)).entry_points
    points = []
    for point in listed.select(group=group):
        location = locate(point.module, distribution)
        others = siblings(location, distribution) if location else []
        target = _target(point.module, point.attr)
        points.append(_EntryPoint(point.name, target, distribution, location, others))
    return points


def _zipped_points(path: str) -> bytes:
    """The contents of every `entry_points.txt` in a zip file."""
    import zipfile

    try:
        with zipfile.ZipFile(path) as archive:
            names = (name for name in archive.namelist() if name.endswith("/entry_points.txt"))
            return b"\n".join(map(archive.read, names))
    except Exception:
        return b""  # Python cannot import from it either.


def _fixed(name: str, package: _InstalledPackage) -> Unit:
    """A package that Python's own importer must load. Its RECORD stands for its contents."""
    module, path, _ = package.location
    stamp = package.distribution.read("RECORD") or os.fsencode(package.distribution.path)
    return Unit(name, False, path, hashlib.sha256(stamp).hexdigest(), module=module, fixed=True)


def _plugins(points: list[_EntryPoint], packages: dict[str, Unit]) -> dict[str, Unit]:
    units: dict[str, Unit] = {}
    owners: dict[str, Distribution] = {}
    for name, value, distribution, location, _ in points:
        listed_in = os.path.join(distribution.path, "entry_points.txt")
        problem = None
        if (other := owners.setdefault(name, distribution)) != distribution:
            message = (
                f"the packages {other.project} and {distribution.project} both have an "
                f"entry point named {name!r}; uninstall one of them"
            )
            problem = Problem("conflict", message, listed_in)
        elif location is None:
            message = f"the entry point names {value!r}, but no such module is installed"
            problem = Problem("exception", f"{message}; mend {distribution.project}", listed_in)
        if problem or location is None:
            units[name] = Unit(name, True, listed_in, "", problem=problem, entry=value)
        else:
            package = packages[package_unit(location.module)]
            file = package.files.get(value.partition(":")[0].removeprefix(location.module))
            path = file.path if file else package.path
            units[name] = Unit(name, True, path, package.sha256, entry=value)
    return units


def _target(module: str, attribute: str | None) -> str:
    return f"{module}:{attribute}" if attribute else module
