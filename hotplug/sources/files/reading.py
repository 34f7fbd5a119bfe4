"""Reads a source file only when it is whole.

On Linux the kernel knows whether anyone has a file open for writing: it refuses a read lease
then. That holds whatever events were lost. Where no lease can be had (another user's file, a
network mount, another system), the last event decides, or else the file must be still for a while.
"""

from __future__ import annotations

import errno
import functools
import os
import signal
import stat
import sys
import time
from typing import NamedTuple

from hotplug.base.errors import LoadError, Problem
from hotplug.sources.files.permissions import is_exposed

MAX_BYTES = 8 * 1024 * 1024
STILL = 2.0
"""Seconds without a change after which a file is taken as whole, even if it is open."""

_REMOTE = (
    *("nfs", "cifs", "smb", "9p", "fuse", "virtiofs", "drvfs", "vboxsf", "prl_fs"),
    *("fakeowner", "ceph", "lustre", "gpfs", "afs", "beegfs"),
)

Signature = tuple[int, ...]


class FileContents(NamedTuple):
    """The bytes of a file, and what was known of the file when they were read."""

    data: bytes
    signature: Signature
    reliable: bool
    """False if a later write could leave the signature as it is, within one clock tick."""
    open: bool | None
    """Whether a writer has it open; `None` if the system does not tell."""
    exposed: bool
    """Whether every user can write to it."""


def signature(status: os.stat_result) -> Signature:
    # ctime cannot be set back, so it exposes a same-size edit that restores the mtime.
    return status.st_ino, status.st_dev, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def is_reliable(status: os.stat_result, now: float) -> bool:
    """Whether the file is old enough that any later write must give it another ctime."""
    return now - status.st_ctime > (0.02 if status.st_ctime_ns % 1_000_000_000 else STILL)


def is_current(known: FileContents, path: str) -> bool:
    """Whether reading the file again would give the same."""
    try:
        return known.reliable and signature(os.stat(path)) == known.signature
    except OSError:
        return False  # Only a read can tell whether the file is absent or unreadable.


def read(path: str, shown: str, limit: int = MAX_BYTES) -> FileContents | None:
    """`None` if no regular file is there. `shown` is the path by which the user knows it."""
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
    except OSError as error:
        if error.errno in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.ENXIO):
            return None
        raise
    try:
        return _read_open(descriptor, path, shown, limit)
    finally:
        os.close(descriptor)


def _read_open(descriptor: int, path: str, shown: str, limit: int) -> FileContents | None:
    status = os.fstat(descriptor)
    if not stat.S_ISREG(status.st_mode):
        return None
    local = _is_local(status.st_dev)
    now = time.time()
    age = now - status.st_ctime
    leased = None if age > STILL and local else _lease(descriptor)
    try:
        data = _contents(descriptor, status.st_size, shown, limit)
        unchanged = signature(os.fstat(descriptor)) == signature(status)
    finally:
        if leased:
            _release(descriptor)
    is_open: bool | None
    if not unchanged or leased is False:
        is_open = True
    else:
        is_open = False if local and (leased or age > STILL) else None
    exposed = is_exposed(path, status.st_mode)
    return FileContents(data, signature(status), is_reliable(status, now), is_open, exposed)


def _contents(descriptor: int, size: int, shown: str, limit: int) -> bytes:
    if size > limit:
        message = (
            f"the file has {size:,} bytes, and the limit for a source file is 8 MiB; "
            "move its data to a file of its own"
        )
        raise LoadError(Problem("too-large", message, shown))
    data = os.read(descriptor, size)
    while len(data) < size and (more := os.read(descriptor, size - len(data))):
        data += more
    return data


if sys.platform == "linux":
    import fcntl

    def _lease(descriptor: int) -> bool | None:
        """True if granted, False if a writer has the file open, `None` if there is no telling."""
        try:
            # A writer who arrives meanwhile waits, and we get a signal. The usual one, SIGIO,
            # would end the process; SIGURG is ignored.
            fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGURG)
            fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_RDLCK)
        except OSError as error:
            refused = error.errno == errno.EAGAIN and _is_local(os.fstat(descriptor).st_dev)
            return False if refused else None
        return True

    def _release(descriptor: int) -> None:
        # Closing is not enough: a child forked meanwhile would keep the lease.
        try:
            fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_UNLCK)
        except OSError:
            return

else:

    def _lease(descriptor: int) -> bool | None:
        return None

    def _release(descriptor: int) -> None:
        return None


@functools.lru_cache(maxsize=64)
def _is_local(device: int) -> bool:
    """False for a mount whose writers, and clock, may be on another machine."""
    number = f"{os.major(device)}:{os.minor(device)}"
    try:
        with open("/proc/self/mountinfo", encoding="utf-8", errors="replace") as mounts:
            kinds = [row.partition(" - ")[2] for row in mounts if row.split()[2] == number]
    except (OSError, IndexError):
        return True
    return not any(kind.startswith(_REMOTE) for kind in kinds)
