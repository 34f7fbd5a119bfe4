"""What the tracer reads from live frames: whose code they run, and who called them."""

from __future__ import annotations

import dis
import functools
import itertools
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

from hotplug.base import paths
from hotplug.base.origin import MARK
from hotplug.hooks.dispatch import failures
from hotplug.instruments.builtin.trace.records import CodeLocation, location_of
from hotplug.instruments.builtin.trace.targets import is_hook_point
from hotplug.patching.layers import is_trampoline

_LEAF_MACHINERY = (*paths.FOUNDATIONS, failures.__file__, "<frozen import")
_MAX_CALLERS = 4
SEND_TO_YIELD = 6
"""Within one `await`, the instruction that suspends is at most this many bytes after the `SEND`."""
_RESUME, _AFTER_AWAIT = dis.opmap["RESUME"], 3
_THREAD_START, _TASK_START = "Thread._bootstrap_inner", "Handle._run"

_is_machinery = functools.lru_cache(maxsize=1024)(paths.is_machinery)
_is_library = functools.lru_cache(maxsize=1024)(paths.is_library)


def is_hidden(frame: FrameType) -> bool:
    """Whether a frame is hotplug's own, and so not shown. A hook point's frame is shown."""
    code = frame.f_code
    if is_trampoline(code):
        return True
    return _is_machinery(code.co_filename) and not (MARK in frame.f_globals or is_hook_point(code))


def ends_tree(frame: FrameType) -> bool:
    """Whether a frame is machinery whose callees never belong in a call tree."""
    return frame.f_code.co_filename.startswith(_LEAF_MACHINERY)


def is_library(frame: FrameType) -> bool:
    """Whether it runs installed or generated code, and neither a plugin nor a hook point."""
    file = frame.f_code.co_filename
    is_installed = _is_library(file) or file.startswith("<")
    return is_installed and not (MARK in frame.f_globals or is_hook_point(frame.f_code))


def is_awaiting(frame: FrameType) -> bool:
    """Whether a frame that is being suspended is at an `await`, and not at a `yield`."""
    code, at = frame.f_code.co_code, frame.f_lasti
    if code[at] != _RESUME:  # On Python 3.13.0 the frame has already moved on to the `RESUME`.
        at += 2
    return code[at] == _RESUME and code[at + 1] & _AFTER_AWAIT == _AFTER_AWAIT


def package_of(frame: FrameType) -> str:
    name = frame.f_globals.get("__name__")
    return name.partition(".")[0] if isinstance(name, str) else ""


def callers_of(frame: FrameType) -> list[CodeLocation]:
    shown = (f for f in _above(frame) if not is_hidden(f) and not is_hook_point(f.f_code))
    return [location_of(each, each.f_lineno) for each in itertools.islice(shown, _MAX_CALLERS)]


def _above(frame: FrameType) -> Iterator[FrameType]:
    """Yield a frame's callers, down to hotplug's command or the start of the thread or task."""
    while frame.f_back is not None and frame.f_code.co_qualname != _TASK_START:
        frame = frame.f_back
        code = frame.f_code
        if code.co_filename.startswith(paths.COMMAND) or code.co_qualname == _THREAD_START:
            return
        yield frame


def task_name() -> str | None:
    asyncio: Any = sys.modules.get("asyncio")
    if not hasattr(asyncio, "current_task") or asyncio._get_running_loop() is None:
        return None
    task = asyncio.current_task()
    return None if task is None else str(task.get_name())
