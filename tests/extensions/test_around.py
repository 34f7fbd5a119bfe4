"""`hotplug.around`: what it can wrap, and how a wrapped function looks."""

import asyncio
import copy
import importlib
import inspect
import pickle
import sys
import types

import click
import pluggy
import pytest
from click.testing import CliRunner

from hotplug.patching import layers

from support.around import ASYNC, ISOLATE, tagging, wrapping
from support.common import answering, plugin


@pytest.mark.parametrize(
    ("target", "use"),
    [
        ("total", "total(2, count=3, tax=1)"),
        ("add_five", "add_five(1)"),
        ("decorated", "decorated(4)"),
        ("Cart.size", "Cart().size()"),
        ("Cart.empty", "Cart.empty()"),
        ("Cart.limit", "Cart().limit()"),
        ("Cart.weight", "Cart().weight"),
        ("Cart.volume", "Cart().volume"),
    ],
)
def test_every_kind_of_function_is_wrapped_and_restored(host, shop, target, use):
    before = eval(use, vars(shop))
    host.write("tag.py", tagging(f"shop:{target}", "tag"))
    assert eval(use, vars(shop)) == f"tag({before})"
    assert plugin(host, "tag").wraps == [f"shop:{target}"]
    host.remove("tag.py")
    assert eval(use, vars(shop)) == before


@pytest.mark.parametrize("name", ["total", "decorated", "items", "fetch", "stream"])
def test_introspection_stays_true_and_the_undoing_is_exact(host, shop, name):
    function = getattr(shop, name)

    def facts():
        kinds = (
            inspect.iscoroutinefunction,
            inspect.isgeneratorfunction,
            inspect.isasyncgenfunction,
        )
        readers = (inspect.signature, inspect.getsource, pickle.dumps)
        return [read(function) for read in (*kinds, *readers)]

    before, code, attributes, finders = (
        facts(),
        function.__code__,
        dict(vars(function)),
        sys.meta_path[:],
    )
    define = {"define": ASYNC} if name == "fetch" else {}
    host.write("tag.py", wrapping(f"shop:{name}", "return call(*args, **kwargs)", **define))
    assert function.__code__ is not code
    assert facts() == before
    host.remove("tag.py")
    assert function.__code__ is code
    assert (vars(function), sys.meta_path) == (attributes, finders)


def test_earlier_references_are_caught_and_arguments_arrive_as_passed(host, shop):
    total, size = shop.total, shop.Cart().size
    host.write("a.py", wrapping("shop:total", "return args, kwargs"))
    host.write("b.py", tagging("shop:Cart.size", "b"))
    assert total(2, count=3) == ((2,), {"count": 3})
    assert size() == "b(2)"


def test_a_target_keeps_its_function_when_the_program_rebinds_the_name(host, shop):
    earlier = shop.name
    host.write("a.py", tagging("shop:name", "a"))
    shop.name = lambda: f"late({earlier()})"
    host.write("a.py", tagging("shop:name", "b"))
    assert (earlier(), shop.name()) == ("b(own)", "late(b(own))")


def test_wrappers_stack_in_plugin_order_whatever_the_load_order(host, shop):
    for name in "bca":
        host.write(f"{name}.py", tagging("shop:name", name))
    assert shop.name() == "a(b(c(own)))"
    block = "# /// script\n# [tool.hotplug]\n# before = ['a']\n# ///\n"
    host.write("c.py", block + tagging("shop:name", "c") + tagging("shop:name", "d"))
    assert shop.name() == "b(c(d(a(own))))"


def test_generators_keep_send_and_their_return_value(host, shop):
    host.write("a.py", wrapping("shop:items", "yield 'first'", "return (yield from call(*args))"))
    items = shop.items(2)
    assert [next(items), next(items), items.send("sent")] == ["first", 0, 1]
    with pytest.raises(StopIteration, match="end"):
        next(items)
    assert shop.ran == ["items", "sent"]


def test_coroutines_and_async_generators(host, shop):
    host.write("a.py", wrapping("shop:fetch", "return 1 + await call(*args)", define=ASYNC))
    host.write("b.py", wrapping("shop:stream", "return call(args[0] + 5)"))

    async def use():
        items = shop.stream(0)
        found = [await anext(items), await items.asend("sent"), await items.athrow(KeyError())]
        await items.aclose()
        return await shop.fetch(2), found

    assert asyncio.run(use()) == (1.5, [0, 1, "caught"])
    assert shop.ran == ["sent", "closed", 2]


def test_fastapi_and_click_read_a_wrapped_function(host, shop):
    from fastapi import FastAPI

    host.write("a.py", wrapping("shop:total", "return call(*args, **kwargs) + 100"))
    app = FastAPI()
    app.get("/")(shop.total)
    listed = app.openapi()["paths"]["/"]["get"]["parameters"]
    assert [(p["name"], p["required"]) for p in listed] == [
        ("price", True),
        ("count", False),
        ("tax", False),
    ]
    command = click.command()(click.argument("price", type=int)(shop.total))
    assert CliRunner().invoke(command, ["2"], standalone_mode=False).return_value == 102


def test_a_hook_point_can_be_wrapped_and_declared_again(host, shop):
    def declare(default):
        shop.greet = host.hookpoint(name="greet")(lambda name=default: None)

    declare("one")
    host.write("a.py", answering("name") + tagging("shop:greet", "a"))
    declare("two")
    assert shop.greet() == "a(['two'])"
    host.remove("a.py")
    assert shop.greet() == []


def test_taps_reach_wrappers(host, shop):
    def tap(impl):
        tapped = copy.copy(impl)
        tapped.function = lambda *args: (impl.provider.label, impl.hook, impl.function(*args))
        return tapped

    host.write("a.py", tagging("shop:name", "a"))
    host.hookpoint.registry.add_interceptor(tap)
    assert shop.name() == ("a", "shop:name", "a(own)")
    host.hookpoint.registry.remove_interceptor(tap)
    assert shop.name() == "a(own)"


def test_wrappers_from_a_loop_and_from_a_helper(host, shop):
    host.write("_shared.py", tagging("shop:add_five", "shared"))
    host.write("a.py", "from _shared import wrapper")
    host.write(
        "b.py",
        """
        from hotplug import around
        for target in ("shop:name", "shop:Cart.limit"):
            around(target)(lambda call, target=target: target)
        """,
    )
    host.write("c.py", "from .b import *")
    assert (shop.add_five(1), shop.name()) == ("shared(6)", "shop:name")
    assert shop.Cart.limit() == "shop:Cart.limit"
    assert plugin(host, "c").wraps == []


def test_around_after_the_load_is_refused(host, greet, logged):
    host.write("a.py", answering("around('os:getenv')", "from hotplug import around"))
    assert greet() == []
    assert "around works only while a plugin loads" in logged[-1]


@pytest.mark.parametrize(
    ("target", "meant", "other"),
    [
        ("Basket.size", "Basket().size()", "Cart().size()"),
        ("Basket.empty", "Basket.empty()", "Cart.empty()"),
        ("Basket.weight", "Basket().weight", "Cart().weight"),
        ("Basket.weight.fget", "Basket().weight", "Cart().weight"),
        ("Cart.size", "Basket().size()", "Base().size()"),
        ("cart.size", "cart.size()", "Cart().size()"),
        ("cart_size", "cart.size()", "Cart().size()"),
    ],
)
def test_a_shared_method_is_wrapped_only_for_what_the_target_names(
    host, shop, target, meant, other
):
    before = eval(f"{meant}, {other}", vars(shop))
    host.write("a.py", tagging(f"shop:{target}", "a"))
    assert eval(f"{meant}, {other}", vars(shop)) == (f"a({before[0]})", before[1])


@pytest.mark.parametrize("options", ["", ISOLATE])
def test_call_looks_like_the_target_wherever_the_wrapper_stands(host, shop, probe, options):
    body = ["probe.note((call.__name__, inspect.signature(call)))", "return call(*args)"]
    for name in "ab":
        host.write(
            f"{name}.py", "import inspect, probe\n" + wrapping("shop:total", *body, options=options)
        )
    beneath = layers.Layer(shop.total, types.CellType(), rank=-1)
    beneath.cell.cell_contents = [{beneath: (beneath.inner, None)}]
    beneath.attach()
    assert shop.total(2) == 2
    beneath.remove()
    assert probe.seen == [("total", inspect.signature(shop.total))] * 2


def test_postponed_annotations_can_still_be_evaluated(host, program):
    program("depot.py", "from __future__ import annotations\ndef level(item: int) -> str: ...")
    level = importlib.import_module("depot").level
    host.write("a.py", tagging("depot:level", "a"))
    assert str(inspect.signature(level, eval_str=True)) == "(item: int) -> str"
    assert str(inspect.signature(level)) == "(item: 'int') -> 'str'"


def test_pluggy_reads_the_parameters_of_a_wrapped_implementation(host, shop):
    host.write("a.py", tagging("shop:total", "a"))
    manager = pluggy.PluginManager("around")
    manager.register(types.SimpleNamespace(total=pluggy.HookimplMarker("around")(shop.total)))
    assert manager.hook.total(price=2, count=3) == ["a(6.0)"]


def test_the_inside_of_a_decorator_and_a_setter_can_be_wrapped(host, shop):
    host.write("a.py", wrapping("shop:decorated.__wrapped__", "return call(*args) + 1"))
    host.write("b.py", wrapping("shop:Cart.weight.fset", "call(args[0], -args[1])"))
    shop.cart.weight = 5
    assert (shop.decorated(1), shop.ran) == (4, [-5])
