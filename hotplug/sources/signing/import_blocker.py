"""Keeps Python's own importer out of signed folders, for the life of the process.

A host serves its modules from verified bytes. Any other way in (`import plugins.hello`, the folder
on `sys.path`, a file that appears in the middle of an import) would run whatever is on the disk.
All of those ask `sys.path_hooks` for the finder of a folder, and get one that finds nothing.
"""

from __future__ import annotations

import os
import sys
from importlib import machinery
from types import ModuleType

from hotplug.base import log

_folders: set[str] = set()
_warned: set[str] = set()
_MAX_WARNINGS = 100


def block_imports_from(folder: str) -> None:
    _folders.add(folder)
    sys.path_hooks[:] = [_finder_for, *(hook for hook in sys.path_hooks if hook is not _finder_for)]
    for entry in list(sys.path_importer_cache):
        if isinstance(entry, str) and _is_inside(entry, {folder}):
            sys.path_importer_cache.pop(entry, None)


def _finder_for(entry: str) -> ImportBlocker:
    if not _is_inside(entry, _folders.copy()):
        raise ImportError("not in a signed folder", path=entry)
    return ImportBlocker(
        entry,
        (machinery.ExtensionFileLoader, machinery.EXTENSION_SUFFIXES),
        (machinery.SourceFileLoader, machinery.SOURCE_SUFFIXES),
        (machinery.SourcelessFileLoader, machinery.BYTECODE_SUFFIXES),
    )


def _is_inside(entry: str, folders: set[str]) -> bool:
    """Paths count both as written and as resolved, as a symlink may lead in or out."""
    if "\0" in entry:
        return False
    roots = tuple(os.path.join(form, "") for folder in folders for form in _forms(folder))
    return any(os.path.join(form, "").startswith(roots) for form in _forms(entry))


def _forms(path: str) -> tuple[str, ...]:
    try:
        return os.path.abspath(path), os.path.realpath(path)
    except OSError:  # The current folder is gone, so a relative path leads nowhere.
        return ()


class ImportBlocker(machinery.FileFinder):
    """The finder of a signed folder, which finds nothing.

    It is a `FileFinder` so that `pkgutil` can still list a package's modules.
    """

    def find_spec(self, fullname: str, target: ModuleType | None = None) -> None:
        spec = super().find_spec(fullname, target)
        path = spec and spec.origin
        if path and path not in _warned and len(_warned) < _MAX_WARNINGS:
            _warned.add(path)
            log.warning(
                f"{log.short_path(path)} is not imported from the disk, as its folder is signed; "
                "only the release's source runs, and plugins get it with `from . import NAME`"
            )
