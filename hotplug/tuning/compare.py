"""Whether two results agree: `==`, made to work for arrays, tensors and what holds them.

numpy and torch are never imported here. If a value is theirs, they already are.
"""

from __future__ import annotations

import dataclasses
import sys
from collections import deque
from collections.abc import Mapping
from typing import Any

_TOLERANCES = {1: 0.25, 2: 2e-2, 4: 1e-4, 8: 1e-9}
"""By the bytes in one float: room for the same sum taken in another order."""


def same(expected: Any, got: Any, exact: bool = False) -> bool:
    if expected is got:
        return True
    if is_tensor(expected) or is_tensor(got):
        return is_tensor(expected) and is_tensor(got) and _same_tensors(expected, got, exact)
    if is_array(expected) or is_array(got):
        return _same_arrays(expected, got, exact)
    if type(expected).__module__.startswith("pandas.") and hasattr(expected, "equals"):
        return bool(expected.equals(got))
    if _plainly_equal(expected, got):
        return True
    if isinstance(expected, float) and isinstance(got, float):
        return expected != expected and got != got
    if isinstance(expected, Mapping) and type(expected) is type(got):
        return expected.keys() == got.keys() and all(
            same(value, got[key], exact) for key, value in expected.items()
        )
    ours, theirs = _parts(expected), _parts(got)
    if ours is None or theirs is None or not _are_alike(expected, got) or len(ours) != len(theirs):
        return False
    return all(same(one, other, exact) for one, other in zip(ours, theirs, strict=True))


def is_tensor(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def is_array(value: object) -> bool:
    numpy = sys.modules.get("numpy")
    return isinstance(value, (getattr(numpy, "ndarray", ()), getattr(numpy, "inexact", ())))


def _plainly_equal(expected: Any, got: Any) -> bool:
    """`==` on a container is trusted only when no array in it could have been broadcast."""
    parts = expected.values() if isinstance(expected, Mapping) else _parts(expected)
    if parts is not None:
        others = got.values() if isinstance(got, Mapping) else _parts(got) or ()
        if not _SIMPLE.issuperset(map(type, parts)) or not _SIMPLE.issuperset(map(type, others)):
            return False
    return bool(expected == got)


_SIMPLE = frozenset({int, float, bool, str, bytes, complex, type(None)})


def _are_alike(one: object, other: object) -> bool:
    return type(one) is type(other) or (isinstance(one, tuple) and isinstance(other, tuple))


def _parts(value: Any) -> Any:
    """What a container, a dataclass or an object with no `==` of its own consists of."""
    if isinstance(value, list | tuple | deque):
        return value
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return [getattr(value, field.name) for field in dataclasses.fields(value) if field.compare]
    kind: Any = type(value)
    if kind.__eq__ is object.__eq__ and hasattr(value, "__dict__") and not callable(value):
        # Without attributes, its state is somewhere that cannot be seen.
        return [vars(value)] if vars(value) and kind.__new__ is object.__new__ else None
    return None


def _same_arrays(expected: Any, got: Any, exact: bool) -> bool:
    numpy = sys.modules["numpy"]
    if isinstance(expected, numpy.ndarray) != isinstance(got, numpy.ndarray):
        return False
    expected, got = numpy.asanyarray(expected), numpy.asanyarray(got)
    kind = expected.dtype.kind
    if expected.shape != got.shape or (expected.dtype != got.dtype and kind not in "US"):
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
