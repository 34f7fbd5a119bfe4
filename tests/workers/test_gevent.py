"""gevent replaces the locks of `threading`, and gives greenlets' ids in place of threads'."""

import signal
import sys

import pytest

from support.common import needs, run, saying, write

pytestmark = pytest.mark.process

PATCH = "import gevent.monkey; gevent.monkey.patch_all()"
START = "import hotplug; host = hotplug.start(watch=False, control=False)"
RELOADING = """
import pathlib, sys

def acquire(lock, *arguments, usual=gevent.thread.LockType.acquire, **options):
    caller = sys._getframe(1)
    while caller.f_globals["__name__"] == "threading" and caller.f_back:
        caller = caller.f_back
    if caller.f_globals["__name__"].startswith("hotplug"):
        print("a lock of gevent's in", caller.f_code.co_qualname)
    return usual(lock, *arguments, **options)

gevent.thread.LockType.acquire = gevent.thread.LockType.__enter__ = acquire

@hotplug.hookpoint(historic=True)
def greet(name="world"): ...

sys.setswitchinterval(1e-6)
path = pathlib.Path("plugins/hello.py")
for version in range(10):
    path.write_text(path.read_text().replace(f"v{version}'", f"v{version + 1}'"))
    host.sync()
    assert greet() == [f"v{version + 1}"] and host.status().plugin("hello").state == "live"
host.attach("stacks").wait()
host.stop()
print("done")
"""
JOB = "import hotplug\n@hotplug.background\ndef job(stop):\n    while not stop.wait(0.01): pass"
SLOW_FACTORY = """
import time, hotplug

def make():
    time.sleep(0.1)
    return object()

@hotplug.hookimpl
def greet():
    return hotplug.keep("slow", make)
"""
SLOW_MODULE = "import time\ntime.sleep(0.1)\nVALUE = object()"
IMPORTING = """
import hotplug

@hotplug.hookimpl
def greet():
    return __import__("_" + "slow".lower(), globals()).VALUE
"""
TOGETHER = """
@hotplug.hookpoint(errors="raise")
def greet(): ...

calls = gevent.joinall([gevent.spawn(greet) for _ in range(5)], raise_error=True)
print(len({id(call.value[0]) for call in calls}))
"""
STARTING = """
import hotplug

@hotplug.hookpoint
def greet(name="world"): ...

def first_use():
    hotplug.start(watch=False, control=False)
    return greet()

print([call.value for call in gevent.joinall([gevent.spawn(first_use) for _ in range(3)])])
"""
SPAWNING_JOB = """
import gevent

@hotplug.background
def job(stop):
    gevent.joinall([gevent.spawn(greet) for _ in range(2)], raise_error=True)
    open("done", "w").close()
"""
# Before 3.13, an interrupt can skip the `finally` of a `try` that opens with a one-line loop.
SPINNING = """
import hotplug

def spin(x):
    while True: abs(x)

@hotplug.hookimpl
def double(x):
    try:
        spin(x)
    finally:
        open("ended", "w").close()
"""
TUNING = """
import os

@hotplug.hookpoint(firstresult=True, workload=type)
def double(x): return 2 * x

[drop] = host.tune(double, [(1,)], timeout=1).dropped
while not os.path.exists("ended"): gevent.sleep(0.01)
print(drop.reason)
"""
RELOADING_A_HANG = """
import os, shutil

shutil.copy("bad.py", "plugins/bad.py")
host.sync()
while not os.path.exists("ended"): gevent.sleep(0.01)
print(host.status().plugin("bad").problem.line)
"""
SLOW_TO_START = """
import logging, os

class Noting(logging.Handler):
    def emit(self, record):
        print(record.getMessage())
        open("named", "w").close()

logging.getLogger("hotplug").addHandler(Noting(logging.WARNING))
"""
CLEANING_UP = "@hotplug.on_unload\ndef close(): print('closed', flush=True)"
TERMINATED = "import os, signal; os.kill(os.getpid(), signal.SIGTERM); gevent.sleep(60)"
NAMING = """
import threading, time

@hotplug.hookpoint
def greet(name="world"): ...

(stacks := host.attach("stacks")).wait()
print(*(each["name"] for each in stacks.result["threads"] if not each["own"]))
with host.attach("trace", target="greet") as trace:
    gevent.spawn(greet).get()
    gevent.spawn(lambda: (threading.current_thread(), greet())).get()
print(*{call["thread"] for call in trace})
with host.attach("profile") as profile:
    end = time.thread_time() + 0.3
    while time.thread_time() < end: pass
print(*(track.name for track in profile.result.tracks))
"""
either_order = pytest.mark.parametrize(
    "opening", [f"{PATCH}\n{START}", f"{START}\n{PATCH}"], ids=["patched first", "started first"]
)


def program(source, folder, code=0, **env):
    needs("gevent")
    env["HOTPLUG_TUNING_CACHE"] = "cache.json"
    result = run("-c", source, command=[sys.executable], cwd=folder, env=env)
    assert result.returncode == code, result.stderr
    return result.stdout


@either_order
def test_no_thread_of_the_host_waits_on_a_lock_of_gevents(tmp_path, opening):
    write(tmp_path / "plugins/hello.py", saying("v0", JOB))
    assert program(opening + RELOADING, tmp_path) == "done\n"


@either_order
@pytest.mark.parametrize("plugin", [SLOW_FACTORY, IMPORTING], ids=["keep", "import"])
def test_greenlets_wait_for_the_one_that_makes_a_value(tmp_path, opening, plugin):
    write(tmp_path / "plugins/hello.py", plugin)
    write(tmp_path / "plugins/_slow.py", SLOW_MODULE)
    assert program(opening + TOGETHER, tmp_path) == "1\n"


def test_no_greenlet_gets_a_host_that_another_is_still_starting(tmp_path):
    write(tmp_path / "plugins/hello.py", saying("hi", "import time; time.sleep(0.1)"))
    assert program(PATCH + STARTING, tmp_path) == "[['hi'], ['hi'], ['hi']]\n"


def test_greenlets_of_a_job_wait_for_each_other(tmp_path):
    write(tmp_path / "plugins/hello.py", SLOW_FACTORY + SPAWNING_JOB)
    waiting = "while not pathlib.Path('done').exists(): gevent.sleep(0.01)\nprint('done')"
    source = f"{PATCH}\nimport pathlib; gevent.sleep(0.01)\n{START}\n{waiting}"
    assert program(source, tmp_path) == "done\n"


@pytest.mark.long
def test_a_strategy_that_hangs_is_named_and_ended(tmp_path):
    write(tmp_path / "plugins/bad.py", SPINNING)
    assert program(f"{PATCH}\n{START}{TUNING}", tmp_path).endswith("at plugins/bad.py:4\n")


@pytest.mark.long
@either_order
def test_a_load_that_spins_is_named_and_ended(tmp_path, opening):
    write(tmp_path / "plugins/hello.py", saying("hi"))
    write(tmp_path / "bad.py", SPINNING + "double(1)")
    assert program(opening + RELOADING_A_HANG, tmp_path, HOTPLUG_LOAD_TIMEOUT="2") == "4\n"


@pytest.mark.long
@either_order
def test_a_load_that_sleeps_is_named(tmp_path, opening):
    write(tmp_path / "plugins/hello.py", saying("hi"))
    write(tmp_path / "bad.py", "import time\nopen('ended', 'w').close(); time.sleep(600)")
    assert program(opening + RELOADING_A_HANG, tmp_path, HOTPLUG_LOAD_TIMEOUT="2") == "2\n"


@pytest.mark.long
def test_a_strategy_that_sleeps_is_named(tmp_path):
    sleeping = "import time; open('ended', 'w').close(); time.sleep(600)"
    write(tmp_path / "plugins/bad.py", SPINNING.replace("while True: abs(x)", sleeping))
    assert program(f"{PATCH}\n{START}{TUNING}", tmp_path).endswith("at plugins/bad.py:4\n")


@pytest.mark.parametrize("pause", ["pass", "time.sleep(0.1)"])
def test_a_load_that_holds_up_the_start_is_named(tmp_path, pause):
    write(
        tmp_path / "plugins/slow.py", f"import os, time\nwhile not os.path.exists('named'): {pause}"
    )
    said = program(PATCH + SLOW_TO_START + START, tmp_path, HOTPLUG_LOAD_TIMEOUT="0.5")
    assert "plugins/slow.py:2" in said


@either_order
def test_clean_ups_run_on_sigterm(tmp_path, opening):
    write(tmp_path / "plugins/hello.py", saying("hi", f"import hotplug\n{CLEANING_UP}"))
    assert program(f"{opening}\n{TERMINATED}", tmp_path, -signal.SIGTERM) == "closed\n"


@either_order
@pytest.mark.long
def test_instruments_know_the_names_of_threads(tmp_path, opening):
    write(tmp_path / "plugins/hello.py", saying("hi"))
    assert program(opening + NAMING, tmp_path) == "MainThread\n" * 3


def test_a_thread_leaves_gevent_no_callback_to_run_during_the_exit(tmp_path):
    needs("gevent")
    job = """
        import greenlet, hotplug, probe, weakref

        @hotplug.background
        def job(stop):
            references = weakref.getweakrefs(greenlet.getcurrent())
            probe.found = [each for each in references if each.__callback__]
    """
    write(tmp_path / "plugins/job.py", job)
    write(tmp_path / "probe.py", "found = None")
    waiting = "import probe, time\nwhile probe.found is None: time.sleep(0.01)"
    program = "\n".join([PATCH, START, waiting, "print(probe.found)"])
    assert run("-c", program, cwd=tmp_path, command=[sys.executable]).stdout == "[]\n"
