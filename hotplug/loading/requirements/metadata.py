"""Reads the PEP 723 block in which a plugin declares its needs."""

from __future__ import annotations

import re
from typing import Any, NamedTuple

from hotplug.base import log
from hotplug.base.errors import LoadError, Problem, did_you_mean
from hotplug.base.origin import WITHHELD, DecryptedSource, Origin, source_lines
from hotplug.base.reports import Place
from hotplug.sources.unit import SourceFile

_OPENING, _CLOSING = "# /// script", "# ///"
_OUR_KEYS = ("needs", "env", "after", "before", "data")
_warned: dict[str, int] = {}
"""By path, a hash of the source last warned about. One load reads a block several times."""


class Needs(NamedTuple):
    """What a PEP 723 block declares, and where the block is."""

    python: str = ""
    dependencies: tuple[str, ...] = ()
    plugins: tuple[str, ...] = ()
    env: tuple[str, ...] = ()
    after: tuple[str, ...] = ()
    before: tuple[str, ...] = ()
    data: tuple[str, ...] = ()
    """Patterns for the files that the plugin opens by path."""
    file: str | None = None
    line: int | None = None
    uv: object = None
    """The `[tool.uv]` table. It is uv's to check, and matters only to the install command."""

    def unmet(self, message: str, install: tuple[str, ...] = ()) -> Problem:
        return Problem("requirement", message, self.file, self.line, install=install)


NO_NEEDS = Needs()


class _BlockError(Exception):
    """A mistake in a block: at a `line` of the block, or on the first line that has `near`."""

    def __init__(self, message: str, *, line: int = 0, near: str = "") -> None:
        self.message, self.line, self.near = message, line, near


def read_needs(file: SourceFile) -> Needs:
    """Raises `LoadError` if the block is malformed."""
    if _OPENING.encode() not in file.data:
        return NO_NEEDS
    lines = [line.rstrip() for line in source_lines(bytes(file.data))]
    blocks = _closed_blocks(file, lines)
    if not blocks:
        return NO_NEEDS
    start, end = blocks[0]
    try:
        if len(blocks) > 1:
            second = blocks[1][0] - start
            raise _BlockError("a second block begins here; merge the two", line=second)
        content = "\n".join(line[2:] for line in lines[start:end])
        return _interpret(_parse(content))._replace(file=file.path, line=start)
    except _BlockError as error:
        near = (n for n, text in enumerate(lines[start:], 1) if error.near and error.near in text)
        line = start + (error.line or next(near, 0))
        place = Place(file.path, line, origin=Origin("", 0, {file.path: file.data}))
        message = WITHHELD if isinstance(file.data, DecryptedSource) else error.message
        problem = place.problem("syntax", f"in the `{_OPENING}` block: {message}")
        raise LoadError(problem) from None


def _closed_blocks(file: SourceFile, lines: list[str]) -> list[tuple[int, int]]:
    """The slice of `lines` inside each block. PEP 723 says to ignore a block that is not closed."""
    blocks: list[tuple[int, int]] = []
    unclosed = []
    for start in (number for number, line in enumerate(lines, 1) if line == _OPENING):
        end = start
        while end < len(lines) and (lines[end] == "#" or lines[end].startswith("# ")):
            end += 1
        if closings := [index for index in range(start, end) if lines[index] == _CLOSING]:
            blocks.append((start, closings[-1]))
        else:
            unclosed.append(start)
        if len(blocks) > 1:
            break
    if unclosed and _warned.get(file.path) != hash(file.data):
        _warned[file.path] = hash(file.data)
        log.warning(
            f"{log.short_path(file.path)}:{unclosed[0]}: the `{_OPENING}` block is not closed, so "
            f"its needs are ignored; start each line with `# `, and end with `{_CLOSING}`"
        )
    return blocks


def _parse(content: str) -> dict[str, Any]:
    import tomllib

    try:
        return tomllib.loads(content)
    except (ValueError, RecursionError) as error:
        message, _, position = str(error).partition(" (at ")
        line = re.match(r"line (\d+)", position)
        number = int(line[1]) if line else content.count("\n") + 1
        raise _BlockError(f"it is not valid TOML ({message})", line=number) from None


def _interpret(table: dict[str, Any]) -> Needs:
    tool = table.get("tool", {})
    ours = tool.get("hotplug", {}) if isinstance(tool, dict) else None
    if not isinstance(ours, dict):
        raise _BlockError("[tool.hotplug] must be a table", near="tool")
    for key in sorted(ours.keys() - _OUR_KEYS):
        advice = did_you_mean(key, _OUR_KEYS) or f"; the keys are {', '.join(_OUR_KEYS)}"
        if key in ("dependencies", "requires-python"):
            advice = "; move it above the [tool.hotplug] line"
        raise _BlockError(f"[tool.hotplug] has no key {key!r}{advice}", near=key)
    for key in sorted(table.keys() - {"tool", "dependencies", "requires-python"}):
        advice = did_you_mean(key, ("dependencies", "requires-python"))
        if advice or key in _OUR_KEYS:
            advice = advice or "; move it below a [tool.hotplug] line"
            raise _BlockError(f"there is no top-level key {key!r}{advice}", near=key)
    return Needs(
        _python(table.get("requires-python", "")),
        tuple(map(_requirement, _strings(table, "dependencies"))),
        *(_strings(ours, key) for key in _OUR_KEYS),  # type: ignore[arg-type]
    )._replace(uv=tool.get("uv"))


def _strings(table: dict[str, Any], key: str) -> tuple[str, ...]:
    value = table.get(key, [])
    if not isinstance(value, list) or not all(isinstance(item, str) and item for item in value):
        raise _BlockError(f'{key} must be a list of strings, as in {key} = ["name"]', near=key)
    return tuple(value)


def _python(value: object) -> str:
    if value == "":
        return ""
    from packaging.specifiers import InvalidSpecifier, SpecifierSet

    try:
        if isinstance(value, str):
            return str(SpecifierSet(value))
    except InvalidSpecifier:
        pass
    message = f'requires-python must be a range such as ">=3.11", not {value!r}'
    raise _BlockError(message, near="requires-python")


def _requirement(text: str) -> str:
    from packaging.requirements import Requirement

    try:
        marker = Requirement(text).marker
        if marker:
            marker.evaluate()
    except (ValueError, KeyError, RecursionError, SyntaxError) as error:
        reason = str(error).partition("\n")[0]
        raise _BlockError(f"{text!r} is not a valid requirement ({reason})", near=text) from None
    return text
