"""What a host counts for as long as it runs, through all of its plugins' generations.

Loads and errors are always counted. With the setting `metrics`, calls are too.
"""

from __future__ import annotations

import bisect
import itertools
from collections import deque
from typing import TYPE_CHECKING

from hotplug.metrics.counts import value_of

if TYPE_CHECKING:
    from hotplug.metrics.sampled import SampledMeter

RECENT_CALLS = 100
_LOAD_RESULTS = {"loaded": "live", "reloaded": "live", "failed": "failed", "rejected": "rejected"}


class Totals:
    """The counts of one host, by plugin name. Any thread may add to them or read them."""

    def __init__(self, counts_calls: bool = False) -> None:
        self.counts_calls = counts_calls
        self.loads: dict[tuple[str, str], int] = {}
        """They are by plugin and result. The host's state lock guards the writing."""
        self.meters: dict[str, dict[str, SampledMeter]] = {}
        """They are by plugin and hook point."""
        self.version = object()
        """This is replaced after each load and each error. Calls leave it as it is."""
        self._errors: dict[tuple[str, str], itertools.count[int]] = {}
        self._recent: dict[str, tuple[int, deque[int]]] = {}
        """A plugin's number of calls when its generation went live, and at its latest errors."""

    def add_impl(self, plugin: str, hook: str) -> SampledMeter | None:
        """Begin an implementation's counts at 0, and return its meter if calls are counted."""
        if hook.startswith("hotplug_"):
            return None
        self._errors.setdefault((plugin, hook), itertools.count())
        self.version = object()
        if not self.counts_calls:
            return None
        from hotplug.metrics.sampled import SampledMeter  # Most programs count no calls.

        return self.meters.setdefault(plugin, {}).setdefault(hook, SampledMeter(self._errors))

    def count_event(self, plugin: str, kind: str) -> None:
        if result := _LOAD_RESULTS.get(kind):
            self.loads[plugin, result] = self.loads.get((plugin, result), 0) + 1
            self.version = object()
        if result == "live" and self.counts_calls:
            self._recent[plugin] = (self._calls(plugin), deque(maxlen=RECENT_CALLS))
        elif kind in ("unloaded", "disabled"):
            self._recent.pop(plugin, None)

    def count_error(self, plugin: str, hook: str, is_serving: bool) -> None:
        if errors := self._errors.get((plugin, hook)):
            next(errors)
            self.version = object()
        if is_serving and (recent := self._recent.get(plugin)):
            recent[1].append(self._calls(plugin))

    def errors(self) -> dict[tuple[str, str], int]:
        """Return the errors by plugin and hook point."""
        return {key: value_of(count) for key, count in self._errors.copy().items()}

    def recent_errors(self, plugin: str) -> tuple[int, int]:
        """Return how many of the serving generation's last calls raised, and of how many."""
        before, raised_at = self._recent.get(plugin, (0, deque()))
        if not raised_at:
            return 0, 0
        numbers, now = sorted(raised_at.copy()), self._calls(plugin)
        calls = min(now - before, RECENT_CALLS)
        return min(len(numbers) - bisect.bisect(numbers, now - calls), calls), calls

    def _calls(self, plugin: str) -> int:
        return sum(meter.calls for meter in self.meters.get(plugin, {}).copy().values())
