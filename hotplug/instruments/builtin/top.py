"""The instrument `top`: a snapshot of hook calls and hot lines for each stretch of time."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Sequence
from typing import Any

from hotplug.hooks.model.provider import Impl
from hotplug.host.state.status import StuckCalls
from hotplug.instruments.builtin.sampler.sampler import Sampler
from hotplug.instruments.cpu_budget import CpuBudget
from hotplug.instruments.interface import Instrument, Session
from hotplug.instruments.options import check_number
from hotplug.instruments.profile.summary import hottest_lines
from hotplug.instruments.stack import plugin_calls
from hotplug.metrics import under_way
from hotplug.metrics.meters import Meter, Reading, percentile
from hotplug.metrics.proxies import metered

_MAX_LINES = 20
_MAX_ROWS = 20_000
_RATE = 100

Json = dict[str, Any]


class _Row:
    """One plugin's calls for one hook point, in all its generations."""

    def __init__(self) -> None:
        self.meter, self.generation = Meter(), 0
        self._reported, self._busy = Reading(), 0.0

    def read(self, ages: list[float]) -> Json:
        """Return the counts since the last reading, given the ages of the calls under way."""
        earlier, self._reported = self._reported, self.meter.read()
        new = self._reported.since(earlier)
        was_busy, self._busy = self._busy, self._reported.seconds + sum(ages)
        return {
            "generation": self.generation,
            "errors": new.errors,
            "seconds": max(self._busy - was_busy, 0.0),
            "histogram": new.histogram,
            "under_way": len(ages),
        }


class Top(Instrument):
    """Streams the rates and times of hook calls, and the hottest lines.

    `every` is the seconds from one snapshot to the next. `mode` ranks the lines by "cpu" or "wall".
    """

    def __init__(self, every: float = 1.0, mode: str = "cpu") -> None:
        check_number("every", every, 0.05, 3600)
        self._every, self._mode = every, mode
        self._sampler = Sampler(_RATE, mode)
        self._rows: dict[tuple[str, str], _Row] = {}
        self._session: Session | None = None
        self._earlier: list[plugin_calls.FoundCall] = []
        """These calls began before the meters were in place, and have not been seen to end."""
        self._number = 0
        self._began = self._since = 0.0

    def start(self, session: Session) -> None:
        self._session, self._budget = session, CpuBudget()
        live, retired = (
            session.engine.registry.current.providers,
            session.engine.retired_generations(),
        )
        self._earlier = plugin_calls.find(i for each in (*live, *retired) for i in each.all_impls)
        session.engine.registry.add_interceptor(self._intercept)
        self._began = self._since = time.perf_counter()
        self._sampler.start(session)
        self.interval = self._sampler.interval

    def tick(self) -> None:
        assert self._session is not None
        self._sampler.sample(within=0)
        if time.perf_counter() >= self._began + (self._number + 1) * self._every:
            self._sampler.stop()
            done, self._sampler = self._sampler, Sampler(_RATE, self._mode)
            self._emit(done)
            self._sampler.start(self._session)
        # Each sampler keeps to a budget of its own, but that leaves out the cost of replacing it.
        self.interval = max(self._sampler.interval or 0.0, self._budget.rest_needed())

    def stop(self) -> None:
        if self._session is not None:
            self._session.engine.registry.remove_interceptor(self._intercept)
        self._sampler.stop()

    def result(self) -> None:
        """Send the last, incomplete snapshot too, unless it is too short to say anything."""
        if not self._number or time.perf_counter() - self._since > self._every / 4:
            self._emit(self._sampler)

    def _intercept(self, impl: Impl) -> Impl:
        key = impl.hook, impl.provider.label
        is_full = key not in self._rows and len(self._rows) >= _MAX_ROWS
        if is_full or impl.hook.startswith("hotplug_"):
            return impl
        row = self._rows.setdefault(key, _Row())
        row.generation = max(row.generation, impl.provider.number)
        return metered(impl, row.meter)

    def _emit(self, sampler: Sampler) -> None:
        assert self._session is not None
        now = time.perf_counter()
        seconds, self._since, self._number = max(now - self._since, 1e-6), now, self._number + 1
        stuck = self._session.engine.stuck_calls()
        hooks = self._hooks(seconds)
        lines = [
            {
                "function": frame.function,
                "file": frame.file,
                "line": frame.line,
                "plugin": frame.plugin or None,
                "generation": frame.generation or None,
                "text": text.strip(),
                "share": spent / seconds,
            }
            for frame, spent, text in hottest_lines(sampler.result())[:_MAX_LINES]
        ]
        head = {"number": self._number, "time": time.time(), "seconds": seconds, "mode": self._mode}
        body = {"hooks": hooks, "lines": lines, "stuck": list(map(_stuck_row, stuck))}
        self._session.emit(merge([head | body]))

    def _hooks(self, seconds: float) -> list[Json]:
        """Return a row for each implementation that is live, was called, or is still running."""
        assert self._session is not None
        live = {(p.label, p.number) for p in self._session.engine.registry.current.providers}
        self._earlier = list(plugin_calls.still_running(self._earlier))
        unmetered = Counter((call.hook, call.plugin) for call in self._earlier)
        for earlier in self._earlier:
            row = self._rows.setdefault((earlier.hook, earlier.plugin), _Row())
            row.generation = row.generation or earlier.generation
        ages: dict[Meter, list[float]] = {}
        for call in under_way.calls():
            ages.setdefault(call.meter, []).append(call.age)
        found = []
        for (hook, plugin), row in self._rows.copy().items():
            counts = {"hook": hook, "plugin": plugin} | row.read(ages.get(row.meter, []))
            found.append(_rated(counts, seconds, unmetered[hook, plugin]))
        return [
            h
            for h in found
            if h["calls"] or h["under_way"] or (h["plugin"], h["generation"]) in live
        ]


def _rated(hook: Json, seconds: float, unmetered: int) -> Json:
    """Add the rates. `unmetered` calls have been under way for all of these seconds."""
    calls, spent = sum(hook["histogram"].values()), hook.pop("seconds")
    return hook | {
        "calls": calls,
        "calls_per_second": calls / seconds,
        "share": spent / seconds + unmetered,
        "under_way": hook["under_way"] + unmetered,
    }


def _stuck_row(stuck: StuckCalls) -> Json:
    problem = stuck.problem
    place = {
        "file": problem.file,
        "line": problem.line,
        "text": problem.detail.partition("\n")[2].strip(),
    }
    return {
        name: getattr(stuck, name) for name in ("hook", "plugin", "generation", "calls")
    } | place


def merge(snapshots: Sequence[Json]) -> Json:
    """Join the snapshots of several processes into one, with the busiest rows first."""
    hooks: dict[object, Json] = {}
    lines: dict[object, Json] = {}
    stuck: dict[object, Json] = {}
    for snapshot in snapshots:
        for hook in snapshot["hooks"]:
            _add(hooks, (hook["hook"], hook["plugin"]), hook)
        for line in snapshot["lines"]:
            _add(lines, (line["file"], line["line"], line["generation"]), line)
        for calls in snapshot.get("stuck", ()):  # An earlier release does not send these.
            _add(stuck, (calls["hook"], calls["file"], calls["line"], calls["generation"]), calls)
    for hook in hooks.values():
        hook["p50_ms"] = percentile(hook["histogram"], 0.5)
        hook["p99_ms"] = percentile(hook["histogram"], 0.99)
    return snapshots[0] | {
        "hooks": sorted(hooks.values(), key=lambda h: (-h["share"], h["hook"], h["plugin"])),
        "lines": sorted(lines.values(), key=lambda line: -line["share"])[:_MAX_LINES],
        "stuck": sorted(stuck.values(), key=lambda calls: -calls["calls"]),
    }


def _add(rows: dict[object, Json], key: object, row: Json) -> None:
    if key not in rows:
        rows[key] = dict(row)
        return
    total = rows[key]
    for name in row.keys() & {"calls", "calls_per_second", "errors", "share", "under_way"}:
        total[name] = total.get(name, 0) + row[name]
    if "histogram" in row:
        total["histogram"] = dict(Counter(total["histogram"]) + Counter(row["histogram"]))
        total["generation"] = max(total["generation"], row["generation"])
