"""`adopt`: order, swaps, rollbacks and clean-ups."""

import functools
import gc
import itertools
import sys
import threading
import types

import pluggy
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import hotplug

from support.adoption import host as host
from support.adoption import impl, new_manager
from support.common import (
    answering,
    hammering,
    plugin,
    states,
    stays,
    wait_until,
)

pytestmark = pytest.mark.usefixtures("probe")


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


@pytest.mark.long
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


@pytest.mark.parametrize("subset", [False, True])
def test_clean_ups_wait_for_a_call_and_the_generation_is_freed(host, manager, probe, subset):
    probe.entered, probe.release = threading.Event(), threading.Event()
    cleaning = "hotplug.on_unload(lambda: probe.note('cleaned'))\n"
    hook = manager.subset_hook_caller("label", [manager.get_plugin("builtin")] * subset)
    host.write("a.py", impl("probe.entered.set() or probe.release.wait(20)") + cleaning)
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


def test_a_required_plugin_cannot_drop_an_adopted_hook(make_host, manager):
    host = make_host(adopt="shop", require=["guard"])
    host.write("guard.py", impl(1, "price(item)"))
    host.start()
    host.write("guard.py", impl(1))
    assert "no longer answers price" in plugin(host, "guard").problem.message
    assert manager.hook.price(item=0) == 1
