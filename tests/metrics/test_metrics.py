"""`--metrics`, `hotplug metrics` and its server."""

import asyncio
import gc
import json
import os
import signal
import socket
import sys
import threading
import time
import tracemalloc
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from hotplug.base import files

from support.common import (
    answering,
    declare_greet,
    free_port,
    run,
    saying,
    stays,
    wait_until,
    write,
)
from support.monitoring import samples
from support.operating import HOOKS, command, processes, runtime_files
from support.plugins import impl
from support.tracing import make_module

CALLS, ERRORS = "hotplug_calls_total", "hotplug_call_errors_total"


@pytest.fixture
def counting(make_host):
    return make_host(metrics=True).start()


def test_states_loads_and_errors_need_no_option(host, greet):
    host.write("a.py", answering("1 / 0"))
    greet()
    host.write("a.py", answering("[][0]"))
    greet()
    host.write("a.py", "def broken(:")
    found = samples()
    assert [found["hotplug_plugin_state", "a", state] for state in ("live", "stale")] == [0, 1]
    loads = [found["hotplug_loads_total", "a", each] for each in ("live", "failed", "rejected")]
    assert (loads, found[ERRORS, "greet", "a"]) == ([2, 1, 0], 2)
    assert found["hotplug_problems", "stale", "a"] == 1
    assert not [key for key in found if key[0] == CALLS]
    host.stop()
    assert runtime_files() == []


@pytest.mark.long
def test_old_code_that_is_held_has_a_gauge_and_is_not_unhealthy(host, probe):
    probe.__file__, probe.receivers = "/srv/probe.py", []
    host.write("a.py", "import probe\nprobe.receivers.append(lambda: 1)")
    assert samples()["hotplug_plugin_held", "a"] == 0
    host.reload("a")
    wait_until(lambda: samples()["hotplug_plugin_held", "a"] == 1)
    assert host.health().ok
    del probe.receivers[0]
    gc.collect()
    assert samples()["hotplug_plugin_held", "a"] == 0


@pytest.mark.parametrize("others", [0, 40])
def test_every_call_is_counted_through_reloads_and_threads(counting, others):
    greet = declare_greet(counting)
    for number in range(others):
        write(Path(counting.settings.plugins[0], f"p{number}.py"), saying(number))
    for text in ("one", "two"):
        counting.write("a.py", saying(text))
        with ThreadPoolExecutor(4) as pool:
            answers = pool.map(lambda _: [greet()[0] for _ in range(2500)], range(4))
        assert {answer for each in answers for answer in each} == {text}
    found = samples()
    assert found[CALLS, "greet", "a"] == 20_000
    assert 18_000 < found["hotplug_call_duration_seconds_count", "greet", "a"] < 22_000


@pytest.mark.skipif("t" in sys.abiflags, reason="each thread gets its own copy of the bytecode")
def test_the_counts_take_no_room_for_each_thread(counting):
    greet, one_at_a_time = declare_greet(counting), threading.Lock()
    counting.write("a.py", answering("time.sleep(0.002)", "import time"))
    all_have_called = threading.Barrier(100)

    def call(_):
        with one_at_a_time:
            greet()
        all_have_called.wait()

    tracemalloc.start()
    try:
        with ThreadPoolExecutor(100) as pool:
            list(pool.map(call, range(100)))
        held = tracemalloc.take_snapshot().filter_traces([tracemalloc.Filter(True, "*/meters.py")])
    finally:
        tracemalloc.stop()
    assert samples()["hotplug_call_duration_seconds_count", "greet", "a"] > 90
    assert 0 < sum(trace.size for trace in held.traces) < 10_000


@pytest.mark.long
def test_a_save_of_the_counts_during_a_stop_leaves_no_file(counting, monkeypatch):
    has_begun, replace = threading.Event(), files.replace

    def replace_slowly(path, *arguments, **options):
        if path.endswith(".counts"):
            has_begun.set()
            time.sleep(0.3)
        replace(path, *arguments, **options)

    monkeypatch.setattr(files, "replace", replace_slowly)
    counting.write("a.py", saying("one"))
    wait_until(has_begun.is_set)
    counting.stop()
    stays(lambda: runtime_files() == [])


def test_slow_calls_are_all_timed(counting):
    greet = declare_greet(counting)
    counting.write("a.py", answering("time.sleep(name)", "import time"))
    list(map(greet, [0.03] * 4))
    found, name = samples(), "hotplug_call_duration_seconds"
    assert [found[f"{name}_bucket", "greet", le, "a"] for le in ("0.025", "+Inf")] == [0, 4]
    assert found[f"{name}_sum", "greet", "a"] >= 0.12


def test_each_kind_of_implementation_is_counted(counting, tmp_path, monkeypatch):
    @counting.hookpoint(firstresult=True, timeout=20)
    async def fetch(): ...

    shop = make_module("shop", "def total(): return 1", tmp_path, monkeypatch)
    counting.write("a.py", impl("async def fetch(): return 'a'"))
    counting.write("b.py", impl("def fetch(): return 'never asked'"))
    counting.write("c.py", impl("def fetch(): return (yield) + '!'", "wrapper=True"))
    counting.write("d.py", "import hotplug\n@hotplug.around('shop:total')\ndef f(call): return 2")
    with counting.attach("top"):
        assert (asyncio.run(fetch()), shop.total()) == ("a!", 2)
    assert (asyncio.run(fetch()), shop.total()) == ("a!", 2)
    counts = {key[2]: value for key, value in samples().items() if key[0] == CALLS}
    assert counts == {"a": 2, "b": 0, "c": 2, "d": 2}


def test_an_error_that_passes_is_as_it_would_be(counting):
    greet = declare_greet(counting, errors="raise")
    counting.write("a.py", answering("1 / 0"))
    with pytest.raises(ZeroDivisionError) as caught:
        greet()
    assert [entry.name for entry in caught.traceback][-2:] == ["call", "greet"]
    assert samples()[ERRORS, "greet", "a"] == 1


def test_names_stay_text(counting):
    name = 'a"} 1\n# \\ é'
    greet = declare_greet(counting, name=name)
    counting.write("a.py", impl("def greet(): return 1", f"specname={name!r}"))
    assert (greet(), samples()[CALLS, name, "a"]) == ([1], 1)


def test_counts_stay_right_while_their_file_cannot_be_written(counting):
    greet = declare_greet(counting)
    counting.write("a.py", saying("hi"))
    greet()
    assert samples()[CALLS, "greet", "a"] == 1
    (file,) = Path(os.environ["HOTPLUG_RUNTIME_DIR"]).glob("*.counts")
    (obstacle := file.with_suffix(".counts-draft")).mkdir()
    greet()
    assert samples()[CALLS, "greet", "a"] == 2
    obstacle.rmdir()
    assert samples()[CALLS, "greet", "a"] == 2


WORKERS = (
    HOOKS
    + """
import multiprocessing, sys, time
def linger():
    greet()
    print("called", flush=True)
    time.sleep(600)
def main():
    greet()
    context = multiprocessing.get_context(sys.argv[1])
    with context.Pool(2, maxtasksperchild=2) as pool:
        pool.map(greet, range(7), chunksize=1)
    context.Process(target=linger).start()
    time.sleep(600)
"""
)


@pytest.mark.parametrize("method", ["fork", "spawn"])
@pytest.mark.long
def test_a_worker_that_ends_takes_no_counts_away(launch, tmp_path, method):
    write(tmp_path / "app.py", WORKERS)
    write(tmp_path / "plugins/a.py", saying("hi"))
    program = launch("serve", "--metrics", "app:main", method)
    program.has_printed("called", 60)
    _, worker = processes(2, program.explain)
    assert samples()[CALLS, "greet", "a"] == 9
    os.kill(worker, signal.SIGKILL)
    processes(1)
    found = samples()
    assert (found[CALLS, "greet", "a"], found["hotplug_plugin_state", "a", "live"]) == (9, 1)


@pytest.mark.process
def test_the_served_process_never_imports_prometheus_client(tmp_path):
    script = """
import hotplug, subprocess, sys
hotplug.start(metrics=True)
subprocess.run([sys.executable, "-m", "hotplug", "metrics"], check=True)
sys.exit("prometheus_client" in sys.modules)
"""
    result = run("-c", script, cwd=tmp_path, command=[sys.executable])
    assert result.returncode == 0 and "# TYPE hotplug_loads_total counter" in result.stdout


def test_the_server_has_two_pages_and_outlasts_the_program(launch, make_host):
    port = free_port()
    server = launch("metrics", "--listen", f"127.0.0.1:{port}")
    server.logs("serving")

    def get(path, data=None):
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            reply = opener.open(f"http://127.0.0.1:{port}{path}", data, timeout=20)
        except urllib.error.HTTPError as error:
            reply = error
        with reply:
            return reply.status, reply.read().decode()

    assert get("/metrics")[0] == get("/health")[0] == get("/health?ready")[0] == 503
    for _ in range(2):
        with make_host() as host:
            host.write("a.py", saying("hi"))
            assert json.loads(get("/health")[1]) == {"ok": True, "problems": []}
            host.write("a.py", "def broken(:")
            assert (get("/health")[0], get("/health?ready")[0]) == (503, 200)
            assert samples(get("/metrics")[1])["hotplug_plugin_state", "a", "stale"] == 1
            host.write("a.py", saying("hi"))
    assert {get(path)[0] for path in ("/", "/favicon.ico", "/metrics/x", "/status")} == {404}
    assert get("/metrics", b"")[0] == 405
    if sys.platform == "linux":  # It has left the same port free on another loopback address.
        socket.create_server(("127.0.0.2", port)).close()
    assert server.end() == 0 and wait_until(lambda: len(server.err) == 1)


@pytest.mark.parametrize("address", ["9464", ":9464", "localhost", "localhost:http", "a:99999"])
def test_an_address_needs_a_host_and_a_port(address):
    result = command("metrics", "--listen", address)
    assert result.exit_code == 2 and "HOST:PORT" in result.stderr


def test_a_port_in_use_is_reported():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        result = command("metrics", "--listen", f"127.0.0.1:{taken.getsockname()[1]}")
    assert result.exit_code == 1 and "in use" in result.stderr
