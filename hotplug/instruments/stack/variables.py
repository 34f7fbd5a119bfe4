"""Reads the variables of any thread's frames, without changing them or running the program's code.

Before Python 3.13, `frame.f_locals` leaves a copy of the variables in the frame. That copy would
keep a large value alive after the program has dropped it, so there the frame's slots are read.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import inspect
import sys
from collections import deque
from itertools import islice
from operator import attrgetter, methodcaller
from types import BuiltinFunctionType, CellType, FrameType, FunctionType, ModuleType
from typing import Any

from hotplug.base.redaction import redact
from hotplug.instruments.stack.stop_the_world import atomically, call

MAX_VARIABLES = 50
_MAX_CHARACTERS, _MAX_ITEMS, _MAX_LEVELS, _MAX_BITS = 200, 6, 2, 512
_SEARCHED_FOR_SECRETS = 20_000
"""Text is cut only after its secrets are masked, as half a secret would not be recognised."""

# Types are known by their ids, because comparing or hashing one can run its metaclass.
_SCALARS = frozenset(map(id, (type(None), bool, float, complex)))
_TEXTS = frozenset(map(id, (str, bytes, bytearray)))
_CONTAINERS = {
    id(list): "[{}]",
    id(tuple): "({})",
    id(dict): "{{{}}}",
    id(set): "{{{}}}",
    id(frozenset): "frozenset({{{}}})",
    id(deque): "deque([{}])",
}
_DEFINITIONS = (ModuleType, FunctionType, BuiltinFunctionType, type)
_type_name = vars(type)["__qualname__"].__get__
_WORD = ctypes.sizeof(ctypes.c_void_p)
_value = attrgetter("value")


def described(frame: FrameType) -> dict[str, str]:
    """Return short text for each of a frame's variables. The key "..." counts any left out."""
    found = _values_of(frame)
    shown = {name: describe(value) for name, value in found[:MAX_VARIABLES]}
    more = len(found) - len(shown)
    return shown | {"...": f"{more:,} more"} if more else shown


def _values_of(frame: FrameType) -> list[tuple[str, Any]]:
    """Return a function's variables, or a module's without its imports and definitions."""
    code = frame.f_code
    if code.co_flags & inspect.CO_OPTIMIZED:
        found = _from_proxy(frame) if sys.version_info >= (3, 13) else _from_slots(frame)
        return [(name, value) for name, value in found if type(name) is str and name[:1] != "."]
    names = _copied(dict.items(frame.f_globals), None) if code.co_name == "<module>" else []
    return [
        (name, value)
        for name, value in names
        if type(name) is str and name[:2] != "__" and not issubclass(type(value), _DEFINITIONS)
    ]


def value_of(frame: FrameType, name: str) -> Any:
    """Return one variable of a function, or `None` if it has no value."""
    found = _from_proxy(frame) if sys.version_info >= (3, 13) else _from_slots(frame, only=name)
    return dict(found).get(name)


def describe(value: object) -> str:
    """Show a value of a built-in type, and of any other only the type's name."""
    text = _text(value, _MAX_LEVELS)
    return text if len(text) <= _MAX_CHARACTERS else f"{text[: _MAX_CHARACTERS - 3]}..."


def _text(value: Any, levels: int) -> str:
    kind = type(value)
    if id(kind) in _SCALARS:
        return repr(value)
    if kind is int:
        bits = value.bit_length()
        return redact(repr(value)) if bits <= _MAX_BITS else f"<int of {bits:,} bits>"
    if id(kind) in _TEXTS:
        return _masked(value[:_SEARCHED_FOR_SECRETS])[: _MAX_CHARACTERS + 1]
    if id(kind) not in _CONTAINERS:
        return "".join(("<", _type_name(kind), ">"))
    if not value:
        return f"{kind()!r}"
    return _CONTAINERS[id(kind)].format(_items(value, levels) if levels else "...")


def _masked(text: str | bytes | bytearray) -> str:
    # A text is also masked before `repr`, which spells its quotes according to the rest of it.
    return redact(repr(redact(text) if isinstance(text, str) else text))


def _items(container: Any, levels: int) -> str:
    if type(container) is dict:
        pairs = _copied(container.items(), _MAX_ITEMS)
        parts = [f"{_text(key, levels - 1)}: {_text(item, levels - 1)}" for key, item in pairs]
    else:
        parts = [_text(item, levels - 1) for item in _copied(container, _MAX_ITEMS)]
    if (more := len(container) - _MAX_ITEMS) > 0:
        parts.append(f"... {more:,} more")
    return ", ".join(parts) + "," * (type(container) is tuple and len(parts) == 1)


def _copied(items: Any, most: int | None) -> list[Any]:
    """Copy the first items of a container that another thread may be changing."""
    found: list[Any] = []
    atomically(map(found.extend, call(islice, items, most)))
    return found


def _from_proxy(frame: FrameType) -> list[tuple[str, Any]]:
    found: list[tuple[str, Any]] = []
    atomically(map(found.extend, map(methodcaller("items"), call(getattr, frame, "f_locals"))))
    return found


def _from_slots(frame: FrameType, only: str | None = None) -> list[tuple[str, Any]]:
    code, found = frame.f_code, []
    cells = code.co_cellvars + code.co_freevars
    names = [*code.co_varnames, *(name for name in cells if name not in code.co_varnames)]
    for index, name in enumerate(names):
        if only not in (None, name):
            continue
        with contextlib.suppress(ValueError):  # The variable has no value.
            value = _read_slot(frame, _first_slot() + index * _WORD)
            is_cell = name in cells and type(value) is CellType
            found.append((name, value.cell_contents if is_cell else value))
    return found


def _read_slot(frame: FrameType, offset: int) -> Any:
    """Find a slot and read it in one step, because a frame's data moves when it returns."""
    found: list[Any] = []
    addresses = map(offset.__add__, map(_value, [_data_pointer(frame)]))
    atomically(map(found.append, map(_value, map(ctypes.py_object.from_address, addresses))))
    return found[0]


def _data_pointer(frame: FrameType) -> ctypes.c_void_p:
    """Return the field `f_frame`, which follows a frame object's header and its `f_back`."""
    return ctypes.c_void_p.from_address(id(frame) + object.__basicsize__ + _WORD)


@functools.cache
def _first_slot(marker: object = _CONTAINERS) -> int:
    """Return where a frame's data has its first variable, by looking for this function's own."""
    words = (ctypes.c_void_p * 12).from_address(_data_pointer(sys._getframe()).value or 0)
    return list(words).index(id(marker)) * _WORD
