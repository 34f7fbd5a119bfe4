"""Keeps the list of the covered files that the program has imported."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from types import ModuleType

from hotplug.base.errors import LoadError
from hotplug.base.origin import origin_of
from hotplug.extensions.inplace import baseline
from hotplug.extensions.inplace.live import Namespace
from hotplug.extensions.inplace.modules import ImportedFile
from hotplug.extensions.inplace.recording import ImportRecorder
from hotplug.extensions.inplace.source import FileVersion
from hotplug.patching.attributes import is_a, namespace_of
from hotplug.sources.files import reading


class ImportedFiles:
    """The covered files that are in `sys.modules`, by path."""

    def __init__(self, recorder: ImportRecorder) -> None:
        self._recorder = recorder
        self.by_path: dict[str, ImportedFile] = {}
        self._seen: dict[str, int] = {}
        """The id of each module that has been dealt with, by its name."""
        self._module_count = 0
        self._importing: dict[str, tuple[str, Namespace]] = {}
        """These modules were found while their import, which may yet fail, was under way."""

    def update(self, thoroughly: bool = False) -> list[ImportedFile]:
        """Take in the modules that are new or have been imported again, and return their files."""
        self._drop_failed_imports()
        recorded = self._recorder.sources
        if not (thoroughly or recorded or len(sys.modules) != self._module_count):
            return []
        self._module_count = len(sys.modules)
        fresh = {path: recorded.pop(path) for path in list(recorded)}
        if not fresh.keys().isdisjoint(self.by_path):
            self._seen = {}  # A module was run again, perhaps in the namespace that it had.
        found: dict[str, ImportedFile] = {}
        for path, namespace in self._new_modules(fresh):
            if path in found or (path in self.by_path and path not in fresh):
                self.by_path[path].add_namespace(namespace)
            elif file := self._file_for(path, fresh.get(path), namespace):
                self.by_path[path] = found[path] = file
                file.add_namespace(namespace)
        return list(found.values())

    def _new_modules(self, fresh: dict[str, FileVersion]) -> Iterator[tuple[str, Namespace]]:
        for name, module in list(sys.modules.items()):
            if self._seen.get(name) == id(module):
                continue
            namespace = namespace_of(module) if is_a(module, ModuleType) else {}
            path = self._covered_path(namespace)
            if path and _is_importing(namespace) and self._has_not_begun(path, namespace):
                self._module_count = 0
                if path in fresh:
                    self._recorder.sources.setdefault(path, fresh[path])
                continue
            self._seen[name] = id(module)
            if path:
                if _is_importing(namespace):
                    self._importing[name] = path, namespace
                yield path, namespace

    def _covered_path(self, namespace: Namespace) -> str | None:
        path = namespace.get("__file__")
        if not isinstance(path, str) or origin_of(namespace):
            return None
        path = os.path.abspath(path)
        return path if self._recorder.folders.covers(path) else None

    def _has_not_begun(self, path: str, namespace: Namespace) -> bool:
        """Whether a module's code had yet to run, and so to be recorded, when `update` began."""
        return "__builtins__" not in namespace or path in self._recorder.sources

    def _drop_failed_imports(self) -> None:
        for name, (path, namespace) in list(self._importing.items()):
            if not _is_importing(namespace):
                del self._importing[name]
                if name not in sys.modules and (file := self.by_path.get(path)):
                    file.namespaces = [each for each in file.namespaces if each is not namespace]
                    self._seen.pop(name, None)

    def _file_for(
        self, path: str, recorded: FileVersion | None, namespace: Namespace
    ) -> ImportedFile | None:
        known = self.by_path.get(path)
        if recorded and known and known.serving and known.serving.data == recorded.data:
            return known
        if recorded and known and len(_modules_of(path)) > 1:
            return ImportedFile(path, None)  # The program runs two versions of it.
        if recorded:
            return ImportedFile(path, recorded)
        try:
            contents = reading.read(path, path)
        except (OSError, LoadError):
            return ImportedFile(path, None)
        if contents is None:
            return None
        changed_at = contents.signature[-1] / 1e9
        disk = FileVersion(namespace["__file__"], contents.data)
        return ImportedFile(path, baseline.reconstruct(disk, changed_at, namespace))


def _is_importing(namespace: Namespace) -> bool:
    return bool(getattr(namespace.get("__spec__"), "_initializing", False))


def _modules_of(path: str) -> set[int]:
    modules = (module for module in list(sys.modules.values()) if is_a(module, ModuleType))
    return {id(module) for module in modules if namespace_of(module).get("__file__") == path}
