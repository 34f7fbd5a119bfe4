"""A plugin that registers itself at its top level is told what holds its old generation."""

import functools
import gc
import logging
import sys
import threading
import time
import weakref

import pytest
from fastapi import FastAPI

from support.common import DEADLINE, plugin, wait_until


def held(logged):
    return [message for message in logged if "is still held by" in message]


def save_twice(host, source, name="a.py"):
    for number in (1, 2):
        host.write(name, f"{source}\nN = {number}")


@pytest.fixture
def app(probe):
    """Makes `probe` look like a module of the program, with an application and a signal in it."""
    probe.__file__, probe.app, probe.receivers, probe.table = "/srv/probe.py", FastAPI(), [], {}
    return probe


@pytest.mark.long
@pytest.mark.parametrize(
    ("source", "holder"),
    [
        ("@probe.app.get('/x')\ndef x(): ...", "probe.app.router.routes[4].endpoint;"),
        ("probe.receivers.append(lambda: N)", "probe.receivers[0];"),
        ("probe.table.setdefault('save', []).append(lambda: N)", "probe.table['save'][0];"),
        ("class A:\n    def f(self): ...\nprobe.receivers.append(A().f)", "probe.receivers[0];"),
        (
            "import functools\nprobe.receivers.append(functools.partial(lambda: N))",
            "probe.receivers[0].func;",
        ),
    ],
)
def test_the_holder_is_named_in_the_status_and_once_in_the_log(host, app, logged, source, holder):
    save_twice(host, f"import probe\n{source}")
    [warning] = wait_until(lambda: plugin(host, "a").warnings)
    assert warning.startswith(f"generation 1 is still held by {holder}")
    assert "@while_live" in warning
    host.reload("a")
    wait_until(lambda: plugin(host, "a").lingering == 2)
    assert (plugin(host, "a").warnings, held(logged)) == ([warning], [f"hotplug: a: {warning}"])


@pytest.mark.long
def test_a_log_handler_is_named_unasked_and_off_the_loaders_thread(host, logged, caplog):
    root = logging.getLogger()
    before = list(root.handlers)
    source = "import logging\nclass Mine(logging.Handler):\n    def emit(self, record): ...\n"
    try:
        save_twice(host, source + "logging.getLogger().addHandler(Mine())")
        [line] = wait_until(lambda: held(logged))
    finally:
        root.handlers[:] = before
    assert f"held by logging.root.handlers[{len(before)}];" in line
    record = wait_until(lambda: [each for each in caplog.records if each.getMessage() == line])[0]
    assert record.threadName == "hotplug-holders"


@pytest.mark.long
def test_a_search_that_outlasts_its_host_logs_nothing(host, app, logged, monkeypatch):
    searchers, has_stopped, real = [], threading.Event(), gc.get_referents

    def slowly(*objects):
        if threading.current_thread().name == "hotplug-holders":
            searchers.append(threading.current_thread())
            has_stopped.wait(DEADLINE)
        return real(*objects)

    monkeypatch.setattr(gc, "get_referents", slowly)
    save_twice(host, "import probe\nprobe.receivers.append(lambda: N)")
    wait_until(lambda: searchers)
    host.stop()
    has_stopped.set()
    wait_until(lambda: searchers[0] not in threading.enumerate())
    assert held(logged) == []


def test_a_second_name_in_sys_modules_is_named(host):
    try:
        save_twice(host, "import sys\nsys.modules.setdefault('second', sys.modules[__name__])")
        [warning] = wait_until(lambda: plugin(host, "a").warnings)
    finally:
        del sys.modules["second"]
    assert "held by sys.modules['second'];" in warning


def test_the_warning_ends_when_the_holder_lets_go(host, app):
    save_twice(host, "import probe\nprobe.receivers.append(lambda: N)")
    wait_until(lambda: plugin(host, "a").warnings)
    del app.receivers[0]
    gc.collect()
    assert plugin(host, "a").warnings == []


def test_a_helper_and_a_failed_load_are_named_too(host, app):
    host.write("a.py", "import _util")
    save_twice(host, "import probe\nprobe.receivers.append(lambda: N)", "_util.py")
    host.write("b.py", "import probe\nprobe.table['b'] = lambda: 1\n1 / 0")
    [warning] = wait_until(lambda: plugin(host, "a").warnings)
    assert warning.startswith("generation 1 of _util is still held by probe.receivers[0];")
    [warning] = wait_until(lambda: plugin(host, "b").warnings)
    assert warning.startswith("a failed load is still held by probe.table['b'];")


def test_a_plugin_that_uses_while_live_gets_no_warning(host, app, logged):
    source = """
import hotplug, probe
@hotplug.while_live
def receiving():
    probe.receivers.append(receiver := lambda: N)
    yield
    probe.receivers.remove(receiver)
"""
    save_twice(host, source)
    wait_until(lambda: plugin(host, "a").lingering == 0)
    assert (plugin(host, "a").warnings, held(logged)) == ([], [])


def test_the_search_runs_none_of_the_programs_code(host, app):
    ran, watching = [], threading.Event()

    def spy(name, base):
        def method(*arguments):
            if watching.is_set():
                ran.append(name)
            return getattr(base, name)(*arguments)

        return method

    meta = type("Meta", (type,), {n: spy(n, type) for n in ("__getattribute__", "__hash__")})
    names = ["__getattribute__", "__len__", "__iter__", "__eq__", "__repr__", "__getitem__"]
    members = {name: spy(name, list) for name in names}
    members |= {
        name: property(lambda self: ran.append("property")) for name in ("__dict__", "__class__")
    }
    app.receivers = meta("Proxy", (list,), members)()
    save_twice(host, "import probe\nlist.append(probe.receivers, lambda: N)")
    watching.set()
    [warning] = wait_until(lambda: plugin(host, "a").warnings)
    assert ("held by probe.receivers[0];" in warning, ran) == (True, [])


def test_a_search_that_runs_out_of_time_says_so(host, app, monkeypatch):
    monkeypatch.setattr("hotplug.host.holders.reporter._TIMEOUT", 0)
    monkeypatch.setattr("hotplug.host.holders.reporter._QUICK_TIMEOUT", 0)
    save_twice(host, "import probe\nprobe.receivers.append(lambda: N)")
    [warning] = wait_until(lambda: plugin(host, "a").warnings)
    assert "held by something that a short search did not find" in warning


@pytest.mark.long
def test_a_weakly_held_receiver_goes_even_where_collections_are_costly(host, app, monkeypatch):
    monkeypatch.setattr("hotplug.host.lifecycle.collector._CHEAP", -1)
    app.receivers = weakref.WeakSet()
    source = "import probe\ndef on_save(): return N\nprobe.receivers.add(on_save)"
    host.write("a.py", f"{source}\nN = 1")
    gc.collect()  # This makes the generation old, so that only a full collection frees it.
    host.write("a.py", f"{source}\nN = 2")
    wait_until(lambda: [receiver() for receiver in app.receivers] == [2])


def test_the_programs_bulk_data_does_not_hide_the_holder(host, app):
    app.rows = [[[] for _ in range(1000)] for _ in range(500)]
    save_twice(host, "import probe\n@probe.app.get('/x')\ndef x(): ...")
    [warning] = wait_until(lambda: plugin(host, "a").warnings)
    assert "held by probe.app.router.routes[" in warning


def test_a_librarys_cache_is_no_reason_to_warn(host, app, logged):
    app.describe = functools.cache(repr)
    save_twice(host, "import probe\nprobe.describe(lambda: N)")
    wait_until(lambda: plugin(host, "a").lingering == 1)
    assert (plugin(host, "a").warnings, held(logged)) == ([], [])


@pytest.mark.long
def test_what_was_let_go_during_a_search_is_not_reported(host, app, logged, monkeypatch):
    app.bulk, real = [[] for _ in range(100_000)], gc.get_referents
    app.hold = (unseen := []).append  # The search does not look into the frames of threads.

    def slowly(*objects):
        if threading.current_thread().name == "hotplug-holders" and unseen:
            unseen.clear()
            until = time.thread_time() + 0.6  # This uses up the search's time.
            while time.thread_time() < until:
                pass
        return real(*objects)

    host.write("a.py", "import probe\nprobe.hold(lambda: None)")
    del app.hold
    monkeypatch.setattr(gc, "get_referents", slowly)
    host.write("a.py", "N = 2")
    wait_until(lambda: not (plugin(host, "a").lingering or unseen))
    wait_until(lambda: "hotplug-holders" not in [each.name for each in threading.enumerate()])
    assert held(logged) == []
