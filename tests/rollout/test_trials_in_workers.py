"""The processes of one program agree on a trial, whenever and however each of them began."""

import json
import os
import signal
import sys
from pathlib import Path

import pytest

from support.common import declare_greet, saying, wait_until, write
from support.operating import HOOKS, command, hosts, processes
from support.trials import RAISING, answers, kinds, trial

# Each line of input has a worker's number, and how many calls it is to make.
PROGRAM = """
import json, multiprocessing, os, sys, hotplug

def start():
    hotplug.start(canary=0.1, trial_calls=500, adopt="".join(sys.argv[2:]) or None)

def work(pipe, starts):
    if starts:
        start()
    from hooks import greet
    while count := pipe.recv():
        seen = []
        for key in range(count):
            with hotplug.pinned(key=key):
                try:
                    seen.append("".join(greet()) or "error")
                except KeyError:
                    seen.append("error")
        pipe.send([os.getpid(), seen])

if __name__ == "__main__":
    method, _, siblings = sys.argv[1].partition("-")
    if not siblings:
        start()
    pipes = []
    print("ready", flush=True)
    for line in sys.stdin:
        number, count = map(int, line.split())
        if number == len(pipes):
            ours, theirs = multiprocessing.Pipe()
            pipes.append(ours)
            context = multiprocessing.get_context(method)
            context.Process(target=work, args=[theirs, bool(siblings)], daemon=True).start()
        pipes[number].send(count)
        print(json.dumps(pipes[number].recv()), flush=True)
"""
ADOPTED = """
import pluggy
class Specs:
    @pluggy.HookspecMarker("tried")
    def greet(self): ...
manager = pluggy.PluginManager("tried")
manager.add_hookspecs(Specs)
greet = manager.hook.greet
"""
EXISTING = {
    "around": (
        "def greet(): ...",
        "import hotplug\n@hotplug.around('hooks:greet')\ndef wrap(call): return [{}]",
    ),
    "adopt": (ADOPTED, "import pluggy\n@pluggy.HookimplMarker('tried')\ndef greet(): return {}"),
}
"""The program's module and a plugin, for programs that have no hook points."""
SLOWER = [pytest.param(kind, marks=pytest.mark.slow) for kind in ("forkserver", "spawn-siblings")]
KINDS = ["fork", "spawn", pytest.param("fork-siblings", marks=pytest.mark.slow), *SLOWER]


class Program:
    """A first process that never imports the hook points, and workers that do."""

    def __init__(self, launch, folder, kind, *adopt, hooks=HOOKS, plugin=None, mode="canary"):
        write(folder / "hooks.py", hooks)
        write(folder / "app.py", PROGRAM.replace("canary", mode))
        self.path, self.pids = write(folder / "plugins/a.py", plugin or saying("old")), {}
        self.process = launch("-W", "ignore", "app.py", kind, *adopt, command=[sys.executable])
        self.process.prints("ready")

    def calls(self, worker, count=20):
        """What a worker answers for the first keys. One that does not exist yet is started."""
        process, lines = self.process, len(self.process.out)
        print(worker, count, file=process.popen.stdin, flush=True)
        wait_until(lambda: len(process.out) > lines, 60, process.explain)
        self.pids[worker], seen = json.loads(process.out[-1])
        return seen

    def save(self, source):
        write(self.path, source)
        assert command("reload").stdout.count("on trial") == 1, self.process.explain()

    def await_all(self, state, reason=None):
        def outcomes():
            plugins = [plugin for host in hosts() for plugin in host["plugins"]]
            return {
                (p["state"], (p["problem"] or {}).get("reason"), not p["trial"]) for p in plugins
            }

        wanted = {(state, reason, True)}
        wait_until(lambda: outcomes() == wanted, explain=lambda: (hosts(), self.process.stderr))


@pytest.fixture(params=KINDS)
def program(request, launch, tmp_path):
    program = Program(launch, tmp_path, request.param)
    assert set(program.calls(0)) == {"old"}
    yield program
    assert "internal error" not in program.process.stderr
    assert "Traceback" not in program.process.stderr


@pytest.mark.long
def test_workers_that_begin_during_a_trial_or_after_it_agree(program):
    program.save(saying("new"))
    sides = program.calls(0, 100)
    assert set(sides) == {"old", "new"} and program.calls(1, 100) == sides
    program.calls(1, 8000)
    program.await_all("live")
    assert {answer for worker in range(3) for answer in program.calls(worker)} == {"new"}

    program.save(RAISING)
    assert program.calls(2, 500).count("error") == 4
    program.await_all("stale", "rejected")
    assert {answer for worker in range(4) for answer in program.calls(worker, 500)} == {"new"}
    program.await_all("stale", "rejected")

    assert command("promote", "a").exit_code == 1
    assert command("promote", "a", "--force").exit_code == 0
    assert {answer for worker in range(5) for answer in program.calls(worker)} == {"error"}


@pytest.mark.parametrize("kind", ["fork", pytest.param("spawn", marks=pytest.mark.slow)])
@pytest.mark.parametrize("way", EXISTING)
def test_workers_of_an_existing_program_agree(launch, tmp_path, way, kind):
    (hooks, source), adopt = EXISTING[way], ["tried"] * (way == "adopt")
    program = Program(launch, tmp_path, kind, *adopt, hooks=hooks, plugin=source.format("'old'"))
    assert set(program.calls(0)) == {"old"}
    program.save(source.format("{}['country']"))
    assert program.calls(1, 500).count("error") == 4
    program.await_all("stale", "rejected")
    assert {answer for worker in range(3) for answer in program.calls(worker, 200)} == {"old"}
    program.save(source.format("'new'"))
    program.calls(3, 8000)
    program.await_all("live")
    assert {answer for worker in range(5) for answer in program.calls(worker)} == {"new"}


def test_a_parent_with_no_hook_points_keeps_a_shadow_candidate_from_new_workers(launch, tmp_path):
    hooks = HOOKS.replace("hookpoint", "hookpoint(pure=True)")
    program = Program(launch, tmp_path, "fork", hooks=hooks, mode="shadow")
    program.calls(0)
    wait_until(lambda: not any(host["plugins"][0]["unmatched"] for host in hosts()))
    program.save(saying("new"))
    assert set(program.calls(1, 100)) == {"old"}
    trials = [host["plugins"][0]["trial"] for host in hosts()]
    assert sorted(each["serving_calls"] for each in trials) == [0, 0, 100]


@pytest.mark.parametrize("program", ["fork", SLOWER[1]], indirect=True)
def test_the_commands_reach_every_process(program, launch):
    program.calls(1)
    write(program.path, RAISING)
    waiting = launch("reload", "--wait")
    waiting.logs("waiting for the verdict")
    program.calls(0, 500)
    assert waiting.wait() == 1 and "KeyError: 'country'" in waiting.stdout + waiting.stderr

    program.save(saying("unwanted"))
    assert command("rollback", "a").exit_code == 0
    assert {answer for worker in range(3) for answer in program.calls(worker, 200)} == {"old"}

    write(program.path, saying("new"))
    waiting = launch("reload", "--wait")
    waiting.logs("waiting for the verdict")
    promoted = command("promote", "a")
    assert (promoted.exit_code, waiting.wait()) == (0, 0), promoted.output
    assert {answer for worker in range(3) for answer in program.calls(worker, 200)} == {"new"}


@pytest.mark.parametrize("program", ["fork-siblings", SLOWER[1]], indirect=True)
@pytest.mark.parametrize("has_verdict", [False, True])
def test_a_bad_save_does_not_go_live_when_every_worker_is_replaced(program, has_verdict):
    program.save(RAISING)
    if has_verdict:
        program.calls(0, 500)
        program.await_all("stale", "rejected")
        [orders] = Path(os.environ["HOTPLUG_RUNTIME_DIR"]).glob("*.orders")
        wait_until(lambda: "rejections" in orders.read_text())  # It is written just afterwards.
    os.kill(program.pids[0], signal.SIGKILL)
    wait_until(lambda: not hosts())
    assert program.calls(1, 500).count("error") == (0 if has_verdict else 4)
    program.await_all("stale", "rejected")


@pytest.mark.parametrize("program", ["fork"], indirect=True)
def test_a_worker_that_was_stopped_catches_up_with_the_verdict(program):
    program.calls(1)
    program.save(RAISING)
    os.kill(program.pids[1], signal.SIGSTOP)
    program.calls(0, 500)
    os.kill(program.pids[1], signal.SIGCONT)
    program.await_all("stale", "rejected")
    assert set(program.calls(1, 500)) == {"old"} and processes(3)


def test_status_and_reload_name_the_trial(start):
    greet = declare_greet(host := start(auto_promote=False))
    host.write("a.py", saying("new"))
    answers(greet)
    counts = trial(host)
    line = (
        f"a: {counts['sha256'][:8]} is on trial (canary): "
        f"0 of {counts['calls']} calls went wrong, against 0 of {counts['serving_calls']}"
    )
    assert line in command("status").stdout
    assert "on trial" in command("reload").stdout and kinds(host) == ["loaded", "trial"]
