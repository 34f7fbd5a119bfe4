"""The packages that a manager's `list_plugin_distinfo` shows for hot plugins."""

from __future__ import annotations

import contextlib
import importlib.metadata
import pathlib
from typing import Any


class _Remembered(importlib.metadata.PathDistribution):
    """A distribution that has read its metadata files already: an installer may remove them."""

    def __init__(self, found: importlib.metadata.Distribution) -> None:
        self._found = found
        names = ("METADATA", "PKG-INFO", "entry_points.txt")
        self._texts = {name: found.read_text(name) for name in names}
        vars(self).update(vars(found))

    def read_text(self, filename: Any) -> str | None:
        return self._texts.get(filename) or self._found.read_text(filename)


class _Copied(importlib.metadata.PathDistribution):
    """The distribution of a package in a plugins folder, which has a name and nothing else."""

    def __init__(self, folder: pathlib.Path) -> None:
        super().__init__(folder)
        name = folder.name.replace("_", "-")
        self._text = f"Metadata-Version: 2.1\nName: {name}\nVersion: 0\n"

    def read_text(self, filename: Any) -> str | None:
        return self._text if filename == "METADATA" else None


def of_entry_point(group: str, name: str) -> importlib.metadata.Distribution | None:
    for found in importlib.metadata.distributions():
        with contextlib.suppress(Exception):  # Another package's metadata may be malformed.
            if any(point.name == name for point in found.entry_points.select(group=group)):
                return _Remembered(found)
    return None


def of_folder(folder: str) -> importlib.metadata.Distribution:
    """Name a package as its published form would be. Datasette puts that name in its URLs."""
    return _Copied(pathlib.Path(folder))
