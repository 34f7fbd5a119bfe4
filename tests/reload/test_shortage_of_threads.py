"""While no thread can start, work waits. None is lost, and hotplug itself uses only a few."""

import contextlib
import itertools
import sys
import threading
import time

import pytest

from support.common import declare_greet, plugin, run, saying, stays, wait_until, write
from support.plugins import version


@contextlib.contextmanager
def no_threads():
    """No system has room for a stack of this size."""
    usual = threading.stack_size(2**60)
    try:
        yield
    finally:
        threading.stack_size(usual)


@contextlib.contextmanager
def busy_workers(host, probe):
    """Keep every worker thread in a clean-up, and let no other start."""
    probe.gate = threading.Event()
    for number in range(2):
        host.write(
            f"slow{number}.py", version(0, "on_unload(lambda: (note(0), probe.gate.wait()))")
        )
    wait_until(lambda: [each.name for each in threading.enumerate()].count("hotplug-worker") == 2)
    try:
        with no_threads():
            for number in range(2):
                host.remove(f"slow{number}.py", sync=False)
            wait_until(lambda: probe.seen.count(0) == 2)
            yield
    finally:
        probe.seen[:] = [each for each in probe.seen if each == "job 1"]


def test_a_save_waits_for_a_thread(make_host, probe, logged):
    host, events = make_host(watch=True).start(), []
    greet = declare_greet(host)
    host.subscribe(lambda event: event.plugin == "a" and events.append(event.kind))
    host.write("a.py", saying("one"))
    with busy_workers(host, probe):
        host.write("a.py", saying("two"), sync=False)
        wait_until(lambda: any("cannot start a thread" in line for line in logged))
        assert greet() == ["one"]
    wait_until(lambda: greet() == ["two"])
    probe.gate.set()
    host.write("a.py", saying("three"))
    assert greet() == ["three"]
    wait_until(lambda: events == ["loaded", "reloaded", "reloaded"])


def test_callbacks_wait_for_a_thread(make_host, probe):
    host = make_host(watch=True).start()
    body = """
        def late():
            while_live(held)
            background(lambda stop: note(f"job {N}"))
        def held():
            note(f"in {N}")
            yield
            note(f"out {N}")
        probe.late = late
    """
    host.write("a.py", version(1, body))
    with busy_workers(host, probe):
        probe.late()
        stays(lambda: probe.seen == [0, 0], 0.2)
        probe.gate.set()
        wait_until(lambda: "in 1" in probe.seen)
        wait_until(lambda: "is waiting for a thread" in str(plugin(host, "a").pending))
    wait_until(lambda: "job 1" in probe.seen)
    host.write("a.py", version(2, body) + "late()")
    wait_until(lambda: probe.seen == ["job 1", "out 1", "in 2", "job 2"])


def test_a_load_that_could_not_start_its_own_thread_is_tried_again(host, greet):
    with no_threads():
        host.write("a.py", saying("a", "import threading\nthreading.Thread().start()"))
        stays(lambda: greet() == [])
    wait_until(lambda: greet() == ["a"])


@pytest.mark.long
def test_many_clean_ups_share_a_few_threads(host, probe):
    noted = "note((time.monotonic(), threading.active_count()))"
    clean_up = f"on_unload(lambda: (time.sleep(0.02), {noted}))"
    host.write("_shared.py", "X = 1")
    for number in range(100):
        host.write(f"p{number}.py", version(0, f"import _shared, time\n{clean_up}"), sync=False)
    host.sync()
    began, before = time.monotonic(), threading.active_count()
    host.write("_shared.py", "X = 2")
    wait_until(lambda: len(probe.seen) == 100)
    times, counts = zip(*sorted(probe.seen), strict=True)
    # If the whole process pauses for a second, the pool takes its eight for hung and starts more.
    pauses = sum(later - earlier > 0.5 for earlier, later in itertools.pairwise((began, *times)))
    assert max(counts) <= before + 10 + 8 * pauses


def test_hung_clean_ups_do_not_use_up_the_threads(host, probe):
    probe.gate = threading.Event()
    host.write("_shared.py", "X = 1")
    for number in range(10):
        source = version(0, "import _shared\non_unload(lambda: (note(0), probe.gate.wait()))")
        host.write(f"p{number}.py", source, sync=False)
    host.sync()
    host.write("_shared.py", "X = 2", sync=False)
    threading.Thread(target=host.sync).start()
    wait_until(lambda: len(probe.seen) == 10)
    probe.gate.set()


@pytest.mark.process
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces RLIMIT_AS")
@pytest.mark.long
def test_all_clean_ups_run_in_a_small_address_space(tmp_path):
    write(tmp_path / "plugins/_shared.py", "X = 1")
    for number in range(200):
        source = (
            "hotplug.on_unload(lambda: _shared.X == 1 and (time.sleep(0.05), os.write(1, b'.')))"
        )
        write(tmp_path / f"plugins/p{number}.py", f"import hotplug, os, time, _shared\n{source}")
    write(
        tmp_path / "app.py",
        """
        import hotplug, pathlib, resource
        pages = int(pathlib.Path("/proc/self/statm").read_text().split()[0])
        limit = pages * resource.getpagesize() + 600 * 2**20
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
        pathlib.Path("plugins/_shared.py").write_text("X = 2")
        hotplug.start().sync()
        """,
    )
    result = run("serve", "app.py", cwd=tmp_path)
    assert (result.returncode, result.stdout) == (0, "." * 200), result.stderr
