"""`hotplug dev`: it patches what it can, restarts for the rest, and leaves no process behind."""

import os
import pty
import signal
import sys
import termios

import pytest

from support.common import HOTPLUG, run, saying, stays, wait_until, write
from support.operating import runtime_files
from support.patching import edit

APP = """
import os, subprocess, sys, time

class Shop:
    size = 1

def label():
    return "old"

child = subprocess.Popen(["sleep", "600"], start_new_session=True)
while True:
    print(os.getpid(), child.pid, label(), Shop.size, *sys.argv[1:])
    time.sleep(0.01)
"""


def pids_of(process):
    return [int(word) for word in process.out[-1].split()[:2]]


def is_running(pid):
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    return True


@pytest.fixture
def app(tmp_path):
    return write(tmp_path / "app.py", APP)


@pytest.fixture
def dev(app, launch):
    process = launch("dev", "app.py", "--", "--fast")
    process.prints("old 1 --fast")
    yield process
    process.end()


def test_a_body_is_patched_a_field_restarts_and_a_syntax_error_does_neither(dev, app):
    first = pids_of(dev)
    edit(app, '"old"', '"new"')
    dev.prints("new 1")
    edit(app, "size = 1", "size =")
    dev.logs("not patched (syntax)")
    stays(lambda: pids_of(dev) == first, 0.2)
    edit(app, "size =", "size = 2")
    dev.prints("new 2 --fast")
    assert not any(map(is_running, first))
    assert dev.stderr.count("restarting") == 1
    edit(app, '"new"', '"newer"')
    dev.prints("newer 2")


def test_after_a_crash_the_next_save_starts_the_program_again(dev, app):
    edit(app, '"old"', "1 / 0")
    dev.logs("the program has exited with 1; it starts again at the next save")
    assert "ZeroDivisionError" in dev.stderr
    stays(lambda: "restarting" not in dev.stderr, 0.3)
    edit(app, "1 / 0", "(")
    wait_until(lambda: dev.stderr.count("it starts again") == 2, explain=dev.explain)
    edit(app, "return (", 'return "new"')
    dev.prints("new 1")


@pytest.mark.long
def test_a_patch_that_crashes_the_script_at_once_is_not_run_a_second_time(tmp_path, launch):
    """The patcher has a long file to read before it reports, and the crash comes first."""
    write(tmp_path / "long.py", "def unused():\n" + "    label()\n" * 20_000)
    loop = "print('up')\nwhile True: label(); time.sleep(0.001)\n"
    start = "import atexit, long, time\natexit.register(time.sleep, 2)\ndef label(): return 1\n"
    app, dev = write(tmp_path / "app.py", start + loop), launch("dev", "app.py")
    dev.prints("up")
    edit(app, "return 1", "return 1 / 0")
    dev.logs("it starts again at the next save")
    assert "restarting" not in dev.stderr
    dev.end()


def test_a_save_also_restarts_a_crashed_program_that_is_held(app, launch):
    edit(app, '"old"', "1 / 0")
    dev = launch("dev", "app.py", "--hold-on-error")
    dev.logs("ZeroDivisionError")
    edit(app, "1 / 0", '"new"')
    dev.prints("new 1")
    dev.end()


def test_a_function_that_only_start_up_has_called_restarts(tmp_path, launch):
    start = (
        "import time\ndef load(): return 'a1'\ndef both(): return 'b1'\nFIRST = load(), both()\n"
    )
    app = write(tmp_path / "app.py", f"{start}while True: print(*FIRST, both()); time.sleep(0.01)")
    dev = launch("dev", "app.py")
    dev.prints("a1 b1 b1")
    edit(app, "b1", "b2")
    dev.logs("app.py:4 has called both()")
    dev.prints("a1 b1 b2")
    edit(app, "a1", "a2")
    dev.prints("a2 b2 b2")
    dev.end()


def test_a_plugin_reloads_without_a_restart(dev, tmp_path):
    for text in ("one", "two"):
        write(tmp_path / "plugins/hello.py", saying(text, "class New: pass" * (text == "two")))
        dev.logs(f"generation {1 + (text == 'two')} is live")
    assert "restarting" not in dev.stderr


@pytest.mark.long
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGHUP])
def test_a_signal_ends_every_process(dev, number):
    pids = pids_of(dev)
    assert dev.end(number) != 0
    assert (any(map(is_running, pids)), runtime_files()) == (False, [])


@pytest.mark.long
@pytest.mark.process
def test_a_program_that_finishes_ends_dev_and_bad_usage_does_too(tmp_path):
    write(tmp_path / "app.py", "print('done')\n")
    done = run("dev", "app.py", cwd=tmp_path)
    assert (done.returncode, done.stdout) == (0, "done\n")
    missing = run("dev", "ap.py", cwd=tmp_path)
    assert (missing.returncode, "cannot read the script" in missing.stderr) == (2, True)
    signed = run("dev", "app.py", "--allowed-signers", "app.py", cwd=tmp_path)
    assert (signed.returncode, "unsigned saves" in signed.stderr) == (2, True)


ON_TERMINAL = """
import fcntl, os, signal, sys, termios
if os.getsid(0) != os.getpid():
    os.setsid()
os.dup2(os.open(sys.argv[1], os.O_RDWR), 0)
fcntl.ioctl(0, termios.TIOCSCTTY, 0)
signal.signal(signal.SIGINT, signal.SIG_DFL)
os.execv(sys.argv[2], sys.argv[2:])
"""
PROMPT = """
import termios, time, tty

class Shop:
    size = 1

print("size", Shop.size, "echo", bool(termios.tcgetattr(0)[3] & termios.ECHO))
tty.setcbreak(0)
try:
    print("ready", Shop.size)
    while True: time.sleep(0.01)
except KeyboardInterrupt:
    print("cancelled", Shop.size)
    while True: time.sleep(0.01)
"""


@pytest.mark.long
def test_on_a_terminal_ctrl_c_arrives_once_and_each_run_finds_the_modes_as_they_were(
    tmp_path, launch
):
    app, (keyboard, terminal) = write(tmp_path / "app.py", PROMPT), pty.openpty()
    try:
        command = [sys.executable, "-c", ON_TERMINAL, os.ttyname(terminal), *HOTPLUG]
        dev = launch("dev", "app.py", command=command)
        dev.prints("ready 1")
        os.write(keyboard, b"\x03")
        dev.prints("cancelled 1")
        stays(lambda: "KeyboardInterrupt" not in dev.stderr, 1.1)
        edit(app, "size = 1", "size = 2")
        dev.has_printed("size 2 echo True")
        dev.prints("ready 2")
        os.write(keyboard, b"\x03")
        dev.prints("cancelled 2")
        os.write(keyboard, b"\x03")
        assert dev.wait() == -signal.SIGINT
        assert termios.tcgetattr(terminal)[3] & termios.ECHO
    finally:
        os.close(keyboard)
        os.close(terminal)
