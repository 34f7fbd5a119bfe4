"""Finds the text of the program's own code, and never quotes a line that did not run.

Python keeps no copy of what it imported. A file that is older than the process is taken as it is.
A newer one is compiled, and a function's lines are quoted only if the file still has that very
function, perhaps further up or down. So a function that `--patch` has replaced shows its new text.
"""

from __future__ import annotations

import contextlib
import functools
import linecache
import math
import os
import re
import stat
import warnings
from collections.abc import Iterable, Iterator
from types import CodeType
from typing import Any

from hotplug.base.origin import IMPORTED_AT, source_lines
from hotplug.base.paths import in_stdlib, is_users
from hotplug.base.processes import process_start

CHANGED = "(the file has changed since it was imported)"
_MAX_SIZE = 2**21
_COMPARED = "<hotplug comparison>"
_IGNORE_COMPARED = ("ignore", None, Warning, re.compile(_COMPARED), 0)


class QuotedFile:
    """A file as it is now, and which of its lines are those that run."""

    def __init__(self, path: str, relinked_at: float) -> None:
        self._path, status = path, _status(path)
        self._data, self.changed_at = status and _read(path, status), _changed_at(status)
        # A notebook's cells and the modules in an archive are known only to `linecache`.
        self.lines = source_lines(self._data or b"") if status else linecache.getlines(path)
        self.is_unchanged = max(self.changed_at, relinked_at) < _imports_began()
        self.placeholder = "" if self._data is None else CHANGED
        """What to show for a line that cannot be quoted."""
        self._known: dict[CodeType, dict[int, str]] = {}

    def lines_of(self, code: CodeType) -> dict[int, str]:
        """Return the text of some code's lines by their numbers in it, or none if it differs."""
        if code not in self._known:
            self._known[code] = self._find_lines(code)
        return self._known[code]

    def _find_lines(self, code: CodeType) -> dict[int, str]:
        shift, numbers = 0, _line_numbers(code)
        if not self.is_unchanged:
            same = [each for each in self._compiled.get(code.co_qualname, ()) if _same(each, code)]
            if not same:
                return {}
            nearest = min(same, key=lambda each: abs(each.co_firstlineno - code.co_firstlineno))
            shift = nearest.co_firstlineno - code.co_firstlineno
            numbers -= _edited_inside(code, nearest)
        return {n: self.lines[n + shift - 1] for n in numbers if 0 < n + shift <= len(self.lines)}

    def line(self, number: int, codes: Iterable[CodeType]) -> str:
        """Return a line that any of `codes` may have run, if all of those agree on its text."""
        if self.is_unchanged:
            return self.lines[number - 1] if 0 < number <= len(self.lines) else ""
        having = (code for code in codes if number in _line_numbers(code))
        texts = {self.lines_of(code).get(number, self.placeholder) for code in having}
        return texts.pop() if len(texts) == 1 else self.placeholder

    @functools.cached_property
    def _compiled(self) -> dict[str, list[CodeType]]:
        found: dict[str, list[CodeType]] = {}
        with contextlib.suppress(SyntaxError, ValueError, RecursionError, MemoryError):
            source = self._data or "".join(self.lines)
            for code in with_nested(_compile_quietly(source)):
                found.setdefault(code.co_qualname, []).append(code)
        return found


class SourceFiles(dict[str, QuotedFile]):
    """The files that one run of an instrument quotes, by path. Each is read when first needed.

    Beside busy threads every system call means a wait for the GIL, so none is made twice.
    """

    def __init__(self) -> None:
        self._links: dict[str, float] = {}

    def __missing__(self, path: str) -> QuotedFile:
        found = self[path] = QuotedFile(path, 0.0 if in_stdlib(path) else self._relinked_at(path))
        return found

    def drop_outdated(self) -> None:
        """Forget the files that were saved since they were read, as they may have been patched."""
        for path, file in list(self.items()):
            if is_users(path) and file.changed_at != _changed_at(_status(path)):
                del self[path]

    def _relinked_at(self, path: str) -> float:
        """Return when a deployment may last have swapped a link or folder above a file, or 0."""
        if path not in self._links:
            status, above = _status(path, follow=False), os.path.dirname(path)
            own = status.st_ctime if status and _may_be_swapped(status) else 0.0
            self._links[path] = max(own, self._relinked_at(above) if above != path else 0.0)
        return self._links[path]


def with_nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for const in code.co_consts:
        if type(const) is CodeType:
            yield from with_nested(const)


def _compile_quietly(source: str | bytes) -> CodeType:
    """Compile without the compiler's warnings, which would go to the program's stderr.

    `catch_warnings` would also hide those of other threads, and undo their changes to the filters.
    """
    filters: Any = warnings.filters
    filters.insert(0, _IGNORE_COMPARED)
    try:
        return compile(source, _COMPARED, "exec", dont_inherit=True)
    finally:
        with contextlib.suppress(ValueError):
            filters.remove(_IGNORE_COMPARED)


def _line_numbers(code: CodeType) -> set[int]:
    return {code.co_firstlineno, *(line for _, _, line in code.co_lines() if line)}


def _same(one: CodeType, other: CodeType) -> bool:
    """Whether two code objects are alike but for their place, and for the functions inside them.

    The table of positions counts from the first line, and has columns, so the layout is the same.
    """
    return _outline(one) == _outline(other)


def _edited_inside(code: CodeType, alike: CodeType) -> set[int]:
    """Return the lines of the functions inside `code` that differ in `alike`.

    A lambda or a comprehension shares its lines with the function around it.
    """
    found: set[int] = set()
    for inner, other in zip(code.co_consts, alike.co_consts, strict=True):
        if type(inner) is CodeType:
            found |= _edited_inside(inner, other) if _same(inner, other) else _line_numbers(inner)
    return found


def _outline(code: CodeType) -> object:
    consts = [c.co_name if type(c) is CodeType else (type(c), c) for c in code.co_consts]
    names = code.co_names, code.co_varnames, code.co_freevars, code.co_cellvars
    return code.co_code, code.co_linetable, consts, names


@functools.cache
def _imports_began() -> float:
    return IMPORTED_AT if math.isinf(start := process_start()) else start


def _status(path: str, follow: bool = True) -> os.stat_result | None:
    with contextlib.suppress(OSError, ValueError):
        return os.stat(path, follow_symlinks=follow)
    return None


def _may_be_swapped(status: os.stat_result) -> bool:
    """Whether this is a link, or a folder whose last change was not one of its entries."""
    is_moved = stat.S_ISDIR(status.st_mode) and status.st_ctime_ns != status.st_mtime_ns
    return is_moved or stat.S_ISLNK(status.st_mode)


def _changed_at(status: os.stat_result | None) -> float:
    return status.st_ctime if status else math.inf


def _read(path: str, status: os.stat_result) -> bytes | None:
    if stat.S_ISREG(status.st_mode) and status.st_size <= _MAX_SIZE:
        with contextlib.suppress(OSError), open(path, "rb", buffering=0) as stream:
            return stream.read()
    return None
