"""What `trace` shows of the time that a call awaited, and `trace --errors`."""

import asyncio
import contextlib

import pytest

from support.common import answering, run, saying, wait_until, write
from support.tracing import SHOP, make_module, traced, tree

BOT = """
import asyncio, time

async def ask(seconds):
    await asyncio.sleep(seconds)

async def both():
    await asyncio.gather(ask(0.05), ask(0.1))

async def handle():
    await both()
    await asyncio.create_task(ask(0.05))
    await asyncio.to_thread(time.sleep, 0.05)
    async with asyncio.TaskGroup() as group:
        group.create_task(ask(0.05))
    await asyncio.wait_for(ask(0.05), 60)

async def gives_up():
    future = asyncio.Future()
    asyncio.get_running_loop().call_later(0.02, future.set_exception, KeyError())
    try:
        await future
    except KeyError:
        time.sleep(0.05)

async def stream():
    yield await asyncio.create_task(ask(0.02))
    yield

async def hangs():
    await asyncio.Future()

def half(n):
    return 1 / (n % 2)

def main():
    while True:
        asyncio.run(both())
        for n in range(2):
            try: half(n)
            except ZeroDivisionError: pass
"""


@pytest.fixture
def bot(tmp_path, monkeypatch):
    return make_module("bot", BOT, tmp_path, monkeypatch)


def waits(node):
    return [row for row in node["calls"] if row["kind"] == "await"]


def test_the_tree_accounts_for_each_wait_once(host, bot):
    (call,) = traced(host, "bot:handle", lambda: asyncio.run(bot.handle()))
    assert 299 <= sum(row["ms"] for row in call["calls"] if row["kind"] != "c") <= call["ms"]
    (task,), (gather,) = waits(call), waits(call["calls"][0])
    assert task["text"].strip() == "await asyncio.create_task(ask(0.05))"
    assert (gather["from_line"], gather["count"], gather["ms"] >= 99) == (7, 1, True)


def test_a_wait_ends_when_it_raises(host, bot):
    (call,) = traced(host, "bot:gives_up", lambda: asyncio.run(bot.gives_up()))
    (wait,) = waits(call)
    assert 0 < wait["ms"] <= call["ms"] - 49


def test_a_yield_is_no_wait(host, bot):
    async def main():
        async for _ in bot.stream():
            await asyncio.sleep(0)

    (call,) = traced(host, "bot:stream", lambda: asyncio.run(main()))
    assert [(row["from_line"], row["count"]) for row in waits(call)] == [(26, 1)]


def test_a_call_that_hangs_shows_what_it_waits_for(host, bot):
    async def main():
        with host.attach("trace", target="bot:hangs") as trace:
            task = asyncio.create_task(bot.hangs())
            await asyncio.sleep(0)
            await asyncio.sleep(0.02)
        return list(trace), task

    (call,), _ = asyncio.run(main())
    assert (call["outcome"], waits(call)[0]["ms"] >= 19) == ("unfinished", True)


def test_errors_keeps_only_the_calls_that_raised(host, tmp_path, monkeypatch):
    shop = make_module("shop", SHOP, tmp_path, monkeypatch)
    with host.attach("trace", target="shop:*", errors=True, count=1) as trace:
        shop.survive()
        steps = shop.numbers()
        next(steps)
        steps.close()
        with contextlib.suppress(KeyError):
            shop.fail("usd")
    assert [call["error"] for call in trace] == ["KeyError('usd')"]


def test_errors_of_a_hook_point_include_those_that_it_contained(host, greet):
    host.write("a.py", saying("fine"))
    host.write("b.py", answering("1 / len(name)"))
    (call,) = traced(host, "greet", lambda: (greet("x"), greet("")), errors=True, args=True)
    assert (call["args"], len(tree(call))) == ({"name": "''"}, 2)


@pytest.mark.long
def test_the_command(launch, tmp_path):
    write(tmp_path / "bot.py", BOT)
    (tmp_path / "plugins").mkdir()
    launch("serve", "bot:main")
    said = wait_until(lambda: run("trace", "bot:both", "-n", "1", cwd=tmp_path).stdout)
    assert "await  (line 7: await asyncio.gather(ask(0.05), ask(0.1)))" in said
    done = run("trace", "bot:half", "--errors", "--args", "-n", "2", cwd=tmp_path)
    assert (done.stdout.count("n=0"), done.stdout.count("n=1")) == (2, 0)
    assert "showed 2 of" in done.stderr
