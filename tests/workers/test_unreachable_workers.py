"""Workers that no command can reach: short of descriptors or threads, or forked from C."""

import sys

import pytest

from support.common import saying, wait_until, write
from support.operating import HOOKS, command, hosts, processes

APP = """
import ctypes, os, resource, sys, threading, time, warnings
from hooks import greet
warnings.simplefilter("ignore", DeprecationWarning)
def use_up_descriptors():
    resource.setrlimit(resource.RLIMIT_NOFILE, (64, 4096))
    held = []
    try:
        while True:
            held.append(os.open(os.devnull, os.O_RDONLY))
    except OSError:
        return lambda: list(map(os.close, held))
def use_up_threads():
    threading.stack_size(1 << 50)
    return lambda: threading.stack_size(0)
free = {shortage}
if {fork}:
    free()
    os.wait()
while True:
    print(greet())
    time.sleep(0.02)
    if free and os.path.exists("free"):
        free = free() and None
"""
SHORTAGES = ["use_up_descriptors()", "use_up_threads()"]


@pytest.fixture
def start(launch, tmp_path):
    def begin(shortage, fork="os.fork()", waits=True):
        write(tmp_path / "hooks.py", HOOKS)
        write(tmp_path / "plugins/hello.py", saying("one"))
        write(tmp_path / "app.py", APP.format(shortage=shortage, fork=fork))
        program = launch("serve", "app.py")
        if waits:
            program.prints("['one']")
        return program

    return begin


@pytest.mark.parametrize("shortage", SHORTAGES)
def test_commands_fail_during_a_shortage_and_the_worker_catches_up_after(start, tmp_path, shortage):
    program = start(shortage)
    result = command("disable", "hello")
    assert result.exit_code == 1 and "has no control socket" in result.stderr
    assert "has no control socket" in hosts()[0]["problems"][0]["message"]
    write(tmp_path / "free", "")
    processes(2, program.explain)
    program.prints("[]")
    assert command("enable", "hello").exit_code == 0
    write(tmp_path / "plugins/hello.py", saying("two"))
    program.prints("['two']")
    assert not hosts()[0]["problems"] and "internal error" not in program.stderr


@pytest.mark.long
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux lists a process's children")
def test_a_fork_from_c_is_reported(start):
    # The child may never print: if a thread was waiting for the GIL, it waits to hand that over.
    program = start("lambda: None", fork="ctypes.PyDLL(None).fork()", waits=False)
    program.logs("was forked from C")
    result = command("reload")
    assert result.exit_code == 1 and "--lazy-apps" in result.stderr


@pytest.mark.long
def test_an_ordinary_fork_is_no_problem(start):
    program = start("lambda: None")
    processes(2, program.explain)
    wait_until(lambda: len(program.out) > 125)  # Two checks have had time to see it.
    assert command("reload").exit_code == 0 and "forked from C" not in program.stderr
