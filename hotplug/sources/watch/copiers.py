"""Finds out whether a tool that copies many files is running.

When `cp -r` closes its first file, the events are those of a single save. Waiting to see whether
more follows would slow every save, so on Linux we ask /proc instead. Such a tool has only just
started, and so it has one of the newest process ids.
"""

from __future__ import annotations

import os

_TOOLS = frozenset(b"cp git tar bsdtar gzip xz zstd unzip rsync install mv".split())
_BUSY_STATES = (b"R", b"D")
_PIPED_TOOLS = (b"tar", b"bsdtar")
"""These are at work even while they sleep: they wait for a decompressor or for a download."""
_MAX_CANDIDATES = 32


class Copiers:
    """The copying tools that have started since the last batch of changes."""

    def __init__(self) -> None:
        self._newest = 0
        self._pids: list[int] = []

    def are_at_work(self) -> bool:
        """This is false where /proc does not show the tool, as from inside a container."""
        at_work = {pid: _is_at_work(pid) for pid in (*self._pids, *self._new_pids())}
        self._pids = [pid for pid, answer in at_work.items() if answer is not None]
        return any(at_work.values())

    def forget(self) -> None:
        """Ignore the tools found so far, so that an unrelated backup delays at most one save."""
        self._pids = []

    def _new_pids(self) -> range:
        last_word = _read("/proc/loadavg").strip().rpartition(b" ")[2]
        before, self._newest = self._newest, int(last_word) if last_word.isdigit() else 0
        if before > self._newest:  # The ids have wrapped round.
            before = 0
        return range(max(before, self._newest - _MAX_CANDIDATES) + 1, self._newest + 1)


def _is_at_work(pid: int) -> bool | None:
    """Return `None` if the process is no copier at all."""
    name, _, rest = _read(f"/proc/{pid}/stat").partition(b"(")[2].rpartition(b") ")
    if name not in _TOOLS:
        return None
    return rest[:1] in _BUSY_STATES or (rest[:1] == b"S" and name in _PIPED_TOOLS)


def _read(path: str) -> bytes:
    try:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            return os.read(descriptor, 128)
        finally:
            os.close(descriptor)
    except OSError:
        return b""
