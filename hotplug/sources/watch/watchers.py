"""Tells the loader where something happened, and lets other threads wake it."""

from __future__ import annotations

import os
import sys
from _queue import Empty, SimpleQueue
from collections.abc import Iterator
from typing import TYPE_CHECKING, Protocol

from hotplug.sources.watch.events import FileEvent

if TYPE_CHECKING:
    from watchdog.events import FileSystemEvent
    from watchdog.observers.api import ObservedWatch


class Watcher(Protocol):
    def watch(self, directories: dict[str, bool]) -> bool:
        """Watch exactly these, and say whether any is new. Raises `OSError` at a system limit."""

    def wait(self, timeout: float) -> list[FileEvent]:
        """Block until there are events, `wake` is called or the time is up."""

    def wake(self) -> None:
        """Safe from any thread, from a finalizer, and after `close`."""

    def close(self) -> None: ...

    def disown(self) -> None:
        """In a forked child: let go of it, without making the parent deaf."""


def open_watcher() -> Watcher:
    """The best watcher for this system. Raises `OSError` if it gives no events."""
    if sys.platform == "linux":
        from hotplug.sources.watch.inotify import InotifyWatcher

        return InotifyWatcher()
    return ObserverWatcher()


class NullWatcher:
    """Hears no events; the loader polls, or looks only when asked."""

    def __init__(self) -> None:
        self._inbox: SimpleQueue[FileEvent | None] = SimpleQueue()

    def watch(self, directories: dict[str, bool]) -> bool:
        return False

    def wait(self, timeout: float) -> list[FileEvent]:
        return [event for event in self._drain(timeout) if event]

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
    """watchdog's observer for the system: FSEvents or kqueue."""

    def __init__(self) -> None:
        from watchdog.observers import Observer

        super().__init__()
        self._observer = Observer()
        self._observer.start()
        self._watches: dict[tuple[str, int], ObservedWatch] = {}

    def watch(self, directories: dict[str, bool]) -> bool:
        # A watch dies silently with its directory, so each is known by its inode too.
        wanted = {(path, inode) for path in directories if (inode := _inode(path))}
        for key in self._watches.keys() - wanted:
            self._observer.unschedule(self._watches.pop(key))
        new = wanted - self._watches.keys()
        for key in new:
            try:
                self._watches[key] = self._observer.schedule(self, key[0])  # type: ignore[arg-type]
            except (FileNotFoundError, NotADirectoryError, PermissionError):
                continue
        return bool(new & self._watches.keys())

    def dispatch(self, event: FileSystemEvent) -> None:
        """Called by the observer, which would die of an exception."""
        kind = event.event_type
        if kind in ("opened", "closed_no_write") or (kind == "modified" and event.is_directory):
            return
        if type(event).__name__ == "EventsLostEvent":
            self._inbox.put(FileEvent("", "lost"))
        self._inbox.put(
            FileEvent(os.fsdecode(event.src_path), "whole" if kind == "closed" else "other")
        )
        if event.dest_path:
            self._inbox.put(FileEvent(os.fsdecode(event.dest_path), "whole"))

    def close(self) -> None:
        self._observer.stop()
        self._observer.join()


def _inode(path: str) -> int:
    try:
        return os.stat(path).st_ino
    except OSError:
        return 0
