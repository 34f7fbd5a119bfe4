"""A trial, `top`, `timeout` and `--metrics` at once: all of them see each call, and only once."""

import asyncio

import pytest

from support.common import declare_greet, saying
from support.monitoring import samples
from support.trials import RAISING, answers, call_until, trial


@pytest.mark.parametrize("timeout", [None, 60])
def test_all_count_the_same_calls(start, timeout):
    host = start(metrics=True, auto_promote=False)
    greet = declare_greet(host, timeout=timeout)
    host.write("a.py", saying("new"))
    with host.attach("top", every=600) as top:
        new = [greet() for _ in range(3000)].count(["new"])
    (snapshot,) = top
    assert (trial(host)["calls"], trial(host)["serving_calls"]) == (new, 3000 - new)
    assert sum(row["calls"] for row in snapshot["hooks"]) == 3000
    assert samples()["hotplug_calls_total", "greet", "a"] == 3000


def test_the_counts_of_quick_async_calls_are_exact(start):
    source = "import hotplug\n@hotplug.hookimpl\nasync def fetch(n): return {} // n"
    host = start({"a.py": source.format(1)}, auto_promote=False)

    @host.hookpoint
    async def fetch(n): ...

    async def call_many():
        return [await fetch(n % 50) for n in range(5000)]

    host.write("a.py", source.format(2))
    failed, counts = asyncio.run(call_many()).count([]), trial(host)
    assert counts["calls"] + counts["serving_calls"] == 5000
    assert counts["errors"] + counts["serving_errors"] == failed == 100


def test_a_rejection_is_counted_and_leaves_the_serving_code_unblamed(start):
    greet = declare_greet(host := start(metrics=True))
    host.write("a.py", RAISING)
    assert call_until(host, greet, "rejected").errors == 0
    answers(greet)
    host.reload()
    found = samples()
    loads = [found["hotplug_loads_total", "a", each] for each in ("live", "failed", "rejected")]
    assert (loads, found["hotplug_call_errors_total", "greet", "a"]) == ([1, 0, 1], 4)
    assert [problem.kind for problem in host.health().problems] == ["stale"]
