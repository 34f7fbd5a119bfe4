"""Counters in the form in which processes add them up and send them."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

from hotplug.metrics.meters import BOUNDS
from hotplug.metrics.totals import Totals

Key = tuple[str, str, str]
"""A key has what is counted, the plugin, and the hook point or the result of the loads.

The first is "loads", "errors", "calls", "seconds", or a bound, for the calls in that one bucket.
"""
Series = dict[Key, float]


def read(totals: Totals) -> Series:
    series: Series = {("loads", *key): count for key, count in totals.loads.copy().items()}
    series |= {("errors", *key): count for key, count in totals.errors().items()}
    for plugin, meters in totals.meters.copy().items():
        for hook, meter in meters.copy().items():
            times = meter.times.read()
            series["calls", plugin, hook] = meter.calls
            series["seconds", plugin, hook] = times.seconds
            for bucket, count in times.histogram.items():
                series[str(BOUNDS[int(bucket)]), plugin, hook] = count
    return series


def add(total: Series, more: Series) -> Series:
    return total | {key: total.get(key, 0) + value for key, value in more.items()}


def growth(now: Series, earlier: Series) -> Series:
    """Return what has been counted since, with each new counter even if it is still 0."""
    changed = ((key, value) for key, value in now.items() if value != earlier.get(key))
    return {key: max(value - earlier.get(key, 0), 0) for key, value in changed}


def to_rows(series: Series) -> list[list[Any]]:
    return [[*key, value] for key, value in series.items()]


def from_rows(rows: Iterable[list[Any]]) -> Series:
    """Raises `OverflowError`, `TypeError` or `ValueError` for rows that are not counters."""
    series = {(what, plugin, label): float(value) for what, plugin, label, value in rows}
    for key, value in series.items():
        if not (all(isinstance(part, str) for part in key) and 0 <= value < math.inf):
            raise ValueError(f"{key} is not a counter")
    return series
