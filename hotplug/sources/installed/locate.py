"""Finds the package that holds an entry point's module, without importing anything."""

from __future__ import annotations

import contextlib
import os
import sys
from importlib.machinery import EXTENSION_SUFFIXES
from typing import NamedTuple

from hotplug.sources.installed.distributions import Distribution


class Location(NamedTuple):
    """Where the code of an entry point is."""

    module: str
    """The outermost regular package or module. Namespace packages above it are shared."""
    path: str
    is_package: bool


def locate(module: str, distribution: Distribution) -> Location | None:
    parts = module.split(".")
    for folder in (distribution.site, *_path_entries(distribution)):
        if found := _search(folder, parts):
            return found
    return _ask_finders(parts)


def _path_entries(distribution: Distribution) -> list[str]:
    """The source folders that an editable install adds to `sys.path`."""
    folders = []
    for name in distribution.recorded():
        if name.endswith(".pth"):
            text = os.fsdecode(distribution.read(os.path.join(distribution.site, name)))
            lines = (line.strip() for line in text.splitlines())
            folders += [line for line in lines if line and not line.startswith(("#", "import "))]
    return [os.path.join(distribution.site, folder) for folder in folders]


def _search(folder: str, parts: list[str], skip: int = 0) -> Location | None:
    for depth in range(skip + 1, len(parts) + 1):
        path, module = os.path.join(folder, *parts[skip:depth]), ".".join(parts[:depth])
        for suffix in (".py", *EXTENSION_SUFFIXES):
            if os.path.isfile(os.path.join(path, f"__init__{suffix}")):
                return Location(module, path, True)
            if os.path.isfile(path + suffix):
                return Location(module, path + suffix, False)
    return None


def _ask_finders(parts: list[str]) -> Location | None:
    """Some editable installs add an import hook instead of a folder. The newest hook is last."""
    for depth in range(1, len(parts) + 1):
        for finder in reversed(sys.meta_path):
            if type(finder).__module__.startswith("hotplug."):
                continue
            with contextlib.suppress(Exception):
                spec = finder.find_spec(".".join(parts[:depth]), None)
                if spec and spec.origin and os.path.isfile(spec.origin):
                    is_package = os.path.basename(spec.origin).startswith("__init__.")
                    path = os.path.dirname(spec.origin) if is_package else spec.origin
                    return Location(spec.name, path, is_package)
                for folder in (spec and spec.submodule_search_locations) or ():
                    if found := _search(folder, parts, depth):
                        return found
    return None
