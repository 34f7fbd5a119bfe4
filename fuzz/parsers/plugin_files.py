"""The manifest of a signed folder, and a plugin's PEP 723 block with its `data` list."""

import json
import os
import tempfile
from pathlib import Path

from hotplug.base.errors import LoadError
from hotplug.base.origin import DecryptedSource
from hotplug.loading import compiler
from hotplug.loading.requirements import metadata, needs
from hotplug.sources.files import listing
from hotplug.sources.signing import manifest
from hotplug.sources.unit import SourceFile
from hotplug.testing import TemporaryHost

from parsers.target import Parser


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


def check_data(data: bytes) -> bool:
    """Each line is a pattern. A real host loads the plugin, or says what is wrong with its list."""
    patterns = json.dumps(data.decode(errors="replace").split("\n"), ensure_ascii=False)
    with tempfile.TemporaryDirectory() as scratch:
        host = TemporaryHost(Path(scratch, "plugins"), control=False, workers=False)
        for name in ("templates/a.html", "models/v1/a.onnx", "rates.csv"):
            host.write(name, "text")
        (host.folder / "models" / "loop").symlink_to("..")
        host.write("a.py", f"# /// script\n# [tool.hotplug]\n# data = {patterns}\n# ///\n")
        with host:
            plugin = host.status().plugin("a")
    if plugin.problem:
        assert plugin.problem.reason in ("config", "syntax"), plugin.problem
        assert plugin.problem.file.startswith(str(host.folder)), plugin.problem
    return plugin.problem is None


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
    "data": Parser(
        check_data,
        [b"templates/*.html\nmodels/**/*.onnx", b"rates.csv", b"./models/../templates/[a-c]?*"],
        [b"../", b"/", b"//", b"**", b"*", b"[", b"[z-a]", b"[!", b"\0", b"\n", b"~", b"n" * 300],
        examples=20,
    ),
}
