"""while_live, background, and async callbacks."""

import asyncio
import threading

import pytest

from support.common import plugin, states, stays, wait_until
from support.plugins import version


@pytest.fixture(autouse=True)
def seen(probe):
    return probe.seen


HOLD = """
    @while_live
    def route():
        note(("in", N))
        yield
        __import__("time").sleep(0.02)
        note(("out", N))
"""


def test_while_live_hands_over_in_order(make_host, seen):
    host = make_host()
    host.write("p.py", version(1, HOLD))
    host.start()
    assert seen == [("in", 1)]
    host.write("p.py", version(2, HOLD) + "1 / 0")
    host.write("p.py", version(3, HOLD))
    (host.folder / "p.py").rename(host.folder / "a.py")
    host.sync()
    host.stop()
    assert seen == [(step, n) for n in (1, 3, 3) for step in ("in", "out")]


JOB = """
    @background
    def work(stop):
        note(("began", N))
        stop.wait()
        __import__("time").sleep(0.05)
        note(("ended", N))
"""


def test_a_job_starts_once_its_predecessor_has_ended(host, seen):
    host.write("other.py", version(9, JOB))
    host.write("p.py", version(1, JOB))
    wait_until(lambda: len(seen) == 2)
    host.write("p.py", version(2, JOB))
    wait_until(lambda: len(seen) == 4)
    assert seen[2:] == [("ended", 1), ("began", 2)]
    host.stop()
    assert sorted(seen[4:]) == [("ended", 2), ("ended", 9)]


@pytest.mark.long
def test_a_job_that_ignores_stop_holds_back_its_successor(make_host, probe, seen):
    probe.gate = threading.Event()
    host = make_host(drain_timeout=0.1).start()
    host.write("p.py", version(1, "@background\ndef work(stop): note(1); probe.gate.wait()"))
    wait_until(lambda: seen)
    host.write("p.py", version(2, JOB))
    assert plugin(host, "p").pending == ["@background is waiting for its predecessor to end"]
    probe.gate.set()
    wait_until(lambda: seen == [1, ("began", 2)])


@pytest.mark.parametrize(
    "body", ["@background\ndef work(stop): 1 / 0", "@while_live\ndef hold(): yield 1 / 0"]
)
def test_a_failing_callback_is_logged_and_counted(host, greet, logged, body):
    host.write("p.py", version(1, body))
    wait_until(lambda: any("ZeroDivisionError" in message for message in logged))
    assert (greet(), plugin(host, "p").errors) == ([1], 1)


ASYNC = """
    def mark(step): note((step, N, asyncio.get_running_loop()))
    async def connect(): mark("made")
    async def close(value): mark("closed")
    keep("k", connect, close=close)
    @on_unload
    async def clean(): mark("cleaned")
    @while_live
    async def hold():
        mark("in")
        yield
        await asyncio.sleep(0.01)
        mark("out")
    @background
    async def work():
        mark("began")
        try:
            await asyncio.Event().wait()
        finally:
            mark("ended")
"""


def test_async_callbacks_run_on_the_programs_loop(make_host, seen):
    def steps(number):
        return [step for step, n, _ in seen if n == number]

    async def main():
        async with make_host() as host:
            for number in (1, 2):
                await asyncio.to_thread(host.write, "p.py", version(number, ASYNC))
                await asyncio.to_thread(wait_until, lambda n=number: "began" in steps(n))
        return asyncio.get_running_loop()

    assert {asyncio.run(main())} == {loop for _, _, loop in seen}
    assert steps(1) == ["made", "in", "began", "ended", "out", "cleaned"]
    assert steps(2) == ["in", "began", "ended", "out", "cleaned", "closed"]
    order = [entry[:2] for entry in seen]
    assert order.index(("out", 1)) < order.index(("in", 2))


def test_async_code_waits_for_the_first_loop_to_await_a_hook_point(host, seen):
    @host.hookpoint
    async def tick(): ...

    async def main(count):
        await tick()
        await asyncio.to_thread(wait_until, lambda: seen.count("began") == count)
        await asyncio.to_thread(wait_until, lambda: states(host)["q"] == "live")

    host.write(
        "p.py",
        version(1, "@background\nasync def work(): note('began'); await asyncio.Event().wait()"),
    )
    host.write("q.py", version(1, "async def make(): return 1\nkeep('k', make)"))
    assert plugin(host, "p").pending == ["@background work is waiting for an event loop"]
    assert (states(host)["q"], seen) == ("waiting", [])
    assert "event loop" in plugin(host, "q").problem.message
    asyncio.run(main(1))
    asyncio.run(main(2))


def test_a_plain_with_block_inside_a_loop_still_cleans_up_on_it(make_host, seen):
    async def main():
        with make_host() as host:
            host.use_loop(asyncio.get_running_loop())
            await asyncio.to_thread(host.write, "p.py", version(1, ASYNC))
        return asyncio.get_running_loop()

    loop = asyncio.run(main())
    assert [entry for entry in seen if entry[0] in ("out", "cleaned", "closed")] == [
        (step, 1, loop) for step in ("out", "cleaned", "closed")
    ]


def test_async_clean_ups_run_at_the_stop_even_without_a_loop(host, seen):
    host.write(
        "p.py",
        version(
            1, "on_unload(lambda: asyncio.sleep(0, note(1)))\n@on_unload\nasync def f(): note(2)"
        ),
    )
    host.stop()
    assert seen == [2, 1]


def test_a_renamed_plugins_job_waits_for_its_predecessor(host, seen):
    path = host.write("p.py", version(1, JOB))
    wait_until(lambda: seen)
    path.rename(path.with_name("q.py"))
    host.sync()
    wait_until(lambda: len(seen) == 3)
    assert seen == [("began", 1), ("ended", 1), ("began", 1)]


def test_a_loop_that_pauses_between_runs_is_left_to_the_program(make_host, probe, seen):
    async def main():
        with make_host() as host:
            host.use_loop(loop)
            source = "@on_unload\nasync def bye():\n    await probe.gate.wait()\n    note(1)"
            await asyncio.to_thread(host.write, "p.py", version(1, source))

    probe.gate = asyncio.Event()
    with asyncio.Runner() as runner:
        loop = runner.get_loop()
        runner.run(main())
        stays(lambda: not loop.is_running(), 0.2)
        probe.gate.set()
    assert seen == [1]
