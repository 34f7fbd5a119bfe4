"""`pinned()`: one commit for all the calls of a thread or task."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterator
from contextvars import ContextVar
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from hotplug.hooks.commit import Commit, Entry
    from hotplug.hooks.registry import Registry

_pin: ContextVar[dict[Registry, Commit] | None] = ContextVar("hotplug_pin", default=None)
_registries: list[weakref.ref[Registry]] = []


class PinAwareTable:
    """Takes the table's place from the first pin on, so that other programs never pay for it."""

    __slots__ = ("_registry",)

    def __init__(self, registry: Registry) -> None:
        self._registry = registry

    def __getitem__(self, index: int) -> Entry:
        registry, pin = self._registry, _pin.get()
        commit = pin.get(registry, registry.current) if pin else registry.current
        try:
            return commit.table[index]
        except IndexError:
            return registry.late_entry(commit, index)


def track(registry: Registry) -> None:
    _registries.append(weakref.ref(registry, _registries.remove))


def is_pinned() -> bool:
    return bool(_pin.get())


@contextlib.contextmanager
def pinned() -> Iterator[None]:
    """Make every hook call of this thread or task use one commit, until the block ends.

    Tasks started inside the block share its pin for as long as it lasts. Historic hook points
    always use the latest commit, because a newer generation must not miss their calls.
    """
    pin = {r: r.pin() for ref in tuple(_registries) if (r := ref())} | (_pin.get() or {})
    previous = _pin.get()
    _pin.set(pin)
    try:
        yield
    finally:
        pin.clear()  # copies of this context, in tasks that outlive the block, let go too
        _pin.set(previous)
