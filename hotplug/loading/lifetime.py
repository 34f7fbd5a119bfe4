"""What a generation has asked the host to keep, run and clean up. The host does the running."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Container
from typing import Any, NamedTuple

from hotplug.concurrency import locks
from hotplug.concurrency.locks import wait_until

Callback = Callable[..., Any]


class JobRequest(NamedTuple):
    function: Callback
    once: bool


class Kept:
    def __init__(self, value: Any, per_process: bool) -> None:
        self.value = value
        self.per_process = per_process
        self.is_inherited = False
        """Made by the parent of this process, which is the one to close it."""
        self.holders: dict[Lifetime, Callback | None] = {}
        """The generations that asked for it, each with the `close` that it gave."""


class KeepStore:
    """One plugin's kept values. `lock` guards both dicts, and is not held round a factory."""

    def __init__(self) -> None:
        self.lock = locks.native_rlock()
        self.values: dict[str, Kept] = {}
        self.making: dict[str, tuple[Lifetime, int]] = {}
        """Who is running each key's factory, and on which thread."""
        self.live: Lifetime | None = None
        self.is_wanted = True
        """False once the plugin's source is gone, rather than disabled or waiting."""

    def maker_of(self, key: str) -> int | None:
        """The thread in the key's factory. A load that was given up may never finish that."""
        making = self.making.get(key)
        return making[1] if making and not making[0].closed else None

    def hand_to(self, live: Lifetime | None) -> None:
        """Name the live generation, and forget what only failed loads had asked for."""
        with self.lock:
            self.live = live
            self.values = {key: kept for key, kept in self.values.items() if kept.holders}

    def give_up(self) -> None:
        self.is_wanted = False
        self.hand_to(None)

    def after_fork(self, live: Container[Lifetime]) -> None:
        locks.free_after_fork(self.lock)
        self.making = {}
        for kept in self.values.values():
            kept.is_inherited = True
            kept.holders = {holder: None for holder in kept.holders if holder in live}

    def take_per_process(self) -> list[Any]:
        """Remove the values that a forked worker must make for itself, and return them."""
        with self.lock:
            keys = [key for key, kept in self.values.items() if kept.per_process]
            return [self.values.pop(key).value for key in keys]


class Lifetime:
    def __init__(self, store: KeepStore, mentions: Callable[[str], bool]) -> None:
        self.store = store
        self.clean_ups: list[Callback] = []
        self.holds: deque[Callback] = deque()
        """`while_live` generators that have not begun."""
        self.jobs: deque[JobRequest] = deque()
        """`background` functions that have not begun."""
        self.begun_jobs: list[JobRequest] = []
        """Those that have, for a forked worker to begin again."""
        self.closed = False
        self.on_request: Callable[[], None] = lambda: None
        """Tells the host of something registered after the commit."""
        self._mentions = mentions
        self._was_live = False
        self._late: set[str] = set()

    def go_live(self) -> None:
        self._was_live = True
        self.store.hand_to(self)

    @property
    def has_clean_ups(self) -> bool:
        with self.store.lock:
            return bool(self.clean_ups) or any(
                k.holders.get(self) for k in self.store.values.values()
            )

    def keep(
        self, key: str, factory: Callable[[], Any], close: Callback | None, per_process: bool
    ) -> Any:
        store, mine = self.store, (self, threading.get_ident())
        while True:
            with store.lock:
                if kept := store.values.get(key):
                    return self._hold(key, kept, close, per_process)
                if (thread := store.maker_of(key)) is None:
                    store.making[key] = mine
                    break
            if thread == threading.get_ident():
                raise RecursionError(f"the factory of keep({key!r}) asks for that same key")
            wait_until(lambda: store.maker_of(key) is None)
        try:
            return self._store(key, factory(), close, per_process)
        finally:
            with store.lock:
                if store.making.get(key) is mine:
                    del store.making[key]

    def _store(self, key: str, value: Any, close: Callback | None, per_process: bool) -> Any:
        with self.store.lock:
            if not self.closed:
                kept = self.store.values[key] = Kept(value, per_process)
                return self._hold(key, kept, close, per_process)
        if close:
            self.clean_ups.append(lambda: close(value))
            self.on_request()
        return value

    def _hold(self, key: str, kept: Kept, close: Callback | None, per_process: bool) -> Any:
        if not self.closed:
            if self._was_live and self not in kept.holders:
                self._late.add(key)
            kept.holders[self] = None if kept.is_inherited else close
            kept.per_process = per_process
        return kept.value

    def release(self) -> list[tuple[str, Callback, Any]]:
        """Let go of every key, and return those now to be closed, newest first."""
        closing = []
        with self.store.lock:
            self.closed = True
            for key, kept in reversed(list(self.store.values.items())):
                if self not in kept.holders:
                    continue
                close = kept.holders.pop(self)
                self._bequeath(key, kept, close)
                # What cannot be closed waits out a failed load or a pause: a metric that is
                # still registered could not be made a second time.
                is_pause = self.store.live is None and self.store.is_wanted
                if not kept.holders and (close or (self._was_live and not is_pause)):
                    del self.store.values[key]
                    closing += [(key, close, kept.value)] if close else []
        return closing

    def _bequeath(self, key: str, kept: Kept, close: Callback | None) -> None:
        """A key asked for inside a function passes to a successor that may still come to ask."""
        heir = self.store.live
        if key in self._late and heir and heir is not self and heir._mentions("keep"):
            literal = (f'"{key}"', f"'{key}'")
            if any(map(heir._mentions, literal)) or not any(map(self._mentions, literal)):
                kept.holders.setdefault(heir, close)
                heir._late.add(key)
