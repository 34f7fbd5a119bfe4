"""Good and bad saves of one file, and what they report."""

import hashlib
import linecache
import pickle
import sys
import threading
import time
import traceback

import pytest

import hotplug

from support.common import (
    answering,
    declare_greet,
    hammering,
    plugin,
    saying,
    states,
    stays,
    wait_until,
)


def test_drop_edit_break_mend_delete(host, greet):
    assert greet() == []
    path = host.write("hello.py", saying("one"))
    assert greet() == ["one"]
    host.write("hello.py", saying("two"))
    assert greet() == ["two"]
    host.write("hello.py", "def broken(:\n")
    assert (greet(), states(host)) == (["two"], {"hello": "stale"})
    host.write("hello.py", saying("three"))
    status = plugin(host, "hello")
    assert (greet(), status.state, status.generation, status.problem) == (
        ["three"],
        "live",
        3,
        None,
    )
    assert (status.source, status.hooks) == (str(path), ["greet"])
    assert status.sha256 == hashlib.sha256(path.read_bytes()).hexdigest()
    host.remove("hello.py")
    assert (greet(), states(host)) == ([], {})
    assert "hotplug_plugins.hello" not in sys.modules


BAD_SAVES = {
    "syntax": ("x = 1\ndef broken(:\n", "syntax", 2, "def broken(:"),
    "exception": ("rates = {}\nRATE = rates['eur']\n", "exception", 2, "KeyError: 'eur'"),
    "exit": ("import sys\nsys.exit(3)\n", "exception", 2, "SystemExit: 3"),
    "interrupt": ("raise KeyboardInterrupt\n", "exception", 1, "KeyboardInterrupt"),
    "recursion": ("def f(): f()\nf()\n", "exception", 1, "more frames"),
    "unprintable": (
        "class E(Exception):\n    def __str__(self): 1 / 0\nraise E",
        "exception",
        3,
        "cannot be printed",
    ),
    "signature": (
        "from hotplug import hookimpl\n@hookimpl\ndef greet(nam): ...\n",
        "mismatch",
        3,
        "did you mean 'name'?",
    ),
    "async": (
        "from hotplug import hookimpl\n@hookimpl\nasync def greet(name): ...\n",
        "mismatch",
        3,
        "make it a plain `def`",
    ),
    "oversized": ("#" * (8 * 1024 * 1024 + 1), "too-large", None, "8 MiB"),
    "null": ("x = 1\n\0\n", "syntax", 2, "null byte"),
}


@pytest.mark.parametrize("case", BAD_SAVES)
def test_a_bad_save_changes_nothing_and_is_reported_once(host, greet, logged, case):
    source, reason, line, text = BAD_SAVES[case]
    path = host.write("hello.py", saying("good"))
    module = sys.modules["hotplug_plugins.hello"]
    host.write("hello.py", source)
    host.write("hello.py", source)
    host.write("other.py", "x = 1")
    status = plugin(host, "hello")
    assert (greet(), status.state, status.generation) == (["good"], "stale", 1)
    assert status.problem[:1] + status.problem[2:4] == (reason, str(path), line)
    assert sys.modules["hotplug_plugins.hello"] is module
    [report] = [message for message in logged if "failed" in message]
    assert report.startswith("hotplug: hello: reload failed, generation 1 keeps serving\n")
    assert text in report
    assert "importlib" not in report
    assert "hotplug/loading" not in report


def test_the_form_of_a_report(host, logged, monkeypatch):
    monkeypatch.chdir(host.folder.parent)
    host.write("hello.py", "x = 1")
    host.write("hello.py", 'rates = {}\nRATE = rates["eur"]\n')
    assert logged[-1] == (
        "hotplug: hello: reload failed, generation 1 keeps serving\n"
        "  plugins/hello.py:2 in <module>\n"
        '    RATE = rates["eur"]\n'
        "  KeyError: 'eur'"
    )


def test_a_report_spells_out_terminal_escapes(host, logged):
    host.write("evil.py", r"raise ValueError('\x1b[2J%s')")
    assert "\x1b" not in logged[-1]
    assert logged[-1].endswith(r"ValueError: \x1b[2J%s")


def test_undoing_a_bad_save_reloads_nothing(host, greet):
    host.write("hello.py", saying("one"))
    host.write("hello.py", "1 / 0")
    host.write("hello.py", saying("one"))
    assert (states(host), plugin(host, "hello").generation) == ({"hello": "live"}, 1)


def test_a_plugin_that_never_loaded_has_failed(host, greet):
    host.write("bad.py", "1 / 0")
    host.write("good.py", saying("good"))
    assert (greet(), states(host)) == (["good"], {"bad": "failed", "good": "live"})
    assert plugin(host, "bad").generation == 0
    host.remove("bad.py")
    assert states(host) == {"good": "live"}


@pytest.mark.parametrize("hang", ["probe.gate.wait()", "while True: pass"])
def test_a_hang_is_given_up(make_host, probe, hang):
    probe.gate = threading.Event()
    host = make_host(load_timeout=0.5).start()
    greet = declare_greet(host)
    host.write("hello.py", saying("one"))
    threads = threading.active_count()
    above = f"import probe, hotplug\nhotplug.on_unload(lambda: probe.note('cleaned'))\n{hang}"
    host.write("other.py", saying("other"), sync=False)
    host.write("hello.py", saying("late", above))
    problem = plugin(host, "hello").problem
    assert (greet(), problem.reason, problem.line) == (["one", "other"], "timeout", 3)
    assert probe.seen == ["cleaned"]
    probe.gate.set()
    stays(lambda: greet() == ["one", "other"])
    host.write("hello.py", saying("two"))
    assert greet() == ["two", "other"]
    wait_until(lambda: threading.active_count() == threads)
    idle = time.process_time()
    time.sleep(0.3)
    assert time.process_time() - idle < 0.2, "the load that was given up still spins"


def test_a_hang_holds_up_neither_other_plugins_nor_its_own_fix(make_host, probe):
    probe.gate = threading.Event()
    host = make_host(watch=True, load_timeout=600).start()
    greet = declare_greet(host)
    host.write("a.py", "import probe\nprobe.note('began')\nprobe.gate.wait()", sync=False)
    wait_until(lambda: probe.seen)
    host.write("b.py", saying("b"), sync=False)
    wait_until(lambda: greet() == ["b"])
    host.write("a.py", saying("a"), sync=False)
    wait_until(lambda: greet() == ["a", "b"])
    probe.gate.set()


@pytest.mark.parametrize("ending", ["pass", "1 / 0"])
def test_a_load_that_was_given_up_ends_quietly_after_the_stop(make_host, probe, logged, ending):
    probe.gate = threading.Event()
    host = make_host(load_timeout=0.2).start()
    source = "import probe, threading\nprobe.note(threading.current_thread())\nprobe.gate.wait()\n"
    host.write("a.py", source + ending)
    host.stop()
    before = list(logged)
    probe.gate.set()
    probe.seen[0].join()
    assert logged == before


def test_the_first_load_has_no_limit_but_names_a_slow_plugin(make_host, logged):
    host = make_host(load_timeout=0.1)
    host.write("slow.py", saying("slow", "import time\ntime.sleep(0.6)"))
    assert declare_greet(host.start())() == ["slow"]
    assert [m for m in logged if "slow: still loading" in m and "time.sleep(0.6)" in m]


def test_first_load_on_the_starting_thread_and_later_ones_elsewhere(make_host):
    host = make_host()
    source = answering("LOADER", "import threading\nLOADER = threading.current_thread()")
    host.write("hello.py", source)
    greet = declare_greet(host.start())
    assert greet() == [threading.current_thread()]
    host.write("hello.py", source + "# again")
    assert greet()[0].name.startswith("hotplug-")


def test_tracebacks_show_the_lines_that_ran(host, logged):
    strict = declare_greet(host, errors="raise")
    host.write("hello.py", answering("1 / 0  # as loaded"))
    host.write("hello.py", "\n" * 3 + "moved on (\n" * 9)
    for _ in range(2):
        with pytest.raises(ZeroDivisionError) as caught:
            strict()
        assert "    return 1 / 0  # as loaded\n" in "".join(traceback.format_tb(caught.tb))
        linecache.clearcache()
        host.sync()


def test_an_old_generation_is_reported_with_its_own_lines(host, greet, probe, logged):
    probe.gate = threading.Event()
    host.write("hello.py", answering("probe.note(1) or probe.gate.wait() / 0", "import probe"))
    caller = threading.Thread(target=greet)
    caller.start()
    wait_until(lambda: probe.seen)
    host.write("hello.py", saying("new"))
    probe.gate.set()
    caller.join()
    assert "generation 1" in logged[-1]
    assert "probe.gate.wait() / 0" in logged[-1]


def test_a_plugin_is_a_real_module(host, greet):
    above = """
        from __future__ import annotations
        import dataclasses, inspect, sys
        @dataclasses.dataclass
        class Point:
            x: int = {}
        SOURCE = inspect.getsource(Point)
        assert sys.modules[__name__].__dict__ is globals()
    """
    for number in (1, 2):
        path = host.write("hello.py", answering("Point(), SOURCE", above.format(number)))
        [(point, source)] = greet()
        module = sys.modules["hotplug_plugins.hello"]
        assert pickle.loads(pickle.dumps(point)) == module.Point(number)
        assert f"x: int = {number}" in source
        assert (module.__name__, module.__spec__.name) == ("hotplug_plugins.hello",) * 2
        assert module.__file__ == module.__spec__.origin == str(path)
    assert [each.name for each in host.folder.iterdir()] == ["hello.py"]


def test_the_serving_generation_does_not_notice_a_load(host, greet, probe):
    probe.gate = threading.Event()
    source = answering("pickle.loads(pickle.dumps(A())).n", "import pickle, probe\nclass A: n = 1")
    host.write("hello.py", source)
    host.write("hello.py", source + "probe.note(1); probe.gate.wait(); 1 / 0", sync=False)
    syncing = threading.Thread(target=host.sync)
    syncing.start()
    wait_until(lambda: probe.seen)
    assert greet() == [1]
    probe.gate.set()
    syncing.join()
    assert greet() == [1]


def test_no_call_sees_a_gap_or_a_mix(host, greet):
    def version(number):
        return answering("A + B", f"A = {number}\nimport time; time.sleep(0)\nB = -{number}")

    host.write("a.py", saying("a"))
    host.write("m.py", version(0))
    host.write("z.py", saying("z"))
    with hammering(greet, threads=4) as seen:
        for number in range(1, 301):
            host.write("m.py", version(number) if number % 10 else "1 / 0")
    assert seen == {"['a', 0, 'z']"}
    assert plugin(host, "m").generation == 271


def test_a_commit_is_one_step_across_hook_points(host):
    points = [host.hookpoint(name=f"point{n}")(lambda: None) for n in range(8)]

    def version(number):
        body = "@hookimpl\ndef point{}(): return {}\n"
        return "from hotplug import *\n" + "".join(body.format(n, number) for n in range(8))

    def is_monotonic():
        results = [point() for point in points + points[::-1]]
        return results == sorted(results)

    host.write("p.py", version(0))
    with hammering(is_monotonic, threads=2) as seen:
        for number in range(1, 60):
            host.write("p.py", version(number))
    assert seen == {"True"}


@pytest.mark.long
def test_retired_generations_are_freed_and_held_ones_are_counted(host, greet):
    source = answering(
        "A", "import typing\nclass A:\n  def f(self): ...\nX = typing.Optional[A]\n# {}"
    )
    host.write("hello.py", source.format(0))
    held = greet()
    for number in range(1, 6):
        host.write("hello.py", source.format(number))
    wait_until(lambda: plugin(host, "hello").lingering == 1)
    del held
    wait_until(lambda: plugin(host, "hello").lingering == 0)


def test_a_required_plugin(make_host):
    host = make_host(require=["guard"])
    greet = declare_greet(host)
    host.write("gaurd.py", saying("x"))
    with pytest.raises(hotplug.HotplugError, match="did you mean 'gaurd'"):
        host.start()
    assert greet() == []
    host.remove("gaurd.py")
    host.write("guard.py", "1 / 0")
    with pytest.raises(hotplug.HotplugError, match="ZeroDivisionError"):
        host.start()
    host.write("guard.py", saying("no"))
    host.start()
    host.write("guard.py", "x = 1")
    assert (greet(), plugin(host, "guard").problem.reason) == (["no"], "mismatch")
    host.remove("guard.py")
    assert (greet(), states(host)) == (["no"], {"guard": "stale"})
    with pytest.raises(hotplug.HotplugError, match="required"):
        host.disable("guard")
    host.write("guard.py", saying("never"))
    assert (greet(), states(host)) == (["never"], {"guard": "live"})


def test_a_load_that_spins_is_interrupted_once_and_may_then_unwind(make_host, probe):
    host = make_host(load_timeout=0.5).start()
    source = """
        import probe, time
        def spin():
            while True: time.monotonic()
        for _ in range(3):
            try:
                spin()
            except BaseException:
                probe.note(time.monotonic())
    """
    host.write("hello.py", source)
    wait_until(lambda: host.sync() or len(probe.seen) == 3)
    assert probe.seen[2] - probe.seen[0] > 0.2
