"""Real servers on loopback."""

import os
import signal
import sys

import pytest

from support.common import free_port, needs, run, saying, wait_until, write
from support.operating import HOOKS, command, hosts, processes
from support.servers import GUNICORN, JOB, PATCHED, START, TASKS, UVICORN, WEB, all_answer, all_have


@pytest.mark.long
@pytest.mark.parametrize(
    ("line", "start", "count"),
    [
        (GUNICORN, "", 3),
        (GUNICORN + " --preload", "", 3),
        (GUNICORN + " -k gevent", "", 3),
        (UVICORN, "", 3),
        (GUNICORN, START, 2),
        (GUNICORN + " --preload", START, 3),
        (GUNICORN + " -k gevent", START, 2),
        (GUNICORN + " -k gevent --preload", PATCHED + START, 3),
        (UVICORN, START, 2),
    ],
    ids=[
        *(f"serve-{name}" for name in ("gunicorn", "preload", "gevent", "uvicorn")),
        *(f"start-{name}" for name in ("gunicorn", "preload", "gevent", "patched", "uvicorn")),
    ],
)
def test_every_worker_of_a_web_server_follows(launch, tmp_path, line, start, count):
    if "gevent" in line:
        needs("gevent")
    write(tmp_path / "hooks.py", HOOKS)
    write(tmp_path / "web.py", WEB.format(start=start))
    write(tmp_path / "plugins/hello.py", saying("one", JOB))
    port = free_port()
    module, *arguments = line.format(port=port).split()
    if start:
        # With or without hotplug, gunicorn never replaces a worker once gevent has taken over
        # SIGCHLD in its first process. This is gevent's switch against that.
        env = {"GEVENT_NOWAITPID": "1"} if PATCHED in start else {}
        server = launch("-m", module, *arguments, command=[sys.executable], env=env)
    else:
        server = launch("serve", "-m", module, "--", *arguments)
    pids = processes(count, server.explain)
    all_answer(port, ["one"], server)
    write(tmp_path / "plugins/hello.py", saying("two", JOB))
    wait_until(lambda: all_have("generation", 2, count), explain=lambda: (hosts(), server.stderr))
    all_answer(port, ["two"], server)
    assert command("rollback", "hello").exit_code == 0
    all_answer(port, ["one"], server)
    os.kill(pids[-1], signal.SIGKILL)
    wait_until(lambda: pids[-1] not in processes(count, server.explain))
    wait_until(lambda: all_have("rolled_back", True, count), explain=hosts)
    all_answer(port, ["one"], server)
    assert server.end() == 0, server.stderr
    assert "Traceback" not in server.stderr and "internal error" not in server.stderr, server.stderr


@pytest.mark.long
@pytest.mark.parametrize("start", ["", START], ids=["serve", "start"])
def test_every_process_of_a_celery_worker_follows(launch, tmp_path, start):
    write(tmp_path / "hooks.py", HOOKS)
    write(tmp_path / "tasks.py", TASKS.format(start=start))
    write(tmp_path / "plugins/hello.py", saying("one"))
    (tmp_path / "queue").mkdir()
    arguments = ["-A", "tasks", "worker", "--pool=prefork", "-c2", "--without-mingle"]
    if start:
        worker = launch("-m", "celery", *arguments, command=[sys.executable])
    else:
        worker = launch("serve", "-m", "celery", "--", *arguments)
    processes(3, worker.explain)
    write(tmp_path / "plugins/hello.py", saying("two"))
    wait_until(lambda: all_have("generation", 2, 3), explain=worker.explain)
    run("-c", "import tasks; tasks.record.delay('out')", cwd=tmp_path, command=[sys.executable])
    out = tmp_path / "out"
    wait_until(lambda: out.exists() and out.read_text() == "['two']", 60, worker.explain)
    assert worker.end() == 0, worker.stderr


def test_a_slow_load_does_not_keep_uvicorn_s_workers_from_answering_its_pings(launch, tmp_path):
    """The plugin ends its load in a worker only once that worker's answering thread exists."""
    waits = """
        import multiprocessing, threading, time
        while multiprocessing.current_process().name != "MainProcess":
            if any("always_pong" in thread.name for thread in threading.enumerate()):
                break
            time.sleep(0.05)
    """
    write(tmp_path / "hooks.py", HOOKS)
    write(tmp_path / "web.py", WEB.format(start=""))
    write(tmp_path / "plugins/hello.py", saying("one", waits))
    port = free_port()
    server = launch("serve", "-m", "uvicorn", "--", *UVICORN.format(port=port).split()[1:])
    all_answer(port, ["one"], server)
    assert "died" not in server.stderr


@pytest.mark.slow
def test_uvicorn_keeps_workers_whose_plugin_takes_eight_seconds_to_load(launch, tmp_path):
    write(tmp_path / "hooks.py", HOOKS)
    write(tmp_path / "web.py", WEB.format(start=""))
    write(tmp_path / "plugins/hello.py", saying("one", "import time\ntime.sleep(8)"))
    port = free_port()
    server = launch("serve", "-m", "uvicorn", "--", *UVICORN.format(port=port).split()[1:])
    all_answer(port, ["one"], server)
    assert "died" not in server.stderr
