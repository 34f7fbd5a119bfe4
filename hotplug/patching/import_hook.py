"""Notices the moment at which a target comes to exist, so that its first call is wrapped too."""

from __future__ import annotations

import contextlib
import sys
import threading
import time
from collections.abc import Callable, Collection, Sequence
from importlib.machinery import ModuleSpec
from types import FrameType, ModuleType
from typing import Any

from hotplug.base import log

_SCRIPT_TIMEOUT = 10.0
"""How long a script is followed line by line. After that, the host polls for its functions."""


class Imports:
    """A finder that finds nothing itself, and calls `notify` when an expected module has run."""

    def __init__(self, notify: Callable[[], None]) -> None:
        self._notify = notify
        self._modules: Collection[str] = ()

    def expect(self, modules: Collection[str]) -> None:
        self._modules = modules
        if self in sys.meta_path and (not modules or sys.meta_path[0] is not self):
            # This makes a new list, or an import that is going through the old one would skip a
            # finder.
            sys.meta_path = [finder for finder in sys.meta_path if finder is not self]
        if modules and self not in sys.meta_path:
            sys.meta_path.insert(0, self)

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in self._modules or self not in (finders := list(sys.meta_path)):
            return None
        for finder in finders[finders.index(self) + 1 :]:
            if hasattr(finder, "find_spec") and (spec := finder.find_spec(name, path, target)):
                if hasattr(spec.loader, "exec_module"):
                    loader: Any = _NotifyingLoader(spec, self._notify)
                    spec.loader = loader
                return spec
        return None


class _NotifyingLoader:
    """A proxy for a module's loader. It puts the real one back before the module runs."""

    def __init__(self, spec: ModuleSpec, notify: Callable[[], None]) -> None:
        self._spec, self._notify = spec, notify
        self._loader: Any = spec.loader

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_loader"), name)

    def exec_module(self, module: ModuleType) -> None:
        if self._spec.loader is self:  # type: ignore[comparison-overlap]
            self._spec.loader = module.__loader__ = self._loader
        self._loader.exec_module(module)
        _notify_safely(self._notify)


def follow_script(has_arrived: Callable[[], bool], notify: Callable[[], bool]) -> None:
    """Watch the top-level lines of `__main__`, which never finishes as an import does.

    `notify` is called whenever `has_arrived` is true, and says whether more is to come. Only the
    main thread can do this, and it leaves a debugger's or coverage's trace function alone.
    """
    if threading.current_thread() is not threading.main_thread() or sys.gettrace():
        return
    deadline = time.monotonic() + _SCRIPT_TIMEOUT

    def on_line(frame: FrameType, event: str, _: object) -> Any:
        with contextlib.suppress(Exception):
            is_over = event == "return" or time.monotonic() > deadline
            if not is_over and (not has_arrived() or notify()):
                return on_line
            notify()
        frame.f_trace = None
        return stop()

    def on_call(frame: FrameType, event: str, _: object) -> Any:
        if time.monotonic() > deadline:
            return stop()
        return on_line if _is_script(frame) else None

    def stop() -> None:
        if sys.gettrace() is on_call:
            sys.settrace(None)

    frame: FrameType | None = sys._getframe()
    while frame:
        if _is_script(frame):
            frame.f_trace = on_line
        frame = frame.f_back
    sys.settrace(on_call)


def _is_script(frame: FrameType) -> bool:
    return frame.f_code.co_name == "<module>" and frame.f_globals is vars(sys.modules["__main__"])


def _notify_safely(notify: Callable[[], None]) -> None:
    try:
        notify()
    except Exception:
        log.internal_error("wrapping a function of a module that was just imported")
