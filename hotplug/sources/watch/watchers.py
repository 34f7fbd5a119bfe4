"""Tells the loader where something happened, and lets other threads wake it."""

from __future__ import annotations

import os
import sys
from _queue import Empty, SimpleQueue
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Protocol

from hotplug.sources.watch.events import FileEvent

if TYPE_CHECKING:
    from watchdog.events import FileSystemEvent
    from watchdog.observers.api import ObservedWatch

_IMPORTED_BY = os.getpid()


class Watcher(Protocol):
    """Reports events in directories. Only `wake` may be called from another thread."""

    def watch(self, directories: Mapping[str, bool | None]) -> list[str]:
        """Add or renew these watches, and return the directories that were not watched before.

        Each value says whether writes matter there, and `None` removes the watch. Raises `OSError`
        at a system limit.
        """

    def wait(self, timeout: float) -> list[FileEvent]:
        """Block until there are events, `wake` is called or the time is up."""

    def take(self) -> list[FileEvent]:
        """Return the events that have come, and leave a `wake` for the next `wait`."""

    def wake(self) -> None:
        """End a `wait`. This is safe from any thread, from a finalizer, and after `close`."""

    def close(self) -> None: ...

    def disown(self) -> None:
        """In a forked child: let go of the watcher, and leave the parent's watches as they are."""


def can_have_events() -> bool:
    """False in a forked child off Linux, because macOS kills one that uses FSEvents."""
    return sys.platform == "linux" or os.getpid() == _IMPORTED_BY


def open_watcher() -> Watcher:
    """The best watcher for this system. Raises `OSError` if it gives no events."""
    if sys.platform == "linux":
        from hotplug.sources.watch.inotify import InotifyWatcher

        return InotifyWatcher()
    return ObserverWatcher()


class NullWatcher:
    """The watcher of a host that polls, or scans only when asked. It can only be woken."""

    def __init__(self) -> None:
        self._inbox: SimpleQueue[FileEvent | None] = SimpleQueue()
        """Events, and `None` for a wake-up."""

    def watch(self, directories: Mapping[str, bool | None]) -> list[str]:
        return []

    def wait(self, timeout: float) -> list[FileEvent]:
        return [event for event in self._drain(timeout) if event]

    def take(self) -> list[FileEvent]:
        events = list(self._drain(0))
        if events:
            self.wake()  # `wake` counts on whatever is in the inbox to end the next `wait`.
        return [event for event in events if event]

    def _drain(self, timeout: float) -> Iterator[FileEvent | None]:
        try:
            yield self._inbox.get(timeout=timeout)
            while True:
                yield self._inbox.get_nowait()
        except Empty:
            return

    def wake(self) -> None:
        if self._inbox.empty():
            self._inbox.put(None)

    def close(self) -> None:
        return None

    def disown(self) -> None:
        return None


class ObserverWatcher(NullWatcher):
    """The watcher off Linux: watchdog's observer, which uses FSEvents or kqueue."""

    def __init__(self) -> None:
        from watchdog.observers import Observer

        super().__init__()
        self._observer = Observer()
        self._observer.start()
        self._watches: dict[str, tuple[int, ObservedWatch]] = {}
        """Each watch with its directory's inode, because it dies silently with that directory."""
        self._subfolders: dict[str, set[tuple[str, int]]] = {}

    def watch(self, directories: Mapping[str, bool | None]) -> list[str]:
        new = []
        for path, writes in directories.items():
            inode = None if writes is None else _inode(path)
            if path in self._watches and self._watches[path][0] != inode:
                self._observer.unschedule(self._watches.pop(path)[1])
                self._subfolders.pop(path, None)
            if inode is not None and path not in self._watches and self._add(path, inode):
                new.append(path)
        return new

    def _add(self, path: str, inode: int) -> bool:
        self._subfolders[path] = _list_subfolders(path)
        try:
            self._watches[path] = inode, self._observer.schedule(self, path)  # type: ignore[arg-type]
        except (FileNotFoundError, NotADirectoryError, PermissionError):
            del self._subfolders[path]
            return False
        return True

    def dispatch(self, event: FileSystemEvent) -> None:
        """Take an event on the observer's thread, which would die of an exception."""
        kind, path = event.event_type, os.fsdecode(event.src_path)
        if type(event).__name__ == "EventsLostEvent":
            self._inbox.put(FileEvent("", "lost"))
        elif kind == "modified" and event.is_directory:
            self._report_subfolders(path)
        elif kind == "closed":
            self._inbox.put(FileEvent(path, "whole"))
        elif kind not in ("opened", "closed_no_write"):
            self._inbox.put(FileEvent(path, "deleted" if kind == "deleted" else "other"))
            if event.dest_path:
                self._inbox.put(FileEvent(os.fsdecode(event.dest_path), "whole"))

    def _report_subfolders(self, directory: str) -> None:
        """macOS reports a subfolder that comes or goes only as a change of its parent."""
        if (before := self._subfolders.get(directory)) is not None:
            after = self._subfolders[directory] = _list_subfolders(directory)
            for path, _ in before ^ after:
                self._inbox.put(FileEvent(path, "other"))

    def close(self) -> None:
        self._observer.stop()
        self._observer.join()


def _list_subfolders(directory: str) -> set[tuple[str, int]]:
    """The path and inode of each subfolder and symlink."""
    try:
        with os.scandir(directory) as entries:
            return {(e.path, e.inode()) for e in entries if not e.is_file(follow_symlinks=False)}
    except OSError:
        return set()


def _inode(path: str) -> int | None:
    try:
        return os.stat(path).st_ino
    except OSError:
        return None
