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
from collections.abc import Iterator
from select import POLLIN
from typing import Any

from watchdog.observers import inotify_c
from watchdog.observers.inotify_c import InotifyConstants as In

from hotplug.concurrency import threads
from hotplug.sources.watch.events import FileEvent

_NAMES = In.IN_CREATE | In.IN_DELETE | In.IN_MOVE | In.IN_DELETE_SELF | In.IN_MOVE_SELF
_WRITES = In.IN_MODIFY | In.IN_CLOSE_WRITE | In.IN_ATTRIB
_HEADER = struct.Struct("iIII")
_LIMITS = {
    errno.ENOSPC: "the inotify watch limit is reached; raise fs.inotify.max_user_watches",
    errno.EMFILE: "the inotify instance limit is reached; raise fs.inotify.max_user_instances",
}


class _Pipe:
    """Closed when the last user lets go, so that a late `wake` cannot hit a reused descriptor."""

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
        for descriptor in (self.read, self.write) if self.is_ours() else ():
            try:  # noqa: SIM105 - contextlib may be gone at interpreter exit
                close(descriptor)  # type: ignore[operator]
            except failure:
                pass


class InotifyWatcher:
    def __init__(self) -> None:
        pipe = _Pipe()
        self._descriptor = inotify_c.inotify_init()
        if self._descriptor < 0:
            raise _error()
        os.set_inheritable(self._descriptor, False)
        self._pipe: _Pipe | None = pipe
        self._wake_end = pipe.read
        self._paths: dict[int, list[str]] = {}
        self._poll = threads.native_poll()
        self._poll.register(self._descriptor, POLLIN)
        self._poll.register(pipe.read, POLLIN)

    def watch(self, directories: dict[str, bool]) -> bool:
        # Adding a watch again is harmless, and revives one whose directory was replaced.
        paths: dict[int, list[str]] = {}
        for path, writes in directories.items():
            mask = _NAMES | In.IN_ONLYDIR | In.IN_MASK_ADD | (_WRITES if writes else 0)
            watch = inotify_c.inotify_add_watch(self._descriptor, os.fsencode(path), mask)
            if watch >= 0:
                paths.setdefault(watch, []).append(path)
            elif ctypes.get_errno() in (errno.ENOSPC, errno.ENOMEM):
                self._paths |= paths
                raise _error()
        for old in self._paths.keys() - paths.keys():
            inotify_c.inotify_rm_watch(self._descriptor, inotify_c.WatchDescriptor(old))
        is_new = any(self._paths.get(watch) != found for watch, found in paths.items())
        self._paths = paths
        return is_new

    def wait(self, timeout: float) -> list[FileEvent]:
        events: list[FileEvent] = []
        for descriptor, _ in self._poll.poll(timeout * 1000):
            if self._pipe and not self._pipe.is_ours():
                raise OSError(errno.EBADF, "the program has closed the watcher's descriptors")
            data = os.read(descriptor, 65536)
            if descriptor != self._wake_end:
                events += self._parse(data)
        return events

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
                else:
                    yield FileEvent(path, "writing" if mask & In.IN_MODIFY else "other")

    def wake(self) -> None:
        if (pipe := self._pipe) and pipe.is_ours():
            with contextlib.suppress(OSError):  # a full pipe wakes the loader just as well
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
