"""What this process runs of each covered file."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Iterator
from types import CodeType, FunctionType
from typing import NamedTuple

from hotplug.base import log
from hotplug.base.errors import Problem
from hotplug.base.origin import source_lines
from hotplug.extensions.inplace import codes, live
from hotplug.extensions.inplace.live import Namespace
from hotplug.extensions.inplace.source import FileVersion
from hotplug.patching import running


class EarlierCode(NamedTuple):
    """A code object that is not the serving version's own, and that something still holds."""

    code: weakref.ref[CodeType]
    successor: int | None
    """The place in `codes.walk(serving.code)` of the code that stands for it now."""
    data: bytes
    """The source that it was compiled from."""


class ImportedFile:
    """One source file, with the modules that were made from it. There is usually one."""

    def __init__(self, path: str, source: FileVersion | None) -> None:
        self.path = path
        self.imported = self.serving = source
        """These are `None` if the file changed before hotplug saw it, in ways unknown."""
        self.namespaces: list[Namespace] = []
        self.problem: Problem | None = None
        self.saved_with: frozenset[str] = frozenset()
        """While it is stale, these are the paths of all the files that were refused together."""
        self.patches = 0
        """This counts the saves that have been applied."""
        self.earlier: dict[int, EarlierCode] = {}
        """These are listed by their ids."""
        self.functions: weakref.WeakSet[FunctionType] = weakref.WeakSet()
        """These have been found before, so the heap need not be searched for them again."""

    @property
    def name(self) -> str:
        return log.short_path(self.path)

    def add_namespace(self, namespace: Namespace) -> None:
        """Add a module's namespace, and the original if it is only a copy.

        A spawned worker's `__main__` is such a copy, and its functions use the original.
        """
        found = [namespace]
        if namespace.get("__name__") == "__mp_main__":
            owners = (function.__globals__ for function in live.functions_by_name(namespace))
            found += [each for each in owners if each.get("__name__") == "__mp_main__"]
        for each in found:
            if not self.has(each):
                self.namespaces.append(each)

    def has(self, namespace: Namespace) -> bool:
        return any(namespace is each for each in self.namespaces)

    def own(self, functions: Iterable[FunctionType]) -> set[FunctionType]:
        return {function for function in functions if self.has(function.__globals__)}

    def earlier_code(self, code: CodeType) -> EarlierCode | None:
        found = self.earlier.get(id(code))
        return found if found and found.code() is code else None

    def lines_of(self, code: CodeType) -> list[str] | None:
        """Return the text that a code object of this file was compiled from."""
        origin = self.earlier_code(code) or self.serving
        return source_lines(origin.data) if origin else None

    def running_line(self) -> int | None:
        """Return how far top-level code has got in the serving version, if it is still running."""
        tops = (frame for frame in running.frames() if frame.f_code.co_name == "<module>")
        # The code of an `eval` has the same name, and may have the same globals.
        in_files = (frame for frame in tops if not frame.f_code.co_filename.startswith("<"))
        frame = next((frame for frame in in_files if self.has(frame.f_globals)), None)
        if frame is None or not (self.imported and self.serving):
            return None
        item = self.serving.outline.items.get(self.imported.outline.key_at(frame.f_lineno) or ())
        return item.line if item else 0

    def known_code(self) -> Iterator[CodeType]:
        yield from (source.code for source in (self.imported, self.serving) if source)
        yield from filter(None, (each.code() for each in self.earlier.values()))


class CodeIndex:
    """Finds the code of a file's serving version that any live code object stands for."""

    def __init__(self, file: ImportedFile, serving: FileVersion) -> None:
        self._file = file
        self._places: dict[tuple[str, CodeType], int] = {
            (code.co_qualname, code): place for place, code in enumerate(codes.walk(serving.code))
        }

    def place_of(self, code: CodeType) -> int | None:
        """Return its place in `codes.walk(serving.code)`, if it has one."""
        if earlier := self._file.earlier_code(code):
            return earlier.successor
        return self._places.get((code.co_qualname, code))


def mentioning(
    files: Iterable[ImportedFile], name: str
) -> Iterator[tuple[ImportedFile, FileVersion]]:
    for file in files:
        if file.serving and file.serving.mentions(name):
            yield file, file.serving
