"""The overrides of a program that has no first process to keep them, as the JSON file `.orders`.

It has earlier source, which the disk no longer does, packed as in the state folder. Signed and
encrypted source is left to that folder, as the first release reads this file too, and would neither
verify nor decrypt it.
"""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from typing import Any, NamedTuple

from hotplug.base import files
from hotplug.host.state import history
from hotplug.host.state.history import GoodSource
from hotplug.host.state.overrides import Rejection, Rollback
from hotplug.host.state.settings import Settings
from hotplug.host.state.snapshot import OverridesSnapshot
from hotplug.sources import packing
from hotplug.sources.unit import Unit

_VERSION = 1
_MAX_BYTES = 64 << 20
"""This much is written of each plugin. The runtime folder is often in memory."""


class StoredOverrides(NamedTuple):
    """The contents of the file."""

    snapshot: OverridesSnapshot
    standing: dict[str, str]
    """This has all the overrides, including those whose source the file leaves out."""


def gist(given: OverridesSnapshot) -> object:
    """Return a small value that differs whenever the file would."""
    good = {name: [each.sha256 for each in sources] for name, sources in given.good.items()}
    return given.standing, set(given.rollbacks), good, given.stale, given.rejections, given.known


def write(stem: str, given: OverridesSnapshot) -> None:
    good = {name: kept for name, sources in given.good.items() if (kept := _writable(sources))}
    rolled_back_to = {name: each.units[name].sha256 for name, each in given.rollbacks.items()}
    content: dict[str, Any] = {
        "version": _VERSION,
        "standing": rolled_back_to | dict.fromkeys(given.disabled, "disabled"),
        "disabled": sorted(given.disabled),
        "stale": sorted(given.stale),
        "rollbacks": {
            name: [_pack(units), _pack(over)]
            for name, (units, over, _) in given.rollbacks.items()
            if _may_be_written([*units.values(), *over.values()])
        },
        "good": {name: [_pack(each.units) for each in sources] for name, sources in good.items()},
    }
    if any(len(sources) > 2 for sources in good.values()):  # The first release never wrote more.
        content["times"] = {name: [each.time for each in good[name]] for name in good}
    if given.rejections:
        content["rejections"] = [rejection.as_json() for rejection in given.rejections]
    if given.known is not None:
        content["known"] = sorted(given.known)
    draft = f"{stem}.draft-{os.getpid()}"
    files.replace(f"{stem}.orders", json.dumps(content).encode(), draft, mode=0o600, durable=False)


def read(path: str, settings: Settings) -> StoredOverrides | None:
    """Return `None` if the file is absent, damaged or of another version."""
    try:
        with open(path, "rb") as file:
            content = json.load(file)
        if content["version"] != _VERSION:
            return None
        if settings.allowed_signers:
            content |= {"rollbacks": {}, "good": {}}
        rollbacks = {
            name: Rollback(_unpack(units), _unpack(over))
            for name, (units, over) in content["rollbacks"].items()
            if over  # One over nothing was a worker's fallback, which lasts for one load.
        }
        good = {name: _history(content, name) for name in content["good"]}
        stale = set(content["stale"]) & good.keys()
        rejections = tuple(map(Rejection.from_json, content.get("rejections", ())))
        known = None if content.get("known") is None else frozenset(_names(content["known"]))
        found = OverridesSnapshot(
            _names(content["disabled"]), rollbacks, good, stale, rejections, known
        )
        standing = {name: packing.expect(str, it) for name, it in content["standing"].items()}
        return StoredOverrides(found, standing | found.standing)
    except (OSError, *packing.MALFORMED):
        return None


def _names(values: list[object]) -> set[str]:
    return {packing.expect(str, name) for name in values}


def _history(content: dict[str, Any], name: str) -> list[GoodSource]:
    sources = content["good"][name]
    times = content["times"][name] if "times" in content else [None] * len(sources)
    pairs = zip(sources, times, strict=True)
    return [
        GoodSource.of(name, _unpack(units), None if time is None else history.checked_time(time))
        for units, time in pairs
    ]


def _writable(sources: list[GoodSource]) -> list[GoodSource]:
    """Return as many of a history's newest sources as the file may have."""
    kept: list[GoodSource] = []
    for source in reversed(sources):
        units = [unit for each in (source, *kept) for unit in each.units.values()]
        if not (source.units and _may_be_written(units)):
            break
        kept.insert(0, source)
    return kept


def _may_be_written(units: list[Unit | None] | list[Unit]) -> bool:
    present = [unit for unit in units if unit]
    is_protected = any(unit.plain or unit.proofs for unit in present)
    return not is_protected and history.size(present) <= _MAX_BYTES


def _pack(units: Mapping[str, Unit | None]) -> dict[str, Any]:
    return {name: unit and packing.pack_unit(unit, _as_text) for name, unit in units.items()}


def _unpack(packed: dict[str, Any]) -> dict[str, Any]:
    return {name: it and packing.unpack_unit(it, _as_bytes) for name, it in packed.items()}


def _as_text(data: bytes) -> str:
    return data.decode("latin-1")


def _as_bytes(text: str) -> bytes:
    return text.encode("latin-1")
