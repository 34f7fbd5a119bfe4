"""`hotplug tune` and `hotplug cache`, against running programs."""

import contextlib
import json
import os
import pty
import shutil
import signal
import subprocess

import pytest

from support.common import HOTPLUG, ROOT, run, wait_until, write
from support.tuning import strategy

APP = """
    import os, sys, threading, time, hotplug

    @hotplug.hookpoint(firstresult=True, workload=len, same=lambda a, b: a[0] == b[0])
    def total(items):
        time.sleep(0.02)
        return sum(items), "reference"

    @hotplug.hookpoint(firstresult=True, workload=len)
    def unused(items): ...

    def work(size):
        while True:
            items = list(range(size))
            answer, label = total(items)
            assert (items, answer) == (list(range(size)), sum(range(size)))
            items.clear()
            os.write(1, f"{size}:{label}\\n".encode())
            time.sleep(0.01)

    def main():
        work(2)

    def locked():
        print("ready")
        while True:
            total({0: threading.Lock()})

    def counts():
        import itertools
        @hotplug.hookpoint(firstresult=True, workload=lambda n: 0)
        def echo(n):
            return n
        print("ready")
        for n in itertools.count():
            echo(n)
            n % 100 or time.sleep(0.001)

    def workers():
        import multiprocessing
        for size, method in (3, "spawn"), (4, "fork"):
            multiprocessing.get_context(method).Process(target=work, args=(size,)).start()
        time.sleep(1000)
"""


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    write(tmp_path / "app.py", APP)
    unused = "@hookimpl\ndef unused(): return 1"
    write(tmp_path / "plugins/fast.py", strategy("'fast'") + unused)


@pytest.fixture
def command(tmp_path):
    def finished(*arguments, code=0):
        done = run(*arguments, cwd=tmp_path)
        assert done.returncode == code, done.stderr
        return done

    return finished


@pytest.fixture
def program(launch):
    process = launch("serve", "app:main")
    process.prints("2:reference")
    return process


@pytest.mark.long
def test_tune_then_show_dump_and_clear(tmp_path, launch, command):
    write(tmp_path / "plugins/meddles.py", strategy("0", "items.append(0)"))
    write(tmp_path / "plugins/rude.py", strategy("0", r"raise OSError('\x1b[2J[bold]')"))
    program = launch("serve", "app:main")
    program.prints("2:reference")
    shown = command("tune", "total", "-d", 1, "-o", "out", "--detailed").stdout
    assert shown.split("\n")[0].split() == ["workload", "winner", "time", "speed-up"]
    assert shown.split("\n")[1].split()[:2] == ["2", "fast"]
    assert "meddles on 2: changed its argument 'items'" in shown
    assert r"rude on 2: raised OSError: \x1b[2J[bold] at plugins/rude.py:6" in shown
    assert "A time with no ± is rough" in shown
    assert sorted(os.listdir(tmp_path / "out")) == ["best.json", "default.json", "fast.json"]
    program.prints("2:fast")

    assert json.loads(command("cache", "dump", "copy.json", "--json").stdout)["written"] == 1
    assert command("cache", "show").stdout.split("\n")[1].split()[:3] == ["total", "2", "fast"]
    command("cache", "dump", "copy.json")
    assert "removed 1 winner from" in command("cache", "clear").stdout
    program.prints("2:reference")
    program.end()
    assert json.loads(command("cache", "show", "--json").stdout)["winners"] == []
    assert json.loads(command("cache", "clear", "--json").stdout)["removed"] == 0
    launch("serve", "app:main", "--tuning-cache", "copy.json").prints("2:fast")
    listed = json.loads(command("cache", "show", "--json").stdout)
    assert listed["file"] == str(tmp_path / "copy.json")
    assert [winner["strategy"] for winner in listed["winners"]] == ["fast"]


@pytest.mark.long
@pytest.mark.parametrize("cache", ["winners.json", "plugins"], ids=["stored", "unwritable"])
def test_inputs_come_from_every_worker_and_all_get_the_winners(launch, command, cache):
    program = launch("serve", "app:workers", "--tuning-cache", cache)
    program.has_printed("3:reference")
    program.has_printed("4:reference")
    wait_until(lambda: len(json.loads(command("status", "--json").stdout)["hosts"]) == 3)
    result = json.loads(command("tune", "total", "-d", 1, "--json").stdout)
    assert sorted((w["workload"], w["strategy"]) for w in result["winners"]) == [
        (3, "fast"),
        (4, "fast"),
    ]
    program.has_printed("3:fast")
    program.has_printed("4:fast")


@pytest.mark.long
def test_what_cannot_be_tuned_is_explained(program, command):
    assert "did you mean 'total'" in command("tune", "totl", code=2).stderr
    assert "did not call unused in 0.1 s" in command("tune", "unused", "-d", 0.1, code=1).stderr
    assert "-d must be" in command("tune", "total", "-d", "nan", code=2).stderr
    assert "fraction" in command("tune", "total", "--tolerance", -1, code=2).stderr
    assert "is a file" in command("tune", "total", "-o", "app.py", code=2).stderr
    assert "cannot write" in command("cache", "dump", "no/such.json", code=1).stderr


@pytest.mark.long
def test_a_few_live_calls_are_copied_and_not_all_in_a_row(tmp_path, launch, command):
    source = """
        import time, hotplug
        seen = set()
        hotplug.on_unload(lambda: print("saw", [n - min(seen) + 1 for n in sorted(seen)]))
        @hotplug.hookimpl
        def echo(n):
            seen.add(n)
            time.sleep(0.01)
            return n
    """
    write(tmp_path / "plugins/echoes.py", source)
    program = launch("serve", "app:counts")
    program.prints("ready")
    command("tune", "echo", "-d", 1)
    command("disable", "echoes")
    program.prints("saw [1, 2, 4, 8, 16, 32, 64, 128]")


@pytest.mark.long
def test_live_arguments_that_cannot_be_copied(launch, command):
    program = launch("serve", "app:locked")
    program.prints("ready")
    assert "'items' (of type dict) cannot be" in command("tune", "total", "-d", 1, code=1).stderr
    assert program.popen.poll() is None


@pytest.mark.long
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
def test_a_tuning_ends_with_its_command(program, launch, command, tmp_path, number):
    hangs = strategy("0", "print('racing', file=sys.stderr); time.sleep(999)", "import sys")
    write(tmp_path / "plugins/hangs.py", hangs)
    command("reload")
    client = launch("tune", "total", "-d", 1, "--timeout", 999)
    program.logs("racing")
    assert client.end(number) != 0
    command("disable", "hangs")
    command("tune", "total", "-d", 1)
    program.prints("2:fast")


@pytest.mark.long
def test_a_program_ends_promptly_in_the_middle_of_a_race(program, launch, command, tmp_path):
    above = "import sys\non_unload(lambda: print('cleaned', file=sys.stderr))"
    hangs = strategy("0", "print('racing', file=sys.stderr); time.sleep(999)", above)
    write(tmp_path / "plugins/hangs.py", hangs)
    command("reload")
    client = launch("tune", "total", "-d", 1, "--timeout", 999)
    program.logs("racing")
    assert program.end() == -signal.SIGTERM
    assert "cleaned" in program.stderr
    assert client.wait() == 1
    assert "Traceback" not in client.stderr


@pytest.mark.long
def test_a_terminal_gets_a_progress_bar(program, tmp_path):
    ours, theirs = pty.openpty()
    arguments, seen = [*HOTPLUG, "tune", "total", "-d", "1"], b""
    environment = os.environ | {"TERM": "xterm", "PYTHONUTF8": "1"}
    with subprocess.Popen(arguments, stderr=theirs, stdout=theirs, env=environment) as client:
        os.close(theirs)
        with open(ours, "rb", buffering=0) as terminal, contextlib.suppress(OSError):
            while data := terminal.read(4096):
                seen += data
    assert client.returncode == 0
    assert "━" in seen.decode()
    assert b"1 of 1 workloads" in seen


@pytest.mark.long
def test_the_matrix_example(tmp_path, launch, command):
    shutil.copytree(ROOT / "examples/matrix", tmp_path / "matrix")
    launch("serve", "app:main", cwd=tmp_path / "matrix").prints("µs")
    result = json.loads(command("tune", "multiply", "-d", 3, "--json", "--all", "-o", "out").stdout)
    winners = {tuple(each["workload"]): each["strategy"] for each in result["winners"]}
    assert result["dropped"] == []
    assert winners[48, 48, 48] == "with_numpy" != winners[1, 2, 1]
    blocked = json.loads((tmp_path / "out/blocked.json").read_text())
    assert len(blocked["records"]) == 4 * len(winners)
