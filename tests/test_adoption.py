"""`adopt`: hot plugins in a program's own pluggy managers."""

import copy
import functools
import gc
import importlib
import itertools
import json
import shutil
import sys
import threading
import types
import weakref

import pluggy
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import hotplug

from support import (
    answering,
    declare_greet,
    hammering,
    plugin,
    run,
    states,
    stays,
    wait_until,
    write,
)

hookspec, hookimpl = pluggy.HookspecMarker("shop"), pluggy.HookimplMarker("shop")
HEAD = "import hotplug, pluggy, probe\nhookimpl = pluggy.HookimplMarker('shop')\n"
pytestmark = pytest.mark.usefixtures("probe")


class Specs:
    @hookspec
    def label(self, item): ...

    @hookspec(firstresult=True)
    def price(self, item, currency="eur"): ...

    @hookspec(historic=True)
    def opened(self, number): ...


class Builtin:
    @hookimpl
    def label(self, item):
        return "own"


class Subclass(pluggy.PluginManager):
    def __init__(self, project):
        super().__init__(project)
        self.calls = 0

    def _hookexec(self, *arguments):
        self.calls += 1
        return super()._hookexec(*arguments)


def new_manager(kind=pluggy.PluginManager, project="shop"):
    manager = kind(project)
    manager.add_hookspecs(Specs if project == "shop" else other_specs(project))
    manager.register(Builtin(), "builtin")
    return manager


def other_specs(project):
    return type("Specs", (), {"label": pluggy.HookspecMarker(project)(lambda item: None)})


def impl(result, hook="label(item)", options=""):
    return f"{HEAD}@hookimpl({options})\ndef {hook}:\n    return {result}\n"


@pytest.fixture
def manager():
    gc.collect()  # the managers of earlier tests
    return new_manager()


@pytest.fixture
def host(make_host, manager):
    return make_host(adopt="shop").start()


@pytest.mark.parametrize("kind", [pluggy.PluginManager, Subclass])
def test_managers_made_before_and_after_the_start_follow_each_save(make_host, kind):
    before, other = new_manager(kind), new_manager(kind, "depot")
    earlier_reference = before.hook.label
    host = make_host(adopt="shop").start()
    host.write("a.py", impl(1))
    hooks = [earlier_reference, new_manager(kind).hook.label]
    assert [hook(item=0) for hook in hooks] == [[1, "own"]] * 2
    host.write("a.py", impl(2))
    assert [hook(item=0) for hook in hooks] == [[2, "own"]] * 2
    assert other.hook.label(item=0) == []
    host.remove("a.py")
    assert [hook(item=0) for hook in hooks] == [["own"]] * 2
    assert getattr(before, "calls", 3) == 3


def test_a_frozen_global_manager_is_found(make_host, probe):
    probe.manager = new_manager()
    gc.freeze()
    try:
        host = make_host(adopt="shop").start()
    finally:
        gc.unfreeze()
    host.write("a.py", impl(1))
    assert probe.manager.hook.label(item=0) == [1, "own"]


def test_a_stop_leaves_pluggy_as_it_was(make_host, manager):
    def codes():
        return [getattr(each, "__code__", None) for each in vars(pluggy.PluginManager).values()]

    before, attributes = codes(), dict(vars(manager))
    with make_host(adopt="shop") as host:
        host.write("a.py", impl(1))
        manager.register(Builtin(), "second")
    assert all(one is other for one, other in zip(codes(), before, strict=True))
    assert all(value is attributes[name] for name, value in vars(manager).items())
    assert {type(hook) for hook in vars(manager.hook).values()} == {pluggy.HookCaller}
    assert manager.hook.label(item=0) == ["own", "own"]


OPTIONS = st.sampled_from(
    ["", "tryfirst=True", "trylast=True", "wrapper=True", "wrapper=True, trylast=True"]
)


@settings(max_examples=15)
@given(st.lists(OPTIONS, min_size=4, max_size=4), st.permutations(range(4)))
def test_order_is_pluggys_and_no_swap_moves_it(host, manager, options, loads):
    def source(index):
        result = f"[{index}, *(yield)]" if "wrapper" in options[index] else index
        return impl(result, options=options[index])

    stock = new_manager(project="stock")
    stock.register(types.SimpleNamespace(label=pluggy.HookimplMarker("stock")(lambda: "own")))
    for index in reversed(range(4)):
        module = types.ModuleType(f"p{index}")
        exec(source(index).replace("'shop'", "'stock'"), vars(module))
        stock.register(module)
    for index in loads:
        host.write(f"p{index}.py", source(index))
    assert manager.hook.label(item=0) == stock.hook.label(item=0)


def test_swaps_have_no_gap_and_no_mix_and_the_listing_holds(host, manager):
    def version(number):
        return impl(number) + impl(number, "price(item)")

    def look():
        with hotplug.pinned():
            is_whole = manager.hook.label(item=0) == [manager.hook.price(item=0), "own"]
        listed = {
            manager.get_name(each): manager.get_hookcallers(each) for each in manager.get_plugins()
        }
        return is_whole, len(manager.hook.label(item=0)), len(listed["a"])

    host.write("a.py", version(0))
    stand_in = manager.get_plugin("a")
    with hammering(look, threads=2) as seen:
        for number in range(1, 30):
            host.write("a.py", version(number))
            host.write("a.py", impl(-1) + impl(-2, "price(itme)"))
            host.write(f"extra{number}.py", impl(None))
    assert seen == {"(True, 2, 2)"}
    assert manager.get_plugin("a") is stand_in


def test_the_listing_shows_the_live_generation(host, manager):
    host.write("a.py", "'About a.'\nVERSION = 1\n" + impl(1))
    host.write("plain.py", answering(1))
    listed = manager.get_plugin("a")
    host.write("a.py", "'About a.'\nVERSION = 2\n" + impl(1, "price(item)"))
    assert [name for name, _ in manager.list_name_plugin()] == ["builtin", "a"]
    assert (listed.VERSION, listed.__doc__, "price" in dir(listed)) == (2, "About a.", True)
    assert sys.modules[listed.__name__].__spec__ is listed.__spec__
    assert manager.is_registered(listed)
    assert manager.get_hookcallers(listed) == [manager.hook.price]
    assert [each.plugin_name for each in manager.hook.price.get_hookimpls()] == ["a"]
    host.remove("a.py")
    assert not manager.has_plugin("a")
    assert manager.get_hookcallers(listed) == []


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (impl(2, "price(itme)"), "has no parameter 'itme'; did you mean 'item'?"),
        (impl(2, "price(item)", "wrapper=True"), "not a generator function"),
        (impl("(yield)", "opened(number)", "wrapper=True"), "historic incompatible"),
    ],
)
def test_a_validation_error_rolls_back_whole(host, manager, source, message):
    host.write("a.py", impl(1))
    host.write("a.py", source + impl(2))
    problem = plugin(host, "a").problem
    assert (problem.reason, problem.line) == ("mismatch", 4)
    assert message in problem.message
    assert (manager.hook.label(item=0), manager.hook.price(item=0)) == ([1, "own"], None)


def test_history_is_replayed_and_an_error_in_it_rolls_back_whole(host, manager):
    results = []
    for number in (2, 1):
        manager.hook.opened.call_historic(results.append, {"number": number})
    host.write("a.py", impl("number", "opened(number)") + impl(1))
    assert results == [2, 1]
    host.write("a.py", impl("1 / (number - 1)", "opened(number)") + impl(2))
    assert "ZeroDivisionError" in plugin(host, "a").problem.message
    manager.hook.opened.call_historic(results.append, {"number": 3})
    assert (results, manager.hook.label(item=0)) == ([2, 1, 3], [1, "own"])


def test_each_generation_has_each_historic_call_once(host, manager, probe):
    numbers = itertools.count()

    def call():
        manager.hook.opened.call_historic(kwargs={"number": next(numbers)})

    with hammering(call) as seen:
        for number in range(10):
            above = f"# {number}\nimport probe\ngot = []\nprobe.note(got)\n"
            host.write("a.py", above + impl("got.append(number)", "opened(number)"))
    assert seen == {"None"}
    assert all(got == list(range(len(got))) for got in probe.seen)
    assert len(probe.seen[-1]) == next(numbers)


def test_a_plugin_that_does_not_fit_a_later_manager_goes_out_alone(make_host, logged):
    gc.collect()
    host = make_host(adopt="shop").start()
    host.write("a.py", impl(1, "label(itme)"))
    host.write("b.py", impl(2) + impl(3, "lable(item)"))
    assert list(plugin(host, "b").awaiting) == ["label", "lable"]
    manager = new_manager()
    manager.check_pending()
    assert manager.hook.label(item=0) == [2, "own"]
    host.sync()
    assert states(host) == {"a": "failed", "b": "live"}
    status = plugin(host, "b")
    assert (status.hooks, status.suggestions, status.awaiting) == (
        ["label"],
        {"lable": "label"},
        {},
    )
    wait_until(lambda: any("shop has no hook named 'lable'" in line for line in logged))


def test_a_hot_plugin_never_fails_the_programs_own_validation(host):
    host.write("b.py", impl("(yield)", "late(item)", "wrapper=True") + impl(1, "optional()"))
    host.write("c.py", impl(1, "late(itme)"))
    manager = new_manager()
    optional = hookimpl(optionalhook=True)
    manager.register(types.SimpleNamespace(late=optional(lambda: 2), optional=optional(lambda: 3)))
    manager.check_pending()
    manager.add_hookspecs(types.SimpleNamespace(late=hookspec(lambda item: None)))
    assert manager.hook.late(item=0) == [2]
    host.sync()
    assert states(host) == {"b": "live", "c": "failed"}


def test_exceptions_propagate_and_are_counted(host, manager):
    host.write("a.py", impl("1 / item"))
    host.write("b.py", impl("(yield)", options="wrapper=True"))
    with pytest.raises(ZeroDivisionError) as raised:
        manager.hook.label(item=0)
    assert "plugin a, generation 1" in raised.value.__notes__[0]
    assert (plugin(host, "a").errors, plugin(host, "b").errors) == (1, 0)


def test_every_way_of_calling_reaches_hot_plugins(host, manager):
    host.write("a.py", impl("item") + impl("currency", "price(currency)"))
    hook, traced = manager.hook.label, []
    undo = manager.add_hookcall_monitoring(lambda name, *_: traced.append(name), lambda *_: None)
    without_own = manager.subset_hook_caller("label", [manager.get_plugin("builtin")])
    without_hot = manager.subset_hook_caller("label", [manager.get_plugin("a")])
    host.write("a.py", impl("-item") + impl("currency", "price(currency)"))
    assert (without_own(item=1), without_hot(item=1)) == ([-1], ["own"])
    assert hook.call_extra([lambda: "extra"], {"item": 1}) == ["extra", -1, "own"]
    assert manager.hook.price(item=1) == "eur"
    undo()
    assert traced == ["label"] * 3 + ["price"]


def test_the_program_still_registers_blocks_and_unregisters(host, manager):
    host.write("a.py", impl(1))
    host.write("b.py", impl(2))
    manager.register(late := Builtin(), "late")
    assert manager.hook.label(item=0) == [1, 2, "own", "own"]
    manager.unregister(late)
    manager.unregister(name="a")
    manager.set_blocked("b")
    assert manager.hook.label(item=0) == ["own"]
    host.write("a.py", impl(3))
    host.write("b.py", impl(4))
    assert manager.hook.label(item=0) == [3, "own"]


def test_a_plugin_never_takes_the_name_of_one_of_the_programs(host, manager):
    host.write("builtin.py", impl(1))
    host.write("late.py", impl(2))
    manager.register(late := Builtin(), "late")
    host.sync()
    assert [each.problem.reason for each in host.status().plugins] == ["conflict"] * 2
    assert (manager.hook.label(item=0), manager.get_plugin("late")) == (["own", "own"], late)


def test_status_names_what_has_not_been_called_since_it_loaded(host, manager):
    host.write("a.py", impl(1) + impl(1, "price(item)"))
    assert plugin(host, "a").uncalled == plugin(host, "a").hooks == ["label", "price"]
    manager.hook.label(item=0)
    host.write("b.py", impl(1))
    assert plugin(host, "a").uncalled == ["price"]
    host.write("a.py", impl(2))
    assert plugin(host, "a").uncalled == ["label"]


@pytest.mark.parametrize("subset", [False, True])
def test_clean_ups_wait_for_a_call_and_the_generation_is_freed(host, manager, probe, subset):
    probe.entered, probe.release = threading.Event(), threading.Event()
    cleaning = "hotplug.on_unload(lambda: probe.note('cleaned'))\n"
    host.write("a.py", impl("probe.entered.set() or probe.release.wait(20)") + cleaning)
    hook = manager.subset_hook_caller("label", [manager.get_plugin("builtin")] * subset)
    thread = threading.Thread(target=functools.partial(hook, item=0))
    thread.start()
    probe.entered.wait(20)
    host.remove("a.py")
    stays(lambda: not probe.seen)
    probe.release.set()
    thread.join()
    wait_until(lambda: probe.seen == ["cleaned"])
    host.write("a.py", impl(1))
    wait_until(lambda: gc.collect() >= 0 and plugin(host, "a").lingering == 0)


def test_a_kept_exception_does_not_hold_up_clean_ups(host, manager, probe):
    host.write("a.py", impl("1 / 0") + "hotplug.on_unload(lambda: probe.note('cleaned'))\n")
    with pytest.raises(ZeroDivisionError) as kept:
        manager.hook.label(item=0)
    host.remove("a.py")
    wait_until(lambda: probe.seen == ["cleaned"])
    assert kept.value.__traceback__


def test_a_manager_that_the_program_drops_is_freed(host):
    host.write("a.py", impl(1))
    manager = new_manager()
    assert manager.hook.label(item=0) == [1, "own"]
    gone = weakref.ref(manager)
    del manager
    wait_until(lambda: gc.collect() >= 0 and gone() is None)


def test_one_plugin_answers_both_kinds_of_hook_and_taps_see_both(host, manager):
    def tap(original):
        tapped = copy.copy(original)
        tapped.function = lambda *args: (original.hook, original.function(*args))
        return tapped

    greet = declare_greet(host)
    host.write("a.py", answering(1) + impl(2))
    host.hookpoint.registry.add_tap(tap)
    assert (greet(), manager.hook.label(item=0)) == ([("greet", 1)], [("label", 2), "own"])
    host.hookpoint.registry.remove_tap(tap)
    assert (greet(), manager.hook.label(item=0)) == ([1], [2, "own"])


def test_a_required_plugin_cannot_drop_an_adopted_hook(make_host, manager):
    host = make_host(adopt="shop", require=["guard"])
    host.write("guard.py", impl(1, "price(item)"))
    host.start()
    host.write("guard.py", impl(1))
    assert "no longer answers price" in plugin(host, "guard").problem.message
    assert manager.hook.price(item=0) == 1


def test_a_project_that_never_appears_is_warned_of_once(make_host, manager, logged):
    with make_host(adopt="shopp"):
        wait_until(lambda: logged)
    assert len(logged) == 1
    assert "no pluggy manager for 'shopp'" in logged[0]
    assert "did you mean 'shop'?" in logged[0]


def test_a_plugin_for_a_project_that_is_not_adopted_gets_a_hint(make_host, logged):
    make_host().start().write("a.py", impl(1))
    assert "a: label is marked for the pluggy project 'shop'" in logged[0]
    assert "--adopt shop" in logged[0]


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Lays out the package `shop-extra` as an installer does, in a folder on `sys.path`."""
    site = tmp_path / "site"
    site.mkdir()
    monkeypatch.syspath_prepend(site)

    def lay_out(version, source):
        for old in site.glob("*.dist-info"):
            shutil.rmtree(old)
        info = site / f"shop_extra-{version}.dist-info"
        write(site / "shop_extra.py", source)
        write(info / "METADATA", f"Metadata-Version: 2.1\nName: shop-extra\nVersion: {version}\n")
        write(info / "entry_points.txt", "[shop]\nextra = shop_extra\n")
        write(info / "INSTALLER", "pip\n")
        write(info / "RECORD", f"shop_extra.py,,\n{info.name}/INSTALLER,,\n{info.name}/RECORD,,\n")
        importlib.invalidate_caches()

    yield lay_out
    sys.modules.pop("shop_extra", None)


def test_a_package_installed_later_joins_once_and_is_upgraded(make_host, manager, install, probe):
    def versions():
        return [(d.project_name, d.version) for _, d in manager.list_plugin_distinfo()]

    probe.name = lambda: "own"
    wrapper = "@hotplug.around('probe:name')\ndef wrapper(call): return call() + '!'\n"
    host = make_host(adopt="shop", group="shop").start()
    install("1.0", impl(1) + wrapper)
    host.sync()
    assert manager.load_setuptools_entrypoints("shop") == 0
    assert (manager.hook.label(item=0), probe.name()) == ([1, "own"], "own!")
    install("2.0", impl(22))
    assert versions() == [("shop-extra", "1.0")]
    host.sync()
    assert (manager.hook.label(item=0), probe.name()) == ([22, "own"], "own")
    assert versions() == [("shop-extra", "2.0")]


@pytest.mark.parametrize("how", ["entry point", "by hand", "after the start"])
def test_a_package_that_the_program_loaded_is_not_doubled(make_host, manager, install, how):
    install("1.0", impl(1))
    if how == "by hand":
        manager.register(importlib.import_module("shop_extra"), "another name")
    elif how == "entry point":
        manager.load_setuptools_entrypoints("shop")
    importlib.import_module("shop_extra")
    host = make_host(adopt="shop", group="shop").start()
    if how == "after the start":
        assert manager.load_setuptools_entrypoints("shop") == 1
    assert (manager.hook.label(item=0), len(manager.get_plugins())) == ([1, "own"], 2)
    assert (states(host), plugin(host, "extra").uncalled) == ({"extra": "live"}, [])
    install("2.0", impl(22))
    host.sync()
    assert plugin(host, "extra").problem.reason == "restart-needed"
    assert manager.hook.label(item=0) == [1, "own"]


WORKERS = """
    import multiprocessing, os, sys, time
    import pluggy

    class Specs:
        @pluggy.HookspecMarker("shop")
        def label(self, item): ...

    manager = pluggy.PluginManager("shop")
    manager.add_hookspecs(Specs)

    def name():
        return "own"

    def work():
        while True:
            print("worker", manager.hook.label(item=0), name(), flush=True)
            time.sleep(0.02)

    def main():
        worker = multiprocessing.get_context(sys.argv[1]).Process(target=work, daemon=True)
        worker.start()
        worker.join()

    if __name__ == "__main__":
        main()
"""


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
@pytest.mark.parametrize("target", ["app:main", "app.py"])
def test_workers_follow_each_save(tmp_path, launch, method, target):
    def save(number):
        wrapper = f"hotplug.around('app:name')(lambda call: call() + '{number}')\n"
        write(tmp_path / "plugins/a.py", impl(number).replace(", probe", "") + wrapper)

    write(tmp_path / "app.py", WORKERS)
    save(1)
    app = launch("serve", "--adopt", "shop", target, "--", method)
    app.prints("worker [1] own1")
    assert app.out[0] == "worker [1] own1"
    save(2)
    app.prints("worker [2] own2")
    (tmp_path / "plugins/a.py").unlink()
    app.prints("worker [] own")


def test_check_top_profile_and_trace_cover_both(tmp_path, launch):
    def hotplug_says(*arguments):
        return run(*arguments, cwd=tmp_path)

    def save(hook, target):
        wrapper = f"hotplug.around('app:{target}')(lambda call: call() + '!')\n"
        source = impl("sum(range(500_000)) and 1", hook).replace(", probe", "")
        write(tmp_path / "plugins/busy.py", source + wrapper)

    write(tmp_path / "app.py", WORKERS)
    for hook, target, advice in [
        ("lable(item)", "name", "did you mean 'label'?"),
        ("label(itme)", "name", "did you mean 'item'?"),
        ("label(item)", "nmae", "did you mean 'app:name'?"),
        ("label(item)", "name", ""),
    ]:
        save(hook, target)
        checked = hotplug_says("check", "--adopt", "shop", "app:work")
        assert checked.returncode == bool(advice)
        assert advice in checked.stdout + checked.stderr

    app = launch("serve", "--adopt", "shop", "app:work")
    app.prints("worker [1] own!")
    snapshot = json.loads(hotplug_says("top", "-d", 1, "--json").stdout.splitlines()[0])
    rows = {(row["hook"], row["plugin"]) for row in snapshot["hooks"] if row["calls"]}
    assert rows == {("label", "busy"), ("app:name", "busy")}
    assert "busy generation 1" in hotplug_says("profile", "-d", 1).stdout
    assert "app:name" in hotplug_says("trace", "app:name", "-n", 1).stdout
    printed = len(app.out)
    wait_until(lambda: len(app.out) > printed + 2)
    assert set(app.out) == {"worker [1] own!"}
