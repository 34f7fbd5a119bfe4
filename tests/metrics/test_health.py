"""`host.health()` and `hotplug health`."""

import gc
import json
import os
import signal
import time

import pytest

from support.common import answering, declare_greet, saying, wait_until, write
from support.manual import block_with
from support.monitoring import kinds
from support.operating import HOOKS, command, processes

FORKS = (
    HOOKS
    + """
def main():
    import os, time
    if os.fork() == 0:
        while not os.path.exists("differ"):
            time.sleep(0.01)
        hotplug.start().disable("a")
    time.sleep(600)
"""
)


def reported(*arguments):
    result = command("health", "--json", *arguments)
    found = json.loads(result.stdout)
    assert result.exit_code == (not found["ok"]) == bool(found["problems"])
    return [(each["kind"], each["plugin"], each["pid"]) for each in found["problems"]]


def test_a_healthy_program_prints_nothing(host, greet):
    host.write("a.py", saying("hi"))
    host.write("off.py", saying("hi"))
    host.disable("off")
    assert (command("health").exit_code, command("health").output) == (0, "")
    assert reported() == [] and host.health() and host.health().problems == []


def test_broken_updates_are_unhealthy_but_ready(host, greet):
    host.write("old.py", saying("hi"))
    host.write("old.py", "raise ValueError('two\\nlines')")
    host.write("new.py", "def broken(:")
    host.write("needy.py", "# /// script\n# dependencies = ['not-installed-here']\n# ///\n")
    expected = [("waiting", "needy"), ("failed", "new"), ("stale", "old")]
    assert kinds(host.health()) == expected and not host.health()
    assert reported() == [(*each, os.getpid()) for each in expected]
    lines = command("health").stdout.splitlines()
    assert len(lines) == 3 and "two; lines" in lines[2] and "old.py:1" in lines[2]
    assert reported("--ready") == [] and host.health(ready=True).ok


def test_an_unanswered_required_hook_point_is_not_ready(host):
    declare_greet(host, required=True)
    assert reported("--ready") == [("required", None, os.getpid())]
    assert "greet" in host.health().problems[0].message
    host.write("a.py", saying("hi"))
    assert reported() == []


def test_the_route_in_the_manual(host):
    exec(block_with("monitoring.md", "def healthz"), names := {"host": host})
    assert names["healthz"]() == ({"ok": True, "problems": []}, 200)
    declare_greet(host, required=True)
    assert names["healthz"]()[1] == 503


def test_a_refused_folder_is_reported(host, greet):
    host.write("a.py", saying("hi")).parent.chmod(0o777)
    host.sync()
    assert "chmod" in command("health").stdout and reported("--ready") == []


def test_errors_count_among_the_serving_generations_last_calls(make_host):
    host = make_host(metrics=True).start()
    greet = declare_greet(host)
    host.write("a.py", answering("1 / name"))
    list(map(greet, [1] * 500 + [0] * 10))
    assert host.health().ok and not host.health(max_errors=0.05).ok
    greet(0)
    assert "a: 11 of its last 100 calls raised" in command("health").stdout
    assert reported("--max-errors", "20%") == reported("--max-errors", "0.11") == []
    list(map(greet, [1] * 89))
    assert kinds(host.health()) == [("errors", "a")]
    greet(1)
    assert host.health().ok
    list(map(greet, [0] * 50))
    host.reload("a")
    greet(1)
    assert host.health().ok


@pytest.mark.parametrize("share", ["10", "-1", "nan", "many", ""])
def test_a_bad_share_is_refused(host, share):
    result = command("health", "--max-errors", share)
    assert result.exit_code == 2 and "0.1 or 10%" in result.stderr


def test_it_neither_collects_nor_sleeps(host, greet, probe, monkeypatch):
    for number in range(2):
        host.write("a.py", saying(number, "import probe; probe.note(lambda: 0)"))
    wait_until(lambda: host.status().plugin("a").lingering)
    monkeypatch.setattr(gc, "collect", lambda *_: probe.note("collect"))
    monkeypatch.setattr(time, "sleep", lambda _: probe.note("sleep"))
    assert all(host.health() for _ in range(20)) and len(probe.seen) == 2


def test_nothing_running_is_neither_healthy_nor_ready(make_host):
    assert kinds(make_host().health(ready=True)) == [("not-running", None)]
    assert reported("--ready") == [("not-running", None, None)]
    assert command("health").exit_code == 1


@pytest.mark.long
def test_workers_that_are_frozen_or_disagree(launch, tmp_path):
    write(tmp_path / "app.py", FORKS)
    write(tmp_path / "plugins/a.py", saying("hi"))
    _, worker = processes(2, launch("serve", "app:main").explain)
    assert reported() == []
    os.kill(worker, signal.SIGSTOP)
    assert reported() == [("unanswered", None, worker)]
    os.kill(worker, signal.SIGCONT)
    write(tmp_path / "differ", "")
    assert wait_until(reported) == [("disagreement", "a", None)]
    assert reported("--ready") == []
