"""Turns the raw frames of live stacks into a profile's, and keeps no generation alive."""

from __future__ import annotations

import weakref
from collections import defaultdict
from collections.abc import Iterable, Mapping
from types import CodeType
from typing import Any, Literal, NamedTuple

from hotplug.base import log
from hotplug.base.origin import MARK, origin_of, source_lines
from hotplug.base.paths import COMMAND, in_stdlib, is_machinery, is_users
from hotplug.instruments.profile.model import ROOT, Frame, Profile, SourceKey
from hotplug.instruments.stack.snapshot import RawFrame
from hotplug.instruments.stack.source_text import SourceFiles
from hotplug.patching.layers import is_trampoline

MAX_DEPTH = 256
_MAX_LANDMARKS = 16
_DEEPER = Frame("(deeper frames)")
_MAX_FUNCTIONS, _MAX_FUNCTIONS_OF_FILE = 50_000, 5000
_SHORT_FILE, _CONTEXT, _WIDEST = 400, 8, 400

_SCAFFOLDING = {
    "threading.py": {"Thread._bootstrap", "Thread._bootstrap_inner", "Thread.run"},
    "asyncio/runners.py": {"run", "Runner.run"},
    "asyncio/events.py": {"Handle._run"},
    "asyncio/base_events.py": {
        "BaseEventLoop.run_until_complete",
        "BaseEventLoop.run_forever",
        "BaseEventLoop._run_once",
    },
}
"""The frames that lie under every thread or task, and so say nothing."""

Role = Literal["shown", "hidden", "hook", "bottom"]


class _Symbol(NamedTuple):
    """What is known of one code object: its frame, whether it is shown, and its lines."""

    code: weakref.ref[CodeType]
    """This tells the code object from a later one at the same address, or from an equal one."""
    frame: Frame
    role: Role
    lines: dict[int, Frame]


class Symbolizer:
    """Gives raw frames their names, lines and plugins, and adds them to a profile.

    Any thread may call `read`. The other methods change the profile, and are for one thread.
    """

    def __init__(self, profile: Profile) -> None:
        self.profile = profile
        self._functions: dict[int, _Symbol] = {}
        self._loaded: dict[SourceKey, bytes] = {}
        self._imported: dict[SourceKey, dict[int, tuple[CodeType, _Symbol]]] = defaultdict(dict)
        """The code whose source no generation has kept, by its id."""

    def read(self, raw_frames: Iterable[RawFrame]) -> tuple[list[Frame], bool]:
        """Return a stack's frames, outermost first, and whether it is in a hook call or a span."""
        found, _, purposeful = self.read_with_ids(raw_frames)
        return found, purposeful

    def read_with_ids(self, raw_frames: Iterable[RawFrame]) -> tuple[list[Frame], list[int], bool]:
        """Do as `read`, and also return the id of each frame's raw frame, or 0 if it has none."""
        ids: list[int] = []
        found, purposeful, functions = [], False, self._functions
        for key, code, names, at, opened in raw_frames:
            known = functions.get(id(code))
            if known is None or known.code() is not code or _is_newer(names, known.frame):
                known = self._learn(code, names)
            if opened:
                found += [Frame(each.name, kind="span") for each in reversed(opened)]
                ids += [0] * len(opened)
                purposeful = True
            if known.role == "shown":
                if at not in known.lines:
                    known.lines[at] = known.frame._replace(line=line_at(code, at))
                found.append(known.lines[at])
                ids.append(key)
            elif known.role == "bottom":
                break
            elif known.role == "hook":
                purposeful = True
        found.reverse()
        ids.reverse()
        if len(found) > MAX_DEPTH:
            kept = _kept_of_deep_stack(found)
            ids = [0 if index is None else ids[index] for index in kept]
            found = [_DEEPER if index is None else found[index] for index in kept]
        return found, ids, purposeful

    def stack(self, frames: list[Frame], beneath: int = ROOT) -> int:
        stack, push = beneath, self.profile.push
        for frame in frames:
            stack = push(stack, frame)
        return stack

    def gather_sources(self) -> None:
        """Copy into the profile each short file whole, and of a long one the parts that ran."""
        wanted: dict[SourceKey, set[int]] = defaultdict(set)
        for frame in self.profile.frames:
            wanted[frame.source].update((frame.line, frame.first_line))
        files = SourceFiles()
        for key, numbers in wanted.items():
            lines = self._lines_of(key, files)
            near = {n + step for n in numbers for step in range(-_CONTEXT, _CONTEXT + 1)}
            self.profile.sources[key] = {
                number: text.rstrip()[:_WIDEST]
                for number, text in lines.items()
                if len(lines) <= _SHORT_FILE or number in near
            }

    def _lines_of(self, key: SourceKey, files: SourceFiles) -> dict[int, str]:
        """Return a file's lines. Of one that has changed, only those that are known to be true."""
        if key in self._loaded:
            return dict(enumerate(source_lines(self._loaded[key]), 1))
        if key not in self._imported:
            return {}
        if (file := files[key[0]]).is_unchanged:
            return dict(enumerate(file.lines, 1))
        around: dict[int, str] = {}
        sampled: dict[int, str] = {}
        for code, symbol in list(self._imported[key].values()):
            around |= (lines := file.lines_of(code))
            for frame in list(symbol.lines.values()):
                text = lines.get(frame.line, file.placeholder)
                # Two versions of the file may have run, with different text at one line.
                is_agreed = sampled.get(frame.line, text) == text
                sampled[frame.line] = text if is_agreed else file.placeholder
        return around | sampled

    def _learn(self, code: CodeType, names: Mapping[str, Any]) -> _Symbol:
        file, line, origin = code.co_filename, code.co_firstlineno, origin_of(names)
        if "__jinja_template__" in names:
            file = f"<template {file}>"  # Its lines are those of the Python that was made from it.
        frame = Frame(code.co_qualname, file, line, line)
        if origin and not file.startswith("<hotplug"):
            frame = frame._replace(plugin=origin.label, generation=origin.number)
            if file in origin.sources:
                self._loaded[frame.source] = origin.sources[file]
        if len(self._functions) >= _MAX_FUNCTIONS:
            self._functions.clear()
        role = "shown" if frame.plugin else _role(file, code.co_qualname)
        known = self._functions[id(code)] = _Symbol(weakref.ref(code), frame, role, {})
        is_quoted = role == "shown" and not (file.startswith("<") or is_trampoline(code))
        has_room = len(self._imported.get(frame.source, ())) < _MAX_FUNCTIONS_OF_FILE
        if is_quoted and frame.source not in self._loaded and has_room:
            _, earlier = self._imported[frame.source].setdefault(id(code), (code, known))
            known = self._functions[id(code)] = known._replace(lines=earlier.lines)
        return known


def _kept_of_deep_stack(frames: list[Frame]) -> list[int | None]:
    """Choose the frames that stand for a stack that is too deep. `None` stands for a gap.

    Besides both ends, the frames that the summary counts time for are kept: the innermost of each
    plugin and span, and the innermost of the user's own.
    """
    innermost: dict[object, int] = {}
    for index, frame in enumerate(frames):
        if frame.plugin or frame.kind == "span":
            innermost[frame.plugin or frame] = index
        elif is_users(frame.file):
            innermost[None] = index
    end = MAX_DEPTH // 2 - _MAX_LANDMARKS - 1
    landmarks = sorted(i for i in innermost.values() if end <= i < len(frames) - end)
    kept: list[int | None] = [*range(end)]
    for index in (*landmarks[-_MAX_LANDMARKS:], *range(len(frames) - end, len(frames))):
        kept += [index] if kept[-1] == index - 1 else [None, index]
    return kept


def line_at(code: CodeType, instruction: int) -> int:
    """Return an instruction's line. A jump that has none counts for the line before it."""
    found = code.co_firstlineno
    for start, _, line in code.co_lines():
        if start > instruction:
            break
        found = line or found
    return found


def _is_newer(names: Mapping[str, Any], known: Frame) -> bool:
    """Whether another generation now runs the same code object."""
    origin = names.get(MARK) if known.plugin else None
    return origin is not None and origin.number != known.generation


def _role(file: str, function: str) -> Role:
    if file.startswith("<hotplug call"):
        return "hook"
    if log.verbose:
        return "shown"
    if file.startswith(COMMAND):
        return "bottom"
    is_scaffolding = function in _SCAFFOLDING.get(in_stdlib(file), ()) or file == "<frozen runpy>"
    return "hidden" if is_scaffolding or is_machinery(file) else "shown"
