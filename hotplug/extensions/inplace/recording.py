"""Records the very bytes from which each covered module is imported.

A patch is the difference from those bytes, and the file may have changed by the time the host
watches it. So `hotplug serve` and a spawned worker begin to record before they import the program.
"""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import os
import runpy
import sys
from collections.abc import Iterator, Mapping, Sequence
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import CodeType, ModuleType
from typing import Any

from hotplug.extensions.inplace.folders import PatchFolders
from hotplug.extensions.inplace.source import FileVersion
from hotplug.host.state.settings import Settings
from hotplug.sources.files import reading

_recorders: dict[tuple[str, ...], ImportRecorder] = {}


class ImportRecorder:
    """A finder that finds nothing itself, and notes what the other finders' loaders read."""

    def __init__(self, folders: PatchFolders) -> None:
        self.folders = folders
        self.sources: dict[str, FileVersion] = {}
        """By path, what was imported last. The patcher takes each one out."""
        self.inherited: dict[str, bytes] = {}
        """By path, what a spawned worker imports in place of a save that its parent refused."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        finders: list[Any] = list(sys.meta_path)
        if self not in finders:
            return None
        for finder in finders[finders.index(self) + 1 :]:
            if not hasattr(finder, "find_spec"):
                return None
            if spec := finder.find_spec(name, path, target):
                loader = spec.loader
                if type(loader) is SourceFileLoader and self.folders.covers(loader.path):
                    vars(loader)["get_code"] = functools.partial(self._get_code, loader)
                return spec  # type: ignore[no-any-return]
        return None

    def compile_script(self, path: str, data: bytes) -> CodeType:
        source = FileVersion(path, self.inherited.pop(path, data))
        code = source.code
        if self.folders.covers(path):
            self.sources[path] = source
        return code

    def _get_code(self, loader: SourceFileLoader, name: str) -> CodeType | None:
        """Stand in for a loader's method, once."""
        vars(loader).pop("get_code", None)
        if (data := self.inherited.pop(loader.path, None)) is not None:
            source = FileVersion(loader.path, data)
        else:
            source = _load(loader, name)
        code = source.code
        self.sources[os.path.abspath(loader.path)] = source
        return code


def recorder_for(settings: Settings) -> ImportRecorder:
    """Return the recorder for these settings, which is recording from now on."""
    if settings.patch not in _recorders:
        _recorders[settings.patch] = recorder = ImportRecorder(PatchFolders(settings))
        sys.meta_path.insert(0, recorder)
    return _recorders[settings.patch]


def stop(settings: Settings) -> None:
    recorder = _recorders.pop(settings.patch, None)
    # This makes a new list, or an import that is going through the old one would skip a finder.
    sys.meta_path = [finder for finder in sys.meta_path if finder is not recorder]


@contextlib.contextmanager
def inheriting(settings: Settings, sources: Mapping[str, bytes]) -> Iterator[None]:
    """In a spawned worker, import what the parent runs, from now on.

    Within the block this covers the parent's script too. multiprocessing runs that with
    `runpy.run_path`, which asks no finder.
    """
    recorder = recorder_for(settings)
    recorder.inherited.update(sources)
    usual = vars(runpy)["_get_code_from_file"]

    def get_code(*arguments: str) -> Any:
        named = dict(zip(usual.__code__.co_varnames, arguments, strict=False))
        path = os.path.abspath(named["fname"])
        if not recorder.folders.covers(path):
            return usual(*arguments)
        with open(path, "rb") as file:
            code = recorder.compile_script(path, file.read())
        return (code, path) if "run_name" in named else code  # The first is Python 3.11's form.

    vars(runpy)["_get_code_from_file"] = get_code
    try:
        yield
    finally:
        vars(runpy)["_get_code_from_file"] = usual


def _load(loader: SourceFileLoader, name: str) -> FileVersion:
    """Load a module's code as usual, together with the bytes that it was compiled from."""
    with open(loader.path, "rb") as file:
        status, data = os.fstat(file.fileno()), file.read()
    code = None
    if _discard_doubtful_bytecode(loader.path, status):
        code = loader.get_code(name)
    is_same = reading.signature(os.stat(loader.path)) == reading.signature(status)
    return FileVersion(loader.path, data, code if is_same else None)


def _discard_doubtful_bytecode(path: str, status: os.stat_result) -> bool:
    """Remove a `.pyc` that is no younger than its source, and say whether none such is left.

    Python compares only sizes and whole seconds, so it would miss a quick edit of one digit.
    """
    try:
        cached = importlib.util.cache_from_source(path)
        with contextlib.suppress(FileNotFoundError):
            if os.stat(cached).st_mtime_ns <= status.st_ctime_ns:
                os.unlink(cached)
    except OSError:
        return False
    return True
