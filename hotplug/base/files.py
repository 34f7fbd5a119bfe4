"""Writes files so that no reader sees one half done, and makes and compares file names."""

from __future__ import annotations

import contextlib
import os
import re
import stat
from collections.abc import Iterable

_MAX_NAME_LENGTH = 100


def is_inside(path: str, directory: str) -> bool:
    return path == directory or path.startswith(os.path.join(directory, ""))


def replace(
    path: str,
    data: bytes,
    temporary: str | None = None,
    *,
    mode: int | None = None,
    durable: bool = True,
) -> None:
    """Write a file in one step, by writing `temporary` and renaming that.

    With a `mode`, the file never has wider permissions. Without one, an existing file keeps its
    own. Pass `durable=False` if the file need not outlast a power cut: waiting for a disk is slow.
    """
    folder, name = os.path.split(path)
    temporary = temporary or os.path.join(folder, f".{name}.{os.urandom(4).hex()}.tmp")
    with contextlib.suppress(FileNotFoundError):
        os.unlink(temporary)
    flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
    try:
        with open(os.open(temporary, flags, 0o666 if mode is None else mode), "wb") as file:
            if mode is None:
                with contextlib.suppress(OSError):  # The file is new, or its mount has no modes.
                    os.fchmod(file.fileno(), stat.S_IMODE(os.stat(path).st_mode))
            file.write(data)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        os.replace(temporary, path)
    except BaseException:
        with contextlib.suppress(OSError):
            os.unlink(temporary)
        raise


def safe_names(names: Iterable[str], reserved: Iterable[str]) -> dict[str, str]:
    """Map each name to a safe file name. They differ even where the file system ignores case."""
    import hashlib  # It is slow to import, and `hotplug status` needs only `replace`.

    taken, found = set(reserved), {}
    for name in sorted(names):
        safe = re.sub(r"^[.-]|[^A-Za-z0-9_.-]", "_", name)[:_MAX_NAME_LENGTH]
        if safe != name or not safe or safe.lower() in taken:
            safe += "_" + hashlib.sha256(ascii(name).encode()).hexdigest()[:8]
        while safe.lower() in taken:
            safe += "_"
        taken.add(safe.lower())
        found[name] = safe
    return found
