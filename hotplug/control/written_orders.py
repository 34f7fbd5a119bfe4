"""The orders of a program that has no first process to keep them, as a JSON file.

It has earlier source, which the disk no longer does. Encrypted source is never written, and a
host that checks signatures reads none.
"""

from __future__ import annotations

import json
import os
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from hotplug.base.problems import Problem
from hotplug.host.ledger import Rollback
from hotplug.host.orders import Orders
from hotplug.host.settings import Settings
from hotplug.sources.unit import SourceFile, Unit

_VERSION = 1
_BYTES = "latin-1"


class Written(NamedTuple):
    orders: Orders
    standing: dict[str, str]
    """Of all the orders, those whose source is left out too."""


def gist(given: Orders) -> object:
    """Differs whenever the file would."""
    good = {
        name: [[unit.sha256 for unit in source.values()] for source in sources]
        for name, sources in given.good.items()
    }
    return given.standing, set(given.rollbacks), good, given.stale


def write(stem: str, given: Orders) -> None:
    content = {
        "version": _VERSION,
        "standing": given.standing,
        "disabled": sorted(given.disabled),
        "stale": sorted(given.stale),
        "rollbacks": {
            name: [_pack(units), _pack(over)]
            for name, (units, over) in given.rollbacks.items()
            if _are_open([*units.values(), *over.values()])
        },
        "good": {
            name: list(map(_pack, sources))
            for name, sources in given.good.items()
            if _are_open(unit for source in sources for unit in source.values())
        },
    }
    draft = f"{stem}.draft-{os.getpid()}"
    with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
        file.write(json.dumps(content).encode())
    os.rename(draft, f"{stem}.orders")


def read(path: str, settings: Settings) -> Written | None:
    """`None` if the file is absent, damaged or of another version."""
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
        }
        good = {name: list(map(_unpack, sources)) for name, sources in content["good"].items()}
        stale = set(content["stale"]) & good.keys()
        found = Orders(set(content["disabled"]), rollbacks, good, stale)
        return Written(found, dict(content["standing"]))
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return None


def _are_open(units: Iterable[Unit | None]) -> bool:
    return not any(unit and (unit.plain or unit.proofs) for unit in units)


def _pack(units: Mapping[str, Unit | None]) -> dict[str, Any]:
    return {name: unit and _pack_unit(unit) for name, unit in units.items()}


def _pack_unit(unit: Unit) -> dict[str, Any]:
    files = {key: f._asdict() | {"data": f.data.decode(_BYTES)} for key, f in unit.files.items()}
    fields = unit._asdict() | {"files": files, "problem": unit.problem and unit.problem._asdict()}
    del fields["plain"], fields["proofs"]
    return fields


def _unpack(packed: dict[str, Any]) -> dict[str, Any]:
    return {name: fields and _unpack_unit(fields) for name, fields in packed.items()}


def _unpack_unit(fields: dict[str, Any]) -> Unit:
    files = {
        key: SourceFile(**file | {"data": file["data"].encode(_BYTES)})
        for key, file in fields["files"].items()
    }
    if problem := fields["problem"]:
        problem = Problem(**problem | {"install": tuple(problem["install"])})
    return Unit(**fields)._replace(files=files, problem=problem)
