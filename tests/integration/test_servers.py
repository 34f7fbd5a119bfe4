"""Real servers on loopback."""

import http.client
import json
import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.common import free_port, needs, run, saying, wait_until, write
from support.operating import HOOKS, command, hosts, processes

WEB = """
import json, os
from hooks import greet
{start}

def body():
    sum(range(200_000))  # so that the other worker takes the next request
    return json.dumps([os.getpid(), greet()]).encode()

def wsgi(environ, respond):
    respond("200 OK", [])
    return [body()]

async def asgi(scope, receive, send):
    await send(dict(type="http.response.start", status=200))
    await send(dict(type="http.response.body", body=body()))
"""
GUNICORN = "gunicorn web:wsgi --workers 2 --bind 127.0.0.1:{port} --no-control-socket"
UVICORN = "uvicorn web:asgi --workers 2 --host 127.0.0.1 --port {port} --lifespan off"
JOB = "import hotplug\n@hotplug.background\ndef job(stop): stop.wait()"
PATCHED = "import gevent.monkey; gevent.monkey.patch_all()\n"
START = "import hotplug; hotplug.start()"


def get(port):
    """The pid of the worker that answers, and its greetings."""
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=30)
    try:
        connection.request("GET", "/")
        return json.load(connection.getresponse())
    except ConnectionError:
        return None, None
    finally:
        connection.close()


def all_answer(port, greetings, server):
    """Wait until both workers have answered, which they do only once they handle signals."""
    answers = {}

    def ask():
        with ThreadPoolExecutor(4) as pool:
            answers.update(reply for reply in pool.map(get, [port] * 4) if reply[0])
        return len(answers) == 2

    wait_until(ask, 60, server.explain)
    assert list(answers.values()) == [greetings] * 2


def all_have(field, value, count):
    return [p[field] for host in hosts() for p in host["plugins"]] == [value] * count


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
    assert "Traceback" not in server.stderr and "internal error" not in server.stderr


TASKS = """
import celery
from hooks import greet
{start}
folders = dict(data_folder_in="queue", data_folder_out="queue", control_folder="queue/control")
app = celery.Celery("tasks", broker="filesystem://localhost", broker_transport_options=folders)

@app.task
def record(path):
    with open(path, "w") as file:
        file.write(repr(greet()))
"""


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
