"""Turns units into JSON values and back, for the state folder and for the workers' orders file.

The keys are the stored format, so they are written out and not taken from the classes. The caller
says how bytes become text: the orders file has them in place, and the state folder by digest.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar, cast

from hotplug.base.errors import Problem, Reason
from hotplug.base.origin import DecryptedSource
from hotplug.sources.unit import SignedManifest, SourceFile, Unit

T = TypeVar("T")
Packed = dict[str, Any]
PackBytes = Callable[[bytes], str]
UnpackBytes = Callable[[str], bytes]
MALFORMED = (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError)
"""Parsing and unpacking raise one of these for data of another shape."""


def expect(kind: type[T], value: object) -> T:
    if not isinstance(value, kind):
        raise TypeError(f"expected {kind.__name__}")
    return value


def pack_unit(unit: Unit, pack: PackBytes) -> Packed:
    packed = {
        "name": unit.name,
        "is_plugin": unit.is_plugin,
        "path": unit.path,
        "sha256": unit.sha256,
        "files": {key: _pack_file(file, pack) for key, file in unit.files.items()},
        "problem": unit.problem and _pack_problem(unit.problem),
        "module": unit.module,
        "entry": unit.entry,
        "fixed": unit.fixed,
    }
    if unit.plain:
        packed["encrypted"] = True
    if unit.proofs:
        proofs = unit.proofs.copy().items()
        packed["proofs"] = {signer: list(map(pack, proof)) for signer, proof in proofs}
    return packed


def unpack_unit(fields: Packed, unpack: UnpackBytes) -> Unit:
    """Return the unit as it was on disk. It has been neither verified nor decrypted."""
    proofs = fields.get("proofs", {}).items()
    return Unit(
        name=expect(str, fields["name"]),
        is_plugin=expect(bool, fields["is_plugin"]),
        path=expect(str, fields["path"]),
        sha256=expect(str, fields["sha256"]),
        files={key: _unpack_file(file, unpack) for key, file in fields["files"].items()},
        problem=None if fields["problem"] is None else _unpack_problem(fields["problem"]),
        module=None if fields["module"] is None else expect(str, fields["module"]),
        entry=None if fields["entry"] is None else expect(str, fields["entry"]),
        fixed=expect(bool, fields["fixed"]),
        proofs={signer: SignedManifest(*map(unpack, both)) for signer, both in proofs} or None,
    )


def _pack_file(file: SourceFile, pack: PackBytes) -> Packed:
    data = file.data if file.encrypted is None else file.encrypted
    assert not isinstance(data, DecryptedSource), "decrypted text is never written"
    return {
        "path": file.path,
        "data": pack(data),
        "is_package": file.is_package,
        "is_namespace": file.is_namespace,
    }


def _unpack_file(fields: Packed, unpack: UnpackBytes) -> SourceFile:
    return SourceFile(
        path=expect(str, fields["path"]),
        data=unpack(expect(str, fields["data"])),
        is_package=expect(bool, fields["is_package"]),
        is_namespace=expect(bool, fields["is_namespace"]),
    )


def _pack_problem(problem: Problem) -> Packed:
    return {
        "reason": problem.reason,
        "message": problem.message,
        "file": problem.file,
        "line": problem.line,
        "detail": problem.detail,
        "install": problem.install,
    }


def _unpack_problem(fields: Packed) -> Problem:
    return Problem(
        reason=cast(Reason, expect(str, fields["reason"])),
        message=expect(str, fields["message"]),
        file=None if fields["file"] is None else expect(str, fields["file"]),
        line=None if fields["line"] is None else expect(int, fields["line"]),
        detail=expect(str, fields["detail"]),
        install=tuple(fields["install"]),
    )
