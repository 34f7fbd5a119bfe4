"""Remembers which release of a distribution is in memory after an installer has replaced it.

Metadata describes only the files on disk, and Python does not record where a module's code came
from. So each release is noted as it is first seen. If another takes its place while one of its
modules is imported, the earlier one is the one that runs. This state belongs to the process, as
`sys.modules` does. The loader and the threads that load plugins all update it, by single steps.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from types import ModuleType
from typing import NamedTuple

from hotplug.base.origin import origin_of
from hotplug.base.processes import process_age
from hotplug.sources.installed import distributions
from hotplug.sources.installed.distributions import Distribution
from hotplug.sources.installed.locate import is_legacy_namespace


class Release(NamedTuple):
    """What tells one install of a project from another."""

    version: str
    direct_url: bytes = b""
    """Its `direct_url.json`, if it was not installed from an index."""


class Outdated(NamedTuple):
    """A release that is no longer on disk, and one of its modules that is still imported."""

    release: Release
    name: str
    module: ModuleType


_on_disk: dict[str, tuple[Distribution, Release]] = {}
_outdated: dict[str, Outdated] = {}


def note(distribution: Distribution) -> None:
    """Take a distribution as the one of its project that is now installed."""
    project = distribution.project
    release = Release(distribution.version, distribution.read("direct_url.json"))
    before = _on_disk.get(project)
    if before and before[1] != release and not _still_imported(project):
        for name, module in _imported_modules(distribution):
            was_imported_since = _own_version(module) == release.version != before[1].version
            if not was_imported_since:
                _outdated[project] = Outdated(before[1], name, module)
            break
    _on_disk[project] = distribution, release


def note_at_start(installed: list[Distribution]) -> None:
    """As `note`, for a host's first scan.

    What an install replaced before that scan was never seen, so only `__version__` can tell.
    """
    running_for = process_age()
    for distribution in installed:
        is_new = distribution.project not in _on_disk
        note(distribution)
        if is_new and distribution.age() < running_for:
            for name, module in _imported_modules(distribution):
                if (version := _own_version(module)) and version != distribution.version:
                    _outdated[distribution.project] = Outdated(Release(version), name, module)
                break


def outdated(project: str) -> Outdated | None:
    """The release that is in memory, if another is on disk. `project` is a normalised name."""
    known = _on_disk.get(project)
    is_there = known is not None and os.path.exists(known[0].path)
    distribution = known[0] if known and is_there else distributions.find(project)
    if distribution is None:
        return None
    note(distribution)  # A plugin may be saved before a scan has seen the install.
    found = _still_imported(project)
    return found if found and found.release != _on_disk[project][1] else None


def any_outdated() -> bool:
    return bool(_outdated)


def _still_imported(project: str) -> Outdated | None:
    found = _outdated.get(project)
    return found if found and sys.modules.get(found.name) is found.module else None


def _imported_modules(distribution: Distribution) -> Iterator[tuple[str, ModuleType]]:
    """Its modules that Python has imported, outermost first. A host reloads its own."""
    for name in sorted(distribution.modules()):
        module = sys.modules.get(name)
        if module is None or origin_of(namespace := _namespace(module)):
            continue
        path = namespace.get("__file__")
        is_shared = isinstance(path, str) and is_legacy_namespace(os.path.dirname(path))
        if path and not (is_shared and "__path__" in namespace):
            yield name, module


def _namespace(module: object) -> dict[str, object]:
    """A module's variables, read without waking a module that is imported lazily."""
    try:
        namespace: dict[str, object] = object.__getattribute__(module, "__dict__")
    except AttributeError:  # A package may put any object into `sys.modules`.
        return {}
    return namespace


def _own_version(module: ModuleType) -> str | None:
    version = _namespace(module).get("__version__")
    return version if isinstance(version, str) else None
