"""Declaring strategies, and which one a call runs."""

import asyncio
import enum
import gc
import time
import weakref

import pytest

import hotplug
from hotplug import UsageError

from support.common import hammering, plugin, wait_until
from support.tuning import SLOW, declare_total, same_sum, strategy

ONE = [([1],)]


@pytest.fixture
def total(host):
    return declare_total(host)


def test_each_workload_goes_to_its_winner_and_others_to_the_reference(host, total):
    host.write("short.py", strategy("'short'", "len(items) == 1 or time.sleep(0.04)"))
    host.write("long.py", strategy("'long'", "len(items) == 2 or time.sleep(0.04)"))
    assert total([1]) == (1, "reference")
    tuning = host.tune(total, [([1],), ([1, 2],)])
    assert {w: won.strategy for w, won in tuning.winners.items()} == {1: "short", 2: "long"}
    assert min(tuning.speedups.values()) > 2
    assert [total([5]), total(items=[5, 5]), total([])] == [
        (5, "short"),
        (10, "long"),
        (0, "reference"),
    ]


def test_the_winning_config_is_passed(host, total):
    host.write(
        "tiled.py",
        """
        import time, hotplug
        @hotplug.hookimpl
        @hotplug.variants(tile=[1, 2, 3], pick=[lambda: 0.01, lambda: 0])
        def total(items, *, tile, pick):
            if pause := pick() + 0.01 * (tile != 2):
                time.sleep(pause)
            return sum(items), (tile, pick())
        """,
    )
    assert len(host.tune(total, ONE).recorder.records()) == 7
    assert total([1]) == (1, (2, 0))


@pytest.mark.parametrize("change", ["edit", "helper", "remove", "disable"])
def test_a_changed_winner_stops_at_that_commit(host, total, change):
    host.write("_util.py", "LABEL = 'fast'")
    host.write("fast.py", strategy("LABEL", above="from _util import LABEL"))
    host.tune(total, ONE)
    host.write("other.py", strategy("'other'"))
    host.reload("fast")
    assert total([1]) == (1, "fast")
    with hammering(lambda: total([1])[1]) as seen:
        match change:
            case "edit":
                host.write("fast.py", strategy("'edited'"))
            case "helper":
                host.write("_util.py", "LABEL = 'edited'")
            case "remove":
                host.remove("fast.py")
            case "disable":
                host.disable("fast")
        assert total([1]) == (1, "reference")
    assert seen <= {"'fast'", "'reference'"}


def test_a_bad_save_keeps_the_winner_and_a_rollback_brings_it_back(host, total):
    host.write("fast.py", strategy("'fast'"))
    host.tune(total, ONE)
    host.write("fast.py", "def (")
    assert total([1]) == (1, "fast")
    host.write("fast.py", strategy("'edited'"))
    host.rollback("fast")
    assert total([1]) == (1, "fast")


def test_a_retired_winner_is_freed(host, total, probe):
    host.write("fast.py", strategy("'fast'") + "import probe\nprobe.note(total)")
    host.tune(total, ONE)
    assert total([1]) == (1, "fast")
    function = weakref.ref(probe.seen.pop())
    host.remove("fast.py")
    wait_until(lambda: gc.collect() >= 0 and function() is None)


def test_the_reference_stands_in_when_the_winner_raises_or_declines(host, total, logged):
    host.write("fast.py", strategy("'fast'", "if 1 / items[0] < 0: return None"))
    host.tune(total, ONE)
    assert [total([0]), total([-1]), total([2])] == [
        (0, "reference"),
        (-1, "reference"),
        (2, "fast"),
    ]
    assert plugin(host, "fast").errors == 1
    assert any("fast.py:6" in line and "ZeroDivisionError" in line for line in logged)


def test_a_failing_workload_function_does_not_fail_the_call(host, total, logged):
    host.write("fast.py", strategy("'fast'"))
    host.tune(total, ONE)
    assert [total(iter([1])), total(iter([2]))] == [(1, "reference"), (2, "reference")]
    assert sum("workload= failed" in line for line in logged) == 1


def test_wrappers_surround_whichever_strategy_runs_and_do_not_race(host, total):
    host.write("fast.py", strategy("'fast'"))
    host.write(
        "outer.py",
        "from hotplug import *\n@hookimpl(wrapper=True)\ndef total():\n    return [(yield)]",
    )
    tuning = host.tune(total, ONE)
    assert {record.strategy for record in tuning.recorder.records()} == {"default", "fast"}
    assert [total([1]), total([])] == [[(1, "fast")], [(0, "reference")]]


def test_strategies_get_names_of_their_own(host, total):
    host.write("default.py", strategy("'plugin'", "time.sleep(0.01)"))
    second = "@hookimpl(specname='total')\ndef quick(items):\n    return sum(items), 'quick'"
    host.write("two.py", strategy("'slow'", "time.sleep(0.01)") + second)
    names = {record.strategy for record in host.tune(total, ONE).recorder.records()}
    assert names == {"default", "default.total", "two.total", "two.quick"}
    assert total([1]) == (1, "quick")


def test_the_winner_and_its_config_stay_while_top_measures_it(host, total):
    host.write(
        "fast.py",
        strategy("tile", "", "from hotplug import variants", "items, tile").replace(
            "def", "@variants(tile=[7])\ndef"
        ),
    )
    host.tune(total, ONE)
    attachment = host.attach("top")
    try:
        assert total([1]) == (1, 7)
    finally:
        attachment.detach()
    assert total([1]) == (1, 7)


def test_every_kind_of_parameter_and_workload(host):
    Mode = enum.Enum("Mode", "A B")

    def workload(x, *rest, mode, **more):
        return mode, type(x), frozenset(more), len(rest)

    @host.hookpoint(firstresult=True, workload=workload, same=same_sum)
    def total(items, /, *rest, mode=Mode.A, **more):
        time.sleep(SLOW)
        return sum(items), "reference"

    host.write("fast.py", strategy("mode.name", params="items, *, mode"))
    host.tune(total, [([1], 2)])
    assert total([4], 0) == (4, "A")
    others = total([4]), total((4,), 0), total([4], 0, mode=Mode.B), total([4], 0, x2=1)
    assert set(others) == {(4, "reference")}


def test_an_async_hook_point(host):
    @host.hookpoint(firstresult=True, workload=len, same=same_sum)
    async def total(items):
        await asyncio.sleep(SLOW)
        return sum(items), "reference"

    host.write("fast.py", strategy("'fast'").replace("def", "async def"))
    host.write("plain.py", strategy("'plain'", "time.sleep(0.01)"))
    stuck = strategy("'stuck'", "await asyncio.Event().wait()", "import asyncio")
    host.write("stuck.py", stuck.replace("def", "async def"))
    assert [each.strategy for each in host.tune(total, ONE, timeout=1).dropped] == ["stuck"]
    assert asyncio.run(total([3])) == (3, "fast")
    assert asyncio.run(total([])) == (0, "reference")


@pytest.mark.parametrize(
    ("options", "advice"),
    [
        ({"workload": len}, "add firstresult=True"),
        ({"firstresult": True, "same": same_sum}, "add workload="),
        ({"firstresult": True, "workload": 3}, "lambda items: ..."),
        ({"firstresult": True, "workload": lambda a, b: 0}, "lambda items: ..."),
        ({"firstresult": True, "workload": len, "same": lambda a: True}, "two results"),
    ],
)
def test_a_wrong_declaration_says_what_to_write(host, options, advice):
    with pytest.raises(UsageError, match=advice):
        host.hookpoint(**options)(lambda items: 0)


@pytest.mark.parametrize(
    ("choices", "advice"),
    [
        ({}, "needs values"),
        ({"tile": 16}, r"write tile=\[16\]"),
        ({"tile": []}, "at least one"),
        ({"tiles": [1]}, "did you mean 'tile'"),
        ({"tile": range(10**12)}, "more than 1024"),
        ({"a": [1]}, "move it after 'b'"),
    ],
)
def test_wrong_variants_say_what_to_write(choices, advice):
    with pytest.raises(UsageError, match=advice):
        hotplug.variants(**choices)(lambda a, b, *, tile: 0)
