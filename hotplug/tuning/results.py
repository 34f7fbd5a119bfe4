"""`Tuning`: what came of racing one hook point's strategies."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any, NamedTuple

from hotplug.tuning import forms
from hotplug.tuning.forms import Config
from hotplug.tuning.recorder import Record, Recorder
from hotplug.tuning.winners.candidates import DEFAULT


class Dropped(NamedTuple):
    """A strategy and config that raised, hung or answered differently."""

    workload: Hashable
    strategy: str
    config: Config
    reason: str

    def as_json(self) -> dict[str, Any]:
        workload, strategy, config, reason = self
        return {"workload": workload, "strategy": strategy, "config": config, "reason": reason}

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Dropped:
        return cls(forms.stored(data["workload"]), data["strategy"], data["config"], data["reason"])


class Tuning:
    """The outcome of tuning one hook point: its winners, every time, and what was dropped."""

    def __init__(self, hook: str, tolerance: float) -> None:
        self.hook = hook
        self.recorder = Recorder(tolerance)
        self.dropped: list[Dropped] = []
        self.notes: list[str] = []
        """What was left out or went wrong, other than with a strategy."""

    def __repr__(self) -> str:
        return f"<Tuning of {self.hook!r}: {len(self.winners)} workloads>"

    def __str__(self) -> str:
        return self.recorder.summary()

    @property
    def winners(self) -> dict[Hashable, Record]:
        """For each workload, what its calls now run."""
        return self.recorder.best_strategies()

    @property
    def speedups(self) -> dict[Hashable, float]:
        """For each workload, how many times faster its winner is than the reference."""
        records = self.recorder.records()
        plain = {r.workload: r.measurement.seconds for r in records if r.strategy == DEFAULT}
        return {
            workload: plain[workload] / seconds if (seconds := won.measurement.seconds) else 1.0
            for workload, won in self.winners.items()
        }

    def as_json(self) -> dict[str, Any]:
        speedups = self.speedups
        return {
            "hook": self.hook,
            "tolerance": self.recorder.tolerance,
            "winners": [r.as_json() | {"speedup": speedups[w]} for w, r in self.winners.items()],
            "records": [record.as_json() for record in self.recorder.records()],
            "dropped": [each.as_json() for each in self.dropped],
            "notes": self.notes,
        }

    def absorb(self, data: dict[str, Any]) -> None:
        """Add what another process has found, from its `as_json`."""
        for record in data["records"]:
            self.recorder.record(*Record.from_json(record))
        for record in data["winners"]:
            self.recorder.choose(Record.from_json(record))
        self.dropped += map(Dropped.from_json, data["dropped"])
        self.notes += [note for note in data["notes"] if note not in self.notes]
