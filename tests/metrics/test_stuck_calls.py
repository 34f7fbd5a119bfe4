"""Calls that outrun a timeout or a drain, in the log, `status`, `top` and health."""

import asyncio
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import hotplug

from support.common import declare_greet, needs, plugin, run, saying, stays, wait_until, write
from support.monitoring import WAITS, kinds
from support.operating import command
from support.plugins import impl
from support.tracing import make_module

AWAITS = (
    impl("async def fetch():\n    probe.note(1)\n    await probe.event.wait()") + "import probe"
)


@pytest.fixture
def host(make_host):
    return make_host(drain_timeout=0.2).start()


def hang(pool, probe, call, times=1):
    before, calls = len(probe.seen), [pool.submit(call) for _ in range(times)]
    wait_until(lambda: len(probe.seen) == before + times)
    return calls


def stuck(host):
    return [(s.plugin, s.generation, s.calls, s.problem.line) for s in host.status().stuck]


def snapshot(host):
    with host.attach("top", every=0.1, count=1) as top:
        (found,) = top
    return found


def test_a_call_past_its_timeout_is_stuck_until_it_returns(host, pool, probe, logged):
    greet = declare_greet(host, timeout=0.05)
    host.write("a.py", WAITS)
    calls = hang(pool, probe, greet, 2)
    wait_until(lambda: stuck(host) == [("a", 1, 2, 6)] and "stuck" in logged[-1])
    assert "a.py:6 in greet" in logged[-1] and "after 0.05 s" in logged[-1]
    assert kinds(host.health()) == [("stuck", "a")] and host.health(ready=True).ok
    shown = command("status")
    assert shown.exit_code == 0 and "a: stuck" in shown.stdout and "a.py:6" in shown.stdout
    assert "a: stuck: 2 calls of greet" in command("top", "-d", 0.2).stdout
    assert sum("stuck" in message for message in logged) == 1
    probe.gate.set()
    assert [call.result() for call in calls] == [[], []]
    assert host.health().ok and plugin(host, "a").errors == 0


@pytest.mark.parametrize("timeout", [None, 0.05])
def test_health_does_not_list_all_threads_for_each_stuck_call(host, probe, timeout):
    pytest.importorskip("greenlet")  # Once it is imported, each call is also a greenlet's.
    probe.gate = threading.Event()
    greet = declare_greet(host, timeout=timeout)
    host.write("a.py", WAITS)
    listings = []

    def note(frame, event, function):
        if event == "call" and frame.f_code.co_name == "atomically":
            listings.append(event)

    with ThreadPoolExecutor(100) as pool:
        try:
            hang(pool, probe, greet, 100)
            if timeout is None:
                host.write("a.py", saying("mended"))
            wait_until(lambda: stuck(host) == [("a", 1, 100, 6)])
            sys.setprofile(note)
            health = host.health()
        finally:
            sys.setprofile(None)
            probe.gate.set()
    assert kinds(health) == [("stuck", "a")]
    assert 1 <= len(listings) <= 5


def test_a_slow_call_is_not_stuck_without_a_limit(host, greet, pool, probe):
    host.write("a.py", WAITS)
    hang(pool, probe, greet)
    stays(lambda: host.health().ok)


def test_an_async_call_that_blocks_its_loop_is_stuck(host, pool, probe):
    @host.hookpoint(timeout=0.05)
    async def greet(name="world"): ...

    host.write("a.py", WAITS.replace("def ", "async def "))
    hang(pool, probe, lambda: asyncio.run(greet()))
    wait_until(lambda: stuck(host) == [("a", 1, 1, 6)])


@pytest.mark.parametrize("timeout", [None, 0.05])
@pytest.mark.long
def test_a_rollback_cannot_free_stuck_calls(host, pool, probe, logged, timeout):
    greet = declare_greet(host, timeout=timeout)
    host.write("a.py", saying("good"))
    host.write("other.py", saying("other"))
    host.write("a.py", WAITS)
    calls = hang(pool, probe, greet, 3)
    host.rollback("a")
    host.reload("other")
    (report,) = wait_until(lambda: [each for each in logged if "rollback can free" in each])
    assert "3 calls of greet on generation 2 have not returned after 0.2 s" in report
    assert "a.py:6 in greet\n    probe.gate.wait()" in report
    assert (greet(), stuck(host)) == (["good", "other"], [("a", 2, 3, 6)])
    assert {row["plugin"]: row["under_way"] for row in snapshot(host)["hooks"]} == {
        "a": 3,
        "other": 0,
    }
    probe.gate.set()
    assert all(call.result() == ["other"] for call in calls) and host.health().ok
    wait_until(lambda: plugin(host, "a").lingering == 0)


def test_a_stuck_call_is_not_taken_for_something_registered(host, greet, pool, probe, monkeypatch):
    monkeypatch.setattr("hotplug.host.holders.reporter._TIMEOUT", 0)  # It is so in a large program.
    host.write("a.py", WAITS)
    hang(pool, probe, greet)
    host.write("a.py", saying("fixed"))
    wait_until(lambda: stuck(host) and plugin(host, "a").lingering)
    stays(lambda: not plugin(host, "a").warnings)


def test_a_pin_that_outlasts_the_drain_is_no_stuck_call(host, greet):
    host.write("a.py", saying("one"))
    with hotplug.pinned():
        host.write("a.py", saying("two"))
        stays(lambda: host.health().ok)


@pytest.mark.parametrize("concurrent", [False, True])
def test_a_waiting_task_is_stuck_after_its_plugin_is_deleted(host, pool, probe, concurrent):
    @host.hookpoint(concurrent=concurrent)
    async def fetch(): ...

    async def main():
        probe.event = asyncio.Event()
        calls = asyncio.gather(fetch(), fetch())
        await asyncio.to_thread(probe.gate.wait)
        probe.event.set()
        await calls

    host.write("b.py", impl("async def fetch(): pass"))
    path = host.write("a.py", AWAITS)
    done = pool.submit(asyncio.run, main())
    wait_until(lambda: len(probe.seen) == 2)
    path.unlink()
    host.sync()
    wait_until(lambda: stuck(host) == [("a", 1, 2, 5)])
    probe.gate.set()
    done.result()
    assert host.health().ok


def test_an_around_wrapper_can_be_stuck(host, pool, probe, tmp_path, monkeypatch):
    shop = make_module("shop", "def total(): return 1", tmp_path, monkeypatch)
    source = WAITS.replace("@hookimpl", "@around('shop:total')").replace("hookimpl", "around")
    host.write("a.py", source)
    hang(pool, probe, shop.total)
    host.disable("a")
    assert wait_until(lambda: host.status().stuck)[0].hook == "shop:total"


GREENLETS = """
from gevent import monkey; monkey.patch_all()
import sys, time, gevent, hotplug
@hotplug.hookpoint(timeout=eval(sys.argv[1]))
def greet(): ...
host = hotplug.start("plugins", drain_timeout=0.1)
calls = [gevent.spawn(greet) for _ in range(3)]
time.sleep(0.01)
if sys.argv[1] == "None":
    host.disable("a")
while host.health().ok:
    time.sleep(0.05)
print([(each.calls, each.problem.line) for each in host.status().stuck], flush=True)
gevent.killall(calls)
"""


@pytest.mark.process
@pytest.mark.parametrize("timeout", [None, 0.1])
def test_greenlets_are_found(tmp_path, timeout):
    needs("gevent")
    write(tmp_path / "plugins/a.py", impl("def greet():\n    time.sleep(600)") + "import time")
    result = run("-c", GREENLETS, timeout, cwd=tmp_path, command=[sys.executable])
    assert result.stdout == "[(3, 4)]\n", result.stderr


def test_top_counts_calls_from_before_and_after_it_attached(host, greet, pool, probe):
    host.write("a.py", WAITS)
    hang(pool, probe, greet, 2)
    with host.attach("top", every=0.1, duration=60) as top:
        rows = (each["hooks"][0] for each in top)
        first = next(rows)
        assert (first["under_way"], first["calls"], first["share"]) == (2, 0, 2)
        hang(pool, probe, greet)
        assert any(row["under_way"] == 3 and row["share"] > 2.5 for row in rows)
        probe.gate.set()
        assert any(row["under_way"] == 0 for row in rows)


@pytest.mark.process
def test_a_thread_may_end_while_its_call_is_looked_at(tmp_path):
    """greenlet imports `gc` as it cleans up after a thread. A reader may let go just then."""
    needs("greenlet")
    program = """
        import builtins, threading, time, greenlet, hotplug
        from hotplug.metrics import under_way

        @hotplug.hookpoint(timeout=60)
        def run(action): ...

        def importing(name, *arguments, usual=builtins.__import__, **options):
            if name == "gc":
                looked_at.clear()
            return usual(name, *arguments, **options)

        looked_at, builtins.__import__ = [], importing
        hotplug.start()
        look = lambda: looked_at.extend(under_way.calls())
        for _ in range(20):
            thread = threading.Thread(target=run, args=[look])
            thread.start()
            thread.join()
            time.sleep(0.01)
        print(len(looked_at) > 0)
    """
    write(tmp_path / "app.py", program)
    write(tmp_path / "plugins/a.py", impl("def run(action): action()"))
    done = run("app.py", command=[sys.executable], cwd=tmp_path)
    assert (done.returncode, done.stdout) == (0, "True\n"), done.stderr
