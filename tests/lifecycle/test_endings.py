"""Clean-ups when a process ends in the middle of things."""

import signal
import sys

import pytest

from support.common import answering, run, write

pytestmark = pytest.mark.process

DECLARE = """
import asyncio, os, signal, sys, threading, time, hotplug
@hotplug.hookpoint(errors="raise")
def greet(name): ...
@hotplug.hookpoint
async def fetch(): ...
"""
CLEAN_UP = "import asyncio, threading, time, hotplug\nhotplug.on_unload(lambda: print('cleaned'))\n"


def program(tmp_path, source, plugin):
    write(tmp_path / "app.py", DECLARE + source)
    write(tmp_path / "plugins" / "p.py", CLEAN_UP + plugin)


def test_an_async_main_does_not_wait_for_the_calls_of_tasks_that_it_leaves(tmp_path):
    main = "async def main(): task = asyncio.create_task(fetch()); await asyncio.sleep(0.05)"
    program(tmp_path, main, "@hotplug.hookimpl\nasync def fetch(): await asyncio.sleep(600)")
    done = run("serve", "app:main", "--drain-timeout", "600", cwd=tmp_path)
    assert (done.stdout, done.stderr) == ("cleaned\n", "hotplug: live: p\n")


def test_a_thread_that_a_clean_up_stops_does_not_hold_up_the_exit(tmp_path):
    own = "def main(): threading.Timer(0.3, lambda: print(greet(1))).start()"
    plugin = "stop = threading.Event()\nthreading.Thread(target=stop.wait).start()\n"
    program(tmp_path, own, plugin + "hotplug.on_unload(stop.set)" + answering("stop.is_set()"))
    assert run("serve", "app:main", cwd=tmp_path).stdout == "[False]\ncleaned\n"


def test_an_async_clean_up_at_exit_can_use_threads(tmp_path):
    plugin = "@hotplug.on_unload\nasync def f(): print(await asyncio.to_thread(str, 'awaited'))"
    program(tmp_path, "def main(): asyncio.run(asyncio.to_thread(str))", plugin)
    assert run("serve", "app:main", cwd=tmp_path).stdout == "awaited\ncleaned\n"


@pytest.mark.parametrize(
    ("otherwise", "code"),
    [("signal.signal(n, signal.SIG_DFL); os.kill(os.getpid(), n)", -15), ("pass", 0)],
)
def test_a_handler_that_calls_the_one_before_it_ends_as_it_would_have(tmp_path, otherwise, code):
    main = f"""
def main():
    def handle(n, frame):
        if callable(previous): previous(n, frame)
        else: {otherwise}
    previous = signal.signal(signal.SIGTERM, handle)
    signal.raise_signal(signal.SIGTERM)
    print("carried on")
"""
    program(tmp_path, main, "")
    done = run("serve", "app:main", cwd=tmp_path)
    assert (done.returncode, done.stdout) == (code, "carried on\n" * (not code) + "cleaned\n")


def test_after_sigterm_no_call_reaches_what_has_been_cleaned_up(tmp_path, launch):
    plugin = "hotplug.on_unload(lambda: time.sleep(0.3))\nOPEN = [1]\nhotplug.on_unload(OPEN.clear)"
    loop = "def main():\n  print('ready')\n  while True: assert greet(1) == [1]"
    program(tmp_path, loop, plugin + answering("time.sleep(0.01) or OPEN[0]"))
    served = launch("serve", "app:main")
    served.prints("ready")
    assert (served.end(), served.out) == (-signal.SIGTERM, ["ready", "cleaned"])
    assert "Error" not in served.stderr


@pytest.mark.long
def test_a_clean_up_may_need_a_lock_that_the_signalled_thread_holds(tmp_path):
    main = "LOCK = threading.Lock()\ndef main():\n  with LOCK: signal.raise_signal(15)\n"
    main += "  time.sleep(60)"
    program(tmp_path, main, "import app\nhotplug.on_unload(app.LOCK.acquire)")
    done = run("serve", "app:main", "--drain-timeout", "600", cwd=tmp_path)
    assert (done.returncode, done.stdout) == (-signal.SIGTERM, "cleaned\n")


@pytest.mark.long
def test_a_clean_up_that_holds_up_the_exit_is_named(tmp_path, launch):
    program(tmp_path, "hotplug.start()", "hotplug.on_unload(lambda: input())")
    ending = launch("app.py", command=[sys.executable])
    ending.logs("p: a clean-up of generation 1 is still running after 2 s")
    print(file=ending.popen.stdin, flush=True)
    assert (ending.wait(), ending.out) == (0, ["cleaned"])


def test_sigterm_at_the_start_of_the_exit_loses_no_clean_up(tmp_path):
    main = """
hotplug.start()
def signal_at_stop(frame, event, _):
    if frame.f_code.co_name == "stop":
        sys.setprofile(None)
        signal.raise_signal(signal.SIGTERM)
sys.setprofile(signal_at_stop)
"""
    write(tmp_path / "app.py", "import hotplug, signal, sys" + main)
    write(tmp_path / "plugins/p.py", CLEAN_UP)
    done = run("app.py", cwd=tmp_path, command=[sys.executable])
    assert (done.stdout, done.returncode) == ("cleaned\n", -signal.SIGTERM)
