"""Short text for the program's values, however large, slow or broken their `repr` is."""

from __future__ import annotations

import itertools
import time
from collections import deque
from collections.abc import Iterable, Sequence
from typing import Any

from hotplug.base import redaction
from hotplug.instruments.builtin.trace.signals import came_from_handler

MAX_CHARACTERS = 200
_MAX_ITEMS = 6
_MAX_LEVELS = 2
_MAX_BITS = 512
_SLOW = 0.01
_SCALARS = (type(None), bool, float, complex)
_BRACKETS: dict[Any, Sequence[str]] = {
    list: "[]",
    tuple: "()",
    dict: "{}",
    set: "{}",
    frozenset: "{}",
    deque: "[]",
}


class ValueFormatter:
    """Formats arguments and results, on the program's threads.

    A type whose `repr` was slow once is not asked again.
    """

    def __init__(self) -> None:
        self._slow: set[str] = set()

    def show(self, value: object) -> str:
        return _cut(self._guarded(value, _MAX_LEVELS))

    def error(self, error: BaseException) -> str:
        """Format an exception as the call that would make it: `KeyError('eur')`."""
        given = vars(BaseException)["args"].__get__(error)
        return _cut(f"{type(error).__name__}({self._items(given, len(given), _MAX_LEVELS)})")

    def _guarded(self, value: object, levels: int) -> str:
        try:
            return self._text(value, levels)
        except (Exception, SystemExit) as error:
            if came_from_handler(error):
                raise
            return f"<{type(value).__qualname__}: repr raised {type(error).__name__}>"

    def _text(self, value: Any, levels: int) -> str:
        kind = type(value)
        if kind in _SCALARS:
            return repr(value)
        if kind is int:
            bits = value.bit_length()
            return repr(value) if bits <= _MAX_BITS else f"<int of {bits:,} bits>"
        if kind in (str, bytes, bytearray):
            return repr(value[: MAX_CHARACTERS + redaction.longest()])
        base = next((base for base in _BRACKETS if issubclass(kind, base)), None)
        is_record = base is tuple and hasattr(kind, "_fields")
        if base is None or is_record:
            return self._own(value)
        return self._container(value, base, levels)

    def _container(self, value: Any, base: Any, levels: int) -> str:
        """Format a container through its built-in base, so that no method of a subclass runs."""
        size = base.__len__(value)
        items = dict.items(value) if base is dict else base.__iter__(value)
        inside = self._items(items, size, levels, base is dict) if levels or not size else "..."
        opening, closing = _BRACKETS[base]
        text = f"{opening}{inside}{',' * (base is tuple and size == 1)}{closing}"
        if type(value) in (list, tuple, dict) or (type(value) is set and size):
            return text
        return f"{type(value).__name__}({text if size else ''})"

    def _items(self, items: Iterable[Any], size: int, levels: int, pairs: bool = False) -> str:
        parts = [
            ": ".join(self._guarded(part, levels - 1) for part in (item if pairs else (item,)))
            for item in list(itertools.islice(items, _MAX_ITEMS))
        ]
        if size > _MAX_ITEMS:
            parts.append(f"... {size - _MAX_ITEMS:,} more")
        return ", ".join(parts)

    def _own(self, value: object) -> str:
        kind = type(value)
        name = f"{kind.__module__}.{kind.__qualname__}"
        if name in self._slow:
            return f"<{kind.__qualname__}: repr is slow>"
        began, cpu = time.perf_counter(), time.thread_time()
        try:
            return _cut(repr(value))
        finally:
            # Waiting for the GIL is not the type's fault, so elapsed time gets more room.
            if time.thread_time() - cpu > _SLOW or time.perf_counter() - began > 20 * _SLOW:
                self._slow.add(name)


def _cut(text: str) -> str:
    return redaction.shorten(text, MAX_CHARACTERS)
