"""Trials of async implementations, with many tasks on one loop."""

import asyncio

import pytest

import hotplug

from support.common import plugin
from support.trials import kinds, trial

FETCH = """
import asyncio, hotplug, probe
@hotplug.hookimpl
async def fetch():
    {}
    return {!r}
"""


@pytest.fixture
def serving(start, probe):
    """Starts a host whose plugin has this line, and returns it with its hook point."""

    def serving(line="await asyncio.sleep(0)", **settings):
        host = start({"a.py": FETCH.format(line, "old")}, **settings)

        @host.hookpoint
        async def fetch(): ...

        return host, fetch

    return serving


def run_clients(request, until, clients=30):
    """Have tasks make requests until a condition holds, and return the different results."""
    seen = set()

    async def client():
        while True:
            seen.add(repr(await request()))
            await asyncio.sleep(0)

    async def main():
        tasks = [asyncio.create_task(client()) for _ in range(clients)]
        async with asyncio.timeout(20):
            while not until():
                await asyncio.sleep(0.01)
        assert not [task for task in tasks if task.done()]

    asyncio.run(main())
    return seen


def test_the_tasks_of_a_pinned_block_share_its_side(serving):
    host, fetch = serving()

    @hotplug.pinned()
    async def request():
        return {answer for (answer,) in await asyncio.gather(fetch(), fetch(), fetch())}

    host.write("a.py", FETCH.format("await asyncio.sleep(0)", "new"))
    assert run_clients(request, lambda: "reloaded" in kinds(host)) == {"{'old'}", "{'new'}"}


def test_a_hang_takes_few_calls_and_is_rejected_with_its_line(serving, probe):
    host, fetch = serving()
    host.write("a.py", FETCH.format("probe.note(1); await asyncio.Event().wait()", "new"))
    assert run_clients(fetch, lambda: "rejected" in kinds(host)) == {"['old']"}
    problem = plugin(host, "a").problem
    assert len(probe.seen) <= 10 and problem.line == 4 and "did not return" in problem.message


def test_a_slow_one_is_rejected_within_fifty_of_its_calls(serving, probe):
    host, fetch = serving("await asyncio.sleep(0.01)")
    host.write("a.py", FETCH.format("probe.note(1); await asyncio.sleep(0.1)", "new"))
    run_clients(fetch, lambda: "rejected" in kinds(host))
    assert len(probe.seen) <= 50 and "a call takes" in plugin(host, "a").problem.message


def test_a_pause_of_both_sides_does_not_reject_it(serving, probe):
    line = "probe.pause and await asyncio.sleep(probe.pause)"
    host, fetch = serving(line, auto_promote=False)
    host.write("a.py", FETCH.format(line, "new"))
    probe.pause = 0
    run_clients(fetch, lambda: trial(host)["calls"] > 1000)

    async def pause():
        probe.pause = 1.3
        await asyncio.gather(*(fetch() for _ in range(100)))

    asyncio.run(pause())
    host.sync()
    assert kinds(host) == ["loaded", "trial"]


def test_late_calls_that_return_first_do_not_count_once_the_serving_code_is_as_late(serving, probe):
    line = "probe.paused and await asyncio.sleep({})"
    host, fetch = serving(line.format(1.4), auto_promote=False)
    host.write("a.py", FETCH.format(line.format(1.2), "new"))
    probe.paused = False
    run_clients(fetch, lambda: trial(host)["calls"] > 100)

    async def pause():
        probe.paused = True
        await asyncio.gather(*(fetch() for _ in range(100)))

    asyncio.run(pause())
    host.sync()
    assert kinds(host) == ["loaded", "trial"] and trial(host)["errors"] == 0


def test_a_call_that_is_cancelled_for_its_timeout_counts_once(start, probe):
    host = start({"a.py": FETCH.format("await asyncio.sleep(0)", "old")})

    @host.hookpoint(timeout=0.2)
    async def fetch(): ...

    host.write("a.py", FETCH.format("await asyncio.Event().wait()", "new"))
    run_clients(fetch, lambda: "rejected" in kinds(host), clients=1)
    assert plugin(host, "a").problem.message.startswith("4 of 4 calls ")
