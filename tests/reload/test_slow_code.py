"""Slow or blocked code of a plugin, or of the program's logging, holds up nothing else."""

import logging
import threading

import pytest

import hotplug
from hotplug.host.holders import reporter

from support.common import declare_greet, hammering, plugin, saying, states, stays, wait_until

GATED = "import probe\nprobe.note(__name__)\nprobe.gate.wait(60)"


@pytest.fixture
def gate(probe):
    probe.gate = threading.Event()
    yield probe.gate
    probe.gate.set()


def sync_aside(host):
    threading.Thread(target=host.sync, daemon=True).start()


def test_hung_loads_do_not_hold_up_the_rest_of_their_scan(host, greet, probe, gate):
    for name in ("a", "z"):
        host.write(f"{name}.py", saying(name, "import probe\nprobe.note(__name__)"), sync=False)
    for name in ("m", "n", "o"):
        host.write(f"{name}.py", saying(name, GATED), sync=False)
    sync_aside(host)
    wait_until(lambda: greet() == ["a", "z"])
    gate.set()
    wait_until(lambda: greet() == list("amnoz"))
    assert len(probe.seen) == 5  # Nothing was loaded twice.


def test_those_that_share_a_helper_wait_for_the_slow_one(host, greet, probe, gate):
    def write_all(value, above=""):
        host.write("_shared.py", f"X = {value}", sync=False)
        host.write("a.py", saying(f"a{value}", "import _shared"), sync=False)
        host.write("m.py", saying(f"m{value}", f"import _shared\n{above}"), sync=False)
        host.write("z.py", saying(f"z{value}"), sync=False)

    write_all(1)
    host.sync()
    write_all(2, GATED)
    sync_aside(host)
    wait_until(lambda: greet() == ["a1", "m1", "z2"])
    gate.set()
    wait_until(lambda: greet() == ["a2", "m2", "z2"])


@pytest.mark.parametrize("hangs", [False, True])
@pytest.mark.long
def test_a_release_is_one_commit_and_waits_for_only_one_hang(
    make_host, tmp_path, gate, logged, hangs
):
    for release, above in (("one", ""), ("two", GATED)):
        (tmp_path / release).mkdir()
        for name in "abc":
            (tmp_path / release / f"{name}.py").write_text(saying(release, above))
        (tmp_path / release / "z.py").write_text(saying(release))
    (tmp_path / "plugins").symlink_to("one")
    host = make_host(load_timeout=1.5 if hangs else 30).start()
    greet = declare_greet(host)
    (tmp_path / "next").symlink_to("two")
    with hammering(greet) as seen:
        (tmp_path / "next").rename(tmp_path / "plugins")
        sync_aside(host)
        stays(lambda: greet() == ["one"] * 4, 0.8)
        if not hangs:
            gate.set()
        wait_until(lambda: greet()[-1] == "two")
    if hangs:
        live = "hotplug: z: generation 2 is live"
        wait_until(lambda: live in logged)
        earlier = logged[: logged.index(live)]
        assert sum("reload failed" in message for message in earlier) < 3
    else:
        assert seen <= {repr(["one"] * 4), repr(["two"] * 4)}


def test_a_command_does_not_wait_for_another_plugins_load(host, greet, probe, gate):
    host.write("a.py", saying("one"))
    host.write("a.py", saying("two"))
    host.write("hung.py", GATED, sync=False)
    sync_aside(host)
    wait_until(lambda: probe.seen)
    host.rollback("a")
    assert greet() == ["one"]
    host.disable("a")
    assert host.enable("a") and host.reload("a") and greet() == ["two"]
    assert "hung" not in states(host)


@pytest.mark.long
def test_a_blocking_finalizer_stops_neither_reloads_nor_status(host, greet, probe, gate, logged):
    finalizer = "class C:\n    def __del__(self): probe.note(0), probe.gate.wait(60)\nc = C()"
    host.write("a.py", saying("one", f"import probe\n{finalizer}"))
    host.write("a.py", saying("two"))
    assert states(host) == {"a": "live"}
    wait_until(lambda: probe.seen)
    host.write("a.py", saying("three"))
    assert (greet(), plugin(host, "a").generation) == (["three"], 3)
    wait_until(lambda: any("a finalizer has not returned" in line for line in logged))
    assert "a.py:3 in __del__" in next(line for line in logged if "finalizer" in line)


def test_a_blocked_loader_is_reported(make_host, gate, monkeypatch):
    monkeypatch.setattr("hotplug.host.reload.loop._SHORTEST_STALL", 0)
    host = make_host(load_timeout=0.3)
    host.register_decryptor("enc", lambda data, key: gate.wait(60) and data, None)
    host.start().write("a.py.enc", "X = 1", sync=False)
    with pytest.raises(hotplug.HotplugError, match="the loader has been blocked"):
        host.sync()
    assert [problem.reason for problem in host.status().problems] == ["timeout"]
    gate.set()
    wait_until(lambda: states(host) == {"a": "live"} and not host.status().problems)


@pytest.mark.long
def test_a_blocked_log_handler_gets_no_plugin_blamed_for_holding_on(host, gate, monkeypatch):
    monkeypatch.setattr(reporter, "_TIMEOUT", 0)  # It is as if the program had a large heap.
    host.write("a.py", "X = 1")
    handler, logger = logging.Handler(), logging.getLogger("hotplug")
    handler.handle = lambda record: "a: generation 2" in record.getMessage() and gate.wait(60)
    logger.addHandler(handler)
    try:
        host.write("a.py", "X = 2")
        stays(lambda: not plugin(host, "a").warnings)
    finally:
        gate.set()
        logger.removeHandler(handler)
    wait_until(lambda: plugin(host, "a").lingering == 0)


def test_events_and_log_keep_the_order_of_commits_behind_a_blocked_handler(host, gate, logged):
    host.write("_shared.py", "X = 1")
    for name in "ab":
        host.write(f"{name}.py", "import _shared")
    heard, handler, logger = [], logging.Handler(), logging.getLogger("hotplug")
    host.subscribe(lambda event: event.plugin == "b" and heard.append(event.kind))
    handler.handle = lambda record: "a: generation 2" in record.getMessage() and gate.wait(60)
    logger.addHandler(handler)
    try:
        host.write("_shared.py", "X = 2", sync=False)
        sync_aside(host)
        wait_until(lambda: plugin(host, "b").generation == 2)
        host.remove("b.py", sync=False)
        sync_aside(host)
        wait_until(lambda: heard == ["reloaded", "unloaded"])
        gate.set()
        wait_until(
            lambda: logged[-2:] == ["hotplug: b: generation 2 is live", "hotplug: b: unloaded"]
        )
    finally:
        logger.removeHandler(handler)
    assert [event.kind for event in host.events if event.plugin == "b"][1:] == heard


def test_a_long_chain_of_needs_loads(make_host):
    host, block = make_host(), '# /// script\n# [tool.hotplug]\n# needs = ["p{}"]\n# ///'
    for number in range(400):
        host.write(f"p{number}.py", block.format(number + 1))
    host.write("p400.py", "X = 1")
    assert set(states(host.start()).values()) == {"live"}


def test_each_plugin_in_a_chain_of_needs_has_its_own_time_limit(make_host):
    host = make_host(load_timeout=1).start()
    block = '# /// script\n# [tool.hotplug]\n# needs = ["p{}"]\n# ///\n'
    for number in range(25):
        source = block.format(number + 1) + "import time\ntime.sleep(0.05)"
        host.write(f"p{number}.py", source, sync=False)
    host.write("p25.py", "X = 1")
    assert set(states(host).values()) == {"live"}
    host.disable("p25")
    assert "live" not in states(host).values()


def test_a_helpers_error_is_reported_without_other_importers_lines(host):
    for name in "ab":
        host.write(f"{name}.py", "import _shared", sync=False)
    host.write("_shared.py", "1 / 0")
    assert "a.py" not in plugin(host, "b").problem.detail


def test_a_blocking_finalizer_in_a_failed_load_holds_up_nothing(host, greet, probe, gate):
    class Connection:
        def __del__(self):
            probe.note(0)
            gate.wait(60)

    probe.Connection = Connection
    host.write("a.py", "import probe\nconnection = probe.Connection()\n1 / 0", sync=False)
    sync_aside(host)
    wait_until(lambda: probe.seen)
    host.write("b.py", saying("b"), sync=False)
    sync_aside(host)
    wait_until(lambda: greet() == ["b"])
    assert states(host) == {"a": "failed", "b": "live"}


@pytest.mark.long
def test_any_number_of_hung_loads_lets_the_rest_go_live(host, greet, gate, monkeypatch):
    monkeypatch.setattr("hotplug.host.reload.queue._MANY_RELOADS", 2)
    for name in "abc":
        host.write(f"{name}.py", GATED, sync=False)
    host.write("z.py", saying("z"), sync=False)
    sync_aside(host)
    wait_until(lambda: greet() == ["z"])
    assert states(host) == {"z": "live"}
