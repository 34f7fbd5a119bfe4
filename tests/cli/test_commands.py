"""Help, completion, choosing a program, and `ps`, `status` and `events`."""

import json
import os
import pty
import signal
import subprocess
import sys

import pytest

import hotplug
from hotplug.base import hardware
from hotplug.cli.main import COMMANDS, commands

from support.common import (
    HOTPLUG,
    declare_greet,
    run,
    saying,
    write,
)
from support.operating import APP, command, hosts, processes


@pytest.mark.parametrize("name", COMMANDS)
def test_help_has_an_example(name):
    inner = getattr(commands.get_command(None, name), "commands", ())
    for words in [name, *(f"{name} {each}" for each in inner)]:
        assert f"hotplug {words}" in command(*words.split(), "-h").stdout.partition("Example")[2]


def test_help_lists_every_command_under_a_heading():
    sections = command("--help").stdout.partition("Options:")[2].split("\n\n")[1:]
    listed = [[line.split()[0] for line in each.splitlines()[1:]] for each in sections]
    assert len(listed) > 3 and [name for names in listed for name in names] == list(COMMANDS)


def test_the_version_is_printed():
    assert command("--version").stdout == f"hotplug {hotplug.__version__}\n"


@pytest.mark.parametrize("words", ["ps", "status", "events", "reload", "disable a", "install a"])
def test_with_no_program_a_command_fails(words):
    result = command(*words.split())
    assert result.exit_code == 1 and "no program is running" in result.stderr


def test_choosing_among_programs(make_host, tmp_path, monkeypatch):
    for name in ("web", "jobs"):
        (tmp_path / name).mkdir()
        monkeypatch.chdir(tmp_path / name)
        make_host(f"{name}/plugins", name=name).start()
    assert hosts()[0]["name"] == "jobs"
    assert hosts("--host", "web")[0]["name"] == "web"
    monkeypatch.chdir(tmp_path)
    unsure = command("status")
    assert unsure.exit_code == 2 and all(w in unsure.stderr for w in ("--host", "web", "jobs"))
    unknown = command("status", "--host", "wbe")
    assert unknown.exit_code == 1 and "did you mean 'web'" in unknown.stderr
    listed = json.loads(command("ps", "--json").stdout)["programs"]
    assert [(p["name"], p["cwd"]) for p in listed] == [
        (n, f"{tmp_path}/{n}") for n in ("web", "jobs")
    ]


def test_status_json_is_the_host_s_status(host, greet):
    host.write("hello.py", saying("hi"))
    host.write("broken.py", "x = (")
    assert hosts("--host", os.getpid()) == [json.loads(json.dumps(host.status().as_json()))]
    assert [entry["name"] for entry in hosts("hello")[0]["plugins"]] == ["hello"]
    assert command("status", "helo").exit_code == 2


def test_status_shows_what_is_wrong(host, greet):
    host.write("hello.py", saying("hi"))
    host.write("hello.py", "\nrates = {}\nrates['eur']")
    host.write("typo.py", saying("hi").replace("def greet", "def gret"))
    host.write("heavy.py", '# /// script\n# dependencies = ["hotplug-absent"]\n# ///')
    host.write("raises.py", saying("hi").replace("'hi'", "1 / 0"))
    greet()
    text = command("status").stdout
    assert ["hello", "stale", "1"] in [line.split()[:3] for line in text.splitlines()]
    for expected in (
        "hello.py:2",
        "KeyError: 'eur'",
        "did you mean 'greet'",
        "  or with: hotplug install heavy",
        "raises: calls that raised: 1;",
    ):
        assert expected in text
    assert "\x1b" not in text


def on_terminal(*words, **env):
    ours, theirs = pty.openpty()
    env = os.environ | {"TERM": "xterm-256color", "NO_COLOR": ""} | env
    subprocess.run([*HOTPLUG, *words], stdout=theirs, env=env, check=True, timeout=60)
    os.write(theirs, b"<end>")
    with open(ours, "rb", buffering=0) as screen, open(theirs):
        shown = b""
        while not shown.endswith(b"<end>"):
            shown += screen.read(4096)
    return shown.decode()


@pytest.mark.process
def test_a_plugin_s_text_stays_text_on_a_terminal(make_host):
    host = make_host(name="[blink]\x1b[2J").start()
    host.write("bad.py", r"raise ValueError('\x1b]0;owned\x07 [/red] :smile:')")
    shown = on_terminal("status")
    assert "\x1b[31m" in shown
    assert r"\x1b]0;owned\x07 [/red] :smile:" in shown and r"[blink]\x1b[2J" in shown
    assert "\x1b[31m" not in on_terminal("status", NO_COLOR="1")
    for words in ("events", "ps", "reload"):
        assert "\x1b" not in command(words).output


@pytest.mark.process
def test_status_does_not_import_the_host_nor_the_host_the_client(host, tmp_path):
    loaded = run(
        "-X", "importtime", "-m", "hotplug", "status", cwd=tmp_path, command=[sys.executable]
    )
    assert loaded.returncode == 0 and "hotplug.host" not in loaded.stderr
    code = "import hotplug, sys; hotplug.start(); print(*sys.modules)"
    served = run("-c", code, cwd=tmp_path, command=[sys.executable]).stdout.split()
    assert "hotplug.control.server.server" in served
    assert not {"rich", "click", "multiprocessing", "hotplug.control.client"} & set(served)


@pytest.mark.process
@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("rol", "rollback"),
        ("disable he", "hello"),
        ("ps --j", "--json"),
        ("status --host w", "web"),
        ("new x --hook g", "greet"),
    ],
)
def test_the_shell_completes(make_host, tmp_path, typed, offered):
    host = make_host(name="web").start()
    declare_greet(host)
    host.write("hello.py", saying("hi"))
    env = {"_HOTPLUG_COMPLETE": "bash_complete", "COMP_WORDS": f"hotplug {typed}"}
    env["COMP_CWORD"] = str(len(typed.split()))
    assert run(cwd=tmp_path, env=env).stdout == f"plain,{offered}\n"


def test_events_are_listed_and_followed(host, launch):
    host.write("hello.py", saying("one"))
    host.write("hello.py", "x = (")
    listed = json.loads(command("events", "--json").stdout)["events"]
    assert [(e["kind"], e["pid"]) for e in listed] == [
        (k, os.getpid()) for k in ("loaded", "failed")
    ]
    follower = launch("events", "-f")
    follower.prints("hello: failed (syntax at line 1)")
    host.write("hello.py", saying("two"))
    follower.prints("hello: reloaded, generation 2")
    assert follower.end(signal.SIGINT) == 0
    assert len(follower.out) == 3


def test_following_ends_with_the_program(host, launch):
    host.write("hello.py", saying("one"))
    follower = launch("events", "-f", "--json")
    follower.prints('"kind": "loaded"')
    host.stop()
    assert follower.wait() == 0 and "has ended" in follower.stderr


def test_following_a_program_that_is_killed_just_ends(launch, tmp_path):
    write(tmp_path / "app.py", APP)
    write(tmp_path / "plugins/hello.py", saying("hi"))
    program = launch("serve", "app:main")
    program.prints("running")
    follower = launch("events", "-f")
    follower.prints("hello: loaded")
    program.end(signal.SIGKILL)
    assert (follower.wait(), follower.stderr) == (0, "hotplug: app:main has ended")


@pytest.mark.parametrize("verb", ["status", "reload"])
def test_a_problem_of_many_plugins_is_told_once(host, verb):
    for name in ("one", "two", "three"):
        host.write(f"{name}.py", "import _shared", sync=False)
    host.write("_shared.py", "1 / 0")
    text = command(verb).output
    assert text.count("ZeroDivisionError") == 1 and "the same for: three, two" in text


def test_a_host_that_is_stopping_still_shows_its_plugins(make_host):
    host, seen = make_host().start(), []
    host.write("hello.py", saying("hi"))

    class Onlooker:
        def __init__(self, engine): ...

        def stop(self):
            seen.extend(entry["state"] for entry in hosts()[0]["plugins"])

    host._running().service(Onlooker)
    host.stop()
    assert seen == ["live"]


@pytest.mark.long
def test_status_shows_the_others_when_one_worker_is_frozen(launch, tmp_path):
    write(tmp_path / "app.py", "import os, time\nos.fork()\ntime.sleep(600)")
    program = launch("serve", "app.py")
    parent, child = processes(2, program.explain)
    program.popen.send_signal(signal.SIGSTOP)
    os.waitpid(parent, os.WUNTRACED)
    result = command("status", "--json")
    shown = json.loads(result.stdout)
    assert ([host["pid"] for host in shown["hosts"]], shown["unanswered"]) == ([child], [parent])
    assert result.exit_code == 1 and f"pid {parent}: the process does not answer" in result.stderr


@pytest.mark.parametrize(
    ("env", "count"),
    [
        ({}, 3),
        ({"CUDA_VISIBLE_DEVICES": "1"}, 2),
        ({"CUDA_VISIBLE_DEVICES": "0,-1,1", "HIP_VISIBLE_DEVICES": "-1"}, 1),
        ({"CUDA_VISIBLE_DEVICES": "", "ROCR_VISIBLE_DEVICES": "0,1"}, 1),
    ],
)
def test_gpus_are_counted_from_device_files(host, tmp_path, monkeypatch, env, count):
    for name in ("nvidia0", "nvidia1", "nvidiactl", "nvidia-uvm"):
        write(tmp_path / "dev" / name, "")
    for node, gpu_id in enumerate(("0", "51234")):
        write(tmp_path / f"nodes/{node}/gpu_id", gpu_id)
    monkeypatch.setattr(hardware, "_DEVICES", str(tmp_path / "dev"))
    monkeypatch.setattr(hardware, "_AMD_NODES", str(tmp_path / "nodes"))
    for name in ("CUDA", "HIP", "ROCR"):
        monkeypatch.delenv(f"{name}_VISIBLE_DEVICES", raising=False)
    for name, value in env.items():
        monkeypatch.setenv(name, value)
    [shown] = hosts()
    assert shown["gpus"] == count and 1 <= shown["cpus"] <= os.cpu_count()
