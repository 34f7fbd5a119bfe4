"""The tuning cache's file format. This module reads and writes bytes, and touches no file."""

from __future__ import annotations

import json
import sys
from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple

from hotplug.tuning import forms

VERSION = 1
_MAX_DEPTH = 32


class Unusable(ValueError):
    """The bytes are not a cache that this release can read. The message says why."""


class StoredWinner(NamedTuple):
    """The winner of one workload, and what has to be unchanged for it to be used."""

    hook: str
    workload: Hashable
    strategy: str
    config: dict[str, Any]
    seconds: float
    reference_seconds: float
    sources: dict[str, str]
    """The SHA-256 of the strategy's plugin, and of each unit that this imports."""
    reference: str
    machine: str
    tuned_at: float

    @property
    def key(self) -> Hashable:
        """A later entry replaces an earlier one with the same key."""
        return self.machine, self.hook, self.reference, self.workload

    @property
    def speedup(self) -> float:
        return self.reference_seconds / self.seconds if self.seconds else 1.0

    def as_json(self) -> dict[str, Any]:
        """Other releases read these keys, so they must stay as they are."""
        return {
            "hook": self.hook,
            "workload": self.workload,
            "strategy": self.strategy,
            "config": self.config,
            "seconds": self.seconds,
            "reference_seconds": self.reference_seconds,
            "sources": self.sources,
            "reference": self.reference,
            "machine": self.machine,
            "tuned_at": self.tuned_at,
        }


def parse(data: bytes) -> list[StoredWinner]:
    """Read a cache file's bytes. Raises `Unusable`, and nothing else."""
    try:
        document = json.loads(data)
    except (ValueError, RecursionError):
        raise Unusable("it is not valid JSON") from None
    version = document.get("version") if isinstance(document, dict) else None
    if type(version) is int and version > VERSION:
        raise Unusable(f"a newer hotplug wrote it, in version {version} of the format")
    if type(version) is not int or version != VERSION or type(document.get("winners")) is not list:
        raise Unusable("it is not a tuning cache")
    return [from_json(item) for item in document["winners"]]


def render(entries: Iterable[StoredWinner]) -> bytes:
    """Make a cache file's bytes, with one winner on each line."""
    lines = ",\n".join(json.dumps(entry.as_json()) for entry in entries)
    return f'{{"version": {VERSION}, "winners": [\n{lines}\n]}}\n'.encode()


def from_json(item: Any) -> StoredWinner:
    for name, is_valid in _FIELDS.items():
        if not isinstance(item, dict) or name not in item or not is_valid(item[name]):
            raise Unusable(f"a winner in it has no valid {name!r}")
    return StoredWinner(
        hook=item["hook"],
        workload=forms.stored(item["workload"]),
        strategy=item["strategy"],
        config={name: forms.stored(value) for name, value in item["config"].items()},
        seconds=item["seconds"],
        reference_seconds=item["reference_seconds"],
        sources=item["sources"],
        reference=item["reference"],
        machine=item["machine"],
        tuned_at=item["tuned_at"],
    )


def _is_text(value: object) -> bool:
    return isinstance(value, str)


def _is_amount(value: Any) -> bool:
    return type(value) in (int, float) and 0 <= value <= sys.float_info.max


def _is_form(value: object, depth: int = 0) -> bool:
    if isinstance(value, list | tuple):
        return depth < _MAX_DEPTH and all(_is_form(item, depth + 1) for item in value)
    return not isinstance(value, dict)


def _table_of(is_valid: Callable[[Any], bool]) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, dict) and all(map(is_valid, value.values()))


_FIELDS: dict[str, Callable[[Any], bool]] = {
    "hook": _is_text,
    "workload": _is_form,
    "strategy": _is_text,
    "config": _table_of(_is_form),
    "seconds": _is_amount,
    "reference_seconds": _is_amount,
    "sources": _table_of(_is_text),
    "reference": _is_text,
    "machine": _is_text,
    "tuned_at": _is_amount,
}
