"""Keeps the caches of well-known libraries from answering for one generation with another's code.

Each of them assumes that a module is loaded once, and that its file holds the code that runs.
This module imports none of the libraries: it acts on those that the process has imported.
"""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

from hotplug.base import log
from hotplug.base.origin import MARK, origin_of


def clear_typing() -> None:
    """Empty the caches of `typing`.

    They give every module the same `List["Item"]`, which remembers the first class that it named.
    """
    for clear in getattr(sys.modules.get("typing"), "_cleanups", ()):
        clear()


def clear_holders() -> None:
    """Empty the caches that would keep a retired generation in memory.

    `typing` keeps `Optional[PluginClass]` and the like. FastAPI keeps what it has worked out about
    thousands of endpoints and models, and simply works it out again.
    """
    clear_typing()
    for name in ("fastapi.dependencies.models", "fastapi._compat"):
        for value in list(getattr(sys.modules.get(name), "__dict__", {}).values()):
            if isinstance(value, functools._lru_cache_wrapper):
                value.cache_clear()


def adapt_disk_caches() -> None:
    """Make numba and joblib go by the source that was loaded. Each is adapted only once."""
    for name in tuple(_unadapted):
        module = sys.modules.get(name)
        if module is None or getattr(module.__spec__, "_initializing", False):
            continue
        try:
            if adapt := _unadapted.pop(name, None):
                adapt(module)
        except AttributeError:
            log.warning(
                f"this version of {name.partition('.')[0]} is unknown to hotplug, so its disk "
                "cache may answer with the wrong generation's code; do not use it in plugins"
            )


def _adapt_numba(caching: Any) -> None:
    """numba stamps compiled code with the file on disk. Stamp it with the generation's source."""
    ordinary = caching.CacheImpl.__init__

    @functools.wraps(ordinary)
    def initialise(self: Any, py_func: Any) -> None:
        ordinary(self, py_func)
        if generation := getattr(py_func, "__globals__", {}).get(MARK):
            # The digests cover its helpers too, since numba compiles their values in.
            stamp = sorted(each.unit.sha256 for each in generation.import_closure())
            self.locator.get_source_stamp = lambda: stamp

    caching.CacheImpl.__init__ = initialise


def _adapt_joblib(memory: Any) -> None:
    """joblib reads a function's text from the file on disk. Give it the text that was loaded."""
    ordinary = memory.get_func_code

    @functools.wraps(ordinary)
    def get_func_code(function: Any) -> Any:
        origin = origin_of(getattr(function, "__globals__", {}))
        if origin is None:
            return ordinary(function)
        file, line = function.__code__.co_filename, function.__code__.co_firstlineno
        lines = origin.lines(file)[line - 1 :]
        return ("".join(inspect.getblock(lines)), file, line) if lines else ordinary(function)

    memory.get_func_code = get_func_code


_unadapted: dict[str, Callable[[Any], None]] = {
    "numba.core.caching": _adapt_numba,
    "joblib.memory": _adapt_joblib,
}
