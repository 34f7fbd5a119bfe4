"""What a generation has asked the host to keep, run and clean up. The host does the running."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Container
from typing import Any, NamedTuple

from hotplug.concurrency import locks, sigterm, threads
from hotplug.concurrency.locks import wait_until

Callback = Callable[..., Any]


class JobRequest(NamedTuple):
    """A `background` function, with its options."""

    function: Callback
    once: bool
    restart: bool


class KeptValue:
    """The value of one `keep` key, and the generations that use it."""

    def __init__(self, value: Any, per_process: bool) -> None:
        self.value = value
        self.per_process = per_process
        self.is_inherited = False
        """It was made by the parent of this process, which is the one to close it."""
        self.holders: dict[Lifetime, Callback | None] = {}
        """These generations asked for it, each with the `close` that it gave."""


class KeepStore:
    """One plugin's kept values. `lock` guards both dicts, and is not held round a factory."""

    def __init__(self) -> None:
        self.lock = locks.native_rlock()
        self.values: dict[str, KeptValue] = {}
        self.making: dict[str, tuple[Lifetime, threads.TaskId]] = {}
        """This says who is running each key's factory, and on which thread."""
        self.live: Lifetime | None = None
        self.is_wanted = True
        """It is false once the plugin's source is gone, and true if it is disabled or waiting."""

    def maker_of(self, key: str) -> threads.TaskId | None:
        """Return the thread in a key's factory, unless its load was given up and may never end."""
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
    """One generation's callbacks, and its share in the plugin's kept values."""

    def __init__(self, store: KeepStore, mentions: Callable[[str], bool]) -> None:
        self.store = store
        self.clean_ups: list[Callback] = []
        self.holds: deque[Callback] = deque()
        """These `while_live` generators have not begun."""
        self.jobs: deque[JobRequest] = deque()
        """These `background` functions have not begun."""
        self.begun_jobs: list[JobRequest] = []
        """These have begun. A forked worker begins them again."""
        self.closed = False
        self.has_loaded = False
        """It is true from when calls can reach the generation."""
        self.listener: Callable[[], None] = lambda: None
        """The host sets this at the commit, to hear of callbacks that are registered later."""
        self._released: list[Any] = []
        """Values that nobody keeps any more stay here, so that no `__del__` runs on the loader."""
        self._mentions = mentions
        self._was_live = False
        self._late: set[str] = set()

    def on_request(self) -> None:
        """Tell the host that a callback has been registered."""
        sigterm.catch()
        self.listener()

    def go_live(self) -> None:
        self._was_live = self.has_loaded = True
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
        store, mine = self.store, (self, threads.task_id())
        while True:
            with store.lock:
                if kept := store.values.get(key):
                    return self._hold(key, kept, close, per_process)
                if (thread := store.maker_of(key)) is None:
                    store.making[key] = mine
                    break
            if thread == threads.task_id():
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
                kept = self.store.values[key] = KeptValue(value, per_process)
                return self._hold(key, kept, close, per_process)
        if close:
            self.clean_ups.append(lambda: close(value))
            self.on_request()
        return value

    def _hold(self, key: str, kept: KeptValue, close: Callback | None, per_process: bool) -> Any:
        if not self.closed:
            if self.has_loaded and self not in kept.holders:
                self._late.add(key)
            kept.holders[self] = None if kept.is_inherited else close
            kept.per_process = per_process
            if kept.holders[self]:
                sigterm.catch()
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
                self._pass_on(key, kept, close)
                # What cannot be closed waits out a failed load or a pause: a metric that is
                # still registered could not be made a second time.
                is_pause = self.store.live is None and self.store.is_wanted
                if not kept.holders and (close or (self._was_live and not is_pause)):
                    self._released.append(self.store.values.pop(key))
                    if close:
                        closing.append((key, close, kept.value))
        return closing

    def _pass_on(self, key: str, kept: KeptValue, close: Callback | None) -> None:
        """Keep a value for the next generation if it was first requested after loading.

        That generation may not have called `keep` yet, so we guess: we search its source for
        the key.
        """
        successor = self.store.live
        if (
            key in self._late
            and successor
            and successor is not self
            and successor._mentions("keep")
        ):
            literal = (f'"{key}"', f"'{key}'")
            if any(map(successor._mentions, literal)) or not any(map(self._mentions, literal)):
                kept.holders.setdefault(successor, close)
                successor._late.add(key)
