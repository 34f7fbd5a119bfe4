"""A plugin's history: the last sources that served, each with the helpers that it imported.

A history is a list, oldest first, that has no source twice. It is never edited in place.
"""

from __future__ import annotations

import hashlib
import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from hotplug.base.errors import UsageError
from hotplug.sources.unit import Unit, digest_with_resources

MAX_SOURCES = 10
SHOWN_DIGITS = 12
_MAX_BYTES = 256 << 20
"""A history in memory is cut short at this size, although never to fewer than two sources."""


class GoodSource(NamedTuple):
    """Source that has served: a plugin, with the helpers that it imported."""

    sha256: str
    """This digest covers the helpers too, so it differs for each source of a history."""
    plugin_sha256: str
    """This is the digest that `status` shows. It equals `sha256` if there are no helpers."""
    digests: dict[str, str]
    """This has each unit's digest, by the unit's name."""
    time: float | None
    """This is when it last began to serve, if that is known."""
    units: dict[str, Unit]
    """This is empty for source of an earlier run, until `HostState.units_of` reads it."""

    @classmethod
    def of(cls, plugin: str, units: dict[str, Unit], time: float | None = None) -> GoodSource:
        digests = {name: unit.sha256 for name, unit in units.items()}
        whole = own = digest_with_resources(units[plugin], units.values())
        code = {name for name, unit in units.items() if not unit.is_resource} - {plugin}
        if helpers := sorted((name, digests[name]) for name in code):
            whole = hashlib.sha256(ascii((own, helpers)).encode()).hexdigest()
        return cls(whole, own, digests, time, units)

    @property
    def short(self) -> str:
        return self.sha256[:SHOWN_DIGITS]

    def is_in(self, units: Mapping[str, Unit]) -> bool:
        """Whether `units`, such as those on disk, have this very source."""
        found = ((units.get(name), digest) for name, digest in self.digests.items())
        return all((unit.sha256 if unit else "") == digest for unit, digest in found)


def with_newest(history: list[GoodSource], source: GoodSource) -> list[GoodSource]:
    """Return a history that ends in `source`. Loading the newest again does not change its time."""
    if history and history[-1].sha256 == source.sha256:
        source = source._replace(time=history[-1].time)
    history = joined(history, [source])
    while (
        len(history) > 2 and size(u for each in history for u in each.units.values()) > _MAX_BYTES
    ):
        history = history[1:]
    return history


def joined(older: list[GoodSource], newer: list[GoodSource]) -> list[GoodSource]:
    """Return one history in which `newer` follows `older`."""
    times = {each.sha256: each.time for each in older}
    newer = [each._replace(time=each.time or times.get(each.sha256)) for each in newer]
    repeated = {each.sha256 for each in newer}
    return [*(each for each in older if each.sha256 not in repeated), *newer][-MAX_SOURCES:]


def size(units: Iterable[Unit]) -> int:
    """Count the bytes of these units. Bytes that several of them share count once."""
    files = (file for unit in units for file in unit.files.values())
    return sum({id(file.data): len(file.data) for file in files}.values())


def find(plugin: str, history: list[GoodSource], prefix: object) -> GoodSource:
    """Return the one source whose digest begins with `prefix`. Raises `UsageError`."""
    advice = f"`hotplug history {plugin}` lists them"
    if not isinstance(prefix, str) or not re.fullmatch("[0-9a-fA-F]{1,64}", prefix.strip()):
        raise UsageError(f"{prefix!r} is not a SHA-256 of a source, or the start of one; {advice}")
    start = prefix.strip().lower()
    found = [each for each in history if each.sha256 == start] or [
        each
        for each in reversed(history)
        if each.sha256.startswith(start) or each.plugin_sha256.startswith(start)
    ]
    if not found:
        raise UsageError(f"{plugin} has no source {start} in its history; {advice}")
    if len(found) > 1:
        listed = ", ".join(each.short for each in found)
        raise UsageError(f"{start} is ambiguous, as it fits {listed}; give one of those")
    return found[0]


def checked_time(value: float) -> float:
    """Return a stored time. Raises `TypeError` or `ValueError` unless it can be shown as a date."""
    if not 0 <= value < 2**35:
        raise ValueError("this is no time")
    return float(value)
