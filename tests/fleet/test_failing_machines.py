"""A machine that fails gets a clear line, and the others carry on."""

import itertools
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from hotplug.control import protocol
from hotplug.fleet import connection, frames
from hotplug.fleet import fleet as fleet_module
from hotplug.fleet.frames import FrameKind, RelayFrame

from support.common import HOTPLUG, saying, wait_until, write
from support.fleet import as_json, script
from support.operating import command, hosts

GREETING = b"\nhotplug-relay 1\n"
PROCESS = {"pid": 7, "name": "app", "program": "p", "cwd": "/", "started": 0, "socket": "s"}


def listing(**changes):
    data = protocol.encode({"processes": [PROCESS | changes]})
    return GREETING + RelayFrame(FrameKind.LIST, data=data).encode()


def answering_with(machine, first, reply=b"", times=1):
    """Put a relay there that sends `first`, and then `reply` once it has been sent a request."""
    source = f"""
    import os
    os.write(1, {first!r})
    heard = b""
    while b'"op"' not in heard and (data := os.read(0, 999)):
        heard += data
    for _ in range({times}):
        os.write(1, {RelayFrame(FrameKind.DATA, 1, reply).encode()!r})
    while os.read(0, 999):
        pass
    """
    machine.has_hotplug(f"exec {sys.executable} -S {write(machine.folder / 'relay.py', source)}")


@pytest.mark.slow
def test_each_kind_of_failure_has_its_line(fleet):
    [web1] = fleet.serving(1)
    web1.has_hotplug(f"printf 'Welcome\\033[2J'; {web1.real} relay")
    (fleet.add("down").folder / "sshd_config").unlink()
    (fleet.add("bare").folder / "bin/hotplug").unlink()
    fleet.add("idle")
    fleet.add("old").has_hotplug("echo \"Error: No such command 'relay'.\" >&2; exit 2")
    fleet.add("chatty").has_hotplug("yes")
    answering_with(fleet.add("newer"), b"\nhotplug-relay 2\n")
    answering_with(fleet.add("noise"), GREETING + b"\xff" * 20)
    answering_with(fleet.add("long"), GREETING + b"\x03\0\0\0\1\xff\xff\xff\xff")
    answering_with(fleet.add("typed"), listing(pid="7"))
    answering_with(fleet.add("shape"), listing(socket="a"), b'{"done": {"plugins": 3}}\n')
    answering_with(fleet.add("escape"), listing(socket="b"), b'{"error": "\\u001b[2Jgone"}\n')
    result = command("status", fleet.on)
    assert result.exit_code == 1 and "1 machine: web1" in result.stdout
    for line in (
        "web1: ignored what the login printed: 'Welcome\\x1b[2J'",
        "down: cannot be reached (",
        "bare: cannot run hotplug there (",
        "idle: no program is running",
        "old: its hotplug is too old",
        "chatty: it prints text, and no relay begins: 'y\\ny",
        "newer: its relay speaks version '2', and this hotplug speaks 1",
        "noise, long, typed: what it sends is not in the relay's protocol",
        "shape: this hotplug cannot read its answer to 'status'",
        "escape: \\x1b[2Jgone",
    ):
        assert line in result.stderr
    assert "\x1b" not in result.output


@pytest.mark.slow
def test_every_command_fails_for_a_machine_that_is_down(fleet, tmp_path):
    fleet.serving(1)
    (fleet.add("down").folder / "sshd_config").unlink()
    for words in (
        "ps",
        "events",
        "history hello",
        "health --ready",
        "metrics",
        "enable hello",
        "stacks",
        "trace greet -n 1",
        f"profile -d 0.1 -o {tmp_path}",
    ):
        result = command(*words.split(), fleet.on)
        assert result.exit_code == 1 and result.stdout, words
        assert "down" in result.output and "cannot be reached" in result.output, words
    [entry] = as_json("status", fleet.on)["unanswered"]
    assert (entry["machine"], entry["pid"]) == ("down", None)


@pytest.mark.slow
def test_a_silent_machine_delays_no_other(fleet, launch):
    fleet.add("slow").has_hotplug(f"cat > /dev/null; touch {fleet.folder}/ended")
    [web] = fleet.serving(1)
    web.save(saying("two"))
    web.says("two")
    rolling_back, tracing = (
        launch("rollback", "hello", fleet.on),
        launch("trace", "greet", fleet.on),
    )
    web.says("one")
    tracing.has_printed("called from")
    assert rolling_back.popen.poll() is None and not (fleet.folder / "ended").exists()


def test_a_silent_machine_is_given_up(fleet, monkeypatch):
    fleet.add("slow").has_hotplug("cat > /dev/null")
    monkeypatch.setattr(connection, "CONNECT_TIMEOUT", 0.5)
    result = command("status", fleet.on)
    assert result.exit_code == 1 and "slow: no answer within 0.5 s" in result.stderr


@pytest.mark.slow
def test_a_lost_connection_is_not_taken_for_a_process_that_ended(fleet, launch):
    _, web2 = fleet.serving(2)
    web2.has_hotplug(f"echo $$ >> {web2.folder}/pid; {web2.real} relay")
    profiling = launch("profile", "-d", "300", fleet.on)
    profiling.logs("profiling")
    wait_until((web2.folder / "pid").exists)
    wait_until(lambda: all(host["instruments"] for host in as_json("status", fleet.on)["hosts"]))
    os.kill(int((web2.folder / "pid").read_text().split()[0]), signal.SIGKILL)
    wait_until(lambda: not as_json("status", "--on=ssh:web2")["hosts"][0]["instruments"])
    assert profiling.end(signal.SIGINT) == 1
    assert "is left out: the connection was lost" in profiling.stderr
    assert "wrote profile.html" in profiling.stdout


@pytest.mark.parametrize(
    ("piece", "message"),
    [(b"x" * 4000, "its answer is over 1 MiB"), (b'{"data": []}\n' * 300, "has sent over 2 MiB")],
    ids=["one message", "many"],
)
def test_an_endless_answer_is_cut_off(fleet, monkeypatch, piece, message):
    monkeypatch.setattr(connection.FarReach, "max_message_bytes", 1 << 20)
    monkeypatch.setattr(fleet_module, "_MAX_BYTES", 2 << 20)
    answering_with(fleet.add("endless"), listing(), piece, times=10**9)
    result = command("events", fleet.on)
    assert result.exit_code == 1 and message in result.stderr


@pytest.mark.slow
def test_a_profile_of_another_version_is_left_out(fleet, tmp_path):
    fleet.serving(1)
    result = {"result": {"format": "hotplug-profile", "version": 2}, "ending": "time", "dropped": 0}
    answering_with(fleet.add("newer"), listing(), protocol.encode({"done": result}))
    done = command("profile", "-d", "0.1", "-o", tmp_path, fleet.on)
    assert done.exit_code == 1 and (tmp_path / "profile.html").exists()
    assert "newer (pid 7) is left out: this hotplug cannot read" in done.stderr


def finished(result):
    return {"done": {"result": result, "ending": "time", "dropped": 0}}


EVENT = {"kind": "loaded", "plugin": "x", "generation": 1, "problem": None}
OUTCOME = {"ok": True, "plugins": [], "problems": [], "patches": [3]}
STATUS = {"name": "", "python": "", "cpus": 1, "gpus": 0, "watcher": "", "instruments": []}
HEALTH = {"problems": [], "plugins": {}, "is_loading": False, "held": [], "own": []}
MALFORMED = [
    ("events", {"data": [EVENT | {"time": None}]}, "hello: loaded"),
    ("events --json", {"data": [EVENT | {"time": 1e18}]}, '"web1"'),
    ("trace greet -d 1", {"data": {"items": [{"time": 1}]}}, "called from"),
    ("trace greet -d 1", finished([]), "called from"),
    ("top -d 1", {"data": {"items": [{"hooks": [3]}]}}, "greet"),
    ("profile -d 0.2", {"data": {"attached": "long"}}, "wrote"),
    ("profile -d 0.2", {"data": 3}, "wrote"),
    ("stacks", finished({"threads": [3]}), "on web1"),
    ("memory --trim", finished(None), "on web1"),
    ("status", {"done": OUTCOME | STATUS}, "1 machine: web1"),
    ("enable hello", {"done": OUTCOME}, "is live on 1 machine"),
    ("metrics", {"done": HEALTH | {"shared": [[1, 2, 3, 4]]}}, "hotplug_loads_total"),
    ("health", {"done": HEALTH | {"plugins": {"hello": []}}}, "[odd"),
]


@pytest.mark.slow
def test_a_malformed_answer_fails_only_its_machine(fleet, launch, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    [web], odd = fleet.serving(1), fleet.add("odd")
    for words, message, shown in MALFORMED:
        answering_with(odd, listing(), protocol.encode(message))
        result = command(*words.split(), fleet.on)
        assert result.exit_code == 1 and shown in result.stdout, words
        [line] = [line for line in result.output.splitlines() if "cannot read" in line]
        assert "odd" in line, words
    answering_with(odd, listing(), protocol.encode({"data": [{}]}))
    following = launch("events", "-f", fleet.on)
    following.has_printed("hello: loaded")
    following.logs("odd (pid 7) is left out: this hotplug cannot read")
    web.save(saying("two"))
    following.has_printed("hello: reloaded")
    assert following.end(signal.SIGINT) == 1


def test_the_notes_of_memory_are_escaped_on_a_terminal(fleet, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    trim = dict.fromkeys(["freed_bytes", "rss_before", "rss_after", "torch_bytes"])
    result = {"growth": None, "trim": trim | {"collected": 0, "notes": ["\x1b[2J"]}}
    answering_with(fleet.add("odd"), listing(), protocol.encode(finished(result)))
    assert "\\x1b[2J" in command("memory", "--trim", fleet.on).stdout


def test_connections_are_bounded(tmp_path, monkeypatch, launch):
    log = tmp_path / "log"
    script(tmp_path / "ssh", f"echo 1 >> {log}; sleep 0.1; echo -1 >> {log}; exit 255")
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setattr(fleet_module, "MAX_CONNECTIONS", 3)
    result = as_json("status", f"--on=ssh:{','.join(f'web{n}' for n in range(12))}")
    assert len(result["unanswered"]) == 12
    assert max(itertools.accumulate(map(int, log.read_text().split()))) <= 3


@pytest.mark.long
@pytest.mark.process
def test_the_relay_opens_only_listed_sockets_and_ends_when_it_hears_nothing(host):
    code = "from hotplug.fleet import relay; relay.SILENCE_TIMEOUT = 2; relay.Relay(0, 1).run()"
    pipe = subprocess.PIPE
    with subprocess.Popen(
        [sys.executable, "-c", code], bufsize=0, stdin=pipe, stdout=pipe
    ) as relay:
        [socket] = Path(os.environ["HOTPLUG_RUNTIME_DIR"]).glob("*.sock")
        args = {"name": "profile", "options": {"duration": 300}}
        request = protocol.encode({"version": 1, "op": "instrument", "args": args})
        for channel, name in enumerate([str(socket), socket.name], 1):
            relay.stdin.write(RelayFrame(FrameKind.OPEN, channel, name.encode()).encode())
            relay.stdin.write(RelayFrame(FrameKind.DATA, channel, request).encode())
        sent = frames.take_frames(bytearray(relay.stdout.read().removeprefix(GREETING)))
    assert [frame.kind for frame in sent if frame.channel == 1] == [FrameKind.CLOSE]
    assert any(b"attached" in frame.data for frame in sent if frame.channel == 2)
    assert json.loads(sent[0].data)["processes"][0]["pid"] == os.getpid()
    wait_until(lambda: not hosts()[0]["instruments"])


@pytest.mark.process
def test_the_relay_refuses_other_input():
    done = subprocess.run([*HOTPLUG, "relay"], input=b"what is this for?\n", capture_output=True)
    assert done.returncode == 1 and b"not from a hotplug command" in done.stderr
