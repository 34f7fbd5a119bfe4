"""A traced program behaves as it would have, and is left as it was."""

import asyncio
import cProfile
import inspect
import json
import signal
import subprocess
import sys
import threading

import pytest

from hotplug.base.errors import HotplugError

from support.common import needs, run, write
from support.tracing import SHOP, interpreter_settings, make_module, traced, tree


@pytest.fixture
def shop(tmp_path, monkeypatch):
    return make_module("shop", SHOP, tmp_path, monkeypatch)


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


def test_async_generators_keep_their_behaviour(host, shop):
    async def use():
        items = shop.stream()
        assert (await anext(items), await items.asend(5)) == (2, 5)
        assert await anext(items, "end") == "end"

    (call,) = traced(host, "shop:stream", lambda: asyncio.run(use()), depth=1)
    assert (call["outcome"], tree(call)) == ("returned", [("price", []), ("sleep", [])])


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


def test_recursion_that_fits_still_fits(host, shop):
    depth = sys.getrecursionlimit() - len(inspect.stack()) - 200
    calls = traced(host, "shop:down", lambda: (shop.down(depth), shop.down(1)))
    assert [call["outcome"] for call in calls] == ["returned", "returned"]


def test_an_exception_with_odd_arguments_is_shown(host, shop):
    class Odd(Exception):
        args = property(lambda self: 1 / 0)

        def __mul__(self, other):
            raise self

    with host.attach("trace", target="shop:price") as trace, pytest.raises(Odd):
        shop.price(Odd("why"))
    assert [call["error"] for call in trace] == ["Odd('why')"]


@pytest.mark.parametrize("kind", [TimeoutError, SystemExit])
def test_what_a_signal_handler_raises_reaches_the_program(host, shop, kind):
    class Interrupted:
        def __repr__(self):
            signal.raise_signal(signal.SIGUSR1)

    def handler(*_):
        raise kind

    previous = signal.signal(signal.SIGUSR1, handler)
    try:
        with host.attach("trace", target="shop:echo", args=True) as trace:
            with pytest.raises(kind):
                shop.echo(Interrupted())
            shop.echo(1)
    finally:
        signal.signal(signal.SIGUSR1, previous)
    assert list(trace)[-1]["result"] == "1"


COUNTER = """
def make():
    count = 0
    def read(value): return count
    def add():
        nonlocal count
        count += 1
    return read, add
read, add = make()
"""


def test_showing_arguments_undoes_no_change_to_a_shared_variable(host, tmp_path, monkeypatch):
    counter = make_module("counter", COUNTER, tmp_path, monkeypatch)

    class Meanwhile:
        def __repr__(self):
            counter.add()  # as another thread might
            return ""

    with host.attach("trace", target="counter:read", args=True):
        assert counter.read(Meanwhile()) == 1


SHARING = """
def helper(): return 1
def wait(gate):
    helper()
    gate.wait(); gate.wait()
    helper()
"""


@pytest.mark.skipif(sys.version_info < (3, 12), reason="3.11 never touches what a target calls")
def test_a_waiting_call_does_not_keep_shared_code_slow(host, tmp_path, monkeypatch):
    sharing, gate = make_module("sharing", SHARING, tmp_path, monkeypatch), threading.Barrier(2)
    thread, code = threading.Thread(target=sharing.wait, args=(gate,)), sharing.helper.__code__
    with host.attach("trace", target="sharing:wait") as trace:
        thread.start()
        gate.wait()
        for _ in range(1000):
            sharing.helper()
        is_watched = code in interpreter_settings(code)
        gate.wait()
        thread.join()
    (call,) = trace
    assert not is_watched
    assert [name for name, _ in tree(call)].count("helper") == 2


GREEN = """
from gevent import monkey; monkey.patch_all()
import gevent, json, sys, time, hotplug

def before(): pass
def after(): pass
def handle(pause):
    before(); time.sleep(pause); after()

with hotplug.Host(sys.argv[1], control=False) as host:
    with host.attach("trace", target="__main__:handle") as trace:
        gevent.joinall([gevent.spawn(handle, pause) for pause in (0.01, 0.03, 0.02)])
    trees = [[n["function"] for n in call["calls"] if n["kind"] != "c"] for call in trace]
print(json.dumps([trees, sys.getprofile()]))
"""


@pytest.mark.process
def test_greenlets_have_their_own_trees(tmp_path):
    needs("gevent")
    command = [sys.executable, write(tmp_path / "green.py", GREEN), tmp_path / "plugins"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=90)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == [[["before", "sleep", "after"]] * 3, None]


FORKING = """
import os, signal, sys, threading, hotplug

def target(): pass
def busy():
    while True: target()
def first_in_the_child():
    signal.alarm(20)
    target()

os.register_at_fork(after_in_child=first_in_the_child)
host = hotplug.start(watch=False, control=False, workers=False)
host.attach("trace", target="__main__:target", count=10**9, duration=600)
sys.setswitchinterval(1e-5)
for _ in range(2):
    threading.Thread(target=busy, daemon=True).start()
for _ in range(60):
    if (pid := os.fork()) == 0:
        os._exit(0)
    if os.waitpid(pid, 0)[1]:
        os._exit(1)
os._exit(0)
"""


@pytest.mark.long
@pytest.mark.process
def test_a_child_that_is_forked_during_a_trace_can_call_the_target_at_once(tmp_path):
    done = run("-c", FORKING, command=[sys.executable], cwd=tmp_path)
    assert done.returncode == 0, f"a child hung\n{done.stderr}"
