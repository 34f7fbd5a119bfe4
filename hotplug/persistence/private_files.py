"""Reads and locks files that only this user can have written."""

from __future__ import annotations

import contextlib
import errno
import os
import shlex
import stat
from collections.abc import Iterator

from hotplug.base import log
from hotplug.concurrency import file_lock, locks

LOCK_TIMEOUT = 5.0
_thread_locks = locks.rlocks_by_pid()


def check(path: str, status: os.stat_result) -> None:
    """Raise `PermissionError` if another user owns a file or folder, or can write to it."""
    if status.st_uid != os.geteuid():
        why = "another user owns it; name a folder of this user's, or one that is yet to be made"
    elif status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        why = f"other users can write to it; run `chmod go-w {shlex.quote(log.short_path(path))}`"
    else:
        return
    raise Untrusted(errno.EPERM, why, path)


class Untrusted(PermissionError):
    """Someone else could have put code into a file or folder. The message has the next step."""


def read(path: str, limit: int) -> bytes:
    """Raises `OSError`. It never waits, even if a pipe has taken the file's place."""
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW)
    try:
        status = os.fstat(descriptor)
        check(path, status)
        if not stat.S_ISREG(status.st_mode) or status.st_size > limit:
            raise OSError(errno.EINVAL, "it is not a file that hotplug wrote", path)
        with open(descriptor, "rb", closefd=False) as file:
            return file.read()
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def locked(path: str) -> Iterator[None]:
    """Keep other processes and threads out. Raises `OSError`."""
    with _thread_locks[os.getpid()], file_lock.locked(path, LOCK_TIMEOUT):
        yield
