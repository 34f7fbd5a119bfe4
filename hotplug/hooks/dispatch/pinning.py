"""`pinned()`: one commit for all the calls of a thread or task."""

from __future__ import annotations

import functools
import inspect
import weakref
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, Protocol, TypeVar, cast

from hotplug.base.errors import UsageError
from hotplug.hooks.dispatch.commit import Commit, Entry

F = TypeVar("F", bound=Callable[..., Any])


class Pinnable(Protocol):
    """The part of a registry that a pin needs."""

    current: Commit

    def pin(self, key: bytes | None) -> Commit: ...

    def late_entry(self, pinned: Commit, index: int) -> Entry: ...


class Pin(dict[Pinnable, Commit]):
    """The commit of each registry, for one block. It is empty once the block has ended."""

    outer: Pin | None = None
    marks: frozenset[object] = frozenset()

    def mark(self, mark: object) -> bool:
        """Mark the outermost block, and say whether it was without that mark."""
        if self.outer:
            return self.outer.mark(mark)
        is_new, self.marks = mark not in self.marks, self.marks | {mark}
        return is_new

    def move(self, registry: Pinnable, commit: Commit) -> None:
        """Have the rest of this block, and of those round it, use another commit."""
        if registry in self:
            self[registry] = commit
        if self.outer:
            self.outer.move(registry, commit)


_pin: ContextVar[Pin | None] = ContextVar("hotplug_pin", default=None)
current_pin, set_pin = _pin.get, _pin.set
_registries: list[weakref.ref[Pinnable]] = []
registries = _registries.copy
memo: dict[object, Any] = {}
"""This is for what has been worked out from the commits that serve. Each switch replaces it.

Take the dict before reading the commits, so that an outdated result is dropped with it.
"""


class PinAwareTable:
    """A table that answers from the pinned commit, if there is one.

    It takes the plain table's place at the first pin, so a program that never pins pays nothing.
    """

    __slots__ = ("_registry",)

    def __init__(self, registry: Pinnable) -> None:
        self._registry = registry

    def __getitem__(self, index: int) -> Entry:
        registry, pin = self._registry, _pin.get()
        commit = pin.get(registry, registry.current) if pin else registry.current
        try:
            entry: Entry = commit.table[index]
        except IndexError:
            return registry.late_entry(commit, index)
        return entry


def track(registry: Pinnable) -> None:
    _registries.append(weakref.ref(registry, _registries.remove))
    drop_memo()


def drop_memo() -> None:
    global memo
    memo = {}


def commit_in_use(registry: Pinnable) -> Commit:
    """Return the pinned commit, or else the one that serves."""
    return (_pin.get() or Pin()).get(registry, registry.current)


def is_pinned() -> bool:
    return bool(_pin.get())


class pinned:
    """Make every hook call of this thread or task use one commit, until the block ends.

    Tasks started inside the block share its pin for as long as it lasts. Historic hook points
    always use the latest commit, because a newer generation must not miss their calls.
    `@pinned()` pins each call of a function, plain or async.

    During a trial, all blocks with the same `key` go to the same side, in every process. Keys are
    the same if `str` gives the same text for them. Inside another block, the outer one decides.
    """

    def __init__(self, *, key: object = None) -> None:
        self._key = None if key is None else key_bytes(key)

    def __enter__(self) -> None:
        self._previous = _pin.get()
        self._commits = pin = Pin(self._previous or ())
        pin.outer = self._previous
        for reference in tuple(_registries):
            if (registry := reference()) and registry not in pin:
                pin[registry] = registry.pin(self._key)
        _pin.set(pin)

    def __exit__(self, *_: object) -> None:
        self._commits.clear()  # Tasks that outlive the block share this dict, and so let go too.
        self._commits.outer = None
        _pin.set(self._previous)

    def __call__(self, function: F) -> F:
        def plain(*args: Any, **kwargs: Any) -> Any:
            with pinned(key=self._key):
                return function(*args, **kwargs)

        async def awaited(*args: Any, **kwargs: Any) -> Any:
            with pinned(key=self._key):
                return await function(*args, **kwargs)

        wrapper = awaited if inspect.iscoroutinefunction(function) else plain
        return cast(F, functools.update_wrapper(wrapper, function))


def key_bytes(key: object) -> bytes:
    if isinstance(key, bytes):
        return key
    kind: Any = type(key)
    if callable(key) or (kind.__str__ is object.__str__ and kind.__repr__ is object.__repr__):
        raise UsageError(
            f"pinned: a key of type {kind.__name__} is not the same in every process; "
            "pass a value such as a user's id, as in pinned(key=user.id)"
        )
    return str(key).encode("utf-8", "surrogatepass")
