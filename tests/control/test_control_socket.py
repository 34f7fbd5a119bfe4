"""The socket: who may use it, and that no client can disturb the program."""

import contextlib
import json
import os
import signal
import socket
import sys
import threading
import types

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hotplug import UsageError
from hotplug.control import client, discovery, protocol, sockets
from hotplug.control.server import server

from support.common import plugin, saying, stays, wait_until, write
from support.operating import APP, command, hosts, processes, runtime_files

STATUS = b'{"version": 1, "op": "status"}\n'
BURST = """
import hotplug

class Burst(hotplug.Instrument):
    duration = 600
    def start(self, session):
        for _ in range(9000):
            session.emit("x" * 500)

@hotplug.hookimpl
def hotplug_instruments():
    return {"burst": Burst}
"""


@contextlib.contextmanager
def connection():
    with socket.socket(socket.AF_UNIX) as raw:
        raw.settimeout(20)
        raw.connect(discovery.running()[0].socket)
        yield raw


def last_message(raw):
    with raw.makefile("rb") as lines:
        return json.loads(next(line for line in lines if line.strip()))


@pytest.fixture
def operation(monkeypatch):
    """Adds a function as the operation "test"."""
    module = types.ModuleType("test_operation")
    monkeypatch.setitem(sys.modules, "test_operation", module)
    monkeypatch.setitem(protocol.OPERATIONS, "test", "test_operation:handle")
    return lambda function: setattr(module, "handle", function)


def test_the_peer_is_checked(host, monkeypatch):
    ours, theirs = socket.socketpair()
    with ours, theirs:
        assert sockets.peer_user(ours) == os.geteuid()
    monkeypatch.setattr(sockets, "peer_user", lambda connection: os.geteuid() + 1)
    with connection() as raw:
        assert raw.recv(100) == b""
    assert "belongs to another user" in command("status").stderr


@pytest.mark.parametrize(
    ("sent", "error"),
    [
        (b"\xff\xfe\x00 garbage\n", "one line with a JSON object"),
        (b"[1]\n", "one line with a JSON object"),
        (b"cos\nsystem\n", "one line with a JSON object"),
        (b"[" * 500_000 + b"\n", "nested more than 32"),
        (b'{"version": 1, "op": "status", "x": ' + b"9" * 9000 + b"}\n", "JSON object"),
        (b'{"version": 2, "op": "status"}\n', "speaks version 1"),
        (b'{"version": 1, "op": "os:system"}\n', "unknown operation"),
        (b'{"version": 1, "op": ["status"]}\n', "unknown operation"),
        (b'{"version": 1, "op": "status", "args": 3}\n', "must be a JSON object"),
        (b'{"version": 1, "op": "disable", "args": {"name": {}}}\n', "must be of type str"),
        (b" " * (protocol.MAX_BYTES + 1), "1 MiB"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_is_refused_and_the_next_is_served(host, sent, error):
    with connection() as raw:
        raw.sendall(sent)
        assert error in last_message(raw)["error"]
    assert len(hosts()) == 1


@given(st.recursive(st.text('[]{}"\\a'), lambda inner: st.lists(inner, max_size=3), max_leaves=20))
def test_brackets_in_strings_are_not_nesting(value):
    args = {"value": value, "noise": '\\"[{' * 100}
    line = protocol.encode({"version": 1, "op": "status", "args": args})
    assert protocol.read_request(line) == ("status", args)


def test_the_client_refuses_an_oversized_request(host):
    with pytest.raises(UsageError, match="1 MiB"):
        client.ask(client.choose(None), "disable", {"name": "x" * protocol.MAX_BYTES})


def test_silent_clients_hold_up_nobody_and_are_dropped(host, monkeypatch):
    monkeypatch.setattr(server, "_REQUEST_TIMEOUT", 0.2)
    with contextlib.ExitStack() as stack:
        silent = [stack.enter_context(connection()) for _ in range(50)]
        silent[-1].sendall(STATUS[:9])
        assert len(hosts()) == 1
        assert [raw.recv(1) for raw in silent] == [b""] * 50


def test_a_host_with_too_many_requests_says_so(host, operation, monkeypatch):
    monkeypatch.setattr(server, "_MAX_REQUESTS", 1)
    operation(lambda engine, request: [request.send(1), request.ending.wait()])
    with client.Exchange(client.choose(None), "test") as busy:
        next(iter(busy))
        refused = client.ask(client.choose(None), "status")
    assert "already serving 1 commands" in str(*refused.faults.values())
    wait_until(hosts)


def test_a_client_that_never_reads_holds_up_nobody(host, operation):
    outcome = []
    operation(lambda engine, request: outcome.append(request.send("x" * 8_000_000)))
    with connection() as raw:
        raw.sendall(b'{"version": 1, "op": "test"}\n')
        assert raw.recv(1)
        assert len(hosts()) == 1
        assert outcome == []
    assert wait_until(lambda: outcome) == [False]


def test_large_replies_stream_in_order(host, operation):
    operation(lambda engine, request: [request.send([n, "é\n" * 500_000]) for n in range(3)])
    with client.Exchange(client.choose(None), "test") as exchange:
        assert [data for _, data in exchange] == [[n, "é\n" * 500_000] for n in range(3)]
    assert list(exchange.results.values()) == [[True] * 3]


@pytest.mark.parametrize("cause", ["client", "host"])
def test_a_handler_that_is_ended_early_still_replies(host, operation, cause):
    operation(lambda engine, request: [request.send(1), request.ending.wait(20), request.gone])
    with client.Exchange(client.choose(None), "test") as exchange:
        for _ in exchange:
            exchange.end() if cause == "client" else host.stop()
    assert list(exchange.results.values()) == [[True, True, False]]


def test_a_handler_learns_that_its_client_has_gone(host, operation):
    seen = []
    operation(
        lambda e, request: seen.append([request.send(1), request.ending.wait(), request.gone])
    )
    with client.Exchange(client.choose(None), "test") as exchange:
        next(iter(exchange))
    assert wait_until(lambda: seen) == [[True, True, True]]


@pytest.mark.long
def test_a_slow_operation_is_not_taken_for_a_frozen_host(host, operation):
    operation(lambda engine, request: request.ending.wait(5))
    assert list(client.ask(client.choose(None), "test", silence=4).results.values()) == [False]


def test_starting_and_stopping_leaks_nothing(make_host):
    make_host().start().stop()
    before = set(os.listdir("/dev/fd")), set(threading.enumerate())
    for _ in range(10):
        with make_host():
            assert len(hosts()) == 1
    wait_until(lambda: len(os.listdir("/dev/fd")) <= len(before[0]))
    wait_until(lambda: set(threading.enumerate()) <= before[1])
    assert runtime_files() == []


def test_a_frozen_host_is_named_and_does_not_obey_late(launch, tmp_path, monkeypatch):
    write(tmp_path / "app.py", APP)
    write(tmp_path / "plugins/hello.py", saying("hi"))
    program = launch("serve", "app:main")
    processes(1)
    program.popen.send_signal(signal.SIGSTOP)
    os.waitpid(program.pid, os.WUNTRACED)
    with monkeypatch.context() as hurried:
        hurried.setattr(client, "ACCEPT_TIMEOUT", 0.3)
        result = command("disable", "hello")
    assert result.exit_code == 1 and "does not answer" in result.stderr
    assert "app:main" in command("ps").stdout
    program.popen.send_signal(signal.SIGCONT)
    stays(lambda: hosts()[0]["plugins"][0]["state"] == "live")


def test_clients_that_vanish_do_not_kill_a_program_that_heeds_sigpipe(launch, tmp_path):
    write(tmp_path / "app.py", APP + "import signal\nsignal.signal(signal.SIGPIPE, signal.SIG_DFL)")
    program = launch("serve", "app:main")
    program.prints("running")
    for _ in range(5):
        with connection() as raw:
            raw.shutdown(socket.SHUT_RD)
            raw.sendall(STATUS)
            assert len(hosts()) == 1
    assert program.end() == -signal.SIGTERM and "error" not in program.stderr


def test_a_request_may_come_in_pieces(host):
    host.write("hello.py", saying("hi"))
    with connection() as raw:
        for byte in b'{"version": 1, "op": "disable", "args": {"name": "hello"}}\n':
            raw.sendall(bytes([byte]))
        assert last_message(raw)["done"]["ok"]
    assert plugin(host, "hello").state == "disabled"


def test_a_backlog_goes_in_one_message_once_the_request_is_ending(host):
    """A program that exits gives a request only a moment, too little for many messages."""
    host.write("burst.py", BURST)
    with connection() as raw, raw.makefile("rb") as lines:
        raw.sendall(b'{"version": 1, "op": "instrument", "args": {"name": "burst"}}\n')
        messages = (json.loads(line) for line in lines if line.strip())
        assert "attached" in next(messages)["data"]
        raw.sendall(b"!")
        assert command("status").exit_code == 0  # so the host has read that
        sizes = [len(message["data"]["items"]) for message in messages if "data" in message]
    assert sum(sizes) == 9000 and max(sizes) > 1000
