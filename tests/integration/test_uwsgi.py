"""uWSGI, which forks its workers from C."""

import os
import signal
import sys

import pytest

from support.common import free_port, saying, wait_until, write
from support.operating import HOOKS, command, processes
from support.servers import START, WEB, all_answer, all_have
from support.workers import NOTE, notes

pytestmark = pytest.mark.slow

UWSGI = os.path.join(os.path.dirname(sys.executable), "uwsgi")
JOBS = (
    NOTE
    + """
@hotplug.background
def job(stop):
    note("job")
    stop.wait()
    note("stopped")
"""
)
OWN_HOOK = NOTE + "import uwsgi; uwsgi.post_fork_hook = lambda: note('forked')\n"


@pytest.fixture
def serve(launch, tmp_path):
    def start(*flags, app=START):
        if not os.path.exists(UWSGI):
            pytest.skip("uWSGI has no build for this Python")
        write(tmp_path / "hooks.py", HOOKS)
        write(tmp_path / "web.py", WEB.format(start=app))
        write(tmp_path / "plugins/hello.py", saying("one", JOBS))
        port = free_port()
        line = f"--processes 2 --die-on-term --module web:wsgi --http-socket 127.0.0.1:{port}"
        server = launch(*line.split(), "--virtualenv", sys.prefix, *flags, command=[UWSGI])
        all_answer(port, ["one"], server)
        return server, port

    return start


@pytest.mark.parametrize("flags", ["", "--threads 2", "--lazy-apps", "--py-call-uwsgi-fork-hooks"])
def test_workers_follow_saves_and_commands_and_exit_promptly(serve, tmp_path, flags):
    server, port = serve("--master", *flags.split())
    pids = processes(2, server.explain)
    wait_until(lambda: sorted(notes(tmp_path)) == [("job", pid) for pid in sorted(pids)])
    for number, word in enumerate(["two", "three"], 2):
        write(tmp_path / "plugins/hello.py", saying(word, JOBS))
        wait_until(lambda n=number: all_have("generation", n, 2), explain=server.explain)
    all_answer(port, ["three"], server)
    assert command("rollback", "hello").exit_code == 0
    os.kill(pids[0], signal.SIGKILL)
    wait_until(lambda: pids[0] not in processes(2, server.explain))
    all_answer(port, ["two"], server)
    assert server.end(signal.SIGINT) == 0
    assert "NO MERCY" not in server.stderr and "Traceback" not in server.stderr


def test_a_graceful_reload_stops_the_jobs(serve, tmp_path):
    server, port = serve("--master")
    pids = processes(2, server.explain)
    wait_until(lambda: len(notes(tmp_path)) == 2)
    server.popen.send_signal(signal.SIGHUP)
    wait_until(lambda: {("stopped", pid) for pid in pids} <= set(notes(tmp_path)))
    wait_until(lambda: not set(pids) & set(processes(2, server.explain)))
    all_answer(port, ["one"], server)


def test_workers_follow_without_a_master(serve, tmp_path):
    server, port = serve()
    write(tmp_path / "plugins/hello.py", saying("two"))
    wait_until(lambda: all_have("generation", 2, 2), explain=server.explain)
    all_answer(port, ["two"], server)


@pytest.mark.parametrize("app", [OWN_HOOK + START, f"{START}\n{OWN_HOOK}"], ids=["before", "after"])
def test_the_app_s_own_fork_hook_still_runs(serve, tmp_path, app):
    server, _ = serve("--master", app=app)
    pids = processes(2, server.explain)
    assert sorted(pid for text, pid in notes(tmp_path) if text == "forked") == sorted(pids)
