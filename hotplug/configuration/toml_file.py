"""Parses a configuration file, and reports a mistake in it without quoting any of its lines."""

from __future__ import annotations

import re
import tomllib
from typing import Any

from hotplug.base import log
from hotplug.base.errors import LoadError, Problem
from hotplug.base.redaction import redact
from hotplug.configuration.data_files import decode
from hotplug.configuration.mistakes import Key, Mistake
from hotplug.sources.unit import SourceFile

_MAX_DEPTH = 64


def parse(file: SourceFile) -> dict[str, Any]:
    """Raises `LoadError`."""
    text = decode(file.data, file.path)
    try:
        table = tomllib.loads(text)
        if not _is_deeper(table, _MAX_DEPTH):
            repr(table)  # Python refuses to spell out a huge number, even one that it read as hex.
            return table
        raise RecursionError
    except RecursionError:
        cause, line = f"it is nested more than {_MAX_DEPTH} levels deep", None
    except ValueError as error:
        cause, _, position = str(error).partition(" (at ")
        number = re.match(r"line (\d+)", position)
        line = int(number[1]) if number else text.rstrip().count("\n") + 1
    hint = "; text needs quotes, and true and false are in lower case" * (cause == "Invalid value")
    raise LoadError(_problem(f"this is not valid TOML ({cause}){hint}", file.path, line))


def report(mistake: Mistake, path: str, file: SourceFile | None) -> LoadError:
    """Return the error that names the file, the key and what was expected."""
    message = f"{spelt(mistake.key)}: {mistake.message}" if mistake.key else mistake.message
    if file is None:
        return LoadError(_problem(f"{message} (there is no such file yet)", path), mistake.retry)
    line = _line_of(mistake.key, decode(file.data, path))
    return LoadError(_problem(message, path, line), mistake.retry)


def spelt(key: Key) -> str:
    """Spell a key as TOML does, with positions in brackets: `rules[1].limit`."""
    parts = [f"[{part}]" if isinstance(part, int) else f".{_quoted(part)}" for part in key]
    return "".join(parts).removeprefix(".")


def _quoted(name: str) -> str:
    return name if re.fullmatch(r"[\w-]+", name) else f'"{name}"'


def _problem(message: str, path: str, line: int | None = None) -> Problem:
    """The message names the file too, since a call may raise it with no report around it."""
    place = f"{log.short_path(path)}:{line}" if line else log.short_path(path)
    return Problem("config", f"{place}: {redact(message)}", path, line)


def _line_of(key: Key, text: str) -> int | None:
    """tomllib keeps no positions, so this gives a line only if no other could be meant."""
    if not (names := [part for part in key if isinstance(part, str)]):
        return None
    sets_it = re.compile(rf"""(?<![\w-])["']?{re.escape(names[-1])}["']?\s*[=\].]""")
    lines = enumerate(text.split("\n"), 1)
    found = [number for number, line in lines if sets_it.search(line.partition("#")[0])]
    return found[0] if len(found) == 1 else None


def _is_deeper(value: object, levels: int) -> bool:
    if not isinstance(value, dict | list):
        return False
    items = value.values() if isinstance(value, dict) else value
    return levels == 0 or any(_is_deeper(item, levels - 1) for item in items)
