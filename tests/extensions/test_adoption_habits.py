"""`adopt`: programs that reset their manager, find implementations by name, or call only once."""

import gc
import inspect

import pluggy
import pytest

from support.adoption import Builtin, Specs, impl, new_manager
from support.adoption import host as host
from support.common import plugin, run, states, wait_until, write

pytestmark = pytest.mark.usefixtures("probe")

UNMARKED = "def label(item):\n    return {}\n"


class ByName(pluggy.PluginManager):
    """Like pytest's manager, it goes by a function's name, with or without a mark."""

    def __init__(self, project):
        super().__init__(project)
        self.names = {"label", "opened"}

    def parse_hookimpl_opts(self, plugin, name):
        if name in self.names and inspect.isroutine(getattr(plugin, name)):
            return super().parse_hookimpl_opts(plugin, name) or {}
        return None


@pytest.fixture(autouse=True)
def no_earlier_managers():
    """A manager of an earlier test would be adopted too, as long as it is in memory."""
    gc.collect()


def test_plugins_outlast_a_reset_of_the_manager(host, manager):
    host.write("a.py", impl(1))
    host.write("b.py", impl(2))
    manager.set_blocked("b")
    for _ in range(2):
        for each in manager.get_plugins():
            manager.unregister(each)
        assert manager.hook.label(item=0) == []
        manager.register(Builtin(), "builtin")
        assert manager.hook.label(item=0) == [1, "own"]
    assert plugin(host, "a").warnings == []


def test_plugins_outlast_a_second_init_of_the_manager(host, manager):
    host.write("a.py", impl(1))
    manager.__init__("shop")
    manager.add_hookspecs(Specs)
    assert manager.hook.label(item=0) == [1]


def test_an_unregistered_plugin_returns_when_the_program_looks_for_plugins_again(host, manager):
    host.write("a.py", impl(1))
    manager.unregister(name="a")
    manager.load_setuptools_entrypoints("shop")
    assert manager.hook.label(item=0) == [1, "own"]


def test_a_plugin_that_the_program_registers_again_stays_hot(host, manager):
    host.write("a.py", impl(1))
    assert manager.register(manager.unregister(name="a")) == "a"
    assert manager.hook.label(item=0) == [1, "own"]
    host.write("a.py", impl(2))
    assert manager.hook.label(item=0) == [2, "own"]


def test_a_plugin_that_the_program_shuts_out_is_reported(host, manager, logged):
    host.write("a.py", impl(1))
    host.write("b.py", impl(2))
    manager.unregister(name="a")
    manager.set_blocked("b")
    manager.register(Builtin(), "late")
    assert "`hotplug reload a`" in plugin(host, "a").warnings[0]
    assert "blocked its name" in plugin(host, "b").warnings[0]
    wait_until(lambda: any("a: the program has unregistered it" in line for line in logged))
    host.reload("a")
    assert (manager.hook.label(item=0), plugin(host, "a").warnings) == ([1, "own", "own"], [])


def test_unmarked_functions_count_where_the_manager_says_so(make_host):
    host = make_host(adopt="shop").start()
    host.write("early.py", UNMARKED.format(1))
    host.write("wrong.py", "def label(itme): ...")
    manager = new_manager(ByName)
    assert manager.hook.label(item=0) == [1, "own"]
    host.write("early.py", UNMARKED.format(2))
    host.write("late.py", UNMARKED.format(3))
    assert manager.hook.label(item=0) == [2, 3, "own"]
    assert states(host) == {"early": "live", "late": "live", "wrong": "failed"}


def test_a_manager_that_appears_during_a_load_searches_the_plugins_of_that_load(make_host, probe):
    probe.make = lambda: setattr(probe, "manager", new_manager(ByName))
    host = make_host(adopt="shop")
    host.write("a.py", UNMARKED.format(1))
    host.write("b.py", "import probe\nprobe.make()")
    host.start()
    assert probe.manager.hook.label(item=0) == [1, "own"]


def test_a_marked_function_that_the_manager_passes_over_is_reported(make_host):
    host = make_host(adopt="shop").start()
    manager = new_manager(ByName)
    host.write("a.py", impl(1) + impl(2, "price(item)"))
    assert manager.hook.price(item=0) is None
    assert "passes over its implementation of price" in plugin(host, "a").warnings[0]


def test_a_hook_that_was_called_once_before_a_plugin_came_is_reported(host, manager, logged):
    manager.hook.label(item=0)
    for _ in range(2):
        manager.hook.price(item=0)
    host.write("a.py", impl(1) + impl(2, "price(item)"))
    (warning,) = plugin(host, "a").warnings
    assert "has called label just once" in warning
    assert "restart the program" in warning
    wait_until(lambda: any(warning in line for line in logged))
    manager.hook.label(item=0)
    assert plugin(host, "a").warnings == []


@pytest.mark.parametrize("base", ["Exception", "BaseException"])
def test_any_exception_from_the_validation_is_survived(make_host, probe, base):
    class Strict(pluggy.PluginManager):
        def _verify_hook(self, hook, hookimpl):
            getattr(hookimpl.function, "check", lambda: None)()

    source = (
        f"class Odd({base}):\n"
        "    __class__ = property(lambda self: 1 / 0)\n"
        "    def __str__(self): raise SystemExit\n"
        "def check(): raise Odd\n"
        "label.check = check\n"
    )
    host = make_host(adopt="shop").start()
    host.write("a.py", impl(1) + source)
    manager = new_manager(Strict)
    assert manager.hook.label(item=0) == ["own"]
    assert plugin(host, "a").problem.message.startswith("Odd")


def test_a_package_is_listed_under_the_name_that_it_would_be_published_with(host, manager):
    host.write("shop_map/__init__.py", impl(1))
    host.write("single.py", impl(2))
    assert [each.project_name for _, each in manager.list_plugin_distinfo()] == ["shop-map"]


PROGRAM = """\
import os, pluggy
hookimpl = pluggy.HookimplMarker("shop")
manager = pluggy.PluginManager("shop")
class Specs:
    @pluggy.HookspecMarker("shop")
    def commands(self): ...
manager.add_hookspecs(Specs)
os.environ["SHOP"] = "set up"
{}
COMMANDS = manager.hook.commands()
def main(): print(COMMANDS)
"""


@pytest.mark.process
@pytest.mark.parametrize("own_start", ["", "import hotplug; hotplug.start()"])
@pytest.mark.parametrize("target", [["app:main"], ["-m", "app"]])
def test_a_hook_that_is_called_as_the_program_is_imported_reaches_plugins(
    tmp_path, target, own_start
):
    write(tmp_path / "app/__init__.py", PROGRAM.format(own_start))
    write(tmp_path / "app/__main__.py", "from app import main\nmain()")
    source = (
        "import os\nfrom app import hookimpl\nSHOP = os.environ['SHOP']\n"
        "@hookimpl\ndef commands(): return SHOP\n"
    )
    write(tmp_path / "plugins/a.py", source)
    done = run("serve", "--adopt", "shop", *target, cwd=tmp_path)
    assert done.stdout == "['set up']\n", done.stderr
