"""The instrument `top`, attached from Python."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from hotplug.instruments.builtin.top import merge

from support.common import answering, declare_greet, hammering, plugin, saying, wait_until
from support.tracing import interpreter_settings, make_module


def measured(host, action):
    """The rows of one snapshot that covers `action`, by plugin."""
    with host.attach("top", every=600) as top:
        action()
    (snapshot,) = top
    return {row["plugin"]: row for row in snapshot["hooks"]}


def test_calls_times_and_errors_by_plugin(host, greet, logged):
    host.write("quick.py", saying("hi"))
    host.write("slow.py", answering("time.sleep(0.3 if name == 0 else 0.002)", "import time"))
    host.write("bad.py", answering("1 / (name % 2)"))
    rows = measured(host, lambda: [greet(number) for number in range(20)])
    assert {name: (row["calls"], row["errors"]) for name, row in rows.items()} == {
        "quick": (20, 0),
        "slow": (20, 0),
        "bad": (20, 10),
    }
    assert rows["quick"]["p50_ms"] < 1.9 < rows["slow"]["p50_ms"] < 290 < rows["slow"]["p99_ms"]
    assert plugin(host, "bad").errors == 10
    assert not [message for message in logged if "meters.py" in message]


def test_an_error_that_passes_is_as_it_would_be(host):
    greet = declare_greet(host, errors="raise")
    host.write("bad.py", answering("1 / 0"))

    def failure():
        with pytest.raises(ZeroDivisionError) as caught:
            greet()
        return caught.value.__notes__, [entry.name for entry in caught.traceback]

    plain = failure()
    with host.attach("top"):
        assert failure() == plain


WRAPPER = """
from hotplug import hookimpl
@hookimpl({option}=True)
def greet(name):
    answers = yield
    if name == "wrapper": raise KeyError
    return answers
"""


@pytest.mark.parametrize("option", ["wrapper", "hookwrapper"])
@pytest.mark.filterwarnings("ignore::pluggy.PluggyTeardownRaisedWarning")
def test_a_wrapper_has_only_its_own_time_and_errors(host, option):
    greet = declare_greet(host, errors="raise")
    host.write("outer.py", WRAPPER.format(option=option))
    host.write("inner.py", answering("time.sleep(0.05) or 1 // (name != 'inner')", "import time"))

    def use():
        assert [greet() for _ in range(3)] == [[1]] * 3
        with pytest.raises(ZeroDivisionError):
            greet("inner")
        with pytest.raises(KeyError):
            greet("wrapper")

    rows = measured(host, use)
    assert [(rows[name]["calls"], rows[name]["errors"]) for name in rows] == [(5, 1), (5, 1)]
    assert rows["outer"]["p50_ms"] < 45 < rows["inner"]["p50_ms"]


ASYNC = """
import asyncio, functools
from hotplug import hookimpl
def plainly(function):
    return functools.wraps(function)(lambda: function())
@hookimpl
{decorator}
async def fetch():
    await asyncio.sleep(0.02)
    return "fetched"
"""


@pytest.mark.parametrize("decorator", ["", "@plainly"])
def test_an_async_implementation_is_timed_to_its_end(host, decorator):
    @host.hookpoint
    async def fetch(): ...

    host.write("web.py", ASYNC.format(decorator=decorator))
    answers = []
    (row,) = measured(host, lambda: answers.extend(asyncio.run(fetch()))).values()
    assert (answers, row["calls"]) == (["fetched"], 1)
    assert row["p50_ms"] > 19


def test_around_wrappers_are_counted(host, tmp_path, monkeypatch):
    shop = make_module("shop", "def total(): return 1", tmp_path, monkeypatch)
    source = "import hotplug\n@hotplug.around('shop:total')\ndef more(call): return call() + 1"
    host.write("more.py", source)
    answers = []
    (row,) = measured(host, lambda: answers.append(shop.total())).values()
    assert (answers, row["hook"], row["calls"]) == ([2], "shop:total", 1)


def test_it_carries_on_across_reloads_and_leaves_nothing(host, greet):
    host.write("a.py", saying("one"))
    before = interpreter_settings()

    def use():
        greet()
        host.write("a.py", saying("two"))
        greet()
        wait_until(lambda: plugin(host, "a").lingering == 0)

    row = measured(host, use)["a"]
    assert (row["calls"], row["generation"]) == (2, 2)
    assert interpreter_settings() == before
    host.write("a.py", answering("sys._getframe(1).f_code.co_name", "import sys"))
    assert greet() == ["call"]


def test_no_call_of_many_threads_is_lost(host, greet):
    host.write("a.py", saying("one"))

    def use():
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(lambda _: [greet() for _ in range(20_000)], range(4)))

    assert measured(host, use)["a"]["calls"] == 80_000


def test_a_row_goes_when_its_implementation_has(host, greet):
    host.write("a.py", saying("one"))
    host.write("b.py", saying("two"))
    assert list(measured(host, lambda: host.write("a.py", "ANSWERS = False"))) == ["b"]


def test_the_hottest_line(host, greet):
    # A snapshot has few samples, so a call must last many turns of the GIL to be sure of them.
    host.write("hot.py", answering("sum(n * n for n in range(2_000_000))"))
    with hammering(greet), host.attach("top", every=0.3, duration=60) as top:
        line = next(snapshot["lines"][0] for snapshot in top if snapshot["lines"])
    assert (line["plugin"], line["line"]) == ("hot", 4)
    assert line["text"].startswith("return sum(")


@pytest.mark.long
def test_a_c_call_just_before_a_sleep_is_the_hottest_line(host, greet):
    host.write("hot.py", answering("sum(range(500_000))"))
    with (
        hammering(lambda: (greet(), time.sleep(0.01))),
        host.attach("top", every=2, count=1, duration=60) as top,
    ):
        (snapshot,) = top
    assert [line["text"] for line in snapshot["lines"][:1]] == ["return sum(range(500_000))"]


def test_processes_are_merged_by_their_calls_not_their_percentiles(host, greet):
    host.write("a.py", answering("name and time.sleep(name)", "import time"))
    snapshots = []
    for pauses in ([0] * 9, [0.05]):
        with host.attach("top", every=600) as top:
            list(map(greet, pauses))
        snapshots += top
    (row,) = merge(snapshots)["hooks"]
    assert row["calls"] == 10
    assert row["p50_ms"] < 45 < row["p99_ms"]
