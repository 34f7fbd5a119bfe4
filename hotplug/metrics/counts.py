"""Reads an `itertools.count`: the quickest counter that threads can share without a lock."""

from __future__ import annotations

import itertools


def value_of(count: itertools.count[int]) -> int:
    """Return the number that `next` would, without advancing. Only the `repr` shows it."""
    return int(repr(count)[len("count(") : -1])
