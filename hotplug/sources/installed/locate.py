"""Finds the package that holds an entry point's module, without importing anything."""

from __future__ import annotations

import contextlib
import os
import re
import sys
from importlib.machinery import EXTENSION_SUFFIXES
from typing import NamedTuple

from hotplug.sources.files.listing import entries
from hotplug.sources.installed.distributions import NOT_RUN, Distribution, read_file, site_folders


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


def siblings(location: Location, distribution: Distribution) -> list[Location]:
    """The distribution's other packages in the same namespace package, if it is in one."""
    top, dot, _ = location.module.partition(".")
    if not dot:
        return []
    parent, folder = location.module.rpartition(".")[0], os.path.dirname(location.path)
    names = {name for name in distribution.modules() if name.startswith(f"{top}.")}
    if not names:  # An editable install lists no files, and has the source folder to itself.
        names = {f"{parent}.{entry.name.partition('.')[0]}" for entry in entries(folder)}
    found = {location.module: location}
    for name in sorted(names):
        parts = name.split(".")
        is_known = any(name.startswith(f"{known}.") for known in found)
        if is_known or not parts[-1] or parts[-1].startswith("__") or NOT_RUN.intersection(parts):
            continue
        in_parent = name.startswith(f"{parent}.")
        sibling = _search(folder, parts, parent.count(".") + 1) if in_parent else None
        sibling = sibling or _search(distribution.site, parts)
        if sibling and not is_legacy_namespace(sibling.path):
            found.setdefault(sibling.module, sibling)
    return list(found.values())[1:]


def is_legacy_namespace(folder: str) -> bool:
    """Whether a package's `__init__.py` is there to join its folders, as before PEP 420.

    Some ordinary packages extend their path too. Such a one has code of its own, and counts only
    if it does have another folder.
    """
    source = read_file(os.path.join(folder, "__init__.py"))
    if b"extend_path" not in source and b"declare_namespace" not in source:
        return False
    name = os.path.basename(folder)
    own_code = rb"^(def |class |from \.|(from|import) %s\b)" % re.escape(os.fsencode(name))
    if not re.search(own_code, source, re.MULTILINE):
        return True
    others = (os.path.join(entry, name) for entry in site_folders())
    return any(os.path.isdir(other) and not os.path.samefile(other, folder) for other in others)


def _path_entries(distribution: Distribution) -> list[str]:
    """The source folders that an editable install adds to `sys.path`."""
    folders = []
    for name in distribution.recorded():
        if name.endswith(".pth"):
            text = os.fsdecode(read_file(os.path.join(distribution.site, name)))
            lines = (line.strip() for line in text.splitlines())
            folders += [line for line in lines if line and not line.startswith(("#", "import "))]
    return [os.path.join(distribution.site, folder) for folder in folders]


def _search(folder: str, parts: list[str], skip: int = 0) -> Location | None:
    for depth in range(skip + 1, len(parts) + 1):
        path, module = os.path.join(folder, *parts[skip:depth]), ".".join(parts[:depth])
        if depth < len(parts) and is_legacy_namespace(path):
            continue
        for suffix in (".py", *EXTENSION_SUFFIXES, ".pyc"):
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
                    if depth == len(parts) or not is_legacy_namespace(path):
                        return Location(spec.name, path, is_package)
                for folder in (spec and spec.submodule_search_locations) or ():
                    if found := _search(folder, parts, depth):
                        return found
    return None
