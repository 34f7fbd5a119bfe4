"""Declaring and calling hook points."""

import asyncio
import inspect
import sys
import threading
import traceback
import typing

import pytest

import hotplug

from support.common import answering, declare_greet, hammering, plugin, saying, states
from support.plugins import impl


def test_a_hook_point_looks_like_its_function(host):
    def original(a: int, /, b: str = "b", *rest, c: float = 1.0, **more) -> str | None:
        """Its docstring."""

    point = host.hookpoint(original)
    assert inspect.isfunction(point)
    assert inspect.signature(point) == inspect.signature(original)
    assert (point.__name__, point.__doc__) == ("original", "Its docstring.")
    assert (point.__defaults__, point.__kwdefaults__) == (("b",), {"c": 1.0})
    assert typing.get_type_hints(point) == typing.get_type_hints(original)
    host.write("p.py", impl("def original(c, a, b, *rest, **more): return a, b, c, rest, more"))
    assert point(1) == [(1, "b", 1.0, (), {})]
    assert point(1, "x", 2, c=3, d=4) == [(1, "x", 3, (2,), {"d": 4})]
    with pytest.raises(TypeError, match=r"original\(\) missing 1 required"):
        point()


def test_with_no_host_running(make_host):
    host = make_host()
    first = host.hookpoint(firstresult=True, name="first")(lambda x: x + 1)
    assert (declare_greet(host)(), first(1)) == ([], 2)


def test_any_names_are_safe_in_generated_code(host):
    @host.hookpoint(name="it's\nodd")
    def point(out, r, e, f0, a0, body): ...

    host.write("p.py", impl("def f(a0, out, f0): return a0, out, f0", '''specname="it's\\nodd"'''))
    assert point(1, 2, 3, 4, 5, 6) == [(5, 1, 4)]


def test_a_method_can_be_a_hook_point(host):
    class Shop:
        rate = 2

        @host.hookpoint(firstresult=True)
        def price(self, base):
            return base * self.rate

    assert Shop().price(5) == 10
    host.write("p.py", impl("def price(self, base): return base + self.rate"))
    assert Shop().price(base=5) == 7


@pytest.mark.parametrize(
    ("definition", "result"),
    [
        ("def greet(*, name): return name", "x"),
        ("def greet(name='default'): return name", "x"),
        ("def greet(other=1, name='default'): return other, name", (1, "x")),
        ("def greet(name, /): return name", "x"),
        ("def greet(**kwargs): return kwargs", {}),
        ("@__import__('functools').lru_cache\ndef greet(name): return name", "x"),
        ("def greet(): return False", False),
    ],
)
def test_where_pluggy_is_silently_wrong(host, greet, definition, result):
    host.write("p.py", impl(definition))
    assert greet("x") == [result]


@pytest.mark.parametrize(
    ("definition", "options", "message"),
    [
        ("def greet(*, colour): ...", "", "no parameter 'colour'"),
        ("def greet(): ...", "wrapper=True", "must be a plain generator"),
        ("async def greet(): yield", "wrapper=True", "must be a plain generator"),
        ("def greet(): yield", "wrapper=True, hookwrapper=True", "keep one"),
    ],
)
def test_mismatches(host, greet, definition, options, message):
    host.write("p.py", impl(definition, options))
    problem = plugin(host, "p").problem
    assert (problem.reason, problem.line) == ("mismatch", 3)
    assert message in problem.message


def test_proxies_among_a_plugins_globals_are_left_asleep(host, greet):
    above = """
        class Proxy:
            def __call__(self): ...
            def __getattribute__(self, name): raise RuntimeError("outside a request")
        request = Proxy()
    """
    host.write("p.py", saying("fine", above))
    assert greet() == ["fine"]


def test_order_never_depends_on_history(host, greet):
    for name in ("m", "Z", "a", "10-first"):
        host.write(f"{name}.py", saying(name))
    host.write("a.py", saying("a") + "# edited")
    assert greet() == ["10-first", "a", "m", "Z"]


def test_before_and_after(host, greet):
    def ordered(name, wish):
        return saying(name, f"# /// script\n# [tool.hotplug]\n# {wish}\n# ///")

    host.write("a.py", ordered("a", 'after = ["c", "absent"]'))
    host.write("b.py", saying("b"))
    assert greet() == ["a", "b"]
    host.write("c.py", "answers = 'nothing'")
    assert greet() == ["b", "a"]
    host.write("c.py", ordered("c", 'before = ["b"]'))
    assert greet() == ["c", "a", "b"]
    host.write("b.py", ordered("b", 'before = ["c"]'))
    assert greet() == ["b", "c", "a"]


def test_firstresult_falls_back_to_its_body_inside_the_wrappers(host):
    @host.hookpoint(firstresult=True)
    def price(item, *, tax=0):
        return 10 + tax

    host.write("double.py", impl("def price(): return 2 * (yield)", "wrapper=True"))
    host.write("free.py", impl("def price(item): return 0 if item == 'air' else None"))
    assert (price("air"), price("tea", tax=1)) == (0, 22)


@pytest.mark.parametrize("error", ["ValueError('boom')", "SystemExit(1)"])
def test_isolated_errors_are_skipped_counted_and_summarised(host, greet, logged, error):
    host.write("a.py", impl(f"def greet(): raise {error}"))
    host.write("b.py", saying("b"))
    del logged[:]
    assert [greet() for _ in range(150)] == [["b"]] * 150
    assert plugin(host, "a").errors == 150
    assert len(logged) == 3
    assert "a: greet of generation 1 raised" in logged[0]
    assert f"a.py:3 in greet\n    def greet(): raise {error}" in logged[0]
    assert "100 times" in logged[2]


@pytest.mark.parametrize("body", ["1 / 0; yield", "yield; 1 / 0", "return; yield", "yield; yield"])
@pytest.mark.parametrize("style", ["wrapper=True", "hookwrapper=True"])
@pytest.mark.filterwarnings("ignore::pluggy.PluggyTeardownRaisedWarning")
def test_a_faulty_wrapper_is_isolated(host, greet, body, style):
    host.write("a.py", impl(f"def greet(): {body}", style))
    host.write("b.py", saying("b"))
    assert (greet(), plugin(host, "a").errors) == (["b"], 1)


def test_a_raised_error_names_plugin_generation_and_line(host):
    decide = declare_greet(host, firstresult=True)
    host.write("guard.py", "x = 1")
    host.write("guard.py", impl("def greet():\n    raise PermissionError('no')"))
    host.write("outer.py", impl("def greet(): return (yield)", "wrapper=True"))
    with pytest.raises(PermissionError) as caught:
        decide()
    [note] = caught.value.__notes__
    assert "plugin guard, generation 2" in note
    assert note.endswith("guard.py:4 in greet: raise PermissionError('no')")
    assert (plugin(host, "guard").errors, plugin(host, "outer").errors) == (1, 0)


def test_keyboard_interrupt_always_passes(host, greet):
    host.write("a.py", impl("def greet(): raise KeyboardInterrupt"))
    host.write("w.py", impl("def greet():\n  try: yield\n  finally: 1 / 0", "wrapper=True"))
    with pytest.raises(KeyboardInterrupt):
        greet()


def test_async_hook_points(host):
    @host.hookpoint
    async def fetch(key): ...

    @host.hookpoint(firstresult=True)
    async def first(key):
        return "body"

    passes = "import functools\ndef passes(f): return functools.wraps(f)(lambda *a: f(*a))\n"
    host.write(
        "a.py", impl("async def fetch(key):\n  await __import__('asyncio').sleep(0)\n  return 1")
    )
    host.write("b.py", impl("def fetch(key): return key"))
    host.write("c.py", passes + impl("@passes\nasync def fetch(key): return 3"))
    host.write("w.py", impl("def fetch(): return [*(yield), 'wrapped']", "wrapper=True"))
    assert inspect.iscoroutinefunction(fetch)
    assert asyncio.run(fetch(2)) == [1, 2, 3, "wrapped"]
    assert asyncio.run(first(key=1)) == "body"


def test_cancellation_passes_through_wrappers(host, probe):
    @host.hookpoint
    async def fetch(): ...

    host.write("a.py", impl("async def fetch(): await __import__('asyncio').sleep(60)"))
    wrapper = "def fetch():\n  try: return (yield)\n  finally: __import__('probe').note('left')"
    host.write("w.py", impl(wrapper, "wrapper=True"))
    with pytest.raises(TimeoutError):
        asyncio.run(asyncio.wait_for(fetch(), 0.01))
    assert (probe.seen, plugin(host, "a").errors) == (["left"], 0)


HISTORIAN = "SEEN = []\n" + impl("def configure(n): SEEN.append(n)")


def seen():
    return sys.modules["hotplug_plugins.p"].SEEN


def test_history_is_replayed_to_each_generation(host):
    configure = host.hookpoint(historic=True, name="configure")(lambda n: None)
    assert configure(1) == []
    host.write("p.py", HISTORIAN)
    configure(n=2)
    assert seen() == [1, 2]
    host.write("p.py", HISTORIAN + "# again")
    assert seen() == [1, 2]
    host.write("p.py", impl("def configure(n): 1 / (n - 2)"))
    assert (states(host), plugin(host, "p").problem.line) == ({"p": "stale"}, 3)
    configure(3)
    assert seen() == [1, 2, 3]


def test_async_history_is_replayed_on_the_programs_loop(host):
    @host.hookpoint(historic=True)
    async def configure(n): ...

    source = "import asyncio\nSEEN = []\n"
    source += impl("async def configure(n): SEEN.append((n, asyncio.get_running_loop()))")

    async def main():
        await configure(1)
        await asyncio.to_thread(host.write, "p.py", source)
        assert seen() == [(1, asyncio.get_running_loop())]
        host.write("p.py", source + "# while the loop itself waits")
        assert [n for n, _ in seen()] == [1]

    asyncio.run(main())


def test_no_historic_call_is_missed_or_doubled(host, probe):
    configure = host.hookpoint(historic=True, name="configure")(lambda n: None)
    numbers, lock = iter(range(10**9)), threading.Lock()

    def call():
        with lock:  # without the GIL, an iterator can give two threads the same number
            number = next(numbers)
        configure(number)

    with hammering(call, threads=2):
        for number in range(40):
            host.write("p.py", f"{HISTORIAN}__import__('probe').note(SEEN)  # {number}")
    total = next(numbers)
    assert sorted(seen()) == list(range(total))
    assert all(len(each) == len(set(each)) for each in probe.seen)


def test_a_plugin_calls_its_own_historic_hook_point_as_it_loads(host):
    declarer = "import hotplug\n@hotplug.hookpoint(historic=True)\ndef configure(n): ...\n"
    host.write("p.py", HISTORIAN)
    host.write("base.py", declarer + "configure(1)")
    assert seen() == [1]
    host.write("p.py", HISTORIAN + "# again")
    assert seen() == [1]


def test_pinned_calls_use_one_commit(host, greet):
    host.write("p.py", saying("old") + "@hookimpl\ndef late(): return 'old'")
    with hotplug.pinned():
        host.write("p.py", saying("new") + "@hookimpl\ndef late(): return 'new'")
        late = host.hookpoint(name="late")(lambda: None)
        elsewhere = []
        thread = threading.Thread(target=lambda: elsewhere.extend(greet()))
        if "context" in inspect.signature(threading.Thread).parameters:
            empty = __import__("contextvars").Context()
            thread = threading.Thread(target=lambda: elsewhere.extend(greet()), context=empty)
        thread.start()
        thread.join()
        with hotplug.pinned():
            assert (greet(), late(), elsewhere) == (["old"], ["old"], ["new"])
        assert greet() == ["old"]
    assert (greet(), late()) == (["new"], ["new"])


def test_a_pin_is_a_tasks_own_and_ends_with_its_block(host, greet):
    async def call_after(event):
        await event.wait()
        return greet()

    async def main():
        during, after = asyncio.Event(), asyncio.Event()
        unrelated = asyncio.create_task(call_after(during))
        with hotplug.pinned():
            child, survivor = (asyncio.create_task(call_after(e)) for e in (during, after))
            host.write("p.py", saying("new"))
            during.set()
            assert (await unrelated, await child) == (["new"], ["old"])
        after.set()
        assert await survivor == ["new"]

    host.write("p.py", saying("old"))
    asyncio.run(main())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"errors": "ignore"}, "'isolate' or 'raise'"),
        ({"firstresult": True, "historic": True}, "both"),
    ],
)
def test_wrong_options(host, options, message):
    with pytest.raises(hotplug.UsageError, match=message):
        declare_greet(host, **options)


def test_a_call_has_two_frames_of_ours_and_none_of_pluggy(host, greet):
    host.write("p.py", answering("__import__('traceback').extract_stack()"))
    depth = len(traceback.extract_stack())
    [stack] = greet()
    assert [frame.filename[:8] for frame in stack[depth:-1]] == ["<hotplug"] * 2


def test_methods_of_two_classes_cannot_share_a_name(host):
    class A:
        @host.hookpoint
        def save(self): ...

    with pytest.raises(hotplug.UsageError, match=r"\.A \(.* and again in .*\.B \("):

        class B:
            @host.hookpoint
            def save(self): ...


def test_pinned_as_a_decorator(host, greet):
    @hotplug.pinned()
    async def awaited():
        return plain(2)

    @hotplug.pinned()
    def plain(number):
        host.write("p.py", saying(number))
        return greet()

    host.write("p.py", saying(0))
    assert (plain(1), asyncio.run(awaited()), greet()) == ([0], [1], [2])
