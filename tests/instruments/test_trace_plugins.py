"""`trace` on hook points and plugins, across reloads and beside `around`."""

import gc
import threading
import weakref

import pluggy
import pytest

from support.common import answering, plugin, saying, wait_until
from support.tracing import SHOP, make_module, traced, tree


@pytest.fixture
def shop(tmp_path, monkeypatch):
    return make_module("shop", SHOP, tmp_path, monkeypatch)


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


@pytest.mark.long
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


ADOPTED = """
import pluggy
@pluggy.HookimplMarker("store")
def cost(): return {}
"""


def test_an_adopted_hook_is_traced_in_its_implementations(make_host):
    class Specs:
        @pluggy.HookspecMarker("store")
        def cost(self): ...

    host = make_host(adopt="store").start()
    manager = pluggy.PluginManager("store")
    manager.add_hookspecs(Specs)
    host.write("a.py", ADOPTED.format(1))

    def use():
        manager.hook.cost()
        host.write("a.py", ADOPTED.format(2))
        manager.hook.cost()

    calls = traced(host, "cost", use, args=True)
    rows = [(call["target"], call["generation"], call["result"]) for call in calls]
    assert rows == [("cost", 1, "1"), ("cost", 2, "2")]
    assert calls[0]["caller"]["text"].strip() == "manager.hook.cost()"


CALLABLE = """
class Speaker:
    def __call__(self): return "one"
import probe; probe.note(Speaker)
"""


def test_a_callable_object_in_a_tree_keeps_no_generation(host, greet, probe):
    host.write("a.py", answering("Speaker()()", CALLABLE))
    first = weakref.ref(probe.seen.pop())
    (call,) = traced(host, "greet", greet)
    assert tree(call) == [("greet", [("Speaker.__call__", [])])]
    host.write("a.py", saying("two"))
    wait_until(lambda: (gc.collect(), first() is None)[1])
