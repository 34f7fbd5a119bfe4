"""Turns exceptions into problems, and problems into text that points at the user's code."""

from __future__ import annotations

import linecache
from collections.abc import Iterable, Iterator
from types import FrameType
from typing import NamedTuple, cast

from hotplug.base import exceptions, log
from hotplug.base.errors import LoadError, Problem, Reason
from hotplug.base.origin import Origin, origin_of
from hotplug.base.paths import is_machinery

_MAX_FRAMES = 24
_MAX_CAUSES = 4
_MAX_GROUP_DEPTH = 3
_MAX_CHARACTERS = 2000


class Place(NamedTuple):
    """A line of the user's code."""

    file: str
    line: int
    function: str = ""
    origin: Origin | None = None

    def __str__(self) -> str:
        lines = self.origin.lines(self.file) if self.origin else linecache.getlines(self.file)
        text = lines[self.line - 1].strip()[:240] if 0 < self.line <= len(lines) else ""
        where = f"{log.short_path(self.file)}:{self.line}"
        heading = f"{where} in {self.function}" if self.function else where
        return f"{heading}\n  {text}" if text else heading

    def problem(self, reason: Reason, message: str) -> Problem:
        return Problem(reason, message, self.file, self.line, str(self))


def places(frames: Iterable[tuple[FrameType, int]]) -> list[Place]:
    """The frames that a user should see, in the order given."""
    found = []
    for frame, line in frames:
        code, origin = frame.f_code, origin_of(frame.f_globals)
        if origin or log.verbose or not is_machinery(code.co_filename):
            found.append(Place(code.co_filename, line or 0, code.co_name, origin))
    return found


def places_of(error: BaseException) -> list[Place]:
    return places(exceptions.frames_of(error))


def culprit(stack: list[Place]) -> Place | None:
    """The innermost line of plugin code, or else the innermost line."""
    return next((p for p in reversed(stack) if p.origin), stack[-1] if stack else None)


def from_stack(reason: Reason, message: str, stack: list[Place]) -> Problem:
    place = culprit(stack)
    file, line = place[:2] if place else (None, None)
    return Problem(reason, message, file, line, _show_stack(stack))


def from_error(error: BaseException) -> Problem:
    """Describe an exception from plugin code, with its causes."""
    if exceptions.is_a(error, LoadError):
        return cast(LoadError, error).problem
    problem = from_stack("exception", summary(error), places_of(error))
    parts = [problem.detail]
    for cause in _causes(error):
        parts[:0] = [_show_stack(places_of(cause)), summary(cause), "which led to:"]
    return problem._replace(detail="\n".join(filter(None, parts)))


def summary(error: BaseException, depth: int = 0) -> str:
    """The exception's type and message, and those of the first few members of a group."""
    name, text = exceptions.type_name(error), exceptions.message(error)[:_MAX_CHARACTERS]
    if depth < _MAX_GROUP_DEPTH:
        for member in exceptions.members_of(error)[:_MAX_CAUSES]:
            text += f"\n  {summary(member, depth + 1)}"
    return f"{name}: {text}" if text else name


def render(headline: str, problem: Problem) -> str:
    """A whole report: what happened, where, and why."""
    place = log.short_path(problem.file or "")
    detail = problem.detail or ("" if problem.message.startswith(f"{place}:") else place)
    body = "\n".join(filter(None, [detail, problem.message]))
    return "\n  ".join([headline, *body.split("\n")])


def _causes(error: BaseException) -> Iterator[BaseException]:
    for _ in range(_MAX_CAUSES):
        cause = exceptions.predecessor_of(error)
        if cause is None:
            return
        yield cause
        error = cause


def _show_stack(stack: list[Place]) -> str:
    if len(stack) <= _MAX_FRAMES:
        return "\n".join(map(str, stack))
    half = _MAX_FRAMES // 2
    gap = f"... {len(stack) - _MAX_FRAMES} more frames ..."
    return "\n".join([*map(str, stack[:half]), gap, *map(str, stack[-half:])])
