"""Lists a program's tasks and greenlets again and again, at a small cost each time."""

from __future__ import annotations

import sys
import time
import weakref
from collections.abc import Callable
from typing import Any

from hotplug.instruments.stack import greenlets, tasks

_SEARCH_SHARE = 0.005
"""The share of the time that one kind of search through all objects may take."""


class _Searched:
    """Objects that only a search of the whole heap finds. They are not kept alive."""

    def __init__(self, search: Callable[[], list[Any]]) -> None:
        self._search, self._next_search = search, 0.0
        self._found: set[weakref.ref[Any]] = set()

    def add(self, found: object) -> None:
        """Add one that has become known in another way. Any thread may call this."""
        self._found.add(weakref.ref(found, self._found.discard))

    def references(self) -> list[weakref.ref[Any]]:
        if time.monotonic() >= self._next_search:
            began = time.thread_time()
            for each in self._search():
                self.add(each)
            self._next_search = time.monotonic() + (time.thread_time() - began) / _SEARCH_SHARE
        return list(self._found)

    def clear(self) -> None:
        self._found.clear()


class Finder:
    """Lists tasks and greenlets. A list may also hold some that have ended."""

    def __init__(self) -> None:
        self._loops = _Searched(tasks.all_loops)
        self._greenlets = _Searched(greenlets.all_greenlets)
        self._gevent: Any = None

    def tasks(self) -> list[Callable[[], Any]]:
        """Return a weak reference to each task."""
        if not tasks.has_asyncio():
            return []
        if sys.version_info < (3, 14):
            return tasks.listed_references()
        for loop in tasks.running_loops():
            self._loops.add(loop)
        loops = filter(None, (reference() for reference in self._loops.references()))
        all_tasks = sys.modules["asyncio.tasks"].all_tasks
        return [each for loop in loops for each in map(weakref.ref, all_tasks(loop))]

    def greenlets(self) -> list[weakref.ref[Any]]:
        """Return a weak reference to each greenlet. gevent announces its own as they start."""
        if self._gevent is None and (kind := getattr(sys.modules.get("gevent"), "Greenlet", None)):
            self._gevent = kind
            kind.add_spawn_callback(self._greenlets.add)
        return self._greenlets.references() if "greenlet" in sys.modules else []

    def close(self) -> None:
        if self._gevent is not None:
            self._gevent.remove_spawn_callback(self._greenlets.add)
        self._loops.clear()
        self._greenlets.clear()
