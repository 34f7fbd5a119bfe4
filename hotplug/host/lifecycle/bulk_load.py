"""Spares a large load the garbage collector's full passes."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Iterator

_LARGE = 500
_NEVER = 2**30


@contextlib.contextmanager
def bulk_load(units: int) -> Iterator[None]:
    """Put off full collections for a large load. All that it makes stays, so they free nothing."""
    usual = gc.get_threshold()
    if units >= _LARGE:
        gc.set_threshold(*usual[:2], _NEVER)
    try:
        yield
    finally:
        if (now := gc.get_threshold())[2] == _NEVER:
            gc.set_threshold(*now[:2], usual[2])
