"""Compiles source, explains why that failed, and finds the import statements in code."""

from __future__ import annotations

import codecs
import dis
from collections.abc import Iterator
from types import CodeType
from typing import NamedTuple

from hotplug.base.errors import LoadError
from hotplug.base.origin import WITHHELD, DecryptedSource, Origin
from hotplug.base.reports import Place
from hotplug.sources.unit import SourceFile

_IMPORT_NAME = dis.opmap["IMPORT_NAME"]
_WIDE = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)
_SAVE_AS = "save it as UTF-8, or name its encoding in a `# coding: ...` line"


class Import(NamedTuple):
    """One import statement. `from ..a import b` has the name "a", level 2 and the names ("b",)."""

    name: str
    level: int
    names: tuple[str, ...]


def compile_file(file: SourceFile, origin: Origin) -> CodeType:
    try:
        return compile(file.data, file.path, "exec", dont_inherit=True)
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        line, message = _explain(file.data, error)
        if isinstance(file.data, DecryptedSource):
            message = f"SyntaxError: {WITHHELD}"
        raise LoadError(Place(file.path, line, origin=origin).problem("syntax", message)) from None


def _explain(data: bytes, error: Exception) -> tuple[int, str]:
    """Return a line and a message. Python's own messages hide that an encoding is to blame."""
    text = getattr(error, "msg", None) or str(error) or "the code is nested too deeply"
    line = getattr(error, "lineno", None) or 1
    if data.startswith(_WIDE) or (
        len(data) > 3 and any(map(_is_blank, (data[:64:2], data[1:64:2])))
    ):
        return 1, "SyntaxError: the file is UTF-16 or UTF-32; save it as UTF-8"
    if b"\0" in data:
        line = data.count(b"\n", 0, data.index(b"\0")) + 1
        return line, "SyntaxError: the file has a null byte; is it a text file?"
    if "utf-8" in text.lower() or "encoding declaration" in text:
        try:
            data.decode()
        except UnicodeDecodeError as bad:
            line = data.count(b"\n", 0, bad.start) + 1
            return line, f"SyntaxError: byte 0x{data[bad.start]:02x} is not UTF-8; {_SAVE_AS}"
    kind = type(error).__name__ if isinstance(error, SyntaxError) else "SyntaxError"
    return line, f"{kind}: {text}"


def _is_blank(data: bytes) -> bool:
    return not any(data)


def imports_in(code: CodeType, *, top_level: bool) -> Iterator[Import]:
    """Yield the imports inside a module's functions and, with `top_level`, those outside them."""
    if top_level and _IMPORT_NAME in code.co_code[::2]:
        steps = [i for i in dis.get_instructions(code) if i.opname != "EXTENDED_ARG"]
        for level, names, step in zip(steps, steps[1:], steps[2:], strict=False):
            if step.opcode == _IMPORT_NAME:
                yield Import(step.argval, level.argval, names.argval or ())
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from imports_in(constant, top_level=True)
