"""Ways of importing that plugins bring along from plain Python."""

import importlib
import json
import sys
import threading

import pytest

from support.common import answering, plugin, states, wait_until, write

HERE = "import os, sys\nfrom pathlib import Path\nHERE = os.path.dirname(__file__)\n"
OPTIONAL = "import importlib\ntry:\n    X = {}.X\nexcept ModuleNotFoundError:\n    X = 0"
LOOK_UPS = [
    OPTIONAL.format("importlib.import_module('.extra', __name__)"),
    OPTIONAL.format("__import__(__name__ + '.extra', fromlist=['X'])"),
    "import importlib.util\nX = int(importlib.util.find_spec('.extra', __name__) is not None)",
    "import pkgutil\nX = len(list(pkgutil.iter_modules(__path__)))",
]


@pytest.fixture(autouse=True)
def own_path(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))


@pytest.mark.parametrize(
    ("file", "above"),
    [
        ("toolbox.py", "sys.path.insert(0, HERE)\nimport toolbox"),
        ("toolbox.py", "sys.path.append(str(Path(__file__).resolve().parent))\nimport toolbox"),
        ("toolbox.py", "sys.path.insert(0, HERE)\nimport toolbox\nsys.path.pop(0)"),
        ("lib/toolbox.py", "sys.path.append(HERE + '/lib/')\nimport toolbox"),
        ("tools/box.py", "sys.path.append(HERE)\nfrom tools import box as toolbox"),
        ("tools/box.py", "sys.path.append(HERE)\nimport tools.box\ntoolbox = tools.box"),
    ],
)
def test_a_folder_of_its_own_on_sys_path_reloads_and_is_private(host, greet, file, above):
    for name in "ab":
        host.write(f"{name}/{file}", f"X = '{name}1'", sync=False)
        host.write(f"{name}/__init__.py", answering("toolbox.X", HERE + above))
    assert greet() == ["a1", "b1"]
    host.write(f"a/{file}", "X = 'a2'")
    assert greet() == ["a2", "b1"]
    assert not {"toolbox", "tools"} & sys.modules.keys()


def test_a_helper_folder_on_sys_path_reloads_its_importer(host, greet):
    host.write("_lib/toolbox.py", "X = 1")
    above = (
        "sys.path.insert(0, HERE + '/_lib')\ndef get():\n    import toolbox\n    return toolbox.X"
    )
    host.write("a.py", answering("get()", HERE + above))
    assert greet() == [1]
    host.write("_lib/toolbox.py", "X = 2")
    assert greet() == [2]


def test_the_plugins_folder_on_sys_path_by_another_spelling(host, greet):
    host.write("_util.py", "X = 1")
    above = "sys.path.insert(0, HERE + '/..')\nimport _util"
    host.write("a/__init__.py", answering("_util.X", HERE + above))
    host.write("_util.py", "X = 2")
    assert greet() == [2]


def test_a_module_that_python_would_find_first_still_wins(host, greet, tmp_path):
    sys.path.insert(0, str(write(tmp_path / "lib/earlier.py", "X = 'program'").parent))
    for name in ("earlier", "json"):
        host.write(f"a/{name}.py", "X = 'plugin'", sync=False)
    above = "sys.path.append(HERE)\nimport earlier, json"
    host.write("a/__init__.py", answering("earlier.X, json", HERE + above))
    del sys.modules["earlier"]
    assert greet() == [("program", json)]


@pytest.mark.parametrize("above", LOOK_UPS)
def test_a_deleted_module_is_not_found_by_name(host, greet, above):
    host.write("kit/extra.py", "X = 1", sync=False)
    host.write("kit/__init__.py", answering("X", above))
    importlib.import_module("hotplug_plugins.kit.extra")
    assert greet() == [1]
    host.remove("kit/extra.py")
    assert (greet(), states(host)) == ([0], {"kit": "live"})
    assert "hotplug_plugins.kit.extra" not in sys.modules
    host.rollback("kit")
    assert greet() == [1]


@pytest.mark.parametrize("above", LOOK_UPS)
def test_a_rollback_does_not_find_a_module_that_came_later(host, greet, above):
    host.write("kit/__init__.py", answering("X", above))
    host.write("kit/extra.py", "X = 1")
    assert greet() == [1]
    host.rollback("kit")
    assert (greet(), states(host)) == ([0], {"kit": "live"})


@pytest.mark.parametrize("name", ["'._extra'", "'.' + 'x_extra'[1:]"])
def test_an_optional_helper_that_is_looked_up_by_name_comes_and_goes(host, greet, name):
    above = OPTIONAL.format(f"importlib.import_module({name}, __package__)")
    host.write("a.py", answering("X", above))
    for number in (1, 2):
        host.write("_extra.py", f"X = {number}")
        assert greet() == [number]
        host.remove("_extra.py")
        assert (greet(), states(host)) == ([0], {"a": "live"})


@pytest.mark.parametrize("above", LOOK_UPS[:2])
def test_a_load_that_fails_leaves_the_deleted_module_to_the_old_generation(host, probe, above):
    name, probe.gate = "hotplug_plugins.kit.extra", threading.Event()
    host.write("kit/extra.py", "X = 1", sync=False)
    host.write("kit/__init__.py", above)
    extra = sys.modules[name]
    waiting = f"{above}\nimport probe\nprobe.note(X)\nprobe.gate.wait(20)\n1 / 0"
    host.write("kit/__init__.py", waiting, sync=False).with_name("extra.py").unlink()
    syncing = threading.Thread(target=host.sync)
    syncing.start()
    wait_until(lambda: probe.seen)
    assert importlib.import_module(name).X == 1
    probe.gate.set()
    syncing.join()
    assert (plugin(host, "kit").state, probe.seen[-1], sys.modules[name]) == ("stale", 0, extra)


@pytest.mark.parametrize(
    "above",
    [
        "import importlib\nfrom . import tools\nimportlib.reload(tools)",
        "from importlib import reload\nfrom .. import _util\ntools = reload(_util)",
        HERE + "import importlib\nsys.path.append(HERE)\nimport tools\nimportlib.reload(tools)",
    ],
)
def test_importlib_reload_in_a_plugin_does_not_fail_its_reload(host, greet, above):
    for number in (1, 2):
        host.write("_util.py", f"X = {number}", sync=False)
        host.write("kit/tools.py", f"X = {number}", sync=False)
        host.write("kit/__init__.py", answering("tools.X", above))
        assert (greet(), states(host)) == ([number], {"kit": "live"})


def test_importlib_reload_still_reloads_the_programs_modules(host, probe, tmp_path):
    sys.path.insert(0, str(write(tmp_path / "lib/own.py", "import probe\nprobe.note(1)").parent))
    host.write("a.py", "import importlib, own\nimportlib.reload(own)")
    del sys.modules["own"]
    assert probe.seen == [1, 1]


def test_a_long_chain_of_helpers_reloads(host, greet):
    host.write("_h0.py", "X = 0", sync=False)
    for number in range(1, 300):
        host.write(f"_h{number}.py", f"import _h{number - 1} as h\nX = h.X + 1", sync=False)
    host.write("a.py", answering("_h299.X", "\n".join(f"import _h{n}" for n in range(300))))
    assert greet() == [299]
    host.write("_h0.py", "X = 1")
    assert greet() == [300]
