"""Adoption refuses a pluggy whose private parts have changed. All else works on it."""

import shutil
from pathlib import Path

import pluggy
import pytest

from support.common import run, saying, write

pytestmark = pytest.mark.process
APP = """
    import hotplug
    @hotplug.hookpoint
    def greet(name): ...
    def main():
        print(greet("world"))
"""


@pytest.mark.long
@pytest.mark.parametrize(
    ("old", "new", "named"),
    [
        ("_hookimpls", "_impls", "HookCaller.__slots__"),
        ("_name2plugin", "_plugins", "PluginManager.get_plugin"),
        ("_multicall", "_call_all", "_callers._multicall"),
        ("_verify_hook", "_check_hook", "PluginManager._verify_hook"),
        ("self.is_historic()", "self.has_spec() or not self.is_historic()", "HookCaller.__call__"),
    ],
)
def test_a_changed_pluggy(tmp_path, old, new, named):
    copy = shutil.copytree(Path(pluggy.__file__).parent, tmp_path / "next/pluggy")
    for path in copy.glob("*.py"):
        path.write_text(path.read_text().replace(old, new))
    write(tmp_path / "app.py", APP)
    write(tmp_path / "plugins/hello.py", saying("hello"))
    options = {"cwd": tmp_path, "env": {"PYTHONPATH": str(copy.parent)}}
    refused = run("serve", "--adopt", "demo", "app:main", **options)
    assert (refused.returncode, refused.stdout) == (1, "")
    assert "cannot adopt plugin managers of pluggy" in refused.stderr
    assert named in refused.stderr
    assert "Traceback" not in refused.stderr
    assert run("serve", "app:main", **options).stdout == "['hello']\n"
