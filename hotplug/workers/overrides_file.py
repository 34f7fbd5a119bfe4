"""The overrides of a program that has no first process to keep them, as the JSON file `.orders`.

It has earlier source, which the disk no longer does. Encrypted source is never written, and a
host that checks signatures reads none.
"""

from __future__ import annotations

import json
import os
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from hotplug.base.errors import Problem
from hotplug.host.state.overrides import Rejection, Rollback
from hotplug.host.state.settings import Settings
from hotplug.host.state.snapshot import OverridesSnapshot
from hotplug.sources.unit import SourceFile, Unit

_VERSION = 1
_BYTES = "latin-1"


class StoredOverrides(NamedTuple):
    """The contents of the file."""

    snapshot: OverridesSnapshot
    standing: dict[str, str]
    """This has all the overrides, including those whose source the file leaves out."""


def gist(given: OverridesSnapshot) -> object:
    """Return a small value that differs whenever the file would."""
    good = {
        name: [[unit.sha256 for unit in source.values()] for source in sources]
        for name, sources in given.good.items()
    }
    return given.standing, set(given.rollbacks), good, given.stale, given.rejections, given.known


def write(stem: str, given: OverridesSnapshot) -> None:
    content: dict[str, Any] = {
        "version": _VERSION,
        "standing": given.standing,
        "disabled": sorted(given.disabled),
        "stale": sorted(given.stale),
        "rollbacks": {
            name: [_pack(units), _pack(over)]
            for name, (units, over, _) in given.rollbacks.items()
            if _may_be_written([*units.values(), *over.values()])
        },
        "good": {
            name: list(map(_pack, sources))
            for name, sources in given.good.items()
            if _may_be_written(unit for source in sources for unit in source.values())
        },
    }
    if given.rejections:
        content["rejections"] = [rejection.as_json() for rejection in given.rejections]
    if given.known is not None:
        content["known"] = sorted(given.known)
    draft = f"{stem}.draft-{os.getpid()}"
    with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
        file.write(json.dumps(content).encode())
    os.rename(draft, f"{stem}.orders")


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
        good = {name: list(map(_unpack, sources)) for name, sources in content["good"].items()}
        stale = set(content["stale"]) & good.keys()
        rejections = tuple(map(Rejection.from_json, content.get("rejections", ())))
        known = None if content.get("known") is None else frozenset(content["known"])
        found = OverridesSnapshot(
            set(content["disabled"]), rollbacks, good, stale, rejections, known
        )
        return StoredOverrides(found, dict(content["standing"]))
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return None


def _may_be_written(units: Iterable[Unit | None]) -> bool:
    return not any(unit and (unit.plain or unit.proofs) for unit in units)


def _pack(units: Mapping[str, Unit | None]) -> dict[str, Any]:
    return {name: unit and _pack_unit(unit) for name, unit in units.items()}


def _pack_unit(unit: Unit) -> dict[str, Any]:
    """The keys are the stored format, so they are written out and not taken from the classes."""
    return {
        "name": unit.name,
        "is_plugin": unit.is_plugin,
        "path": unit.path,
        "sha256": unit.sha256,
        "files": {key: _pack_file(file) for key, file in unit.files.items()},
        "problem": unit.problem and _pack_problem(unit.problem),
        "module": unit.module,
        "entry": unit.entry,
        "fixed": unit.fixed,
    }


def _pack_file(file: SourceFile) -> dict[str, Any]:
    return {
        "path": file.path,
        "data": file.data.decode(_BYTES),
        "is_package": file.is_package,
        "is_namespace": file.is_namespace,
    }


def _pack_problem(problem: Problem) -> dict[str, Any]:
    return {
        "reason": problem.reason,
        "message": problem.message,
        "file": problem.file,
        "line": problem.line,
        "detail": problem.detail,
        "install": problem.install,
    }


def _unpack(packed: dict[str, Any]) -> dict[str, Any]:
    return {name: fields and _unpack_unit(fields) for name, fields in packed.items()}


def _unpack_unit(fields: dict[str, Any]) -> Unit:
    return Unit(
        name=fields["name"],
        is_plugin=fields["is_plugin"],
        path=fields["path"],
        sha256=fields["sha256"],
        files={key: _unpack_file(file) for key, file in fields["files"].items()},
        problem=fields["problem"] and _unpack_problem(fields["problem"]),
        module=fields["module"],
        entry=fields["entry"],
        fixed=fields["fixed"],
    )


def _unpack_file(fields: dict[str, Any]) -> SourceFile:
    return SourceFile(
        path=fields["path"],
        data=fields["data"].encode(_BYTES),
        is_package=fields["is_package"],
        is_namespace=fields["is_namespace"],
    )


def _unpack_problem(fields: dict[str, Any]) -> Problem:
    return Problem(
        reason=fields["reason"],
        message=fields["message"],
        file=fields["file"],
        line=fields["line"],
        detail=fields["detail"],
        install=tuple(fields["install"]),
    )
