"""Which files the `patch` setting covers, and who may write to them."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator

from hotplug.base import log, paths
from hotplug.base.errors import UsageError
from hotplug.host.state.settings import Settings
from hotplug.sources.files import permissions

_INSTALLED = ("site-packages", "dist-packages", "node_modules", "__pycache__")
_ENVIRONMENT_MARKS = ("pyvenv.cfg", "conda-meta")


class PatchFolders:
    """The folders to patch, without the environments and plugins folders inside them."""

    def __init__(self, settings: Settings) -> None:
        self.roots = [os.path.realpath(folder) for folder in settings.patch]
        self._plugins = {os.path.realpath(folder) for folder in settings.plugins}
        self._covered: dict[str, bool] = {}
        for folder in settings.patch:
            if not os.path.isdir(folder):
                raise UsageError(
                    f"cannot patch {log.short_path(folder)}, which is not a folder; "
                    "give --patch the folder that holds the program's source"
                )

    def covers(self, path: str) -> bool:
        if not path.endswith(".py") and not self._is_script(path):
            return False
        directory = os.path.dirname(path)
        if directory not in self._covered:
            self._covered[directory] = self._covers_directory(directory)
        return self._covered[directory]

    def leave_out(self, plugins: Iterable[str]) -> None:
        """Leave out further plugins folders."""
        if new := set(map(os.path.realpath, plugins)) - self._plugins:
            self._plugins, self._covered = self._plugins | new, {}

    def check_permissions(self, path: str) -> None:
        """Raise `LoadError` if any user could replace a file or a folder above it."""
        for directory in {os.path.dirname(path), os.path.dirname(os.path.realpath(path))}:
            permissions.check_folders(self._up_to_root(os.path.realpath(directory)) or [directory])

    def files(self) -> Iterator[str]:
        """Yield the covered files on disk, imported or not, except those in hidden folders."""
        for root in self.roots:
            for directory, folders, names in os.walk(root):
                inside = (name for name in folders if not name.startswith("."))
                folders[:] = [n for n in inside if not self._is_left_out(f"{directory}/{n}")]
                yield from (os.path.join(directory, name) for name in names if name.endswith(".py"))

    def _covers_directory(self, directory: str) -> bool:
        real = os.path.realpath(directory)
        if paths.is_machinery(os.path.join(real, "")) or real in self._plugins - set(self.roots):
            return False
        chain = self._up_to_root(real)
        return bool(chain) and not any(map(self._is_left_out, chain[:-1]))

    def _up_to_root(self, directory: str) -> list[str]:
        """Return a directory and those above it as far as the nearest root, if there is one."""
        chain = [directory]
        while chain[-1] not in self.roots:
            if (parent := os.path.dirname(chain[-1])) == chain[-1]:
                return []
            chain.append(parent)
        return chain

    def _is_left_out(self, directory: str) -> bool:
        if directory in self._plugins or os.path.basename(directory) in _INSTALLED:
            return True
        marks = (os.path.join(directory, name) for name in _ENVIRONMENT_MARKS)
        return any(map(os.path.exists, marks)) or bool(paths.in_stdlib(f"{directory}/x.py"))

    @staticmethod
    def _is_script(path: str) -> bool:
        return "." not in os.path.basename(path)
