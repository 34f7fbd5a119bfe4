"""`Recorder`: measurements by workload, strategy and config, and what follows from them."""

from __future__ import annotations

import json
import math
import numbers
import os
from collections import Counter
from collections.abc import Hashable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from hotplug.base import files, log
from hotplug.base.errors import HotplugError, UsageError
from hotplug.tuning import forms
from hotplug.tuning.forms import Config

VERSION = 1
TOLERANCE = 0.01


class Measurement(NamedTuple):
    """How long one call took, and how steady that time was."""

    seconds: float
    """The time of one call, as the median of the rounds."""
    spread: float = 0.0
    """The median distance of the rounds from that, in seconds."""
    rounds: int = 1

    def __str__(self) -> str:
        share = f" ±{self.spread / self.seconds:.1%}" if self.rounds > 1 and self.seconds else ""
        return forms.show_seconds(self.seconds) + share


class Record(NamedTuple):
    """The measurement of one strategy and config on one workload."""

    workload: Hashable
    strategy: str
    config: Config
    measurement: Measurement

    def __str__(self) -> str:
        return f"{forms.show_candidate(self.strategy, self.config)}  {self.measurement}"

    def as_json(self) -> dict[str, Any]:
        return {
            "workload": forms.stored(self.workload),
            "strategy": self.strategy,
            "config": forms.stored_config(self.config),
            "seconds": self.measurement.seconds,
            "spread": self.measurement.spread,
            "rounds": self.measurement.rounds,
        }

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Record:
        measurement = Measurement(data["seconds"], data["spread"], data["rounds"])
        config = forms.stored_config(data["config"])
        return cls(forms.stored(data["workload"]), data["strategy"], config, measurement)


def check_tolerance(tolerance: object) -> None:
    if not _is_amount(tolerance):
        raise UsageError(f"the tolerance must be a fraction such as 0.01, not {tolerance!r}")


class Recorder:
    """Holds results as (workload, strategy, config, measurement). Less time is better.

    A config within `tolerance` of its strategy's fastest counts as best too. If one is measured
    again on the same workload, both records stay and the later one counts.
    """

    def __init__(self, tolerance: float = TOLERANCE) -> None:
        check_tolerance(tolerance)
        self.tolerance = float(tolerance)
        self._records: list[Record] = []
        self._chosen: dict[Hashable, tuple[str, str]] = {}

    def record(
        self,
        workload: Hashable,
        strategy: str,
        config: Config | None,
        measurement: Measurement | float,
    ) -> Record:
        """Add one result. A plain number is a time in seconds."""
        if not isinstance(measurement, Measurement):
            measurement = Measurement(measurement)
        _check(workload, strategy, config, measurement)
        measurement = measurement._replace(seconds=float(measurement.seconds))
        self._records.append(found := Record(workload, strategy, dict(config or {}), measurement))
        return found

    def choose(self, record: Record) -> None:
        """Make this its workload's best. A past winner thus stays if only noise has beaten it."""
        self._chosen[record.workload] = record.strategy, _key(record.config)

    def records(self) -> list[Record]:
        """Every record, in the order in which it was added."""
        return list(self._records)

    def best_configs(self) -> dict[Hashable, dict[str, list[Config]]]:
        """For each workload and strategy, the best configs, fastest first."""
        return {
            workload: {name: [r.config for r in self._best(rows)] for name, rows in group.items()}
            for workload, group in self._ranked().items()
        }

    def config_counts(self) -> dict[str, list[tuple[Config, int]]]:
        """For each strategy, on how many workloads each config is among the best, most first."""
        counts: dict[str, Counter[str]] = {}
        configs: dict[tuple[str, str], Config] = {}
        for group in self._ranked().values():
            for name, rows in group.items():
                best = len(self._best(rows))
                for place, row in enumerate(rows):
                    configs[name, _key(row.config)] = row.config
                    counts.setdefault(name, Counter())[_key(row.config)] += int(place < best)
        return {
            name: [(configs[name, key], count) for key, count in counter.most_common()]
            for name, counter in counts.items()
        }

    def best_strategies(self) -> dict[Hashable, Record]:
        """For each workload, the record of the best strategy and config."""
        found = {}
        for workload, group in self._ranked().items():
            rows = [row for rows in group.values() for row in rows]
            chosen = (r for r in rows if self._chosen.get(workload) == (r.strategy, _key(r.config)))
            found[workload] = next(chosen, rows[0])
        return found

    def summary(self, detailed: bool = False) -> str:
        """The best strategy for each workload; if detailed, also each config's time and count."""
        best = self.best_strategies()
        lines = [f"{forms.show(workload)}: {record}" for workload, record in best.items()]
        if detailed and lines:
            lines += self._details()
        return log.plain("\n".join(lines)) or "no records"

    def write(self, folder: str | os.PathLike[str], all: bool = False) -> list[Path]:
        """Write `STRATEGY.json` for each strategy, and `best.json`. Returns their paths.

        A strategy's file has its best configs for each workload, or with `all` every config.
        """
        counts = self.config_counts()
        names = files.safe_names(counts, reserved=["best"])
        documents = {names[name]: self._document(name, counts[name], all) for name in counts}
        documents["best"] = {"best": [row.as_json() for row in self.best_strategies().values()]}
        paths = [Path(folder, f"{name}.json") for name in documents]
        try:
            os.makedirs(folder, exist_ok=True)
            for path, document in zip(paths, documents.values(), strict=True):
                whole = {"version": VERSION, "tolerance": self.tolerance, **document}
                files.replace(str(path), json.dumps(whole, indent=2).encode() + b"\n")
        except OSError as error:
            raise HotplugError(
                f"cannot write the results to {folder} ({error.strerror}); choose another folder"
            ) from None
        return paths

    def _ranked(self) -> dict[Hashable, dict[str, list[Record]]]:
        """The records that count, by workload and strategy, the fastest first."""
        latest = {(r.workload, r.strategy, _key(r.config)): r for r in self._records}
        found: dict[Hashable, dict[str, list[Record]]] = {r.workload: {} for r in latest.values()}
        for record in sorted(latest.values(), key=lambda record: record.measurement.seconds):
            found[record.workload].setdefault(record.strategy, []).append(record)
        return found

    def _best(self, ranked: list[Record]) -> list[Record]:
        limit = ranked[0].measurement.seconds * (1 + self.tolerance + 1e-12)
        return [record for record in ranked if record.measurement.seconds <= limit]

    def _details(self) -> Iterator[str]:
        ranked = self._ranked()
        for workload, group in ranked.items():
            yield f"\n{forms.show(workload)}"
            for rows in group.values():
                best = len(self._best(rows)) if len(rows) > 1 else 0
                for place, row in enumerate(rows):
                    yield f"  {row}{'  (best config)' * (place < best)}"
        for name, counts in self.config_counts().items():
            if len(counts) > 1:
                total = sum(name in group for group in ranked.values())
                yield f"\n{name}: workloads on which each config is among the best"
                yield from (f"  {forms.show_config(c)}: {n} of {total}" for c, n in counts)

    def _document(self, name: str, counts: list[tuple[Config, int]], all: bool) -> dict[str, Any]:
        rows = []
        for group in self._ranked().values():
            if ranked := group.get(name):
                best = len(self._best(ranked))
                for place, row in enumerate(ranked if all else ranked[:best]):
                    rows.append(row.as_json() | {"best": place < best})
        counted = [{"config": forms.stored_config(c), "count": n} for c, n in counts if n or all]
        return {"strategy": name, "records": rows, "counts": counted}


def _key(config: Config) -> str:
    return repr(sorted((str(name), forms.stored(value)) for name, value in config.items()))


def _is_amount(value: object) -> bool:
    return isinstance(value, numbers.Real) and 0 <= float(value) < math.inf


def _check(workload: object, strategy: object, config: object, measurement: Measurement) -> None:
    try:
        hash(workload)
    except TypeError:
        raise UsageError(f"the workload {workload!r} is not hashable; use a tuple") from None
    if not isinstance(strategy, str):
        raise UsageError(f"a strategy is given by its name, not as {strategy!r}")
    if config is not None and not hasattr(config, "items"):
        raise UsageError(f"a config is a dict such as {{'tile': 16}}, or None, not {config!r}")
    if not _is_amount(measurement.seconds):
        raise UsageError(f"a measurement is a number of seconds, not {measurement.seconds!r}")
