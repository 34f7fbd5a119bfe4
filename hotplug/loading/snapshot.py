"""Makes importlib and pkgutil answer from a generation's source, and not from the disk.

The two differ after a rollback, after a bad save, and while a reload is under way.
"""

from __future__ import annotations

import functools
import importlib
import sys
from collections.abc import Iterator
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import CodeType, ModuleType
from typing import Any

from hotplug.base.origin import MARK, DecryptedSource
from hotplug.sources.unit import SourceFile


class SnapshotLoader(SourceFileLoader):
    """A module's `__loader__`. It gives the source as it was loaded, and resources from disk."""

    def __init__(self, name: str, file: SourceFile) -> None:
        super().__init__(name, file.path)
        self._data = file.data

    def get_data(self, path: str) -> bytes:
        is_ours = path == self.path and not isinstance(self._data, DecryptedSource)
        return self._data if is_ours else super().get_data(path)

    def get_source(self, fullname: str) -> str | None:
        return None if isinstance(self._data, DecryptedSource) else super().get_source(fullname)

    def get_code(self, fullname: str) -> CodeType:
        return compile(self._data, self.path, "exec", dont_inherit=True)


class SnapshotFinder:
    """The finder of a package's folder, by which `find_spec` and pkgutil learn what is in it.

    It finds the generation anew for each question, and so keeps none alive.
    """

    def __init__(self, folder: str, package: str) -> None:
        self.path, self._package = folder, package

    @classmethod
    def install(cls, folder: str, package: str) -> None:
        finders: dict[str, Any] = sys.path_importer_cache
        finders[folder] = cls(folder, package)

    def find_spec(self, name: str, target: ModuleType | None = None) -> ModuleSpec | None:
        """Find nothing in a generation's package: hotplug's own finder has served all it has."""
        if _generation_of(sys.modules.get(name.rpartition(".")[0])):
            return None
        finder = self._ordinary_finder()
        return finder.find_spec(name, target) if finder else None

    def iter_modules(self, prefix: str = "") -> Iterator[tuple[str, bool]]:
        """Yield the name of each module in the folder, and whether it is a package."""
        import pkgutil

        generation = _generation_of(sys.modules.get(self._package))
        if generation is None:
            yield from vars(pkgutil)["iter_importer_modules"](self._ordinary_finder(), prefix)
            return
        for suffix, file in sorted(generation.unit.files.items()):
            parent, _, child = (generation.root + suffix).rpartition(".")
            if parent == self._package and not file.is_namespace:
                yield prefix + child, file.is_package

    def _ordinary_finder(self) -> Any:
        for hook in sys.path_hooks:
            try:
                return hook(self.path)
            except ImportError:
                continue
        return None


@functools.cache
def wrap_reload() -> None:
    """Make `importlib.reload` return a generation's module as it is, since it is already fresh.

    Python's own function would refuse it whenever `sys.modules` has another generation.
    """
    ordinary = importlib.reload

    @functools.wraps(ordinary)
    def reload(module: ModuleType) -> ModuleType:
        return module if _generation_of(module) else ordinary(module)

    importlib.reload = reload


def _generation_of(module: object) -> Any:
    return getattr(module, "__dict__", {}).get(MARK)
