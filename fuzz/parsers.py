"""What must hold for each parser, whatever bytes it is given. The fuzzer and the tests share it."""

import json
import os
from collections.abc import Callable
from typing import NamedTuple

from hotplug.base.errors import LoadError, UsageError
from hotplug.base.origin import DecryptedSource
from hotplug.control import protocol
from hotplug.loading import compiler
from hotplug.loading.requirements import metadata, needs
from hotplug.sources.files import listing
from hotplug.sources.signing import manifest
from hotplug.sources.unit import SourceFile
from hotplug.tuning.winners import entries


class Parser(NamedTuple):
    check: Callable[[bytes], bool]
    """Says whether the bytes were accepted, and raises if the parser is at fault."""
    samples: list[bytes]
    """Valid inputs to start from."""
    words: list[bytes]
    """Pieces that are worth inserting."""


def check_manifest(data: bytes) -> bool:
    try:
        sums = manifest.parse(data)
    except manifest.MalformedManifest as error:
        assert 1 <= error.line <= data.count(b"\n") + 1
        return False
    for path, checksum in sums.items():
        assert os.path.normpath(os.path.join("/folder", path)) == f"/folder/{path}"
        assert "\0" not in path
        assert len(bytes.fromhex(checksum)) == 32
        listing.is_loaded(path, sums, ["age"])
    assert manifest.parse(manifest.render(sums)) == sums
    return True


def check_block(data: bytes) -> bool:
    try:
        declared = metadata.read_needs(SourceFile("plugin.py", data))
    except LoadError as refusal:
        assert refusal.problem.reason == "syntax"
        assert refusal.problem.line >= 1
        _check_withheld(data)
        return False
    assert all(type(name) is str and name for names in declared[1:6] for name in names)
    try:
        needs.check(declared._replace(dependencies=()))
    except LoadError as refusal:
        assert refusal.problem.reason == "requirement"
    return True


def _check_withheld(data: bytes) -> None:
    try:
        metadata.read_needs(SourceFile("plugin.py.age", DecryptedSource(data)))
    except LoadError as refusal:
        assert refusal.problem.message.endswith(compiler.WITHHELD)
        assert "\n" not in refusal.problem.detail
    else:
        raise AssertionError("the block is refused only as plain text")


def check_control(data: bytes) -> bool:
    try:
        op, args = protocol.read_request(data)
    except UsageError:
        return False
    assert op in protocol.OPERATIONS
    assert _depth(args) < protocol.MOST_DEPTH
    line = protocol.encode({"version": protocol.VERSION, "op": op, "args": args})
    assert line.count(b"\n") == 1
    assert json.dumps(protocol.read_request(line)) == json.dumps((op, args))
    return True


def _depth(value: object) -> int:
    if not isinstance(value, dict | list):
        return 0
    return 1 + max(map(_depth, value.values() if isinstance(value, dict) else value), default=0)


def check_cache(data: bytes) -> bool:
    try:
        winners = entries.parse(data)
    except entries.Unusable:
        return False
    for winner in winners:
        hash(winner.key)
        assert winner.speedup >= 0
    stored = entries.render(winners)
    assert entries.render(entries.parse(stored)) == stored
    return True


_SUM = b"0123456789abcdef" * 4
_BLOCK = b"""# /// script
# requires-python = ">=3.11"
# dependencies = ["torch[cuda]>=2.4; python_version >= '3' and os_name != 'nt'"]
# [tool.hotplug]
# needs = ["database"]
# env = ["ROCM_PATH"]
# after = ["auth"]
# ///
"""
_WINNER = entries.StoredWinner(
    "f", (1, ("a", None)), "s", {"n": 8}, 0.5, 2, {"s": "0"}, "r", "m", 1.5
)
_JSON = [
    *(b"null", b"true", b"NaN", b"-Infinity", b"1e999", b"9" * 400, b"9" * 5000),
    *(b"[]", b"{}", b'"', b"\\", b"\\ud800", b"[" * 40, b"]" * 40, b"[" * 3000, b"\xff"),
]

PARSERS = {
    "manifest": Parser(
        check_manifest,
        [
            b"%s  a.py\n%s *./b/__init__.py.age\r\n" % (_SUM, _SUM),
            b"\\%s  a\\\\b\\n.py\nSHA256 (_c/d.py) = %s\n" % (_SUM, _SUM),
        ],
        [b"../", b"/", b"./", b"\\", b"\r", b"\n", b"\0", b" *", b"\xff", b"SHA256SUMS", _SUM],
    ),
    "block": Parser(
        check_block,
        [_BLOCK, b"# coding: latin-1\n" + _BLOCK + b"x = 1\n"],
        [
            *(b"# ///\n", b"# /// script\n", b"# ", b"\r", b"\x0c", b"\0", b"\xff", b"[" * 3000),
            *(b"# coding: hex\n", b"# coding: utf-7\n", b"\\u0000", b'"""', b"tool = 1\n"),
            *(b"===", b"~=", b" in ", b"extra", b"extras", b"(" * 3000, b" @ x://[", b"9" * 5000),
        ],
    ),
    "control": Parser(
        check_control,
        [protocol.encode({"version": 1, "op": "reload", "args": {"name": "a\\", "x": [[1.5]]}})],
        _JSON,
    ),
    "cache": Parser(check_cache, [entries.render([_WINNER]), entries.render([])], _JSON),
}
