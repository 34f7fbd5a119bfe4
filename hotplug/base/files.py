"""Writing files that no reader ever sees half done, under names that are safe."""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
import stat
from collections.abc import Iterable

_LONGEST_NAME = 100


def replace(path: str, data: bytes, temporary: str | None = None) -> None:
    """Write a file in one step. It keeps its permissions, if it exists."""
    folder, name = os.path.split(path)
    temporary = temporary or os.path.join(folder, f".{name}.{os.urandom(4).hex()}.tmp")
    with contextlib.suppress(FileNotFoundError):
        os.unlink(temporary)
    try:
        with open(temporary, "xb") as file:
            with contextlib.suppress(OSError):  # it is new, or the mount has no modes
                os.fchmod(file.fileno(), stat.S_IMODE(os.stat(path).st_mode))
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        os.replace(temporary, path)
    except BaseException:
        with contextlib.suppress(OSError):
            os.unlink(temporary)
        raise


def safe_names(names: Iterable[str], reserved: Iterable[str]) -> dict[str, str]:
    """A file name for each, distinct even where the file system ignores case."""
    taken, found = set(reserved), {}
    for name in sorted(names):
        safe = re.sub(r"^[.-]|[^A-Za-z0-9_.-]", "_", name)[:_LONGEST_NAME]
        if safe != name or not safe or safe.lower() in taken:
            safe += "_" + hashlib.sha256(ascii(name).encode()).hexdigest()[:8]
        while safe.lower() in taken:
            safe += "_"
        taken.add(safe.lower())
        found[name] = safe
    return found
