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
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import CodeType

from hotplug.base.origin import IMPORTED_AT, source_lines
from hotplug.base.process_age import process_start

CHANGED = "(the file has changed since it was imported)"
_MAX_SIZE = 2**21


class SourceFile:
    """A file as it is now, and which of its lines are those that run."""

    def __init__(self, path: str) -> None:
        self._path, self.version, self._data = path, _version(path), _read(path)
        # A notebook's cells and the modules in an archive are known only to `linecache`.
        is_elsewhere = self._data is None and not os.path.exists(path)
        self.lines = linecache.getlines(path) if is_elsewhere else source_lines(self._data or b"")
        self.is_unchanged = self._data is not None and _is_older_than_process(path)
        self.placeholder = "" if self._data is None else CHANGED
        """What to show for a line that cannot be quoted."""
        self._known: dict[CodeType, dict[int, str]] = {}

    def lines_of(self, code: CodeType) -> dict[int, str]:
        """Return the text of some code's lines by their numbers in it, or none if it differs."""
        if code not in self._known:
            self._known[code] = self._find_lines(code)
        return self._known[code]

    def _find_lines(self, code: CodeType) -> dict[int, str]:
        shift = 0
        if not self.is_unchanged:
            same = [each for each in self._compiled.get(code.co_qualname, ()) if _same(each, code)]
            if not same:
                return {}
            shift = min((each.co_firstlineno - code.co_firstlineno for each in same), key=abs)
        numbers = _line_numbers(code)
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
            for code in with_nested(compile(source, self._path, "exec", dont_inherit=True)):
                found.setdefault(code.co_qualname, []).append(code)
        return found


class SourceFiles(dict[str, SourceFile]):
    """The files that one run of an instrument quotes, by path. Each is read when first needed."""

    def __missing__(self, path: str) -> SourceFile:
        found = self[path] = SourceFile(path)
        return found

    def drop_outdated(self) -> None:
        """Forget the files that were saved since they were read, as they may have been patched."""
        for path in [path for path, file in self.items() if file.version != _version(path)]:
            del self[path]


def with_nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for const in code.co_consts:
        if type(const) is CodeType:
            yield from with_nested(const)


def _line_numbers(code: CodeType) -> set[int]:
    return {code.co_firstlineno, *(line for _, _, line in code.co_lines() if line)}


def _same(one: CodeType, other: CodeType) -> bool:
    """Whether two code objects are alike but for their place, and for the functions inside them.

    The table of positions counts from the first line, and has columns, so the layout is the same.
    """
    return _outline(one) == _outline(other)


def _outline(code: CodeType) -> object:
    consts = [c.co_name if type(c) is CodeType else (type(c), c) for c in code.co_consts]
    names = code.co_names, code.co_varnames, code.co_freevars, code.co_cellvars
    return code.co_code, code.co_linetable, consts, names


def _is_older_than_process(path: str) -> bool:
    """Whether neither a file nor a link that leads to it has changed, as a deployment's may."""
    began = IMPORTED_AT if math.isinf(start := process_start()) else start
    try:
        links = [each for each in (Path(path), *Path(path).parents) if each.is_symlink()]
        return max(os.stat(path).st_ctime, *(link.lstat().st_ctime for link in links), 0) < began
    except OSError:
        return False


def _version(path: str) -> tuple[int, int] | None:
    with contextlib.suppress(OSError, ValueError):
        status = os.stat(path)
        return status.st_ctime_ns, status.st_size
    return None


def _read(path: str) -> bytes | None:
    with contextlib.suppress(OSError, ValueError):
        if os.path.isfile(path) and os.path.getsize(path) <= _MAX_SIZE:
            with open(path, "rb") as stream:
                return stream.read()
    return None
