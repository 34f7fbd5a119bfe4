"""Gives the memory that the process holds but does not use back to the system."""

from __future__ import annotations

import contextlib
import gc
import mmap
import os
import resource
import sys
import sysconfig
from collections.abc import Iterator
from typing import Any

_WORTH_TRIMMING = 1 << 20


def resident_bytes() -> int | None:
    if sys.platform != "linux":
        return _ask_ps()
    try:
        with open("/proc/self/statm", "rb") as stream:
            return int(stream.read().split()[1]) * mmap.PAGESIZE
    except (OSError, ValueError):
        return None


def _ask_ps() -> int | None:
    import subprocess

    try:
        command = ["ps", "-o", "rss=", "-p", str(os.getpid())]
        return int(subprocess.run(command, capture_output=True, timeout=5).stdout) * 1024
    except (OSError, ValueError, subprocess.SubprocessError):
        return None


def roughly_resident() -> int:
    """Return the resident bytes, cheaply enough to poll.

    Where the exact figure needs `ps`, this is the most that the process has ever held.
    """
    if sys.platform == "linux":
        return resident_bytes() or 0
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024


@contextlib.contextmanager
def giving_back() -> Iterator[None]:
    """Trim the allocator if the process has grown in the block.

    glibc keeps what a thread has freed in that thread's arena, and each attachment has new threads.
    """
    before = roughly_resident()
    yield
    if roughly_resident() - before > _WORTH_TRIMMING:
        _trim_allocator()


def trim() -> dict[str, Any]:
    before = resident_bytes()
    collected = gc.collect()
    device = _empty_torch_cache()
    is_trimmed = _trim_allocator()
    after = resident_bytes()
    notes = [] if is_trimmed else ["this system's allocator cannot be asked to trim"]
    if sysconfig.get_config_var("Py_GIL_DISABLED"):
        notes.append("a free-threaded Python keeps its objects in a heap that cannot be trimmed")
    return {
        "rss_before": before,
        "rss_after": after,
        "freed_bytes": None if before is None or after is None else max(before - after, 0),
        "collected": collected,
        "allocator": is_trimmed,
        "torch_bytes": device,
        "notes": notes,
    }


def _trim_allocator() -> bool:
    """Ask the allocator to give free pages back, and return whether it could be asked.

    glibc and macOS can be. musl gives memory back by itself.
    """
    try:
        import ctypes
    except ImportError:
        return False
    library = ctypes.CDLL(None)
    if hasattr(library, "malloc_trim"):
        library.malloc_trim(ctypes.c_size_t(0))
    elif hasattr(library, "malloc_zone_pressure_relief"):
        library.malloc_zone_pressure_relief(None, ctypes.c_size_t(0))
    else:
        return False
    return True


def _empty_torch_cache() -> int | None:
    """Return the device bytes given back, or `None` without torch. No unused device is started."""
    torch = sys.modules.get("torch")
    if not hasattr(torch, "cuda"):
        return None
    freed = 0
    for name in ("cuda", "xpu"):
        kind: Any = getattr(torch, name, None)
        if hasattr(kind, "is_initialized") and kind.is_initialized():
            freed += _reserved(kind)
            kind.empty_cache()
            freed -= _reserved(kind)
    return max(freed, 0)


def _reserved(kind: Any) -> int:
    return sum(kind.memory_reserved(device) for device in range(kind.device_count()))
