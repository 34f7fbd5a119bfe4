"""`hotplug.around`: targets that are wrong, or do not exist yet."""

import importlib
import sys

import pytest

from support.around import ASYNC, SHOP, tagging, wrapping
from support.common import answering, plugin, states, wait_until, write


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (tagging("shop:totl", ""), "shop has no 'totl'; did you mean 'shop:total'?"),
        (tagging("shop:Cart.sise", ""), "did you mean 'shop:Cart.size'?"),
        (tagging("shop:Crat.size", ""), "did you mean 'shop:Cart.size'?"),
        (tagging("shopp:total", ""), "there is no module 'shopp'; did you mean 'shop:total'?"),
        (tagging("json.decodr:py_scanstring", ""), "did you mean 'json.decoder:py_scanstring'?"),
        (tagging("shop:root", ""), "shop:root is a C callable"),
        (tagging("shop:cached", ""), "did you mean 'shop:cached.__wrapped__'?"),
        (tagging("shop:Cart", ""), "shop:Cart is a class"),
        (tagging("shop:cart", ""), "of type Cart, and only Python functions can be wrapped; wrap"),
        (tagging("shop:limit", ""), "did you mean 'shop:Cart.limit'?"),
        (tagging("shop.Cart:size", ""), "is not a module; did you mean 'shop:Cart.size'?"),
        (tagging("shop:name.__wrapped__", ""), "shop:name has no '__wrapped__'"),
        (tagging("shop:RATE", ""), "is a value of type int"),
        (tagging("shop:fetch", ""), "is `async def`, so its wrapper must be too"),
        (wrapping("shop:name", "pass", define=ASYNC), "make that a plain `def`"),
        (wrapping("shop:stream", "pass", define=ASYNC), "is an async generator"),
        (wrapping("shop:name", "yield"), "its wrapper cannot `yield`"),
        (wrapping("shop:name", "pass", define="def w()"), "takes the original first"),
        (wrapping("shop:total", "pass", define="def w(price)"), "takes (price, count, tax)"),
    ],
)
def test_a_bad_target_is_a_mismatch_that_changes_nothing(host, shop, source, message):
    host.write("a.py", tagging("shop:name", "good"))
    host.write("a.py", source + tagging("shop:name", "bad"))
    status = plugin(host, "a")
    assert (status.state, status.problem.reason, status.problem.line) == ("stale", "mismatch", 3)
    assert message in status.problem.message
    assert shop.name() == "good(own)"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("'shop.total'", "did you mean 'shop:total'?"),
        ("'shop:adder.<locals>.add'", "or wrap 'shop:adder' and change what it returns"),
        ("print", "around takes the name of a function"),
        ("'shop:total', errors='skip'", "errors must be 'isolate' or 'raise'"),
    ],
)
def test_a_malformed_call_is_explained(host, arguments, message):
    host.write("a.py", f"import hotplug\nhotplug.around({arguments})")
    assert message in plugin(host, "a").problem.message


def test_a_module_that_is_imported_later_is_wrapped_from_its_first_call(host, program):
    program("depot/__init__.py", "")
    program("depot/stock.py", "def level():\n    return 1")
    host.write("a.py", tagging("depot.stock:level", "a"))
    status = plugin(host, "a")
    assert (status.state, status.wraps, status.unmatched) == ("live", [], [])
    assert status.awaiting == {"depot.stock:level": "depot.stock is not imported yet"}
    assert "depot" not in sys.modules
    stock = importlib.import_module("depot.stock")
    assert stock.level() == "a(1)"
    assert type(stock.__loader__) is type(stock.__spec__.loader) is type(pytest.__loader__)
    assert (plugin(host, "a").awaiting, plugin(host, "a").generation) == ({}, 1)
    assert importlib.reload(stock).level() == "a(1)"


def test_a_misspelling_that_shows_at_the_import_is_only_the_plugins_problem(host, program, logged):
    program("depot.py", "def level():\n    return 1")
    host.write("a.py", tagging("depot:levle", "a"))
    host.write("b.py", tagging("depot:level", "b"))
    depot = importlib.import_module("depot")
    assert depot.level() == "b(1)"
    host.sync()
    assert states(host) == {"a": "failed", "b": "live"}
    assert sum("did you mean 'depot:level'?" in message for message in logged) == 1
    depot.levle = lambda: 2
    host.sync()
    assert depot.levle() == "a(2)"


def test_a_module_that_exists_nowhere_is_unmatched_until_it_does(host, program):
    host.write("a.py", tagging("depot_of_goods:level", "a"))
    assert plugin(host, "a").unmatched == ["depot_of_goods:level"]
    sys.modules["depot_of_goods"] = module = type(sys)("depot_of_goods")
    exec("def level(): return 1", vars(module))
    wait_until(lambda: module.level() == "a(1)")


def test_a_function_of_another_plugin_stays_wrapped_across_its_reloads(host, greet):
    host.write("b.py", answering("text()", "def text(): return 1"))
    host.write("a.py", tagging("TARGET", "a").replace("'TARGET'", "__package__ + '.b:text'"))
    host.write("b.py", answering("text()", "def text(): return 2"))
    assert greet() == ["a(2)"]


def test_a_required_plugin_outlasts_a_target_that_turns_out_not_to_exist(make_host, program, shop):
    program("depot.py", "")
    host = make_host(require=["guard"])
    host.write("guard.py", tagging("shop:name", "guard") + tagging("depot:level", "guard"))
    host.start()
    depot = importlib.import_module("depot")
    wait_until(lambda: states(host) == {"guard": "stale"})
    assert shop.name() == "guard(own)"
    depot.level = lambda: 1
    wait_until(lambda: states(host) == {"guard": "live"})
    assert depot.level() == "guard(1)"


@pytest.mark.parametrize("module", ["app", "__main__"])
def test_a_scripts_own_function_is_wrapped_from_its_first_call(tmp_path, launch, module):
    write(
        tmp_path / "app.py", "import sys\ndef name(): return 'own'\nprint(name(), sys.gettrace())"
    )
    write(tmp_path / "plugins/a.py", tagging(f"{module}:name", "a"))
    write(tmp_path / "plugins/b.py", tagging(f"{module}:nmae", "b"))
    app = launch("serve", "app.py")
    assert (app.wait(), app.stdout) == (0, "a(own) None"), app.stderr
    assert f"did you mean '{module}:name'?" in app.stderr


def test_a_script_is_not_waited_on_for_a_name_that_only_its_class_has(tmp_path, launch):
    script = "import sys\nclass Till:\n    def name(self): ...\nprint(sys.gettrace())"
    write(tmp_path / "app.py", script)
    write(tmp_path / "plugins/a.py", tagging("app:name", "a"))
    app = launch("serve", "app.py")
    assert (app.wait(), app.stdout) == (0, "None"), app.stderr
    assert "did you mean 'app:Till.name'?" in app.stderr


def test_a_scripts_top_level_loop_is_not_followed_for_ever(tmp_path, launch):
    script = """
        import sys, time
        while sys.gettrace():
            time.sleep(0.01)
        print('left alone')
        def name(): ...
    """
    write(tmp_path / "app.py", script)
    shorter = "from hotplug.patching import import_hook\nimport_hook._SCRIPT_TIMEOUT = 0.5\n"
    write(tmp_path / "plugins/a.py", shorter + tagging("app:name", "a"))
    app = launch("serve", "app.py")
    assert (app.wait(), app.stdout) == (0, "left alone"), app.stderr


def test_a_function_that_gains_a_decorator_in_a_module_run_again_is_wrapped(host, program):
    program("depot.py", "def level():\n    return 1")
    depot = importlib.import_module("depot")
    host.write("a.py", tagging("depot:level", "a"))
    program("depot.py", "from shop import doubled\n@doubled\ndef level():\n    return 2")
    program("shop.py", SHOP)
    assert importlib.reload(depot).level() == "a(4)"


def test_a_name_that_is_made_on_demand_is_explained(host, program):
    program("depot.py", "def __getattr__(name):\n    raise AttributeError(name)")
    importlib.import_module("depot")
    host.write("a.py", tagging("depot:level", "a"))
    assert "name the module or class that defines it" in plugin(host, "a").problem.message
