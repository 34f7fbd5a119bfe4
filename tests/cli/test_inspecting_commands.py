"""`trace`, `top`, `stacks` and `memory`, against real programs."""

import json
import os
import platform
import pty
import signal
import subprocess
import sys

import pytest

from support.common import HOTPLUG, answering, run, wait_until, write

APP = """
import os, sys, time
import hotplug

@hotplug.hookpoint
def greet(name): ...

class Loud:
    def __repr__(self):
        return "[bold]\\x1b[2J"

def step(value):
    return greet("world")

def main():
    if "fork" in sys.argv:
        os.fork()
    sys.stdout.write("ready\\n")
    while True:
        step(Loud())
        time.sleep(0.02)

if __name__ == "__main__":
    main()
"""
HOG = """
import hotplug

class Hog(hotplug.Instrument):
    duration = 0

    def start(self, session):
        global LAST  # which keeps glibc from giving back what lies under it
        LAST = [b"x" * size for size in [2000] * 40_000][-1]
        for number in range(1000):
            session.emit(str(number))

@hotplug.hookimpl
def hotplug_instruments():
    return {"hog": Hog}
"""


@pytest.fixture
def serve(tmp_path, launch):
    write(tmp_path / "app.py", APP)
    write(tmp_path / "plugins/hello.py", answering("KEPT.append(bytes(50_000))", "KEPT = []"))

    def start(*arguments):
        program = launch("serve", *arguments)
        program.has_printed("ready")
        return program

    return start


@pytest.fixture
def ask(tmp_path):
    def command(*arguments):
        done = run(*arguments, cwd=tmp_path)
        assert done.returncode == 0, done.stderr
        return done.stdout

    return command


def attached(ask):
    return [
        name
        for host in json.loads(ask("status", "--json"))["hosts"]
        for name in host["instruments"]
    ]


@pytest.mark.long
def test_each_command_reads_well(serve, ask):
    serve("app.py")
    text = ask("trace", "app:step", "-n", 2, "--args", "--lines")
    assert text.count("called from app.py:19 in main") == 2
    assert "value=[bold]\\x1b[2J" in text
    assert "hook point greet" in text
    assert "plugins/hello.py:3  [hello, generation 1]" in text
    assert '12      return greet("world")' in text
    text = ask("top", "-d", 0.5)
    assert text.splitlines()[2].split()[:3] == ["greet", "hello", "1"]
    assert "\x1b" not in text
    assert "thread MainThread\n  app.py:23 in <module>\n    main()" in ask("stacks")
    assert "plugins/hello.py:5" in ask("memory", "-d", 1)
    assert "back to the system" in ask("memory", "--trim")


@pytest.mark.long
def test_each_command_reaches_every_worker(serve, ask):
    serve("app:main", "--", "fork")
    wait_until(lambda: len(json.loads(ask("status", "--json"))["hosts"]) == 2)
    calls = [json.loads(line) for line in ask("trace", "greet", "-d", 1, "--json").splitlines()]
    pids = {call["pid"] for call in calls}
    assert len(pids) == 2
    assert len(ask("trace", "greet", "-n", 3, "--json").splitlines()) == 3
    snapshot = json.loads(ask("top", "-d", 1, "--every", 5, "--json"))
    assert set(snapshot["pids"]) == pids
    assert snapshot["hooks"][0]["calls"] >= 2
    for command in (["stacks"], ["memory", "--trim"]):
        assert {host["pid"] for host in json.loads(ask(*command, "--json"))["hosts"]} == pids


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_trace_ends_with_its_client(serve, ask, launch, number):
    serve("app:main")
    client = launch("trace", "app:step", "-d", 600)
    client.has_printed("called from")
    assert attached(ask) == ["trace"]
    assert client.end(number) == (0 if number == signal.SIGINT else -number)
    wait_until(lambda: not attached(ask))


def test_bad_targets_have_their_exit_codes(serve, tmp_path):
    serve("app:main")
    wide, missing = (run("trace", target, cwd=tmp_path) for target in ("*:*", "app:stp"))
    assert (wide.returncode, missing.returncode) == (2, 1)
    assert "narrow the pattern" in wide.stderr
    assert "did you mean 'step'" in missing.stderr


@pytest.mark.long
def test_top_ends_by_itself_in_a_pipe_and_redraws_on_a_terminal(serve, ask, tmp_path):
    serve("app:main")
    assert ask("top").count("calls/s") >= 2
    screen, terminal = pty.openpty()
    try:
        command, env = [*HOTPLUG, "top", "-d", "0.3"], os.environ | {"TERM": "xterm"}
        subprocess.run(command, cwd=tmp_path, stdout=terminal, env=env, timeout=60, check=True)
        shown = os.read(screen, 1 << 16).decode()
    finally:
        os.close(screen)
        os.close(terminal)
    assert "\x1b[2K" in shown
    assert "calls/s" in shown


def test_a_backlog_of_items_arrives_whole_and_in_order(serve, ask, tmp_path):
    write(tmp_path / "plugins/hog.py", HOG)
    serve("app.py")
    assert ask("profile", "--using", "hog").split()[:1000] == list(map(str, range(1000)))


@pytest.mark.skipif(
    platform.libc_ver()[0] != "glibc" or "t" in sys.abiflags, reason="only glibc's heap is trimmed"
)
def test_the_memory_that_an_instrument_took_is_given_back(serve, ask, tmp_path):
    def megabytes():
        with open(f"/proc/{program.pid}/statm") as stream:
            return int(stream.read().split()[1]) * os.sysconf("SC_PAGESIZE") / 1e6

    write(tmp_path / "plugins/hello.py", HOG)
    program = serve("app.py")
    before = megabytes()
    ask("profile", "--using", "hog")
    assert megabytes() < before + 40
