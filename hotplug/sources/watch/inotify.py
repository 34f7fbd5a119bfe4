"""Linux events, through watchdog's inotify bindings, read on the loader's own thread.

watchdog's observer would pass each event through four threads, hold all events back for 500 ms
behind a file that is moved away, and not survive a fork. A descriptor has none of these faults.
"""

from __future__ import annotations

import contextlib
import ctypes
import errno
import os
import struct
from collections.abc import Iterator, Mapping
from select import POLLIN
from typing import Any

from watchdog.observers import inotify_c
from watchdog.observers.inotify_c import InotifyConstants as In

from hotplug.concurrency import threads
from hotplug.sources.watch.events import FileEvent

_NAMES = In.IN_CREATE | In.IN_DELETE | In.IN_MOVE | In.IN_DELETE_SELF | In.IN_MOVE_SELF
_WRITES = In.IN_MODIFY | In.IN_CLOSE_WRITE | In.IN_ATTRIB
_HEADER = struct.Struct("iIII")
_MAX_READS = 16
"""Enough reads to empty a full queue of the default size. A flood must not hold the loader."""
_LIMITS = {
    errno.ENOSPC: "the inotify watch limit is reached; raise fs.inotify.max_user_watches",
    errno.EMFILE: "the inotify instance limit is reached; raise fs.inotify.max_user_instances",
}


class _WakePipe:
    """The pipe that wakes a watcher.

    It is closed only when the last user lets go, so a late `wake` cannot hit a reused descriptor.
    """

    read = write = -1

    def __init__(self) -> None:
        self.read, self.write = os.pipe()
        os.set_blocking(self.write, False)
        self._inode = os.fstat(self.write).st_ino

    def is_ours(self, fstat: Any = os.fstat, failure: type[OSError] = OSError) -> bool:
        """False once a daemon has closed every descriptor: the numbers may now be its own."""
        try:
            return bool(fstat(self.write).st_ino == self._inode)
        except failure:
            return False

    def __del__(self, close: object = os.close, failure: type[OSError] = OSError) -> None:
        if not self.is_ours():
            return
        for descriptor in (self.read, self.write):
            try:  # noqa: SIM105 - contextlib may be gone at interpreter exit
                close(descriptor)  # type: ignore[operator]
            except failure:
                pass


class InotifyWatcher:
    """The watcher on Linux: one inotify descriptor, and a pipe by which other threads wake it."""

    def __init__(self) -> None:
        pipe = _WakePipe()
        self._descriptor = inotify_c.inotify_init()
        if self._descriptor < 0:
            raise _error()
        os.set_inheritable(self._descriptor, False)
        self._pipe: _WakePipe | None = pipe
        self._wake_end = pipe.read
        self._watches: dict[str, int] = {}
        self._paths: dict[int, list[str]] = {}
        """The paths of each watch. One directory can have several, for a while after a rename."""
        self._poll = threads.native_poll()
        self._poll.register(self._descriptor, POLLIN)
        self._poll.register(pipe.read, POLLIN)

    def watch(self, directories: Mapping[str, bool | None]) -> list[str]:
        new = []
        for path, writes in directories.items():
            watch = None if writes is None else self._add(path, writes)
            if watch == self._watches.get(path):
                continue
            self._remove(path)
            if watch is not None:
                self._watches[path] = watch
                self._paths.setdefault(watch, []).append(path)
                new.append(path)
        return new

    def _add(self, path: str, writes: bool) -> int | None:
        """Adding a watch again is harmless, and revives one whose directory was replaced."""
        mask = _NAMES | In.IN_ONLYDIR | In.IN_MASK_ADD | (_WRITES if writes else 0)
        watch: int = inotify_c.inotify_add_watch(self._descriptor, os.fsencode(path), mask)
        if watch < 0 and ctypes.get_errno() in (errno.ENOSPC, errno.ENOMEM):
            raise _error()
        return watch if watch >= 0 else None

    def _remove(self, path: str) -> None:
        if (watch := self._watches.pop(path, None)) is None:
            return
        self._paths[watch].remove(path)
        if not self._paths[watch]:
            del self._paths[watch]
            inotify_c.inotify_rm_watch(self._descriptor, watch)  # type: ignore[arg-type]

    def wait(self, timeout: float) -> list[FileEvent]:
        events: list[FileEvent] = []
        for descriptor, _ in self._poll.poll(timeout * 1000):
            data = self._read(descriptor)
            if descriptor != self._wake_end:
                events += self._parse(data)
        return events

    def take(self) -> list[FileEvent]:
        events: list[FileEvent] = []
        for _ in range(_MAX_READS):
            if all(descriptor != self._descriptor for descriptor, _ in self._poll.poll(0)):
                break
            events += self._parse(self._read(self._descriptor))
        return events

    def _read(self, descriptor: int) -> bytes:
        if self._pipe and not self._pipe.is_ours():
            raise OSError(errno.EBADF, "the program has closed the watcher's descriptors")
        return os.read(descriptor, 65536)

    def _parse(self, data: bytes) -> Iterator[FileEvent]:
        offset = 0
        while offset < len(data):
            watch, mask, _, size = _HEADER.unpack_from(data, offset)
            offset += _HEADER.size + size
            name = os.fsdecode(data[offset - size : offset].rstrip(b"\0"))
            if mask & In.IN_Q_OVERFLOW:
                yield FileEvent("", "lost")
            for directory in self._paths.get(watch, ()):
                path = os.path.join(directory, name) if name else directory
                if mask & (In.IN_CLOSE_WRITE | In.IN_MOVED_TO):
                    yield FileEvent(path, "whole")
                elif mask & In.IN_DELETE:
                    yield FileEvent(path, "deleted")
                else:
                    yield FileEvent(path, "writing" if mask & In.IN_MODIFY else "other")

    def wake(self) -> None:
        if (pipe := self._pipe) and pipe.is_ours():
            with contextlib.suppress(OSError):  # A full pipe wakes the loader just as well.
                os.write(pipe.write, b"!")

    def close(self) -> None:
        pipe, self._pipe = self._pipe, None
        if pipe and pipe.is_ours():
            with contextlib.suppress(OSError):
                os.close(self._descriptor)

    disown = close


def _error() -> OSError:
    code = ctypes.get_errno()
    return OSError(code, _LIMITS.get(code) or os.strerror(code))
