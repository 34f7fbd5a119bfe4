"""keep, on_unload, while_live and background."""

import asyncio
import socket
import threading
import time

import prometheus_client
import pytest

import hotplug

from support.common import answering, declare_greet, plugin, saying, states, stays, wait_until
from support.plugins import version


@pytest.fixture(autouse=True)
def seen(probe):
    return probe.seen


def test_a_kept_value_lasts_until_no_generation_asks(host, greet, seen):
    body = "RESULT = keep('k', lambda: [N], close=lambda value: note((N, value)))"
    host.write("p.py", version(1, body))
    [first] = greet()
    host.write("p.py", version(2, body))
    host.write("p.py", version(3, "1 / 0"))
    host.write("q.py", version(9, body))
    assert greet()[0] is first
    wait_until(lambda: plugin(host, "p").lingering == 0)
    assert (greet(), seen) == ([[1], [9]], [])
    host.write("p.py", version(4, ""))
    assert seen == [(2, [1])]
    host.stop()
    assert seen == [(2, [1]), (9, [9])]


def test_a_new_key_reads_the_old_one(host, greet, seen):
    host.write("p.py", version(1, "keep('v1', lambda: [1], close=note)"))
    body = "RESULT = keep('v2', lambda: {'all': list(keep('v1', list, close=note))})"
    host.write("p.py", version(2, body))
    host.write("p.py", version(3, body))
    assert (greet(), seen) == ([{"all": [1]}], [[1]])


def test_a_key_asked_for_inside_a_function_survives_a_reload(host, greet, seen):
    source = answering(
        "keep('calls', lambda: iter(range(9)), close=note).__next__()", "from probe import note"
    )
    for number in range(3):
        host.write("p.py", f"{source}# {number}")
        host.write("p.py", f"{source}# {number}, and never called")
        assert (greet(), seen) == ([number], [])
    host.write("p.py", saying("no more"))
    assert len(seen) == 1


def test_a_failed_load_cleans_up_after_itself(host, seen):
    body = "on_unload(lambda: note('cleaned'))\nkeep('k', lambda: 'value', close=note)\n1 / 0"
    host.write("p.py", version(1, body))
    assert seen == ["cleaned", "value"]


def test_a_counter_a_socket_and_a_connection_survive(host, greet, probe):
    probe.registry = prometheus_client.CollectorRegistry()
    body = """
        import prometheus_client, socket, sqlite3
        calls = keep("calls", lambda: prometheus_client.Counter("calls", "", registry=probe.registry))
        1 / N
        server = keep("server", lambda: socket.create_server(("127.0.0.1", 0)), close=socket.socket.close)
        db = keep("db", lambda: sqlite3.connect(":memory:", check_same_thread=False), close=lambda db: db.close())
        db.execute("create table if not exists loads (n)")
        db.execute("insert into loads values (?)", [N])
        calls.inc()
        RESULT = server.getsockname(), db.execute("select sum(n) from loads").fetchone()[0]
    """  # noqa: E501
    for number in (0, 1, 2):
        host.write("p.py", version(number, body))
    [(address, _)] = greet()
    (host.folder / "p.py").rename(host.folder / "renamed.py")
    host.sync()
    assert (greet(), states(host)) == ([(address, 5)], {"renamed": "live"})
    assert probe.registry.get_sample_value("calls_total") == 3
    socket.create_connection(address).close()
    host.remove("renamed.py")
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(address)


def test_keeping_an_instance_of_the_plugins_own_class_warns(host, logged):
    host.write("p.py", version(1, "class Box: ...\nkeep('box', Box)\nkeep('fine', dict)"))
    [warning] = [message for message in logged if "old methods" in message]
    assert "keep('box')" in warning


def test_clean_ups_run_once_last_first_and_past_a_failure(host, seen, logged):
    body = "on_unload(lambda: note(1))\non_unload(lambda: 1 / 0)\non_unload(lambda: note(3))"
    host.write("p.py", version(1, body))
    assert seen == []
    host.write("p.py", version(2, ""))
    assert seen == [3, 1]
    assert any("p: a clean-up of generation 1 raised" in message for message in logged)
    host.stop()
    assert seen == [3, 1]


BLOCKING = """
    on_unload(lambda: note(("cleaned", N)))
    @hookimpl
    def block(gate):
        note("called")
        gate.wait()
        return N
"""


def call_blocked(host, seen):
    block, gate, results = host.hookpoint(name="block")(lambda gate: None), threading.Event(), []
    caller = threading.Thread(target=lambda: results.extend(block(gate)), daemon=True)
    caller.start()
    wait_until(lambda: "called" in seen)
    return lambda: (gate.set(), caller.join(), results)[2]


def test_clean_ups_wait_for_their_own_calls_only(host, greet, seen):
    host.write("_h.py", "import hotplug, probe\nhotplug.on_unload(lambda: probe.note('helper'))")
    host.write("p.py", version(1, BLOCKING) + "import _h")
    host.write("q.py", version(8, "on_unload(lambda: note('q'))"))
    finish = call_blocked(host, seen)
    host.write("p.py", version(2, ""))
    host.write("q.py", version(9, ""))
    assert (greet(), plugin(host, "p").lingering) == ([2, 9], 1)
    stays(lambda: seen == ["called", "q"])
    assert finish() == [1]
    wait_until(lambda: seen == ["called", "q", ("cleaned", 1), "helper"])
    wait_until(lambda: plugin(host, "p").lingering == 0)


def test_a_call_that_never_returns_is_cleaned_up_at_the_drain_timeout(make_host, seen, logged):
    host = make_host(drain_timeout=0.5).start()
    greet = declare_greet(host)
    host.write("p.py", version(1, BLOCKING))
    finish, began = call_blocked(host, seen), time.monotonic()
    host.write("p.py", version(2, ""))
    assert greet() == [2]
    wait_until(lambda: ("cleaned", 1) in seen)
    assert time.monotonic() - began >= 0.5
    assert any("has not returned after 0.5 s" in message for message in logged)
    finish()
    stays(lambda: seen.count(("cleaned", 1)) == 1, 0.1)


def test_a_pin_delays_clean_ups_and_a_stored_error_does_not(host, seen):
    strict = declare_greet(host, errors="raise")
    host.write("p.py", version(1, "on_unload(lambda: note('cleaned'))\ndel RESULT"))
    with pytest.raises(NameError) as stored:
        strict()
    with hotplug.pinned():
        host.write("p.py", version(2, ""))
        stays(lambda: seen == [])
    wait_until(lambda: seen == ["cleaned"])
    assert stored.tb


def test_a_helper_registers_for_the_plugin_that_calls_it(host, seen):
    host.write(
        "_h.py", "import hotplug, probe\ndef tidy(n): hotplug.on_unload(lambda: probe.note(n))"
    )
    host.write("p.py", version(1, "import _h\n_h.tidy(N)"))
    host.write("p.py", version(2, "import _h\n_h.tidy(N)"))
    assert seen == [1]


def test_a_plugin_cleans_up_before_one_that_it_needs(host, seen):
    block = '# /// script\n# [tool.hotplug]\n# needs = ["z"]\n# ///\n'
    host.write("z.py", version(1, "on_unload(lambda: note('z'))"))
    host.write("a.py", block + version(1, "on_unload(lambda: note('a'))"))
    host.stop()
    assert seen == ["a", "z"]


def test_stopping_from_inside_a_call(host, greet, probe, seen):
    probe.stop = host.stop
    host.write(
        "p.py",
        answering(
            "probe.stop() or 1", "import probe, hotplug\nhotplug.on_unload(lambda: probe.note(1))"
        ),
    )
    assert (greet(), greet()) == ([1], [])
    wait_until(lambda: seen == [1])


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("keep('k', {})", "needs a function"),
        ("keep(1, dict)", "must be a string"),
        ("keep('k', lambda: keep('k', dict))", "that same key"),
        ("on_unload(None)", "needs a function"),
        ("while_live(lambda: 1)", "goes on a generator"),
        ("background(lambda: 1)", "def f(stop)"),
    ],
)
def test_misuse_fails_the_load_with_advice(host, line, message):
    host.write("p.py", version(1, line))
    assert message in plugin(host, "p").problem.message


def test_outside_a_plugin():
    with pytest.raises(hotplug.UsageError, match="only in a plugin"):
        hotplug.keep("k", dict)


def test_a_value_without_close_outlasts_a_pause_but_not_a_deletion(host, greet):
    source = version(1, "RESULT = keep('k', object)")
    host.write("p.py", source)
    before = greet()
    host.disable("p")
    host.enable("p")
    assert greet() == before
    host.remove("p.py")
    host.write("p.py", source)
    assert greet() != before


def test_an_async_factory_may_import_from_its_own_package(host, greet):
    factory = "async def make():\n    from . import settings\n    return settings.X\n"

    async def main():
        host.use_loop(asyncio.get_running_loop())
        host.write("pack/settings.py", "X = 7", sync=False)
        source = version(1, factory + "RESULT = keep('k', make)")
        await asyncio.to_thread(host.write, "pack/__init__.py", source)

    asyncio.run(main())
    assert greet() == [7]


def test_sync_on_the_loop_does_not_block_a_load_that_waits_for_it(host, greet, seen):
    factory = "async def make():\n    note(1)\n    return await asyncio.sleep(0.3, 7)\n"

    async def main():
        host.use_loop(asyncio.get_running_loop())
        source = version(1, factory + "RESULT = keep('k', make)")
        saving = asyncio.create_task(asyncio.to_thread(host.write, "p.py", source))
        await asyncio.to_thread(wait_until, lambda: seen)
        host.sync()
        await saving

    asyncio.run(main())
    assert greet() == [7]
