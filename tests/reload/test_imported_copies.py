"""Files in a plugins folder that Python's own importer has loaded too."""

import sys

import pytest

from support.common import HOTPLUG, answering, plugin, run, write

PROGRAM = """
import hotplug, pathlib, models, shop.prices

def main():
    host = hotplug.start(".")
    for name in ("models.py", "shop/prices.py"):
        pathlib.Path(name).write_text("X = 'edited'")
    host.sync()
    print([(each.name, each.state) for each in host.status().plugins])

if __name__ == "__main__":
    main()
"""


@pytest.mark.process
@pytest.mark.parametrize(
    "command", [[*HOTPLUG, "serve", "-p", ".", "app:main"], [sys.executable, "app.py"]]
)
def test_the_programs_own_folder_gets_warnings_and_no_claim_of_a_reload(tmp_path, command):
    write(tmp_path / "app.py", PROGRAM)
    for name in ("models.py", "shop/__init__.py", "shop/prices.py"):
        write(tmp_path / name, "X = 1")
    done = run(command=command, cwd=tmp_path)
    assert done.stdout == "[('app', 'live'), ('models', 'stale'), ('shop', 'stale')]\n"
    assert done.stderr.count("app.py is also imported as the ordinary module") == 1
    for name in ("models", "shop.prices"):
        assert done.stderr.count(f"{name!r}, which still runs the old code; restart") == 1
    assert "is live" not in done.stderr


@pytest.fixture
def forgetting_toolbox(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    del sys.modules["toolbox"]


@pytest.mark.usefixtures("forgetting_toolbox")
def test_a_module_that_a_plugin_looks_up_by_its_bare_name_is_reported_once_it_differs(host, greet):
    above = "import importlib, sys\nsys.path += __path__\nX = importlib.import_module('toolbox').X"
    host.write("a/toolbox.py", "X = 1", sync=False)
    host.write("a/__init__.py", answering("X", above))
    host.write("a/__init__.py", answering("X, 'edited'", above))
    assert (greet(), plugin(host, "a").state) == ([(1, "edited")], "live")
    host.write("a/toolbox.py", "X = 2")
    status = plugin(host, "a")
    assert (status.state, status.problem.reason) == ("stale", "restart-needed")
    assert "`from . import NAME`" in status.problem.message
    host.write("a/toolbox.py", "X = 1")
    assert plugin(host, "a").state == "live"


@pytest.mark.usefixtures("forgetting_toolbox")
@pytest.mark.parametrize(
    ("importer", "folder"), [("a.py", "lib"), ("a/__init__.py", "a/third-party")]
)
def test_a_module_in_the_folder_that_no_plugin_holds_gets_a_warning(host, logged, importer, folder):
    edit = f"import sys\nsys.path.append({str(host.folder / folder)!r})"
    host.write(f"{folder}/toolbox.py", "X = 1", sync=False)
    host.write(importer, f"{edit}\nimport toolbox")
    host.write("b.py", edit)
    [warning] = plugin(host, "a").warnings
    assert "toolbox.py is imported as the ordinary module 'toolbox', which a save will" in warning
    assert f"hotplug: a: {warning}" in logged
    assert plugin(host, "b").warnings == []


@pytest.mark.usefixtures("forgetting_toolbox")
def test_such_a_module_gets_the_warning_when_a_call_imports_it(host, greet):
    above = f"import sys\nsys.path.append({str(host.folder / 'lib')!r})"
    host.write("lib/toolbox.py", "X = 1", sync=False)
    host.write(
        "a.py", answering("late()", f"{above}\ndef late():\n    import toolbox\n    return 1")
    )
    assert greet() == [1]
    assert "ordinary module 'toolbox'" in plugin(host, "a").warnings[0]
