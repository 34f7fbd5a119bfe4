"""Workers that each call `hotplug.start()`, under a supervisor that has no host."""

import json
import os
import signal
import sys
from pathlib import Path

import pytest

from hotplug.control import client

from support.common import saying, stays, wait_until, write
from support.operating import HOOKS, command, hosts, processes, runtime_files

SUPERVISOR = """
import multiprocessing, os, sys, time

def work(settings):
    import hotplug
    from hooks import greet
    hotplug.start(**settings)
    os.write(1, f"{os.getpid()} {greet()}\\n".encode())
    time.sleep(600)

if __name__ == "__main__":
    for line in sys.stdin:
        if sys.argv[1] == "spawn":
            multiprocessing.get_context("spawn").Process(target=work, args=[eval(line)]).start()
        elif os.fork() == 0:
            if sys.argv[1] == "daemon":
                os.setsid()
            work(eval(line))
"""
ONCE = """
import os, hotplug
@hotplug.background(once=True)
def job(stop):
    with open("once", "a") as file:
        file.write(f"{os.getpid()}\\n")
"""


class Supervisor:
    def __init__(self, launch, folder, method="fork"):
        write(folder / "hooks.py", HOOKS)
        write(folder / "app.py", SUPERVISOR)
        self.process = launch("app.py", method, command=[sys.executable])

    def add(self, **settings):
        """Start a worker. Returns its pid, and what its very first call got."""
        process, count = self.process, len(self.process.out)
        print(settings, file=process.popen.stdin, flush=True)
        wait_until(lambda: len(process.out) > count, 60, process.explain)
        pid, _, greetings = process.out[-1].partition(" ")
        return int(pid), greetings


def orders_file():
    [path] = Path(os.environ["HOTPLUG_RUNTIME_DIR"]).glob("*.orders")
    return path


def save(folder, name, source):
    write(folder / f"plugins/{name}.py", source)
    return command("reload").exit_code


@pytest.mark.parametrize("method", ["fork", "spawn"])
@pytest.mark.long
def test_orders_outlast_every_worker(launch, tmp_path, method):
    write(tmp_path / "plugins/_words.py", "WORD = 'é'")
    for name in ("back", "off", "stale"):
        write(tmp_path / f"plugins/{name}.py", saying(f"{name} one", "import _words"))
    supervisor = Supervisor(launch, tmp_path, method)
    pids = [supervisor.add()[0] for _ in range(2)]
    assert processes(2) == pids
    assert f"2 processes: {pids[0]}, {pids[1]}" in command("status").stdout
    assert command("ps").stdout.splitlines()[1].split()[2] == "2"
    assert save(tmp_path, "back", saying("back two")) == 0
    assert save(tmp_path, "stale", "x = (") == 1
    assert command("rollback", "back").exit_code == 0
    assert command("disable", "off").stdout == "off: disabled in 2 processes\n"
    for pid in pids:
        os.kill(pid, signal.SIGKILL)
    assert supervisor.add()[1] == "['back one', 'stale one']"
    processes(1)
    states = ["live", "disabled", "stale"]
    wait_until(lambda: [plugin["state"] for plugin in hosts()[0]["plugins"]] == states)
    assert command("enable", "off").exit_code == 0
    save(tmp_path, "back", saying("back three"))
    assert supervisor.add()[1] == "['back three', 'off one', 'stale one']"


def test_a_new_worker_can_roll_back_to_source_that_it_never_saw(launch, tmp_path):
    write(tmp_path / "plugins/hello.py", saying("one"))
    supervisor = Supervisor(launch, tmp_path)
    supervisor.add()
    save(tmp_path, "hello", saying("two"))
    assert supervisor.add()[1] == "['two']"
    assert command("rollback", "hello").exit_code == 0
    assert len({host["plugins"][0]["sha256"] for host in hosts()}) == 1


def test_a_rollback_is_not_handed_on_once_the_file_has_changed(launch, tmp_path):
    write(tmp_path / "plugins/hello.py", saying("one"))
    supervisor = Supervisor(launch, tmp_path)
    pid, _ = supervisor.add()
    save(tmp_path, "hello", saying("two"))
    assert command("rollback", "hello").exit_code == 0
    os.kill(pid, signal.SIGKILL)
    wait_until(lambda: not client.programs())
    write(tmp_path / "plugins/hello.py", saying("three"))
    assert supervisor.add()[1] == "['three']"


def test_a_worker_that_is_starting_during_a_command_catches_up(launch, tmp_path):
    slow = "import os, time\nwhile os.path.exists('wait'): open('waiting', 'w'); time.sleep(0.01)"
    write(tmp_path / "plugins/hello.py", saying("one", slow))
    supervisor = Supervisor(launch, tmp_path)
    supervisor.add()
    write(tmp_path / "wait", "")
    print({}, file=supervisor.process.popen.stdin, flush=True)
    wait_until((tmp_path / "waiting").exists)
    assert command("disable", "hello").stdout == "hello: disabled\n"
    (tmp_path / "wait").unlink()
    supervisor.process.prints("[]")


@pytest.mark.long
@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGTERM])
def test_once_jobs_run_in_one_worker_and_pass_to_another(launch, tmp_path, ending):
    write(tmp_path / "plugins/hello.py", ONCE)
    once = write(tmp_path / "once", "")
    supervisor = Supervisor(launch, tmp_path)
    first, *others = (supervisor.add()[0] for _ in range(3))
    wait_until(lambda: once.read_text())
    stays(lambda: once.read_text() == f"{first}\n", 1.2)
    os.kill(first, ending)
    wait_until(lambda: len(once.read_text().split()) == 2)
    stays(lambda: len(once.read_text().split()) == 2, 1.2)
    assert int(once.read_text().split()[1]) in others


def test_other_names_folders_and_supervisors_are_other_programs(launch, tmp_path):
    supervisor = Supervisor(launch, tmp_path)
    for settings in ({}, {}, {"name": "other"}, {"plugins": "other"}, {"workers": False}):
        supervisor.add(**settings)
    Supervisor(launch, tmp_path).add()
    assert [len(program.workers) for program in client.programs()] == [2, 1, 1, 1, 1]


def test_daemons_are_separate_programs(launch, tmp_path):
    supervisor, pids = Supervisor(launch, tmp_path, "daemon"), []
    try:
        pids.extend(supervisor.add()[0] for _ in range(2))
        assert len(client.programs()) == 2
    finally:
        for pid in pids:
            os.kill(pid, signal.SIGKILL)


def test_the_shared_files_are_private_and_go_with_the_supervisor(launch, tmp_path):
    supervisor = Supervisor(launch, tmp_path)
    supervisor.add()
    assert orders_file().stat().st_mode & 0o777 == 0o600
    supervisor.process.close()
    wait_until(lambda: not client.programs() and runtime_files() == [])


@pytest.mark.parametrize("text", ["", "[]", '{"version": 2}', '{"version": 1, "rollbacks": 3}'])
def test_a_damaged_file_of_orders_does_not_stop_a_worker(launch, tmp_path, text):
    write(tmp_path / "plugins/hello.py", saying("one"))
    supervisor = Supervisor(launch, tmp_path)
    supervisor.add()
    orders_file().write_text(text)
    assert supervisor.add()[1] == "['one']"


def test_decrypted_source_is_not_written(launch, tmp_path):
    decrypt = "import hotplug\nhotplug.start().register_decryptor('rev', lambda d, k: d[::-1], 0)\n"
    write(tmp_path / "plugins/hello.py.rev", saying("secret one")[::-1].strip())
    supervisor = Supervisor(launch, tmp_path)
    write(tmp_path / "hooks.py", decrypt + HOOKS)
    assert supervisor.add()[1] == "['secret one']"
    write(tmp_path / "plugins/hello.py.rev", saying("secret two")[::-1].strip())
    assert command("reload").exit_code == command("rollback", "hello").exit_code == 0
    content = json.loads(orders_file().read_text())
    assert list(content["standing"]) == ["hello"]
    assert content["good"] == content["rollbacks"] == {}
    assert supervisor.add()[1] == "['secret two']"
    supervisor.process.logs("this worker cannot follow the operator's last command")
