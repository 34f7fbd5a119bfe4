"""One version of a source file, and the forms that are derived from its bytes."""

from __future__ import annotations

import ast
import re
from functools import cached_property
from types import CodeType

from hotplug.base import log
from hotplug.base.errors import LoadError, Problem, Reason
from hotplug.base.origin import source_lines
from hotplug.extensions.inplace.outline import Outline
from hotplug.extensions.inplace.usage import Usage


class FileVersion:
    """The bytes of a file at one time. Each derived form is made on first use."""

    def __init__(self, path: str, data: bytes, code: CodeType | None = None) -> None:
        self.path, self.data = path, data
        if code:
            self.code = code

    @cached_property
    def code(self) -> CodeType:
        return compile(self.data, self.path, "exec", dont_inherit=True)

    @cached_property
    def outline(self) -> Outline:
        return Outline(self.parse())

    @cached_property
    def usage(self) -> Usage:
        return Usage(self.outline.tree if "outline" in vars(self) else self.parse())

    def parse(self) -> ast.Module:
        """Return a new tree, which the caller may change."""
        return ast.parse(self.data, self.path)

    def mentions(self, name: str) -> bool:
        """Whether the file may use a name, and not just define it. This spares parsing it."""
        word = name.encode()
        return not name.isascii() or self.data.count(word) > self.data.count(b"def " + word)

    def may_import_all(self) -> bool:
        return re.search(rb"import[\s\\]*\*", self.data) is not None

    def problem(self, reason: Reason, line: int | None, message: str) -> Problem:
        lines = source_lines(self.data) if line else []
        if not line or line > len(lines):
            return Problem(reason, message, self.path, line)
        detail = f"{self.place(line)}\n  {lines[line - 1].strip()[:240]}"
        return Problem(reason, message, self.path, line, detail)

    def refusal(self, line: int | None, why: str) -> LoadError:
        """Return the error that turns down a change which only a restart can apply."""
        message = f"{why}; restart the program to apply this save"
        return LoadError(self.problem("restart-needed", line, message))

    def place(self, line: int) -> str:
        return f"{log.short_path(self.path)}:{line}"
