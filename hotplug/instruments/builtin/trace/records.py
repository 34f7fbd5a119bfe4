"""What is kept of one traced call. It holds text and numbers only, so no generation lives on."""

from __future__ import annotations

import functools
from types import CodeType, FrameType
from typing import Any, NamedTuple

from hotplug.base.origin import origin_of, source_lines
from hotplug.instruments.stack.source_text import SourceFiles

_MIN_C_SECONDS = 0.0001
"""A C function that took fewer seconds than this is left out of a tree."""


class CodeLocation(NamedTuple):
    """A line of a function, with the source that its generation was loaded from."""

    function: str
    file: str | None = None
    line: int | None = None
    plugin: str | None = None
    generation: int | None = None
    source: bytes | CodeType | None = None
    """The file as its generation loaded it, or else the code that ran."""

    def as_json(self, files: SourceFiles | None = None) -> dict[str, Any]:
        """Return its fields. Given `files` to look in, they include its line's text."""
        found = dict(zip(self._fields[:-1], self, strict=False))
        return found if files is None else found | {"text": self.text(files)}

    def text(self, files: SourceFiles) -> str:
        if not self.file or not self.line or self.source is None:
            return ""
        if isinstance(self.source, CodeType):
            return files[self.file].line(self.line, [self.source]).rstrip()[:240]
        lines = _lines(self.source)
        return lines[self.line - 1].rstrip()[:240] if self.line <= len(lines) else ""


_lines = functools.lru_cache(maxsize=4, typed=True)(source_lines)


def location_of(frame: FrameType, line: int | None) -> CodeLocation:
    code, origin = frame.f_code, origin_of(frame.f_globals)
    if origin is None:
        return CodeLocation(code.co_qualname, code.co_filename, line, source=code)
    source = origin.sources.get(code.co_filename, code)
    return CodeLocation(
        code.co_qualname, code.co_filename, line, origin.label, origin.number, source
    )


class CallNode:
    """A row of a call tree: all the calls that one function made of another from one line.

    A row of the kind "await" has all the waits at one line that are in no callee's row.
    """

    __slots__ = ("at", "children", "count", "errors", "kind", "location", "seconds")

    def __init__(self, kind: str, location: CodeLocation, at: int | None = None) -> None:
        self.kind, self.location, self.at = kind, location, at
        self.count = self.errors = 0
        self.seconds = 0.0
        self.children: dict[object, CallNode] = {}

    def as_json(self, files: SourceFiles) -> dict[str, Any]:
        return self.location.as_json(files if self.kind == "await" else None) | {
            "kind": self.kind,
            "from_line": self.at,
            "count": self.count,
            "errors": self.errors,
            "ms": _ms(self.seconds),
            "calls": self.calls(files),
        }

    def calls(self, files: SourceFiles) -> list[dict[str, Any]]:
        children = list(self.children.values())
        return [c.as_json(files) for c in children if c.kind != "c" or c.seconds >= _MIN_C_SECONDS]


class CallRecord:
    """One outermost call of a target, with its tree of callees."""

    def __init__(
        self, target: str, root: CallNode, callers: list[CodeLocation], thread: str, time: float
    ):
        self.target, self.root, self.callers = target, root, callers
        self.thread, self.time = thread, time
        self.task: str | None = None
        self.package = ""
        """The target's top-level package, which is not folded away even if it is installed."""
        self.args: dict[str, str] | None = None
        self.result: str | None = None
        self.error: str | None = None
        self.outcome = "unfinished"
        self.lines: dict[CodeLocation, dict[int, list[float]]] = {}
        """For each function whose lines are timed: hits and seconds, by line."""
        self.open: set[int] = set()
        """The ids of its frames that have not ended."""
        self.predicted: set[int] = set()
        self.expected: set[int] = set()
        """The ids of the code whose callees have been predicted, and the ids of those callees."""
        self.rows = [0, 0]
        """How many rows its tree has for Python functions, and how many for C functions."""
        self.is_cut = False
        self.is_done = False

    def as_json(self, files: SourceFiles) -> dict[str, Any]:
        callers = [location.as_json(files) for location in self.callers]
        found = self.root.location.as_json() | {
            "target": self.target,
            "kind": self.root.kind,
            "time": self.time,
            "thread": self.thread,
            "task": self.task,
            "ms": _ms(self.root.seconds),
            "outcome": self.outcome,
            "error": self.error,
            "caller": callers[0] if callers else None,
            "callers": callers,
            "calls": self.root.calls(files),
            "truncated": self.is_cut,
        }
        if self.args is not None:
            found |= {"args": self.args, "result": self.result}
        if self.lines:
            found["lines"] = [
                location._replace(line=line).as_json(files)
                | {"hits": int(hits), "ms": _ms(seconds)}
                for location, lines in list(self.lines.items())
                for line, (hits, seconds) in sorted(lines.items())
            ]
        return found


def _ms(seconds: float) -> float:
    return round(seconds * 1000, 4)
