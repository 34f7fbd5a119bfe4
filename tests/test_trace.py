"""The instrument `trace`, attached from Python."""

import asyncio
import cProfile
import gc
import inspect
import sys
import threading
import weakref

import pytest
from support_tracing import interpreter_settings, make_module, traced, tree

from hotplug.base.problems import HotplugError, UsageError

from support import answering, hammering, plugin, saying, wait_until

SHOP = """
import asyncio, functools, time
import hotplug

def price(item):
    return item * 2

def total(items, rate=1, *rest, tax=0, **more):
    subtotal = 0
    for item in items:
        subtotal += price(item)
    return subtotal * rate

def checkout():
    return total([1, 2, 3])

def nap(seconds):
    time.sleep(seconds)

def fail(key):
    return {}[key]

def survive():
    try:
        fail("eur")
    except KeyError:
        return price(1)

def echo(value):
    return value

def down(n):
    return n and down(n - 1)

def numbers():
    try:
        got = yield price(1)
        yield got
    except ValueError:
        yield "caught"
    return "end"

async def fetch(name, gate):
    await gate.wait()
    return price(name) if name == "a" else echo(name)

async def stream():
    got = yield price(1)
    await asyncio.sleep(0)
    yield got

def make(step):
    def add(n):
        return n + step
    return add

def logged(function):
    @functools.wraps(function)
    def wrapper(*args):
        return function(*args)
    return wrapper

def careless(function):
    def wrapper():
        return function()
    return wrapper

@logged
def first(): return 1

@logged
def second(): return 2

@careless
def third(): return 3

@functools.lru_cache
def cached(n): return n

def spanned():
    with hotplug.span("outer"):
        price(1)
        with hotplug.span("inner"):
            echo(1)
    echo(2)

class Cart:
    def __init__(self): self.items = [1]
    def add(self): return self.size + self[0]
    def __getitem__(self, index): return self.items[index]
    @property
    def size(self): return len(self.items)
    @classmethod
    def empty(cls): return cls()
    @staticmethod
    def unit(): return 1
"""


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


def test_values_are_short_and_a_bad_repr_is_contained(host, shop):
    class Broken:
        def __repr__(self):
            raise SystemExit

    class Calling:
        def __repr__(self):
            return shop.echo("calls the target")

    class Guarded(dict):
        def items(self):
            raise AssertionError

    loop = []
    loop.append(loop)
    values = [Broken(), Calling(), "x" * 10**6, list(range(10**5)), 10**5000, loop, Guarded(a=1)]
    calls = traced(host, "shop:echo", lambda: [shop.echo(each) for each in values], args=True)
    broken, calling, text, many, huge, cyclic, guarded = (call["result"] for call in calls)
    assert broken.endswith("Broken: repr raised SystemExit>")
    assert calling == "calls the target"
    assert len(text) == 200
    assert many == "[0, 1, 2, 3, 4, 5, ... 99,994 more]"
    assert (huge, cyclic, guarded) == ("<int of 16,610 bits>", "[[[...]]]", "Guarded({'a': 1})")


def test_a_slow_repr_is_asked_once(host, shop):
    class Slow:
        asked = 0

        def __repr__(self):
            Slow.asked += 1
            shop.nap(0.25)
            return "slow"

    calls = traced(host, "shop:echo", lambda: [shop.echo(Slow()) for _ in range(3)], args=True)
    assert (Slow.asked, len(calls)) == (1, 3)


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


def test_generators_keep_their_behaviour(host, shop):
    def use():
        assert inspect.isgeneratorfunction(shop.numbers)
        steps = shop.numbers()
        assert (next(steps), steps.send(7), steps.throw(ValueError())) == (2, 7, "caught")
        with pytest.raises(StopIteration, match="end"):
            next(steps)
        steps = shop.numbers()
        next(steps)
        steps.close()

    whole, closed = traced(host, "shop:numbers", use, args=True)
    assert (whole["result"], tree(whole), closed["outcome"]) == ("'end'", [("price", [])], "closed")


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


def test_async_generators_keep_their_behaviour(host, shop):
    async def use():
        items = shop.stream()
        assert (await anext(items), await items.asend(5)) == (2, 5)
        assert await anext(items, "end") == "end"

    (call,) = traced(host, "shop:stream", lambda: asyncio.run(use()), depth=1)
    assert (call["outcome"], tree(call)) == ("returned", [("price", []), ("sleep", [])])


def test_a_running_thread_is_seen_and_the_count_ends_the_trace(host, shop):
    with hammering(shop.checkout, threads=3) as seen:
        trace = host.attach("trace", target="shop:total", count=50)
        calls = list(trace)
    assert (len(calls), trace.ending, seen) == (50, "count", {"12"})
    counts = {n["count"] for call in calls for n in call["calls"] if n["function"] == "price"}
    assert counts == {3}


def test_a_call_that_hangs_is_shown_at_the_end_and_then_runs_free(host, shop):
    entered, release, after = threading.Event(), threading.Event(), []

    class Stuck:
        def __mul__(self, other):
            entered.set()
            release.wait()
            after.append((sys.getprofile(), sys.gettrace()))

    thread = threading.Thread(target=shop.price, args=(Stuck(),))
    (call,) = traced(host, "shop:price", lambda: (thread.start(), entered.wait()), lines=True)
    release.set()
    thread.join()
    assert call["outcome"] == "unfinished"
    assert after == [(None, None)]


def test_detaching_leaves_everything_as_it_was(host, shop):
    code, signature, before = (
        shop.total.__code__,
        inspect.signature(shop.total),
        interpreter_settings(),
    )
    with host.attach("trace", target="shop:*", lines=True):
        assert inspect.signature(shop.total) == signature
        shop.checkout()
    assert shop.total.__code__ is code
    assert vars(shop.total) == {}
    assert interpreter_settings(code, shop.price.__code__) == before


def test_a_hook_point_has_its_implementations_as_its_tree(host, greet):
    host.write("a.py", saying("one"))
    host.write("b.py", answering("1 / 0"))

    def use():
        greet("x")
        host.write("a.py", saying("two"))
        greet("y")

    old, new = traced(host, "gre*", use, args=True, lines=True)
    assert (old["args"], old["result"], new["result"]) == ({"name": "'x'"}, "['one']", "['two']")
    assert old["caller"]["text"].strip() == 'greet("x")'
    rows = [(node["plugin"], node["generation"], node["errors"]) for node in new["calls"]]
    assert rows == [("a", 2, 0), ("b", 1, 1)]
    assert [call["lines"][0]["text"].strip() for call in (old, new)] == [
        "return 'one'",
        "return 'two'",
    ]


def test_a_plugin_function_is_traced_from_the_first_call_of_each_generation(host, greet):
    host.write("_words.py", "def word(): return 0")
    host.write("a.py", answering("_words.word()", "import _words"))
    with host.attach("trace", target="_words:word", args=True) as trace:
        for number in range(1, 6):
            host.write("_words.py", f"def word(): return {number}")
            greet()
        wait_until(lambda: plugin(host, "a").lingering == 0)
    rows = [(call["generation"], call["result"]) for call in trace]
    assert rows == [(number + 1, str(number)) for number in range(1, 6)]


def test_a_plugin_can_be_named_while_it_reloads(host, greet, probe):
    host.write("a.py", saying("one"))
    probe.release = threading.Event()
    host.write(
        "a.py", saying("two", "import probe; probe.note(1); probe.release.wait()"), sync=False
    )
    reloading = threading.Thread(target=host.sync)
    reloading.start()
    try:
        wait_until(lambda: probe.seen)
        calls = traced(
            host, "a:greet", lambda: (greet(), probe.release.set(), reloading.join(), greet())
        )
    finally:
        probe.release.set()
    assert [call["generation"] for call in calls] == [1, 2]


def test_200_cycles_with_busy_threads_and_reloads(host, greet, shop):
    host.write("a.py", saying("same"))
    before, targets = interpreter_settings(), ["shop:*", "greet", "a:greet"]
    with hammering(lambda: (shop.survive(), greet()), threads=2) as seen:
        for cycle in range(200):
            with host.attach("trace", target=targets[cycle % 3], args=True, lines=True):
                if cycle % 10 == 0:
                    host.write("a.py", saying("same", f"# {cycle}"))
    assert seen == {"(2, ['same'])"}
    assert interpreter_settings(shop.survive.__code__, greet.__code__) == before
    wait_until(lambda: plugin(host, "a").lingering == 0)


def test_a_trace_keeps_no_retired_generation(host, greet, probe):
    host.write("a.py", saying("one") + "import probe; probe.note(greet)")
    first = weakref.ref(probe.seen.pop())
    with host.attach("trace", target="a:greet", args=True, lines=True) as trace:
        greet()
        host.write("a.py", saying("two"))
        wait_until(lambda: (gc.collect(), first() is None)[1])
        greet()
    assert [call["generation"] for call in trace] == [1, 2]


def test_a_hook_point_that_is_declared_again_is_still_traced(host):
    def declare():
        @host.hookpoint(firstresult=True)
        def answer():
            return 42

        return answer

    answer = declare()
    with host.attach("trace", target="answer") as trace:
        declare()
        wait_until(lambda: answer() == 42 and trace.take(0.01))
    assert answer() == 42


DOUBLING = """
import hotplug
@hotplug.around("shop:total")
def double(call, *args, **kwargs):
    return call(*args, **kwargs) * 2
"""


@pytest.mark.parametrize("order", ["TAta", "TAat", "ATta", "ATat"])
def test_trace_and_around_come_and_go_in_any_order(host, shop, order):
    code, on = shop.total.__code__, set()
    for step in order:
        if step == "T":
            trace = host.attach("trace", target="shop:total", args=True)
        elif step == "t":
            trace.detach()
            assert trace.take() == []
        elif step == "A":
            host.write("double.py", DOUBLING)
        else:
            host.remove("double.py")
        on ^= {step.upper()}
        assert shop.checkout() == (24 if "A" in on else 12)
        if "T" in on:
            (call,) = trace.take(20)
            assert (call["result"], tree(call)) == ("12", [("price", [])])
            assert call["caller"]["function"] == ("double" if "A" in on else "checkout")
    assert shop.total.__code__ is code


@pytest.mark.parametrize(
    ("target", "kind", "words"),
    [
        ("*:*", UsageError, "matches more than 100 functions"),
        ("shop:", UsageError, "write module:qualname"),
        ("shop:totl", HotplugError, "did you mean 'total'"),
        ("shopp:total", HotplugError, "did you mean 'shop'"),
        ("shop:Cart", HotplugError, "is a class"),
        ("time:sleep", HotplugError, "written in C"),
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


def test_another_profiler_is_not_disturbed(host, shop):
    trace = host.attach("trace", target="shop:total", count=1)
    with cProfile.Profile() as profiler:
        assert shop.checkout() == 12
        shop.echo(1)
    assert any("echo" in str(entry.code) for entry in profiler.getstats())
    if sys.version_info >= (3, 12):
        assert len(list(trace)) == 1
    else:
        with pytest.raises(HotplugError, match="cProfile is profiling the thread"):
            _ = trace.result
