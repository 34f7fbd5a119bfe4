"""Copies of a call's arguments, on which other code can run without touching the originals."""

from __future__ import annotations

import copy
import gc
import sys
from collections.abc import Iterator
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

from hotplug.values import compare

Arguments = tuple[Any, ...]
"""One value for each of a hook point's parameters."""

_SHARED = (type, ModuleType, FunctionType, BuiltinFunctionType)
_ATOMS = frozenset({int, float, bool, str, bytes, type(None)})


def duplicate(arguments: Arguments) -> Arguments:
    """A deep copy, in which a tensor is cut loose from its graph and from what it is a slice of.

    torch refuses to copy a tensor in a graph, and for a slice would copy the whole data set.
    """
    memo: dict[int, Any] = {}
    if "torch" in sys.modules:
        for value in _objects(arguments):
            if compare.is_tensor(value) and (not value.is_leaf or _is_slice(value)):
                memo[id(value)] = value.detach().clone().requires_grad_(value.requires_grad)
    return copy.deepcopy(arguments, memo)


def _is_slice(tensor: Any) -> bool:
    is_dense = tensor.layout is sys.modules["torch"].strided
    return bool(is_dense and tensor.untyped_storage().nbytes() > _tensor_bytes(tensor))


def _tensor_bytes(tensor: Any) -> int:
    return int(tensor.numel() * tensor.element_size())


def size_of(arguments: Arguments, limit: int) -> int:
    """Roughly what a copy would take, found without making one. Stops once it is past `limit`."""
    total = 0
    for value in _objects(arguments):
        if compare.is_tensor(value):
            total += _tensor_bytes(value)
        else:
            total += value.nbytes if compare.is_array(value) else sys.getsizeof(value, 0)
        if total > limit:
            break
    return total


def _objects(root: object) -> Iterator[Any]:
    seen, todo = set(), [root]
    while todo:
        value = todo.pop()
        if type(value) in _ATOMS:
            yield value
        elif id(value) not in seen and not isinstance(value, _SHARED):
            seen.add(id(value))
            yield value
            # An object with its own `__deepcopy__` may share its parts, so those do not count.
            if not hasattr(type(value), "__deepcopy__"):
                todo += gc.get_referents(value)
