"""A program's metrics as prometheus-client takes them. Only the command imports this."""

from __future__ import annotations

import functools
import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, get_args

from prometheus_client import CollectorRegistry, Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.utils import floatToGoString

from hotplug.control.answers import Answers
from hotplug.control.client import Program
from hotplug.health import program, series
from hotplug.health.model import Kind
from hotplug.health.series import Series
from hotplug.metrics.meters import BOUNDS

_STATES = ("live", "stale", "failed", "waiting", "disabled", "trial")
_RESULTS = ("live", "failed", "rejected")
_BY_HOOK = ("plugin", "hook")


def scrape(gather: program.Gather, max_errors: float) -> Any:
    """Return a registry with a program's metrics. Raises `HotplugError` if no process answers."""
    return registry_of(gather(lambda running: ask(running, max_errors)), by_machine=True)


def ask(running: Program, max_errors: float) -> Answers:
    answers = program.ask_settled(running, "metrics", max_errors, timeout=0)
    answers.keep_readable(lambda answer: list(map(_labels, _total([answer]))))
    return answers


def registry_of(exchange: Answers, by_machine: bool = False) -> Any:
    if not exchange.results:
        exchange.check()
    registry = CollectorRegistry()
    is_labelled = by_machine and any(worker.machine for worker in exchange.results)
    registry.register(_MachinesCollector(exchange) if is_labelled else _Collector(exchange))
    return registry


class _MachinesCollector:
    """Labels each machine's metrics. A sum would fall whenever one was missing or had restarted."""

    def __init__(self, exchange: Answers) -> None:
        self._machines: dict[str, Answers] = defaultdict(Answers)
        for worker, result in exchange.results.items():
            self._machines[str(worker.machine)].results[worker] = result
        for worker, error in exchange.faults.items():
            self._machines[str(worker.machine)].failures[worker] = error

    def collect(self) -> Iterator[Metric]:
        families: dict[str, Metric] = {}
        for machine, answers in self._machines.items():
            for own in _Collector(answers).collect():
                empty = Metric(own.name, own.documentation, own.type)
                families.setdefault(own.name, empty).samples += [
                    each._replace(labels=each.labels | {"machine": machine}) for each in own.samples
                ]
        yield from families.values()


class _Collector:
    """The metrics of one moment. Counters begin at 0, so that an alert sees their first step."""

    def __init__(self, exchange: Answers) -> None:
        self._answers = list(exchange.results.values())
        self._counts = _sum_of_machines(exchange)
        self._problems = program.of_answers(exchange).problems

    def collect(self) -> Iterator[Metric]:
        yield self._states()
        yield self._held()
        yield self._loads()
        yield self._by_hook("errors", "hotplug_call_errors", "Calls in which a plugin raised.")
        if self._keys("calls"):
            yield self._by_hook("calls", "hotplug_calls", "Calls of a plugin's implementations.")
            yield self._durations()
        yield self._problem_counts()

    def _states(self) -> Metric:
        found = Counter(
            (name, state) for each in self._answers for name, (state, _) in each["plugins"].items()
        )
        family = GaugeMetricFamily(
            "hotplug_plugin_state",
            "Processes in which a plugin is in a state.",
            labels=("plugin", "state"),
        )
        usual = itertools.product({name for name, _ in found}, _STATES)
        for key in sorted({*found, *usual}):
            family.add_metric(_labels(key), found[key])
        return family

    def _held(self) -> Metric:
        family = GaugeMetricFamily(
            "hotplug_plugin_held",
            "Processes in which the program still holds a plugin's or helper's old code.",
            labels=("plugin",),
        )
        found = Counter(name for each in self._answers for name in each["held"])
        for name in sorted({*found, *(name for each in self._answers for name in each["plugins"])}):
            family.add_metric(_labels([name]), found[name])
        return family

    def _loads(self) -> Metric:
        family = CounterMetricFamily(
            "hotplug_loads", "Loads of a plugin, in all processes.", labels=("plugin", "result")
        )
        for key in itertools.product(sorted({name for name, _ in self._keys("loads")}), _RESULTS):
            family.add_metric(_labels(key), self._counts.get(("loads", *key), 0))
        return family

    def _by_hook(self, what: str, name: str, text: str) -> Metric:
        family = CounterMetricFamily(name, text, labels=_BY_HOOK)
        for key in self._keys(what):
            family.add_metric(_labels(key), self._counts[what, *key])
        return family

    def _durations(self) -> Metric:
        family = HistogramMetricFamily(
            "hotplug_call_duration_seconds",
            "Times of calls. Frequent calls are sampled.",
            labels=_BY_HOOK,
        )
        for key in self._keys("seconds"):
            counts = itertools.accumulate(self._counts.get((str(b), *key), 0) for b in BOUNDS)
            buckets = list(zip(map(floatToGoString, BOUNDS), counts, strict=True))
            family.add_metric(_labels(key), buckets, self._counts["seconds", *key])
        return family

    def _problem_counts(self) -> Metric:
        family = GaugeMetricFamily(
            "hotplug_problems", "Problems that `hotplug health` reports.", labels=("kind", "plugin")
        )
        found = Counter[tuple[str, str]]((each.kind, each.plugin or "") for each in self._problems)
        for key in sorted({*found, *((kind, "") for kind in get_args(Kind))}):
            family.add_metric(_labels(key), found[key])
        return family

    def _keys(self, what: str) -> list[tuple[str, str]]:
        return sorted(key[1:] for key in self._counts if key[0] == what)


def _sum_of_machines(exchange: Answers) -> Series:
    machines: dict[str | None, list[Any]] = {}
    for worker, answer in exchange.results.items():
        machines.setdefault(worker.machine, []).append(answer)
    return functools.reduce(series.add, map(_total, machines.values()), {})


def _total(answers: list[Any]) -> Series:
    """Take the latest copy of the shared counters, which is the highest, and add the rest."""
    total: Series = {}
    for answer in answers:
        for key, value in series.from_rows(answer["shared"]).items():
            total[key] = max(total.get(key, 0), value)
    for answer in answers:
        total = series.add(total, series.from_rows(answer["own"]))
    return total


def _labels(values: Sequence[str]) -> list[str]:
    """Spell out the bytes of a file's name that are not UTF-8, which a label has to be."""
    return [value.encode("utf-8", "backslashreplace").decode() for value in values]
