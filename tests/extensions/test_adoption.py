"""`adopt`: which managers it finds, and how the program goes on using them."""

import asyncio
import copy
import gc
import importlib
import importlib.util
import inspect
import pickle
import types
import weakref

import pluggy
import pytest

from support.adoption import Builtin, Subclass, hookimpl, hookspec, impl, new_manager
from support.adoption import host as host
from support.common import (
    answering,
    declare_greet,
    plugin,
    states,
    wait_until,
)

pytestmark = pytest.mark.usefixtures("probe")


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
    host.hookpoint.registry.add_interceptor(tap)
    assert (greet(), manager.hook.label(item=0)) == ([("greet", 1)], [("label", 2), "own"])
    host.hookpoint.registry.remove_interceptor(tap)
    assert (greet(), manager.hook.label(item=0)) == ([1], [2, "own"])


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda it: pickle.loads(pickle.dumps(it))])
@pytest.mark.parametrize("kind", [pluggy.PluginManager, Subclass])
def test_a_manager_can_be_copied_or_pickled_and_the_copy_is_adopted(host, kind, duplicate):
    host.write("a.py", impl(1))
    manager = new_manager(kind)
    subset = manager.subset_hook_caller("label", [manager.get_plugin("builtin")])
    other, its_subset = duplicate((manager, subset))
    assert (other.hook.label(item=0), its_subset(item=0)) == ([1, "own"], [1])
    hook = duplicate(manager.hook.label)
    host.write("a.py", impl(2))
    assert other.hook.label(item=0) == hook(item=0) == [2, "own"]


def test_a_pickled_manager_needs_no_host(make_host, manager):
    with make_host(adopt="shop") as host:
        host.write("a.py", impl(1))
        pickled = pickle.dumps(manager)
    assert b"hotplug" not in pickled
    assert pickle.loads(pickled).hook.label(item=0) == ["own"]


def test_a_subset_follows_the_programs_later_changes(host, manager):
    subset = manager.subset_hook_caller("opened", [manager.get_plugin("builtin")])
    labels = manager.subset_hook_caller("label", [manager.get_plugin("builtin")])
    results = []
    subset.call_historic(results.append, {"number": 1})
    host.write("a.py", impl("number", "opened(number)") + impl(1))
    subset.call_historic(results.append, {"number": 2})
    manager.register(Builtin(), "late")
    assert (results, labels(item=0)) == ([1, 2], [1, "own"])
    assert [each.plugin_name for each in labels.get_hookimpls()] == ["late", "a"]
    assert labels.call_extra([lambda: 3], {"item": 0}) == [3, 1, "own"]


def test_an_async_implementation_looks_async_before_its_first_call(host, manager):
    host.write("a.py", impl(1, "price(item)").replace("def ", "async def "))
    assert inspect.iscoroutinefunction(manager.hook.price.get_hookimpls()[0].function)
    assert asyncio.run(manager.hook.price(item=0)) == 1
    assert plugin(host, "a").uncalled == []


def test_a_file_that_the_program_loads_too_is_not_doubled(host, manager):
    spec = importlib.util.spec_from_file_location("its_own", host.write("a.py", impl(1)))
    module = importlib.util.module_from_spec(spec)
    exec(impl(1), vars(module))
    manager.register(module)
    assert manager.hook.label(item=0) == [1, "own"]
    host.sync()
    problem = plugin(host, "a").problem
    assert (problem.reason, "loaded this file too" in problem.message) == ("conflict", True)
