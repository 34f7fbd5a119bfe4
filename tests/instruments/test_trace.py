"""What the instrument `trace` shows, attached from Python."""

import asyncio
import inspect

import pytest

from hotplug.base.errors import HotplugError, UsageError

from support.common import hammering
from support.tracing import SHOP, interpreter_settings, make_module, traced, tree


@pytest.fixture
def shop(tmp_path, monkeypatch):
    return make_module("shop", SHOP, tmp_path, monkeypatch)


def test_a_call_has_its_place_its_caller_and_its_tree(host, shop):
    (call,) = traced(host, "shop:total", shop.checkout)
    assert (call["target"], call["file"], call["line"]) == ("shop:total", shop.__file__, 7)
    caller = call["caller"]
    assert (caller["function"], caller["file"], caller["line"]) == ("checkout", shop.__file__, 14)
    assert caller["text"].strip() == "return total([1, 2, 3])"
    (price,) = [node for node in call["calls"] if node["kind"] == "function"]
    assert (price["function"], price["count"], price["from_line"]) == ("price", 3, 10)
    assert 0 < price["ms"] < call["ms"]
    assert "args" not in call


def test_arguments_and_result(host, shop):
    (call,) = traced(host, "shop:total", lambda: shop.total([1], 2, 3, tax=4, x=5), args=True)
    given = {"items": "[1]", "rate": "2", "tax": "4", "*rest": "(3,)", "**more": "{'x': 5}"}
    assert (call["args"], call["result"]) == (given, "4")


def test_lines_and_c_functions_have_their_times(host, shop):
    (call,) = traced(host, "shop:total", shop.checkout, lines=True)
    assert {line["line"]: line["hits"] for line in call["lines"]} == {8: 1, 9: 4, 10: 3, 11: 1}
    (call,) = traced(host, "shop:nap", lambda: shop.nap(0.02), lines=True)
    (line,), (sleep,) = call["lines"], call["calls"]
    assert line["text"].strip() == "time.sleep(seconds)"
    assert (sleep["function"], sleep["kind"]) == ("time.sleep", "c")
    assert call["ms"] >= line["ms"] >= sleep["ms"] >= 19


def test_slower_than(host, shop):
    with host.attach("trace", target="shop:nap", slower_than=400, args=True) as trace:
        for seconds in (0, 0.41, 0):
            shop.nap(seconds)
    assert [call["args"]["seconds"] for call in trace] == ["0.41"]
    assert trace.result["seen"] == 3


def test_errors_pass_and_are_shown(host, shop):
    (call,) = traced(host, "shop:fail", shop.survive)
    assert (call["outcome"], call["error"]) == ("raised", "KeyError('eur')")
    (call,) = traced(host, "shop:survive", shop.survive)
    errors = {node["function"]: node["errors"] for node in call["calls"]}
    assert (call["outcome"], errors) == ("returned", {"fail": 1, "price": 0})


def test_recursion_is_one_call_with_a_bounded_tree(host, shop):
    (call,) = traced(host, "shop:down", lambda: shop.down(50), depth=2)
    assert tree(call) == [("down", [("down", [])])]
    assert call["truncated"]
    with host.attach("trace", target="shop:down"), pytest.raises(RecursionError):
        shop.down(10**6)


def test_spans_group_the_tree(host, shop):
    (call,) = traced(host, "shop:spanned", shop.spanned)
    assert tree(call) == [("outer", [("price", []), ("inner", [("echo", [])])]), ("echo", [])]


def test_methods_properties_and_operators(host, shop):
    def use():
        return shop.Cart.empty().add(), shop.Cart.unit()

    names = [call["target"] for call in traced(host, "sh*:Cart.*", use)]
    assert names == ["shop:Cart.empty", "shop:Cart.add", "shop:Cart.unit"]
    (add,) = traced(host, "shop:Cart.add", use)
    assert tree(add) == [("Cart.size", []), ("Cart.__getitem__", [])]
    (empty,) = traced(host, "shop:Cart.empty", use)
    assert tree(empty) == [("Cart.__init__", [])]


@pytest.mark.parametrize("name", ["first", "third", "cached"])
def test_a_decorated_function_is_traced_alone(host, shop, name):
    def use():
        return shop.first(), shop.second(), shop.third(), shop.cached(1)

    assert [call["function"] for call in traced(host, f"shop:{name}", use)] == [name]


def test_closures_made_before_and_after(host, shop):
    earlier = shop.make(1)
    target = "shop:make.<locals>.add"
    calls = traced(host, target, lambda: (earlier(1), shop.make(10)(1)), args=True)
    assert [call["result"] for call in calls] == ["2", "11"]


def test_tasks_on_one_thread_have_their_own_trees(host, shop):
    async def use():
        assert inspect.iscoroutinefunction(shop.fetch)
        gate = asyncio.Event()
        tasks = [asyncio.create_task(shop.fetch(name, gate)) for name in "abc"]
        await asyncio.sleep(0.02)
        tasks.pop().cancel()
        await asyncio.sleep(0)
        gate.set()
        assert await asyncio.gather(*tasks) == ["aa", "b"]

    c, a, b = traced(host, "shop:fetch", lambda: asyncio.run(use()), depth=1)
    assert tree(a) == [("Event.wait", []), ("price", [])]
    assert tree(b) == [("Event.wait", []), ("echo", [])]
    assert c["error"] == "CancelledError()"
    assert min(a["ms"], b["ms"], c["ms"]) > 0


def test_a_running_thread_is_seen_and_the_count_ends_the_trace(host, shop):
    with hammering(shop.checkout, threads=3) as seen:
        trace = host.attach("trace", target="shop:total", count=50)
        calls = list(trace)
    assert (len(calls), trace.ending, seen) == (50, "count", {"12"})
    counts = {n["count"] for call in calls for n in call["calls"] if n["function"] == "price"}
    assert counts == {3}


@pytest.mark.parametrize(
    ("target", "kind", "words"),
    [
        ("*:*", UsageError, "matches more than 100 functions"),
        ("shop:", UsageError, "write module:qualname"),
        ("shop:totl", HotplugError, "did you mean 'total'"),
        ("shopp:total", HotplugError, "did you mean 'shop'"),
        ("src/shop.py:total", HotplugError, "did you mean 'shop'"),
        ("shop:Cart", HotplugError, "is a class"),
        ("time:sleep", HotplugError, "written in C"),
        ("shop.total", HotplugError, "did you mean 'shop:total'"),
        ("shop.Cart.add", HotplugError, "did you mean 'shop:Cart.add'"),
        ("shop", HotplugError, r"did you mean 'shop:\*'"),
        ("gret", HotplugError, "did you mean 'greet'"),
        ("hotplug.base.log:plain", HotplugError, "part of hotplug"),
    ],
)
def test_refusals_say_why(host, greet, shop, target, kind, words):
    before = interpreter_settings()
    with pytest.raises(kind, match=words):
        host.attach("trace", target=target)
    assert interpreter_settings() == before


def test_a_second_trace_is_told_why_not(host, shop):
    with host.attach("trace", target="shop:total"), pytest.raises(HotplugError, match="one trace"):
        host.attach("trace", target="shop:price")


APP = """
import contextlib, json, asyncio

class Item:
    @property
    def euros(self): return 1

def key(item): return 0

def load(): return [Item()]

@contextlib.contextmanager
def transaction(): yield

def indirect():
    items = load()
    sorted(items, key=key)
    max(items, key=lambda item: 0)
    return items[0].euros

def through_libraries():
    with transaction():
        json.dumps(Item(), default=key)

async def slow(): await asyncio.sleep(600)

async def impatient():
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(0.05):
            await slow()

class Command:
    def __init__(self, callback): self.callback = callback
    def __call__(self): return self.callback()

@Command
def one(): return 1

@Command
def two(): return 2
"""


@pytest.fixture
def app(tmp_path, monkeypatch):
    return make_module("app", APP, tmp_path, monkeypatch)


def test_functions_that_no_call_expression_names_are_in_the_tree(host, app):
    for call in traced(host, "app:indirect", lambda: (app.indirect(), app.indirect())):
        names = [name for name, _ in tree(call)]
        assert names == ["load", "key", "indirect.<locals>.<lambda>", "Item.euros"]


def test_the_inside_of_a_library_is_left_out_but_not_what_it_calls_back(host, app):
    (call,) = traced(host, "app:through_libraries", app.through_libraries)
    rows = dict(tree(call))
    assert rows["_GeneratorContextManager.__enter__"] == [("transaction", [])]
    assert rows["dumps"] == [("key", [])]
    assert not call["truncated"]
    (call,) = traced(host, "app:through_libraries", app.through_libraries, libraries=True)
    assert "JSONEncoder.encode" in dict(dict(tree(call))["dumps"])
    (call,) = traced(host, "json:dumps", app.through_libraries)
    assert "JSONEncoder.encode" in dict(tree(call))


def test_a_large_branch_leaves_room_for_the_later_ones(host, tmp_path, monkeypatch):
    source = "def leaf(): pass\ndef wide():\n" + "    leaf()\n" * 1000
    big = make_module("big", f"{source}def top(): wide(); leaf()", tmp_path, monkeypatch)
    (call,) = traced(host, "big:top", big.top)
    (_, leaves), last = tree(call)
    assert (last, call["truncated"]) == (("leaf", []), True)
    assert 100 < len(leaves) < 400


def test_a_cancelled_await_keeps_its_time_and_the_call_names_its_task(host, app):
    async def use():
        await asyncio.create_task(app.impatient(), name="request")

    (call,) = traced(host, "app:impatient", lambda: asyncio.run(use()))
    (slow,) = [node for node in call["calls"] if node["function"] == "slow"]
    assert (slow["errors"], call["task"]) == (1, "request")
    assert slow["ms"] > 0
    assert [caller["function"] for caller in call["callers"]] == ["Handle._run"]


def test_a_decorator_that_makes_an_object_is_seen_through(host, app):
    calls = traced(host, "app:one", lambda: (app.one(), app.two()))
    assert [call["function"] for call in calls] == ["one"]
