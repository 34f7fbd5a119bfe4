"""`hotplug.around`: what it can wrap, and how wrappers come and go."""

import asyncio
import copy
import gc
import importlib
import inspect
import itertools
import pickle
import sys
import threading

import click
import cloudpickle
import pytest
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st

import hotplug
from hotplug.hooks import patching

from support import answering, hammering, plugin, states, stays, wait_until, write

SHOP = """
    import asyncio, functools, math

    ran = []

    def total(price: float, count=1, *, tax=0.0) -> float:
        ran.append(price)
        return price * count + tax

    def name():
        return "own"

    def fails():
        ran.append("fails")
        raise KeyError("own")

    def adder(step):
        def add(value):
            return value + step
        return add

    add_five = adder(5)

    def doubled(function):
        @functools.wraps(function)
        def double(*args):
            return 2 * function(*args)
        return double

    @doubled
    def decorated(value):
        return value

    class Base:
        def size(self):
            return 1

    class Cart(Base):
        def size(self):
            return super().size() + 1

        @classmethod
        def empty(cls):
            return len(cls.__name__)

        @staticmethod
        def limit():
            return 9

        @property
        def weight(self):
            return 3

        @functools.cached_property
        def volume(self):
            return 4

    def items(count):
        ran.append("items")
        for item in range(count):
            if (sent := (yield item)) is not None:
                ran.append(sent)
        return "end"

    async def fetch(value):
        ran.append(value)
        return 1 / value

    async def nap():
        ran.append("nap")
        await asyncio.sleep(0.01)
        return "rested"

    async def stream(count):
        try:
            for item in range(count):
                try:
                    ran.append((yield item))
                except KeyError:
                    yield "caught"
        finally:
            ran.append("closed")

    def slow(entered, release):
        entered.set()
        release.wait(20)
        return "own"

    cached = functools.lru_cache(name)
    root, RATE = math.sqrt, 3
"""


@pytest.fixture
def program(tmp_path, monkeypatch):
    """Writes a module of the program. It is forgotten after the test."""
    folder, before = tmp_path / "program", set(sys.modules)
    folder.mkdir()
    monkeypatch.syspath_prepend(folder)

    def add(path, source):
        write(folder / path, source)
        importlib.invalidate_caches()

    yield add
    for name in set(sys.modules) - before:
        if name.startswith(("shop", "depot")):
            del sys.modules[name]


@pytest.fixture
def shop(program):
    program("shop.py", SHOP)
    return importlib.import_module("shop")


def wrapping(target, *body, options="", define="def wrapper(call, *args, **kwargs)"):
    lines = "".join(f"    {line}\n" for line in body)
    return f"import hotplug\n@hotplug.around({target!r}{options})\n{define}:\n{lines}"


def tagging(target, tag):
    return wrapping(target, f"return f'{tag}({{call(*args, **kwargs)}})'")


ISOLATE = ", errors='isolate'"
ASYNC = "async def wrapper(call, *args, **kwargs)"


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


def test_a_function_pickled_by_value_travels_unwrapped():
    def own(value=1):
        return value

    layer = patching.add_layer(own, lambda inner: lambda: "wrapped")
    travelled = pickle.loads(cloudpickle.dumps(own))
    layer.remove()
    assert travelled() == 1


def test_a_hook_point_can_be_wrapped_and_declared_again(host, shop):
    def declare(default):
        shop.greet = host.hookpoint(name="greet")(lambda name=default: None)

    declare("one")
    host.write("a.py", answering("name") + tagging("shop:greet", "a"))
    declare("two")
    assert shop.greet() == "a(['two'])"
    host.remove("a.py")
    assert shop.greet() == []


def test_a_function_can_change_its_kind_beneath_a_layer():
    def own():
        return "plain"

    async def other():
        return "awaited"

    layer = patching.add_layer(own, lambda inner: inner)
    patching.set_code(own, other.__code__)
    assert asyncio.run(own()) == "awaited"
    layer.remove()
    assert own.__code__ is other.__code__


def test_wrappers_and_hooks_swap_in_one_commit(host, shop, greet):
    def version(number):
        return answering(number) + wrapping("shop:name", f"return {number}")

    def both():
        first, second, third = shop.name(), greet()[0], shop.name()
        with hotplug.pinned():
            return first <= second <= third, shop.name() == greet()[0] == shop.name()

    host.write("a.py", version(0))
    with hammering(both, threads=2) as seen:
        for number in range(1, 40):
            host.write("a.py", version(number))
            host.write("a.py", version(-1) + "raise ValueError")
    assert seen == {"(True, True)"}


def test_a_pin_keeps_an_unloaded_wrapper_until_it_ends(host, shop):
    code = shop.name.__code__
    host.write("a.py", tagging("shop:name", "a"))
    with hotplug.pinned():
        host.remove("a.py")
        host.write("b.py", tagging("shop:add_five", "b"))
        assert (shop.name(), shop.add_five(1)) == ("a(own)", 6)
    assert (shop.name(), shop.add_five(1)) == ("own", "b(6)")
    wait_until(lambda: shop.name.__code__ is code)


def test_a_running_call_ends_on_its_generation_which_is_then_freed(host, shop, probe):
    cleaning = "import hotplug, probe\nhotplug.on_unload(lambda: probe.note('cleaned'))\n"
    host.write("a.py", cleaning + tagging("shop:slow", "old"))
    entered, release, results = threading.Event(), threading.Event(), []
    thread = threading.Thread(target=lambda: results.append(shop.slow(entered, release)))
    thread.start()
    entered.wait(20)
    host.write("a.py", tagging("shop:slow", "new"))
    stays(lambda: not probe.seen)
    release.set()
    thread.join()
    assert results == ["old(own)"]
    wait_until(lambda: probe.seen == ["cleaned"])
    wait_until(lambda: gc.collect() >= 0 and plugin(host, "a").lingering == 0)


@pytest.mark.parametrize("order", list(itertools.permutations(["plugin", "layer"] * 2))[::4])
def test_a_tracer_and_a_wrapper_come_and_go_in_any_order(host, shop, order):
    code, layer, is_loaded = shop.name.__code__, None, False
    for step in order:
        if step == "plugin":
            host.remove("a.py") if is_loaded else host.write("a.py", tagging("shop:name", "a"))
            is_loaded = not is_loaded
        elif layer:
            layer = layer.remove()
        else:
            layer = patching.add_layer(shop.name, lambda inner: lambda: f"t({inner()})")
        below = "a(own)" if is_loaded else "own"
        assert shop.name() == (f"t({below})" if layer else below)
        assert patching.original_code(shop.name) is code
    assert shop.name.__code__ is code


@given(st.lists(st.integers(0, 4), max_size=20))
def test_layers_come_and_go_in_any_order(toggles):
    def own():
        return []

    code, layers = own.__code__, {}
    for key in toggles:
        if key in layers:
            layers.pop(key).remove()
        else:
            layers[key] = patching.add_layer(own, lambda inner, key=key: lambda: [*inner(), key])
        assert own() == list(layers)
        assert (own.__code__ is code) == (not layers)
    for layer in layers.values():
        layer.remove()


def test_two_hosts_wrap_one_function_and_a_stop_undoes_it(make_host, shop):
    code, one, two = shop.name.__code__, make_host("one"), make_host("two")
    for tag, each in (("a", one), ("b", two)):
        each.write("tag.py", tagging("shop:name", tag))
        each.start()
    assert shop.name() == "b(a(own))"
    one.stop()
    assert shop.name() == "b(own)"
    two.stop()
    assert shop.name.__code__ is code


def test_taps_reach_wrappers(host, shop):
    def tap(impl):
        tapped = copy.copy(impl)
        tapped.function = lambda *args: (impl.member.label, impl.hook, impl.function(*args))
        return tapped

    host.write("a.py", tagging("shop:name", "a"))
    host.hookpoint.registry.add_tap(tap)
    assert shop.name() == ("a", "shop:name", "a(own)")
    host.hookpoint.registry.remove_tap(tap)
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


def test_a_wrappers_errors_pass_with_a_note_and_the_originals_without(host, shop):
    source = wrapping("shop:name", "raise ValueError") + wrapping("shop:fails", "return call()")
    host.write("a.py", source)
    with pytest.raises(ValueError) as ours:
        shop.name()
    with pytest.raises(KeyError) as theirs:
        shop.fails()
    assert "plugin a, generation 1, at " in ours.value.__notes__[0]
    assert "a.py:4" in ours.value.__notes__[0]
    assert not hasattr(theirs.value, "__notes__")
    assert plugin(host, "a").errors == 1


@pytest.mark.parametrize(
    "body", [["1 / 0"], ["call(*args)", "1 / 0"], ["call(*args)", "raise SystemExit"]]
)
def test_isolated_the_original_runs_once_and_its_outcome_stands(host, shop, logged, body):
    quiet = [line.replace("call(*args)", "with suppress(KeyError): call()") for line in body]
    awaiting = [line.replace("call(", "await call(") for line in body]
    host.write(
        "a.py",
        "from contextlib import suppress\n"
        + wrapping("shop:total", *body, options=ISOLATE)
        + wrapping("shop:fails", *quiet, options=ISOLATE)
        + wrapping("shop:fetch", *awaiting, options=ISOLATE, define=ASYNC),
    )
    assert shop.total(7) == 7
    with pytest.raises(KeyError, match="own"):
        shop.fails()
    assert asyncio.run(shop.fetch(2)) == 0.5
    assert shop.ran == [7, "fails", 2]
    assert plugin(host, "a").errors == 3
    assert "a: shop:fetch of generation 1 raised, and was skipped" in logged[-1]


def test_isolation_does_not_blame_a_wrapper_for_the_originals_error(host, shop):
    host.write("a.py", wrapping("shop:fails", "return call()", options=ISOLATE))
    host.write("b.py", wrapping("shop:fetch", "await call(0)", options=ISOLATE, define=ASYNC))
    with pytest.raises(KeyError):
        shop.fails()
    with pytest.raises(ZeroDivisionError):
        asyncio.run(shop.fetch(1))
    assert (shop.ran, plugin(host, "a").errors, plugin(host, "b").errors) == (["fails", 0], 0, 0)


@pytest.mark.parametrize("pause", ["pass", "await asyncio.sleep(0)"])
def test_an_original_that_was_handed_to_a_task_still_runs_once(host, shop, pause):
    body = ["global task", "task = asyncio.create_task(call())", pause, "1 / 0"]
    host.write(
        "a.py", "import asyncio\n" + wrapping("shop:nap", *body, options=ISOLATE, define=ASYNC)
    )
    assert (asyncio.run(shop.nap()), shop.ran) == ("rested", ["nap"])


def test_an_isolated_wrappers_time_out_is_not_turned_into_a_cancellation(host, shop):
    body = "async with asyncio.timeout(0): await call()"
    host.write(
        "a.py", "import asyncio\n" + wrapping("shop:nap", body, options=ISOLATE, define=ASYNC)
    )
    with pytest.raises(TimeoutError):
        asyncio.run(shop.nap())


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (["1 / 0", "yield"], [0, 1, 2, 3]),
        (["[item FOR item in call(4)]", "1 / 0", "yield"], [0, 1, 2, 3]),
        (["FOR item in call(4): yield f'{10 // (2 - item)}'"], ["5", "10", 2, 3]),
        (["FOR item in call(4): yield -item"], [0, -1, -2, -3]),
    ],
)
def test_an_isolated_generator_loses_and_repeats_no_item(host, shop, body, expected):
    plain, awaited = ([line.replace("FOR", word) for line in body] for word in ("for", "async for"))
    host.write("a.py", wrapping("shop:items", *plain, options=ISOLATE))
    host.write("b.py", wrapping("shop:stream", *awaited, options=ISOLATE, define=ASYNC))

    async def collect():
        return [item async for item in shop.stream(4)]

    assert list(shop.items(4)) == asyncio.run(collect()) == expected
    assert shop.ran.count("items") == shop.ran.count("closed") == 1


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


def test_a_required_plugin_cannot_drop_its_wrapper(make_host, shop):
    host = make_host(require=["guard"])
    host.write("guard.py", tagging("shop:name", "guard"))
    host.start()
    host.write("guard.py", "pass")
    assert "no longer answers shop:name" in plugin(host, "guard").problem.message
    assert shop.name() == "guard(own)"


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
