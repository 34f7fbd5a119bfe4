"""Packages, helpers and the imports between them."""

import importlib
import sys
import threading

import pytest

from support.common import answering, declare_greet, hammering, plugin, saying, states, wait_until


def generations(host):
    return {each.name: each.generation for each in host.status().plugins}


@pytest.mark.parametrize(
    ("statement", "value"),
    [
        ("from . import _util", "_util.X"),
        ("from ._util import X", "X"),
        ("from ._util import *", "X"),
        ("import _util", "_util.X"),
        ("import _util as u", "u.X"),
        ("from _util import X", "X"),
        ("import hotplug_plugins._util", "hotplug_plugins._util.X"),
        ("import hotplug_plugins._util as u", "u.X"),
        ("from hotplug_plugins import _util", "_util.X"),
        ("import importlib; u = importlib.import_module('._util', __package__)", "u.X"),
    ],
)
def test_a_helper_reloads_its_importers_and_nothing_else(host, greet, statement, value):
    host.write("_util.py", "X = 1")
    host.write("a.py", answering(value, statement))
    host.write("b.py", saying("b"))
    assert greet() == [1, "b"]
    host.write("_util.py", "X = 2")
    assert (greet(), generations(host)) == ([2, "b"], {"a": 2, "b": 1})
    assert "_util" not in sys.modules


def test_importers_share_one_helper_which_outlives_their_edits(host, greet, probe):
    host.write("_util.py", "import probe; probe.note('ran'); STATE = []")
    assert probe.seen == []
    host.write("a.py", answering("_util.STATE", "import _util"))
    host.write("b.py", answering("_util.STATE", "import _util"))
    host.write("a.py", answering("_util.STATE  # edited", "import _util"))
    first, second = greet()
    assert first is second
    assert probe.seen == ["ran"]


def test_a_group_reloads_all_or_none_and_is_tried_once(host, greet, probe, logged):
    host.write("_deep.py", "X = OLD = 1")
    host.write("_util.py", "from ._deep import *")
    host.write("a.py", answering("_util.X", "import _util, probe; probe.note('a')"))
    host.write("b.py", answering("X", "from _util import OLD, X"))
    host.write("_deep.py", "X = 2")
    host.write("c.py", saying("c"))
    host.sync()
    assert (greet(), states(host)) == ([1, 1, "c"], {"a": "stale", "b": "stale", "c": "live"})
    assert probe.seen == ["a", "a"]
    assert plugin(host, "a").problem.message.startswith("held back by b: ImportError")
    [report] = [message for message in logged if "failed" in message]
    assert report.startswith("hotplug: b: reload failed")
    assert report.endswith("held back with it: a")
    host.write("b.py", answering("X", "from _util import X"))
    assert (greet(), set(states(host).values())) == ([2, 2, "c"], {"live"})


def test_removing_the_plugin_that_held_a_group_back_frees_the_rest(host, greet):
    host.write("_util.py", "X = OLD = 1")
    host.write("a.py", answering("_util.X", "import _util"))
    host.write("b.py", saying("b", "from _util import OLD"))
    host.write("_util.py", "X = 2")
    host.remove("b.py")
    assert (greet(), states(host)) == ([2], {"a": "live"})


@pytest.mark.parametrize("first", [None, "def broken(:", "1 / 0", "import _absent"])
def test_fixing_or_adding_only_the_helper_retries_its_importers(host, greet, first):
    if first:
        host.write("_util.py", first)
    host.write("a.py", answering("_util.X", "import _util"))
    host.write("b.py", answering("_util.X", "from . import _util"))
    assert states(host) == {"a": "failed", "b": "failed"}
    if first:
        assert plugin(host, "a").problem.file.endswith("_util.py")
    host.write("_util.py", "X = 1")
    assert greet() == [1, 1]


def test_deleting_a_helper_keeps_its_importers_serving(host, greet):
    host.write("_util.py", "X = 1")
    host.write("a.py", answering("_util.X", "from . import _util"))
    host.remove("_util.py")
    assert (greet(), states(host)) == ([1], {"a": "stale"})
    host.write("_util.py", "X = 1")
    assert (states(host), generations(host)) == ({"a": "live"}, {"a": 1})


def test_an_optional_helper_comes_and_goes(host, greet):
    above = "try:\n    from _extra import X\nexcept ImportError:\n    X = 0"
    host.write("a.py", answering("X", above))
    assert greet() == [0]
    host.write("_extra.py", "X = 1")
    assert greet() == [1]
    host.write("_extra.py", "import no_such_module")
    assert (greet(), states(host)) == ([1], {"a": "stale"})
    host.remove("_extra.py")
    assert (greet(), states(host)) == ([0], {"a": "live"})


def test_no_call_sees_two_versions_of_a_helper(host, greet):
    lazy = "from hotplug import *\n@hookimpl\ndef greet():\n    import _util\n    return _util.X"
    host.write("_util.py", "X = 0")
    host.write("a.py", answering("X", "from ._util import X"))
    host.write("b.py", lazy)
    with hammering(lambda: (len(found := greet()), len(set(found))), threads=3) as seen:
        for number in range(1, 80):
            host.write("_util.py", f"X = {number}" if number % 7 else "1 / 0")
    assert seen == {"(2, 1)"}


@pytest.mark.parametrize("name", ["_util.py", "pack/sub.py"])
def test_an_import_in_a_call_under_way_gets_its_own_generation(host, greet, probe, name):
    probe.gate = threading.Event()
    module = "from .. import _util as m" if name == "_util.py" else "from . import sub as m"
    body = "from __future__ import annotations\nimport dataclasses\n"
    body += "@dataclasses.dataclass\nclass A:\n    x: int = {}"
    host.write(name, body.format(1))
    host.write(
        "pack/__init__.py",
        f"""
        import probe, hotplug
        @hotplug.hookimpl
        def greet():
            probe.note("called")
            probe.gate.wait()
            {module}
            return m.A().x
        """,
    )
    results = []
    caller = threading.Thread(target=lambda: results.extend(greet()))
    caller.start()
    wait_until(lambda: probe.seen)
    host.write(name, body.format(2))
    probe.gate.set()
    caller.join()
    assert (results, greet()) == ([1], [2])
    assert importlib.import_module(f"hotplug_plugins.{name[:-3].replace('/', '.')}").A().x == 2


def test_a_package(host, greet):
    host.write("shop/data.txt", "resource")
    host.write("shop/deep/tax.py", "from ..prices import BASE\nRATE = BASE + 1")
    host.write("shop/prices.py", "BASE = 1")
    above = "from importlib.resources import files\nfrom .deep.tax import RATE"
    host.write(
        "shop/__init__.py", answering("RATE, (files(__name__) / 'data.txt').read_text()", above)
    )
    assert greet() == [(2, "resource")]
    host.write("shop/prices.py", "BASE = 5")
    host.write("shop/data.txt", "edited")
    assert (greet(), generations(host)) == ([(6, "edited")], {"shop": 2})
    host.write("shop/prices.py", "BASE = (")
    assert plugin(host, "shop").problem.file.endswith("prices.py")
    assert sys.modules["hotplug_plugins.shop.prices"].BASE == 5
    host.remove("shop")
    assert greet() == []
    assert not [name for name in sys.modules if name.startswith("hotplug_plugins.")]


def test_a_package_that_discovers_its_modules_by_name_gets_the_new_ones(host, greet):
    above = """
        import importlib, pkgutil
        NAMES = [module.name for module in pkgutil.iter_modules(__path__)]
        FOUND = [importlib.import_module(f".{name}", __name__) for name in NAMES]
        AT_LOAD = [module.X for module in FOUND]
    """
    host.write("pack/one.py", "X = 1")
    host.write("pack/__init__.py", answering("AT_LOAD, [module.X for module in FOUND]", above))
    host.write("pack/two.py", "X = 2", sync=False)
    host.write("pack/one.py", "X = 10")
    assert greet() == [([10, 2], [10, 2])]


def test_a_plugin_never_shadows_a_module(host, greet):
    host.write("json.py", answering("json.dumps(1)", "import json"))
    host.write("wave.py", answering("wave.Error.__module__", "import wave"))
    assert greet() == ["1", "wave"]
    assert "hotplug" not in sys.modules["json"].__name__


def test_an_implementation_imported_from_a_plugin_is_not_doubled(host, greet):
    host.write("a.py", saying("a"))
    host.write("b.py", "from .a import greet")
    host.write("_shared.py", saying("shared"))
    host.write("c.py", "from ._shared import greet")
    assert greet() == ["a", "shared"]
    host.write("a.py", saying("A"))
    assert (greet(), generations(host)) == (["A", "shared"], {"a": 2, "b": 2, "c": 1})


def test_a_deleted_plugin_stays_while_another_imports_it(host, greet):
    host.write("a.py", saying("a", "X = 1"))
    host.write("b.py", saying("b", "from .a import X"))
    host.remove("a.py")
    assert (greet(), states(host)) == (["a", "b"], {"a": "stale", "b": "stale"})
    host.write("b.py", saying("B"))
    assert (greet(), states(host)) == (["B"], {"b": "live"})


def test_cycles_behave_as_in_plain_python(host, greet):
    host.write("_a.py", "from . import _b\nX = 1\ndef get(): return _b.Y", sync=False)
    host.write("_b.py", "from . import _a\nY = 2, hasattr(_a, 'X')", sync=False)
    host.write("p.py", answering("_a.get()", "from . import _a"))
    assert greet() == [(2, False)]
    host.write("_b.py", "from . import _a\nY = 3, hasattr(_a, 'X')")
    assert greet() == [(3, False)]
    host.write("_b.py", "from ._a import X")
    assert greet() == [(3, False)]
    assert "cannot import name 'X'" in plugin(host, "p").problem.message


def test_names_added_to_builtins_later_are_seen(host, greet, monkeypatch):
    host.write("a.py", answering("added_later"))
    monkeypatch.setattr("builtins.added_later", "yes", raising=False)
    assert greet() == ["yes"]


def test_two_hosts_keep_apart(make_host):
    first, second = make_host("one").start(), make_host("two").start()
    for host, number in ((first, 1), (second, 2)):
        host.write("_util.py", f"X = {number}")
        host.write("a.py", answering("__name__, _util.X", "import _util"))
    assert declare_greet(first)() == [("hotplug_plugins.a", 1)]
    assert declare_greet(second)() == [("hotplug_plugins_2.a", 2)]


def test_every_plugin_that_looks_a_helper_up_by_name_follows_it(host, greet):
    look_up = "importlib.import_module({}, __package__).X"
    host.write("_util.py", "X = 1")
    host.write("_other.py", "X = 1")
    host.write("a.py", answering("X", "import importlib\nX = " + look_up.format("'._util'")))
    host.write("b.py", answering(look_up.format("'._util'"), "import importlib"))
    host.write("c.py", answering(look_up.format("'.' + '_other'"), "import importlib"))
    assert greet() == [1, 1, 1]
    for name in ("_util.py", "_other.py"):
        host.write(name, "X = 2")
    assert greet() == [2, 2, 2]


@pytest.mark.parametrize("statement", ["import _util", "from . import _util"])
def test_deleting_a_helper_that_a_function_imports_keeps_it_serving(host, greet, statement):
    host.write("_util.py", "X = 1")
    host.write("a.py", answering("get()", f"def get():\n    {statement}\n    return _util.X"))
    assert greet() == [1]
    host.remove("_util.py")
    assert (greet(), states(host)) == ([1], {"a": "stale"})


def test_a_plugin_that_failed_in_anothers_way_round_a_cycle_is_retried(make_host):
    host = make_host()
    host.write("_x.py", "X = 1\nfrom ._y import Y")
    host.write("_y.py", "from ._x import X\nY = 2")
    host.write("a.py", "from . import _y")
    host.write("b.py", "from . import _x")
    host.start()
    assert states(host)["a"] == "failed"
    host.remove("a.py")
    assert states(host) == {"b": "live"}


def test_a_renamed_plugin_waits_while_its_old_name_is_imported(host, greet):
    path = host.write("a.py", saying("a"))
    host.write("user.py", "from . import a")
    path.rename(path.with_name("b.py"))
    host.sync()
    assert (greet(), plugin(host, "b").problem.reason) == (["a"], "conflict")
    host.write("user.py", "from . import b")
    assert (greet(), states(host)) == (["a"], {"b": "live", "user": "live"})


def test_an_import_in_a_function_is_tried_again_until_it_works(host, greet, probe):
    probe.is_ready = False
    late = "import probe\nprobe.note(1)\nassert probe.is_ready\nWORD = 'late'"
    host.write("pack/late.py", late, sync=False)
    fetch = "def fetch():\n    from .late import WORD\n    return WORD"
    host.write("pack/__init__.py", answering("fetch()", fetch))
    assert (greet(), greet(), probe.seen) == ([], [], [1, 1])
    probe.is_ready = True
    assert (greet(), greet(), probe.seen) == (["late"], ["late"], [1, 1, 1])


def test_a_half_run_module_is_not_given_out_once_it_has_failed(host, greet, probe):
    probe.is_ready = False
    late = "import probe\nfrom . import fetch\nfetch()\nassert probe.is_ready\nWORD = 'late'"
    host.write("pack/late.py", late, sync=False)
    fetch = "def fetch():\n    import hotplug_plugins.pack.late as late\n    return late"
    host.write("pack/__init__.py", answering("fetch().WORD", fetch))
    assert greet() == []
    probe.is_ready = True
    assert greet() == ["late"]
