"""A current host understands the bytes that the first release's commands send to it."""

import contextlib
import json
import os
import socket
import time
from pathlib import Path

import pytest

pytestmark = pytest.mark.process

PLUGIN = """
    name state generation source sha256 hooks unmatched errors lingering problem suggestions
    pending rolled_back wraps awaiting uncalled
"""


def has(value, keys):
    return set(keys.split()) <= value.keys()


@pytest.fixture
def card(served):
    """The file by which a released command finds the host's socket."""
    folder, deadline = Path(os.environ["HOTPLUG_RUNTIME_DIR"]), time.monotonic() + 60
    while not (cards := list(folder.glob(f"{served.pid}-{'[0-9a-f]' * 8}.json"))):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return cards[0]


@pytest.fixture
def send(card):
    """Sends one request, and returns an iterator over the messages of the answer."""
    with contextlib.ExitStack() as stack:

        def send(request):
            connection = stack.enter_context(socket.socket(socket.AF_UNIX))
            connection.settimeout(60)
            connection.connect(str(card.with_suffix(".sock")))
            connection.sendall(request + b"\n")
            lines = stack.enter_context(connection.makefile("rb"))
            return (json.loads(line) for line in lines if line.strip())

        yield send


@pytest.fixture
def ask(send):
    """Returns the data that an operation streams, and its result."""

    def ask(request):
        data = []
        for message in send(request):
            if "done" in message:
                return data, message["done"]
            assert "data" in message, message
            data.append(message["data"])
        pytest.fail("the host closed the connection without a result")

    return ask


def test_the_reports_are_understood(card, ask):
    assert has(json.loads(card.read_text()), "pid name program cwd started")

    _, status = ask(b'{"version":1,"op":"status","args":{}}')
    plugins = {plugin["name"]: plugin for plugin in status["plugins"]}
    assert has(status, "pid name python cpus gpus watcher instruments problems")
    assert has(plugins["hello"], PLUGIN)
    assert has(plugins["broken"]["problem"], "reason message file line detail install")

    data, _ = ask(b'{"version":1,"op":"events","args":{"follow":false}}')
    assert has(data[0][0], "kind plugin generation time problem rolled_back")

    _, needs = ask(b'{"version":1,"op":"needs","args":{"name":"hello"}}')
    assert has(needs, "python has_pip")
    assert has(needs["plugin"], PLUGIN)

    _, found = ask(b'{"version":1,"op":"hookpoints","args":{}}')
    assert found["folders"]
    assert has(found["hooks"]["greet"], "parameters is_async doc")


def test_the_orders_are_understood(ask, send):
    for request, ok, state, rolled_back in [
        (b'{"version":1,"op":"reload","args":{"name":null}}', False, "live", False),
        (b'{"version":1,"op":"rollback","args":{"name":"hello"}}', True, "live", True),
        (b'{"version":1,"op":"reload","args":{"name":"hello"}}', True, "live", False),
        (b'{"version":1,"op":"disable","args":{"name":"hello"}}', True, "disabled", False),
        (b'{"version":1,"op":"enable","args":{"name":"hello"}}', True, "live", False),
    ]:
        _, done = ask(request)
        [hello] = [plugin for plugin in done["plugins"] if plugin["name"] == "hello"]
        assert (done["ok"], hello["state"], hello["rolled_back"]) == (ok, state, rolled_back)
        assert done["problems"] == []
        assert has(hello, PLUGIN)

    ask(b'{"version":1,"op":"disable","args":{"name":"hello"}}')
    assert ask(b'{"version":1,"op":"orders","args":{}}') == ([], {"hello": "disabled"})
    assert ask(b'{"version":1,"op":"catch-up","args":{}}') == ([], None)

    refusal = next(send(b'{"version":1,"op":"disable","args":{"name":"absent"}}'))
    assert "absent" in refusal["error"]
    assert refusal["usage"] is True


def test_an_instrument_is_understood(ask, samples):
    data, done = ask(
        b'{"version":1,"op":"instrument","args":{"name":"profile","options":{"duration":0.3}}}'
    )
    released = json.loads((samples / "wire-profile.json").read_text())
    assert data[0]["attached"] == 0.3
    assert (done["ending"], done["dropped"]) == ("time", 0)
    assert done["result"]["format"] == released["format"]
    assert done["result"].keys() >= released.keys()

    data, _ = ask(
        b'{"version":1,"op":"instrument","args":{"name":"trace",'
        b'"options":{"target":"greet","count":1}}}'
    )
    assert len(data[1]["items"]) == 1


def test_a_tuning_is_understood(ask, send):
    holding = send(
        b'{"version":1,"op":"tune","args":{"step":"capture","hook":"double","seconds":1.0,'
        b'"options":{"tolerance":0.01,"timeout":null,"max_workloads":64}}}'
    )
    captured = next(message["data"] for message in holding if "workloads" in message["data"])
    assert has(captured, "calls problems")
    assert captured["workloads"] == [["odd", 1]]

    _, done = ask(b'{"version":1,"op":"tune","args":{"step":"race","workloads":[["odd",1]]}}')
    assert has(done, "winners records dropped notes unsaved")
    assert ask(b'{"version":1,"op":"tune","args":{"step":"refresh","unsaved":[]}}') == ([], None)
    assert ask(b'{"version":1,"op":"tune","args":{"step":"file"}}')[1].endswith("won.json")
