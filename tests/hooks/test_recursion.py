"""Plugins that recurse without end, through hook points or by themselves."""

import asyncio

import pytest

from support.common import plugin
from support.plugins import impl

ASK = "import probe\n"
COUNT = "probe.note(1); assert len(probe.seen) < 20_000 or probe.give_up()"


@pytest.fixture(autouse=True)
def bounded(probe):
    """Ends a call that would otherwise take for ever."""

    def give_up():
        raise KeyboardInterrupt

    probe.give_up = give_up


def finish(call):
    try:
        return call()
    except KeyboardInterrupt:
        pytest.fail("the call went on without end", pytrace=False)


def errors(host, names):
    return [plugin(host, name).errors for name in names]


def write_all(host, names, definition, options=""):
    for name in names:
        host.write(f"{name}.py", ASK + impl(definition.replace("COUNT", COUNT), options))


@pytest.mark.parametrize(
    ("body", "options"),
    [
        ("COUNT; probe.saved()", ""),
        ("try: COUNT; probe.saved()\n    except Exception: raise ValueError from None", ""),
        ("COUNT; probe.saved(); return (yield)", "wrapper=True"),
        ("out = yield; COUNT; probe.saved(); return out", "wrapper=True"),
        ("COUNT; probe.saved(); yield", "hookwrapper=True"),
        ("yield; COUNT; probe.saved()", "hookwrapper=True"),
    ],
)
@pytest.mark.filterwarnings("ignore::pluggy.PluggyTeardownRaisedWarning")
@pytest.mark.long
def test_plugins_that_call_their_own_hook_point(host, probe, logged, body, options):
    probe.saved = host.hookpoint(name="saved")(lambda: None)
    write_all(host, "abc", f"def saved():\n    {body}", options)
    host.write("sound.py", impl("def saved(): return 'sound'", "trylast=True"))
    assert finish(probe.saved) == ["sound"]
    assert errors(host, ["a", "b", "c", "sound"]) == [1, 1, 1, 0]
    assert "saved of generation 1 raised, and was skipped" in logged[-1]


def test_hook_points_that_call_each_other(host, probe):
    probe.ping = host.hookpoint(name="ping")(lambda: None)
    probe.pong = host.hookpoint(name="pong")(lambda: None)
    write_all(host, "abc", "def ping(): COUNT; probe.pong()")
    write_all(host, "xyz", "def pong(): COUNT; probe.ping()")
    assert finish(probe.ping) == []
    assert errors(host, "abcxyz") == [1, 1, 1, 0, 0, 0]


@pytest.mark.parametrize("pause", ["pass", "await __import__('asyncio').sleep(0)"])
def test_async_plugins_that_await_their_own_hook_point(host, probe, pause):
    @host.hookpoint
    async def saved(): ...

    probe.saved = saved
    write_all(host, "abc", f"async def saved(): COUNT; {pause}; await probe.saved()")
    assert finish(lambda: asyncio.run(saved())) == []
    assert errors(host, "abc") == [1, 1, 1]


def test_a_plugins_own_recursion_is_isolated_where_it_is(host, probe):
    outer = host.hookpoint(name="outer")(lambda: None)
    probe.inner = host.hookpoint(name="inner")(lambda: None)
    write_all(host, "a", "def outer(): return probe.inner()")
    write_all(host, "b", "def inner(): return inner()")
    write_all(host, "c", "def inner(): return 'c'")
    assert outer() == [["c"]]
    assert errors(host, "abc") == [0, 1, 0]


def test_the_error_never_passes_to_a_call_that_would_not_isolate_it(host, probe):
    strict = host.hookpoint(name="strict", errors="raise")(lambda: None)
    probe.saved = host.hookpoint(name="saved")(lambda: None)
    write_all(host, "a", "def strict(): return probe.saved()")
    write_all(host, "bc", "def saved(): COUNT; probe.saved()")
    assert finish(strict) == [[]]
    assert errors(host, "abc") == [0, 1, 1]


def test_nor_to_one_that_is_running_its_own_body(host):
    @host.hookpoint(firstresult=True, errors="isolate")
    def walk(depth):
        return walk(depth - 1) if depth else "bottom"

    write_all(host, "a", "def walk(depth): return None if depth else walk(0)")
    assert walk(3) == "bottom"
    assert errors(host, "a") == [1]
