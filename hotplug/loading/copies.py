"""Notices when Python's own importer has loaded a file that is in a plugins folder.

That happens when the folder holds the program's own modules, as with `-p .`, or when a plugin
reaches its files by a route that hotplug does not serve. No reload changes such a copy.
"""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable, Iterator
from types import ModuleType

from hotplug.base import log
from hotplug.base.errors import Problem
from hotplug.base.origin import MARK
from hotplug.base.paths import is_library
from hotplug.loading.generation import Generation, ImportedCopy

_PATH_EDITS = ("sys.path", "addsitedir")
_ADVICE = (
    "keep the program's own modules out of the plugins folder, "
    "and let plugins import their files with `from . import NAME`"
)


def note(generation: Generation, previous: Generation | None = None) -> None:
    """Record the copies of a generation's files. Call it before its code runs, and again after.

    Pass `previous` the first time: a copy that exists by then was made from that one's source.
    """
    if generation.unit.module:
        return  # An installed package that the program imports is loaded only once anyway.
    older, is_news = previous or generation, False
    for path in generation.sources:
        for name, module in _copies_of(path):
            spec = vars(module).get("__spec__")
            copy = older.copies.get(path)
            if copy is None or copy.spec is not spec:
                data = older.sources.get(path, generation.sources[path])
                is_news |= copy is None and not generation.copies
                copy = ImportedCopy(name, spec, data)
            generation.copies[path] = copy
    if is_news and not _outdated(generation):
        path, copy = next(iter(generation.copies.items()))
        log.warning(
            f"{generation.label}: {log.short_path(path)} is also imported as the ordinary module "
            f"{copy.module!r}, which a save will not change; {_ADVICE}"
        )


def note_strays(generation: Generation) -> None:
    """Warn of the modules that it has reached through `sys.path`, and that no unit holds.

    Such a module is in the plugins folder, so its author expects a save to reload it.
    """
    top = generation.unit.files.get("")
    if generation.unit.module or top is None or not any(map(generation.mentions, _PATH_EDITS)):
        return
    home = os.path.dirname(top.path)
    folder = os.path.join(os.path.realpath(os.path.dirname(home) if top.is_package else home), "")
    real = functools.cache(os.path.realpath)
    for name, module in sys.modules.copy().items():
        path = _ordinary_source(module, folder, real)
        if path and _is_stray(generation, name, folder, path):
            warning = (
                f"{log.short_path(path)} is imported as the ordinary module {name!r}, which a save "
                "will not change; keep it in a helper folder such as `_lib` or in the plugin's "
                "package, under folder names that Python could import, and restart the program"
            )
            generation.warnings = (warning,)
            log.warning(f"{generation.label}: {warning}", in_status=True)
            return


def _ordinary_source(module: object, folder: str, real: Callable[[str], str]) -> str | None:
    """Return the real path of a module's source, if Python has loaded it from below `folder`."""
    if type(module) is not ModuleType or MARK in vars(module):
        return None
    file = vars(module).get("__file__")
    if type(file) is not str or not file.endswith(".py") or is_library(file):
        return None
    path = os.path.join(real(os.path.dirname(file)), os.path.basename(file))
    return path if path.startswith(folder) else None


def _is_stray(generation: Generation, name: str, folder: str, path: str) -> bool:
    unit = generation.scope.units.get(
        path.removeprefix(folder).split(os.sep)[0].removesuffix(".py")
    )
    real = os.path.realpath(path)
    if unit and any(os.path.realpath(file.path) == real for file in unit.files.values()):
        return False  # `note` reports a copy of a unit's file.
    return name != "__main__" and generation.mentions(name.partition(".")[0])


def outdated_among_imports(plugin: Generation) -> Problem | None:
    """Return a problem if a copy of the plugin, or of what it imports, runs different source."""
    return next(filter(None, map(_outdated, plugin.import_closure())), None)


def _outdated(generation: Generation) -> Problem | None:
    for path, copy in list(generation.copies.items()):
        if copy.data != generation.sources[path]:
            message = (
                f"{log.short_path(path)} is also imported as the ordinary module {copy.module!r}, "
                f"which still runs the old code; restart the program, {_ADVICE}"
            )
            return Problem("restart-needed", message, path)
    return None


def _copies_of(path: str) -> Iterator[tuple[str, ModuleType]]:
    """Yield the first ordinary module that was loaded from `path`, if any was.

    A module's name is the end of its path, so this need not search all of `sys.modules`.
    """
    parts = path.removesuffix(".py").removesuffix(f"{os.sep}__init__").split(os.sep)
    for name in (*(".".join(parts[start:]) for start in range(1, len(parts))), "__main__"):
        module = sys.modules.get(name)
        if type(module) is ModuleType and MARK not in vars(module) and _is_from(module, path):
            yield name, module
            return


def _is_from(module: ModuleType, path: str) -> bool:
    file = vars(module).get("__file__")
    if not isinstance(file, str) or os.path.basename(file) != os.path.basename(path):
        return False
    try:
        return os.path.samefile(file, path)
    except OSError:
        return False
