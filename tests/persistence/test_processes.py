"""Real processes on one state folder: kills, a full disk, and each kind of worker."""

import fcntl
import json
import os
import random
import resource
import signal
import sys
import time

import pytest

from support.common import free_port, run, saying, states, wait_until, write
from support.operating import APP, HOOKS, command, hosts, processes
from support.restarts import BROKEN, history, mentions
from support.servers import GUNICORN, START, WEB, all_answer
from support.trust import Site, needs_ssh_keygen

SERVE = ("serve", "app:main", "--state-dir", "state", "--no-group")
UWSGI = os.path.join(os.path.dirname(sys.executable), "uwsgi")
EDITOR = """
import itertools, os, sys, hotplug
from pathlib import Path

host = hotplug.start(state_dir="state", name="shop", watch=False, control=False, group=None)
name, first = sys.argv[1], int(sys.argv[2])
for number in itertools.count(first):
    Path(f"{name}.new").write_text(sys.argv[3].replace("NUMBER", str(number)) + "#" * 50_000)
    os.rename(f"{name}.new", f"plugins/{name}.py")
    host.reload(name)
    print(number)
"""
POOL = """
import multiprocessing, sys
from hooks import greet

def work(_):
    return greet()

def main():
    with multiprocessing.get_context(sys.argv[1]).Pool(1) as pool:
        print(greet(), pool.apply(work, [0]))
"""


@pytest.fixture
def serve(launch, tmp_path):
    write(tmp_path / "app.py", APP)

    def start(*more):
        (process := launch(*SERVE, *more)).prints("running")
        return process

    return start


def save(folder, **sources):
    for name, source in sources.items():
        write(folder / f"plugins/{name}.py", source)
    return command("reload")


def conditions():
    return {each["name"]: (each["state"], each["rolled_back"]) for each in hosts()[0]["plugins"]}


def test_a_command_that_has_returned_outlasts_a_kill(serve, tmp_path):
    process = serve()
    save(tmp_path, a=saying("good"), b=saying("b"), c=saying("c"))
    save(tmp_path, a=saying("bad"), c=BROKEN)
    command("rollback", "a")
    command("disable", "b")
    process.end(signal.SIGKILL)
    serve().logs("b: still disabled")
    assert conditions() == {"a": ("live", True), "b": ("disabled", False), "c": ("stale", False)}


def test_a_save_is_stored_with_no_command(serve, program, tmp_path):
    process = serve()
    write(tmp_path / "plugins/a.py", saying("good"))
    wait_until(lambda: program.has_stored("a"))
    process.end(signal.SIGKILL)
    write(tmp_path / "plugins/a.py", BROKEN)
    serve()
    assert conditions() == {"a": ("stale", False)}


def test_check_judges_the_files_alone(serve, tmp_path):
    process = serve()
    save(tmp_path, a=saying("good"))
    command("disable", "a")
    process.end()
    write(tmp_path / "plugins/a.py", BROKEN)
    done = run("check", *SERVE[1:], "--json", cwd=tmp_path)
    assert json.loads(done.stdout)["hosts"][0]["plugins"][0]["state"] == "failed"


@pytest.mark.parametrize("rounds", [2, pytest.param(20, marks=pytest.mark.slow)])
def test_writers_killed_at_any_moment_lose_nothing_stored(launch, program, logged, rounds):
    chance = random.Random(rounds)
    program.folder.mkdir()
    for turn in range(rounds):
        arguments = ([name, turn * 1_000_000, saying("NUMBER")] for name in "ab")
        editors = [launch("-c", EDITOR, *each, command=[sys.executable]) for each in arguments]
        wait_until(lambda: all(each.out for each in editors), explain=editors[0].explain)  # noqa: B023
        for editor in editors:
            time.sleep(chance.uniform(0, 0.2))
            editor.end(signal.SIGKILL)
            assert "state" not in editor.stderr
        program.start({"a.py": BROKEN, "b.py": BROKEN}, name="shop")
        for editor, answer in zip(editors, program.greet(), strict=True):
            assert int(answer) - int(editor.out[-1]) in (0, 1)
        assert "cannot use" not in command("history", "a", "--diff").output
        program.stop()
    assert not mentions(logged, "damaged")


@pytest.mark.skipif(sys.platform != "linux", reason="needs prlimit")
def test_a_full_disk_loses_nothing_stored_and_the_rest_is_stored_later(serve, program, tmp_path):
    def limit_files(process, size):
        resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))

    process = serve()
    save(tmp_path, a=saying("one"), b=saying("b"))
    before = program.stored_bytes()
    limit_files(process, 10)
    assert save(tmp_path, a=saying("two")).exit_code == 0
    assert "will not outlast a restart" in command("disable", "b").stderr
    assert program.stored_bytes() == before
    limit_files(process, resource.RLIM_INFINITY)
    wait_until(lambda: program.stored()["b"]["disabled"])
    process.end()
    assert process.stderr.count("will not outlast a restart") == 1
    serve()
    assert len(history()) == 2 and conditions()["b"] == ("disabled", False)


def test_a_writer_that_hangs_with_the_lock_holds_up_no_start(serve, program, tmp_path):
    process = serve()
    save(tmp_path, a=saying("a"))
    command("disable", "a")
    process.end()
    with open(program.state / "lock", "w") as lock:
        fcntl.lockf(lock, fcntl.LOCK_EX)
        serve()
        assert conditions() == {"a": ("disabled", False)}


@pytest.mark.process
@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_workers_start_on_what_their_parent_has_restored(program, tmp_path, method):
    host = program.start({"a.py": saying("a1"), "b.py": saying("b"), "c.py": saying("c")}, name="x")
    host.write("a.py", saying("a2"))
    host.rollback("a")
    host.disable("b")
    program.stop()
    write(tmp_path / "hooks.py", HOOKS)
    write(tmp_path / "app.py", POOL)
    write(program.folder / "c.py", BROKEN)
    done = run(*SERVE, "--name", "x", "--", method, cwd=tmp_path)
    assert done.stdout == "['a1', 'c'] ['a1', 'c']\n", done.stderr
    assert states(program.start(name="x")) == {"a": "live", "b": "disabled", "c": "stale"}


@pytest.mark.slow
@needs_ssh_keygen
@pytest.mark.parametrize("is_signed", [False, True])
@pytest.mark.parametrize("has_parent", [False, True])
def test_gunicorns_workers_agree_after_a_restart(launch, tmp_path, has_parent, is_signed):
    site, port = Site(tmp_path, None), free_port()
    write(tmp_path / "hooks.py", HOOKS)
    write(tmp_path / "web.py", WEB.format(start="" if has_parent else START))
    server, *words = GUNICORN.format(port=port).split()
    env = {"HOTPLUG_STATE_DIR": "state", "HOTPLUG_CANARY": "0.5", "HOTPLUG_AUTO_PROMOTE": "0"}
    env |= {"HOTPLUG_ALLOWED_SIGNERS": "signers"} if is_signed else {}

    def start():
        if has_parent:
            process = launch("serve", "-m", server, "--", *words, env=env)
        else:
            process = launch("-m", server, *words, command=[sys.executable], env=env)
        return process, processes(2 + has_parent, process.explain)

    site.release(1, c=saying("c1"))
    process, _ = start()
    site.release(1, a=saying("bad"), c=saying("c1"))
    for order in ("reload", "promote a", "rollback a", "disable b"):
        assert command(*order.split()).exit_code == 0
    site.release(1, a=saying("bad"), c=saying("rejected"))
    command("reload")
    command("rollback", "c")
    all_answer(port, ["a1", "c1"], process)
    process.close()

    process, pids = start()
    all_answer(port, ["a1", "c1"], process)
    command("enable", "b")
    os.kill(pids[-1], signal.SIGKILL)
    wait_until(lambda: pids[-1] not in processes(2 + has_parent, process.explain))
    all_answer(port, ["a1", "b1", "c1"], process)
    found = [(p["state"], p["rolled_back"]) for host in hosts() for p in host["plugins"]]
    assert found == [("live", True), ("live", False), ("stale", False)] * (2 + has_parent)


@pytest.mark.slow
@pytest.mark.skipif(not os.path.exists(UWSGI), reason="uWSGI has no build for this Python")
def test_a_new_uwsgi_worker_drops_what_its_master_restored_if_that_has_ended(
    launch, program, tmp_path
):
    host = program.start({f"{name}.py": saying(f"{name}1") for name in "abc"}, name="x")
    host.write("a.py", saying("a2"))
    host.rollback("a")
    host.disable("b")
    host = program.start({"c.py": saying("c2")}, name="x", canary=0.1)
    host.rollback("c")
    program.stop()
    write(tmp_path / "hooks.py", HOOKS)
    write(tmp_path / "web.py", WEB.format(start=START))
    port, env = free_port(), {"HOTPLUG_STATE_DIR": "state", "HOTPLUG_NAME": "x"}
    line = f"--master --processes 2 --module web:wsgi --http-socket 127.0.0.1:{port}"
    server = launch(*line.split(), "--virtualenv", sys.prefix, command=[UWSGI], env=env)
    all_answer(port, ["a1", "c1"], server)
    pids = processes(2, server.explain)
    for order in ("reload a", "enable b", "reload c"):
        assert command(*order.split()).exit_code == 0
    os.kill(pids[0], signal.SIGKILL)
    wait_until(lambda: pids[0] not in processes(2, server.explain))
    all_answer(port, ["a2", "b1", "c2"], server)
