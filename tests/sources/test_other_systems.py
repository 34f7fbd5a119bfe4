"""The fallbacks, on a Linux that denies being one. It is no substitute for a real macOS or BSD."""

import json
import subprocess
import sys

import pytest

from support.common import run, saying, write

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the fallbacks are in use anyway")

DISGUISED = """
import fcntl, os, resource, runpy, sys, sysconfig, _socket
sysconfig.get_paths()
sys.platform = "other"
del os.sched_getaffinity, os.O_PATH, fcntl.F_SETLEASE, _socket.SO_PEERCRED, resource.RUSAGE_THREAD
runpy.run_module("hotplug", run_name="__main__")
"""
WITHOUT_PROC = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs none /proc && exec "$@"', "sh"]
APP = """
import time, hotplug

@hotplug.hookpoint
def greet(name): ...

def main():
    while True:
        print(greet("world"))
        time.sleep(0.01)
"""


@pytest.fixture
def hotplug():
    """The command. /proc is hidden too, where the user may do that."""
    try:
        subprocess.run([*WITHOUT_PROC, "true"], check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError):
        return [sys.executable, "-c", DISGUISED]
    return [*WITHOUT_PROC, sys.executable, "-c", DISGUISED]


@pytest.mark.long
def test_serving_steering_and_instruments_need_nothing_of_linux(hotplug, launch, tmp_path):
    write(tmp_path / "app.py", APP)
    hello = write(tmp_path / "plugins/hello.py", saying("one"))
    served = launch("serve", "app:main", command=hotplug)
    served.prints("one")
    write(hello, saying("two"))
    served.prints("two")

    def ask(*words):
        done = run(*words, command=hotplug, cwd=tmp_path)
        assert done.returncode == 0, done.stderr
        return done.stdout

    [host] = json.loads(ask("status", "--json"))["hosts"]
    assert (host["cpus"] > 0, host["plugins"][0]["generation"]) == (True, 2)
    for mode in ("wall", "cpu"):
        assert "samples" in ask("profile", "-d", 0.3, "--mode", mode)
    assert "app.py" in ask("stacks")
    assert "hello" in ask("trace", "greet", "-n", 1)
    assert ask("memory", "--trim")
    ask("rollback", "hello")
    served.prints("one")
    hello.unlink()
    served.prints("[]")
    assert "Traceback" not in served.stderr
