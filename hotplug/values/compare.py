"""Whether two results agree: `==`, made to work for arrays, tensors and what holds them.

numpy and torch are never imported here. If a value is theirs, they already are.
"""

from __future__ import annotations

import dataclasses
import sys
from collections import OrderedDict, deque
from collections.abc import Mapping
from typing import Any

_TOLERANCES = {1: 0.25, 2: 2e-2, 4: 1e-4, 8: 1e-9}
"""The relative error allowed for each size of float, in bytes. It covers a reordered sum."""
_SIMPLE = frozenset({int, float, bool, str, bytes, complex, type(None)})


def same(expected: Any, got: Any, exact: bool = False) -> bool:
    if expected is got:
        return True
    if is_tensor(expected) or is_tensor(got):
        return is_tensor(expected) and is_tensor(got) and _same_tensors(expected, got, exact)
    if is_array(expected) or is_array(got):
        return _same_arrays(expected, got, exact)
    if _is_table(expected):
        return bool(expected.equals(got))
    if not _holds_arrays([expected, got]) and expected == got:
        return True
    if isinstance(expected, float) and isinstance(got, float):
        return expected != expected and got != got
    if not _are_alike(expected, got):
        return False
    if isinstance(expected, Mapping):
        return _same_keys(expected, got) and all(same(expected[k], got[k], exact) for k in expected)
    ours, theirs = _parts(expected), _parts(got)
    if ours is None or theirs is None or len(ours) != len(theirs):
        return False
    return all(same(one, other, exact) for one, other in zip(ours, theirs, strict=True))


def is_tensor(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def is_array(value: object) -> bool:
    numpy = sys.modules.get("numpy")
    return isinstance(value, (getattr(numpy, "ndarray", ()), getattr(numpy, "inexact", ())))


def _is_table(value: object) -> bool:
    return type(value).__module__.partition(".")[0] == "pandas" and hasattr(value, "equals")


def _holds_arrays(todo: list[Any]) -> bool:
    """Whether any value holds an array. If so, `==` may raise, or broadcast a shape."""
    seen = set()
    while todo:
        value = todo.pop()
        if type(value) not in _SIMPLE and id(value) not in seen:
            seen.add(id(value))
            if is_array(value) or is_tensor(value) or _is_table(value):
                return True
            parts = value.values() if isinstance(value, Mapping) else _parts(value) or ()
            if not _SIMPLE.issuperset(map(type, parts)):
                todo += parts
    return False


def _are_alike(one: object, other: object) -> bool:
    """Whether the types match as `==` sees them: a named tuple is a tuple, for instance."""
    kinds = (dict, list, tuple)
    is_kin = any(isinstance(one, kind) and isinstance(other, kind) for kind in kinds)
    return is_kin or type(one) is type(other)


def _same_keys(one: Mapping[Any, Any], other: Mapping[Any, Any]) -> bool:
    is_ordered = isinstance(one, OrderedDict) and isinstance(other, OrderedDict)
    return list(one) == list(other) if is_ordered else one.keys() == other.keys()


def _parts(value: Any) -> Any:
    """What a container, a dataclass or an object with no `==` of its own consists of."""
    if isinstance(value, list | tuple | deque):
        return value
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return [getattr(value, field.name) for field in dataclasses.fields(value) if field.compare]
    kind: Any = type(value)
    if kind.__eq__ is object.__eq__ and hasattr(value, "__dict__") and not callable(value):
        # An object without attributes keeps its state where we cannot compare it.
        return [vars(value)] if vars(value) and kind.__new__ is object.__new__ else None
    return None


def _same_arrays(expected: Any, got: Any, exact: bool) -> bool:
    numpy = sys.modules["numpy"]
    is_scalar = not isinstance(expected, numpy.ndarray)
    if is_scalar == isinstance(got, numpy.ndarray):
        return False
    expected, got = numpy.asanyarray(expected), numpy.asanyarray(got)
    kind = expected.dtype.kind
    any_dtype = kind in "US" or (is_scalar and got.dtype.kind in "iufc")
    if expected.shape != got.shape or (expected.dtype != got.dtype and not any_dtype):
        return False
    if kind == "O":
        return same(expected.tolist(), got.tolist(), exact)
    if exact or kind not in "fc":
        return bool(numpy.array_equal(expected, got, equal_nan=kind in "fcmM"))
    share = _TOLERANCES[min(8, numpy.finfo(expected.dtype).bits // 8)]
    sizes = numpy.abs(expected[numpy.isfinite(expected) & (expected != 0)])
    usual = float(numpy.median(sizes)) if sizes.size else 0.0
    return bool(numpy.allclose(got, expected, share, share * usual, equal_nan=True))


def _same_tensors(expected: Any, got: Any, exact: bool) -> bool:
    torch = sys.modules["torch"]
    if any(getattr(expected, n) != getattr(got, n) for n in ("shape", "dtype", "device", "layout")):
        return False
    expected, got = expected.detach().to_dense(), got.detach().to_dense()
    if not expected.is_floating_point() and not expected.is_complex():
        return bool(torch.equal(expected, got))
    size = torch.finfo(expected.dtype).bits // 8
    if size < 4 and not expected.is_complex():
        expected, got = expected.float(), got.float()
    share = 0.0 if exact else _TOLERANCES[size]
    sizes = expected[torch.isfinite(expected) & (expected != 0)].abs()
    usual = float(sizes.median()) if sizes.numel() else 0.0
    return bool(torch.allclose(got, expected, share, share * usual, equal_nan=True))
