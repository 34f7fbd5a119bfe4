"""Serves `import toolbox` where a plugin has put a folder of its own on `sys.path`.

Python would load such a module once, under its bare name, and give it to every later generation
and to every other plugin that has a `toolbox.py`. So the statement is read as an import of the
package's own module.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from importlib.machinery import PathFinder

from hotplug.loading.generation import Generation
from hotplug.sources.unit import Unit


def full_name(importer: Generation, name: str) -> str:
    """Return the name of the unit's module that an absolute import means, or else `name`."""
    top = name.partition(".")[0]
    found = importer.found_on_path.get(top)
    if found is None and top not in sys.modules and (found := _search(importer, top)):
        importer.found_on_path[top] = found
    if found is None:
        return name
    root, unit, suffix = found
    # A module may invent submodules, as `six.moves` is invented. Only Python can import those.
    return f"{root}{suffix}.{name}" if f"{suffix}.{name}" in unit.files else name


def _search(importer: Generation, top: str) -> tuple[str, Unit, str] | None:
    """Find `top` as Python would, except that the importer's own folders beat other plugins'."""
    if top in sys.builtin_module_names:
        return None
    entries = [entry for entry in dict.fromkeys(sys.path) if isinstance(entry, str)]
    holders = {
        entry: (root, unit, suffix)
        for entry in entries
        for root, unit, suffix in _packages_at(importer, entry)
        if f"{suffix}.{top}" in unit.files
    }
    if not holders:
        return None
    entry = min(holders, key=lambda each: holders[each][1].name != importer.name)
    _, unit, suffix = holders[entry]
    # A folder without an `__init__.py` gives way to a real module anywhere on the path.
    end = None if unit.files[f"{suffix}.{top}"].is_namespace else entries.index(entry)
    rival = PathFinder.find_spec(top, [each for each in entries[:end] if each not in holders])
    if (rival and rival.origin) or _is_library(entry, top):
        return None
    return holders[entry]


def _packages_at(importer: Generation, entry: str) -> Iterator[tuple[str, Unit, str]]:
    """Yield the root name, the unit and the subpackage of each package that has this folder."""
    scope = importer.scope
    units = {}
    for name in entry.split(os.sep):
        unit = importer.imports[name].unit if name in importer.imports else scope.units.get(name)
        if unit:
            units[f"{scope.prefix}.{name}"] = unit
    units[importer.root] = importer.unit
    for root, unit in units.items():
        top = unit.files.get("")
        if top and top.is_package and not unit.fixed:
            folder, inside = _real(os.path.dirname(top.path)), _real(entry)
            if folder and inside.startswith(folder):
                parts = inside.removeprefix(folder).split(os.sep)[:-1]
                yield root, unit, "".join(f".{part}" for part in parts)


def _real(folder: str) -> str:
    """Return a folder's real path with a slash at its end, or "" if it cannot be resolved."""
    try:
        return os.path.join(os.path.realpath(folder), "")
    except (OSError, ValueError):
        return ""


def _is_library(folder: str, top: str) -> bool:
    """Whether pip filled the folder, or `top` has compiled parts. Those need their real names."""
    from pathlib import Path

    return any(Path(folder).glob("*.dist-info")) or any(Path(folder, top).rglob("*.so"))
