"""The instrument `memory`: what was allocated while it watched and is still alive, by line."""

from __future__ import annotations

import ctypes
import gc
import itertools
import sys
import time
import tracemalloc
from collections import Counter
from collections.abc import Iterable, Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any, ClassVar

from hotplug.base import paths
from hotplug.base.errors import HotplugError
from hotplug.base.paths import COMMAND, in_stdlib, is_users
from hotplug.instruments import trimming
from hotplug.instruments.builtin.trace.records import CodeLocation
from hotplug.instruments.interface import Instrument, Session
from hotplug.instruments.options import check_flags, check_number
from hotplug.instruments.stack.source_text import CHANGED, SourceFiles, with_nested
from hotplug.patching import running
from hotplug.patching.attributes import is_a, namespace_of
from hotplug.patching.layers import is_trampoline, original_code

MAX_LINES = 50
MAX_BOOKKEEPING = 128 * 2**20
"""The watch ends early once tracemalloc itself uses this many bytes."""
_RAW_DOMAIN = 0

Json = dict[str, Any]


class Memory(Instrument):
    """Reports which lines and plugins memory has grown at.

    `growth` watches allocations, `trim` gives free memory back afterwards, and `frames` is how many
    callers are recorded for each allocation.
    """

    duration = 5.0
    interval = 0.1
    claims: ClassVar[dict[str, str]] = {"tracemalloc": "a process has only one tracemalloc"}

    def __init__(self, growth: bool = True, trim: bool = False, frames: int = 10) -> None:
        check_flags(growth=growth, trim=trim)
        check_number("frames", frames, 1, 100)
        self._watches, self._trims, self._frames = growth, trim, int(frames)
        if not growth:
            self.duration = 0
        self._is_ours = False
        self._before: tracemalloc.Snapshot | None = None
        self._after: tracemalloc.Snapshot | None = None
        self._files: dict[str, CodeLocation] = {}
        """Each plugin file that has been seen, as its latest generation has it."""
        self._versions: dict[str, set[bytes]] = {}
        """Each plugin file, as all the generations that have been seen have it."""
        self._on_disk = SourceFiles()
        self._live_code: dict[str, list[CodeType]] = {}
        self._reloaded: set[str] = set()
        self._notes: list[str] = []
        self._began: float | None = None

    def start(self, session: Session) -> None:
        self._session = session
        if not self._watches:
            return
        self._rss = trimming.resident_bytes()
        self._learn_files()
        if tracemalloc.is_tracing():
            self._before = tracemalloc.take_snapshot()
        else:
            self._is_ours = True
            _start_tracemalloc(self._frames)
        self._began = time.monotonic()

    def tick(self) -> None:
        self._learn_files()
        if self._is_ours and tracemalloc.get_tracemalloc_memory() > MAX_BOOKKEEPING:
            self._notes.append("ended early: there were too many new objects to keep track of")
            self._session.finish()

    def stop(self) -> None:
        try:
            if self._began is not None and self._session.error is None:
                self._seconds = time.monotonic() - self._began
                if not tracemalloc.is_tracing():
                    raise HotplugError("the program stopped tracemalloc meanwhile; try again")
                if gc.isenabled():
                    gc.collect()  # Garbage must not count as growth.
                self._after = tracemalloc.take_snapshot()
        finally:
            self.after_fork()

    def after_fork(self) -> None:
        if self._is_ours:
            self._is_ours = False
            tracemalloc.stop()

    def result(self) -> Json:
        growth = self._growth() if self._watches else None
        self._before = self._after = None
        return {"growth": growth, "trim": trimming.trim() if self._trims else None}

    def _learn_files(self) -> None:
        for generation in self._session.engine.live_generations():
            for file, source in generation.sources.items():
                known = self._files.get(file)
                if known is None or known.generation != generation.number:
                    self._reloaded.update([generation.label] if known else [])
                    owner = generation.label, generation.number
                    self._files[file] = CodeLocation("", file, 0, *owner, source)
                    self._versions.setdefault(file, set()).add(source)

    def _growth(self) -> Json:
        rss = trimming.resident_bytes()
        self._learn_files()
        sizes: Counter[tuple[CodeLocation, str | None]] = Counter()
        blocks: Counter[tuple[CodeLocation, str | None]] = Counter()
        plugins: Counter[str | None] = Counter()
        for stack, size, count in self._changes():
            if key := self._blame(list(stack)[::-1]):
                sizes[key] += size
                blocks[key] += count
                plugins[key[1]] += size
        for name in sorted(self._reloaded):
            self._notes.append(
                f"{name} reloaded meanwhile; a line's growth may be of any generation"
            )
        return {
            "seconds": self._seconds,
            "bytes": plugins.total(),
            "rss_before": self._rss,
            "rss_after": rss,
            "plugins": [{"plugin": name, "bytes": size} for name, size in plugins.most_common()],
            "lines": [
                self._line(*key) | {"bytes": size, "blocks": blocks[key]}
                for key, size in sizes.most_common(MAX_LINES)
                if size > 0
            ],
            "notes": self._notes,
        }

    def _line(self, location: CodeLocation, plugin: str | None) -> Json:
        file, line = location.file or "", location.line or 0
        if file in self._versions:
            sources = self._versions[file]
            texts = {location._replace(source=each).text(self._on_disk) for each in sources}
            text = texts.pop() if len(texts) == 1 else CHANGED
        else:
            if not (self._on_disk[file].is_unchanged or file in self._live_code):
                self._live_code[file] = list(_live_code(file))
            text = self._on_disk[file].line(line, self._live_code.get(file, ()))
        return {"file": file, "line": line, "plugin": plugin, "text": text.strip()[:240]}

    def _changes(self) -> Iterator[tuple[Iterable[tracemalloc.Frame], int, int]]:
        assert self._after is not None
        before = self._before or tracemalloc.Snapshot((), self._after.traceback_limit)
        for change in self._after.compare_to(before, "traceback"):
            yield change.traceback, change.size_diff, change.count_diff

    def _blame(
        self, inner_first: list[tracemalloc.Frame]
    ) -> tuple[CodeLocation, str | None] | None:
        """Return the line and the plugin that an allocation counts for.

        The line is the innermost that the user wrote, or else that of an installed package. The
        plugin is the innermost on the stack. What hotplug allocates for itself counts for none.
        """
        files = self._files
        stack = list(itertools.takewhile(lambda f: not f.filename.startswith(COMMAND), inner_first))
        plugin = next((files[f.filename].plugin for f in stack if f.filename in files), None)
        frame = next((f for f in stack if f.filename in files or is_users(f.filename)), None)
        if frame is None:
            frame = next((f for f in stack if not _is_plumbing(f.filename)), inner_first[0])
            if paths.is_machinery(frame.filename):
                return None
        location = files.get(frame.filename) or CodeLocation("", frame.filename)
        return location._replace(line=frame.lineno), plugin


def _live_code(file: str) -> Iterator[CodeType]:
    """Yield the code of a file that can still run: tracemalloc records only files and lines."""
    modules = (each for each in list(sys.modules.values()) if is_a(each, ModuleType))
    namespaces = [names for names in map(namespace_of, modules) if names.get("__file__") == file]
    codes = {frame.f_code for frame in running.frames()}
    holders = running.referrers(*namespaces) if namespaces else []
    codes |= {original_code(each) for each in holders if type(each) is FunctionType}
    for code in codes:
        if code.co_filename == file and not is_trampoline(code):
            yield from with_nested(code)


def _is_plumbing(file: str) -> bool:
    """Whether a file is the standard library's, or generated, as a dataclass's `__init__` is."""
    return file.startswith("<") or bool(in_stdlib(file))


def _start_tracemalloc(frames: int) -> None:
    """Start tracemalloc, but not for the allocator that threads use without the GIL.

    Before 3.13.2, a thread that waits for the GIL inside that allocator's hook crashes the
    process if tracemalloc stops meanwhile. zlib, lzma and every new thread allocate there.
    """
    if sys.version_info >= (3, 13, 2) or sys.implementation.name != "cpython":
        tracemalloc.start(frames)
        return
    allocator = (ctypes.c_void_p * 5)()
    ctypes.pythonapi.PyMem_GetAllocator(_RAW_DOMAIN, allocator)
    restore = ctypes.pythonapi.PyMem_SetAllocator
    tracemalloc.start(frames)
    restore(_RAW_DOMAIN, allocator)
