"""What a command and a host say to each other, and how to add an operation.

The wire
--------
One connection carries one request. A message is one line of JSON. A client can only name an entry
of `OPERATIONS` and give it JSON, so it cannot send code.

    client:  {"version": 1, "op": "reload", "args": {"name": "hello"}}      1 MiB at most
             any later byte                                                 "end early, please"
    host:    {"data": ...}                                                  any number, any size
             {"done": ...}  or  {"error": "text", "usage": false}           the last one
             an empty line each second                                      "not frozen"

In the host
-----------
Add `"name": "module:function"` to `OPERATIONS`. The module is imported on first use, and the
function runs on a `hotplug-request` thread of its own, so it may block:

    def handle(engine: Engine, request: Request) -> object:
        seconds = request.get("seconds", float, 10.0)    # checks the type; request.args is raw
        while not request.ending.wait(1.0):              # it works like an Event
            request.send({"so far": 1})                  # False once the client has gone
        return {"total": 2}                              # the "done" message

`request.ending` is set at once when the client asks to end early (Ctrl-C), when it goes away, and
when the host stops. `request.gone` says that nobody is left to read. A stopping host waits a moment
for handlers to send their results. `send` is safe from any thread, and blocks while the client is
slow, so never call it on one of the program's threads. A `HotplugError` becomes the error message.

In a command
------------
    from hotplug.cli import output, remote

    @click.command()
    @remote.host_option                                  # host: str | None
    @remote.json_option                                  # as_json: bool
    def count(host, as_json):
        program = remote.choose(host)                    # .name, .pid, .workers (each has .pid)
        with remote.InterruptibleExchange(program, "count", {"seconds": 5}) as exchange:
            for worker, data in exchange:                # all workers' "data", as it arrives
                output.echo(f"{worker.pid}: {data}")     # exchange.end() asks all to finish
        exchange.results                                 # {worker: its "done" value}
        exchange.check()                                 # raises HotplugError for .failures

Inside the `with`, the first Ctrl-C calls `end()` and reading goes on; a second one aborts.
`remote.ask(program, op, args)` is the same for an operation that streams nothing, and returns the
finished exchange. A worker that is silent for too long, or that dies, is put in `failures`.
A command that is to work with `--on` takes a `Scope` instead: see `hotplug.cli.scope`.
`hotplug.cli.output` has `echo`, `note`, `print_json`, `console`, `text` and `table`.
"""

from __future__ import annotations

import itertools
import json
from typing import Any

from hotplug.base.errors import UsageError

VERSION = 1
MAX_BYTES = 1 << 20
MAX_DEPTH = 32
TOO_LARGE = "the request is too large: the limit for a control message is 1 MiB"

OPERATIONS = {
    "status": "hotplug.control.server.host_ops:status",
    "events": "hotplug.control.server.host_ops:events",
    "reload": "hotplug.control.server.host_ops:reload",
    "rollback": "hotplug.control.server.host_ops:rollback",
    # It is no argument of "rollback", because an older host would ignore that.
    "rollback-to": "hotplug.control.server.host_ops:rollback_to",
    "history": "hotplug.control.server.history_ops:history",
    "disable": "hotplug.control.server.host_ops:disable",
    "enable": "hotplug.control.server.host_ops:enable",
    "needs": "hotplug.control.server.host_ops:needs",
    "hookpoints": "hotplug.control.server.host_ops:hookpoints",
    "orders": "hotplug.control.server.host_ops:standing_orders",
    "catch-up": "hotplug.control.server.host_ops:catch_up",
    "health": "hotplug.health.ops:health",
    "metrics": "hotplug.health.ops:metrics",
    "trials": "hotplug.control.server.trial_ops:trials",
    "promote": "hotplug.control.server.trial_ops:promote",
    "reject": "hotplug.control.server.trial_ops:reject",
    "await-verdicts": "hotplug.control.server.trial_ops:await_verdicts",
    "serving": "hotplug.control.server.release_ops:serving",
    "release": "hotplug.control.server.release_ops:release",
    "take-back": "hotplug.control.server.release_ops:take_back",
    "verdict": "hotplug.control.server.verdict_ops:verdict",
    "opinion": "hotplug.control.server.verdict_ops:opinion",
    "signatures": "hotplug.control.server.signature_ops:learn",
    "instrument": "hotplug.control.server.instrument_ops:handle",
    "detach": "hotplug.inject.attached:detach",
    "tune": "hotplug.control.server.tuning_ops:handle",
}

_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))


def encode(message: object) -> bytes:
    return json.dumps(message, separators=(",", ":")).encode("ascii") + b"\n"


def read_request(line: bytes) -> tuple[str, dict[str, Any]]:
    """Return the operation and its arguments. Raises `UsageError`."""
    if _is_too_deep(line):
        raise UsageError(f"the request is nested more than {MAX_DEPTH} levels deep")
    try:
        message = json.loads(line.decode("utf-8"))
    except ValueError:
        message = None
    if not isinstance(message, dict):
        raise UsageError("a request is one line with a JSON object")
    if message.get("version") != VERSION:
        raise UsageError(
            f"the host speaks version {VERSION} of the control protocol; "
            "use the hotplug command of the program's own environment"
        )
    op, args = message.get("op"), message.get("args", {})
    if not isinstance(op, str) or op not in OPERATIONS:
        raise UsageError(f"unknown operation; the host has {', '.join(OPERATIONS)}")
    if not isinstance(args, dict):
        raise UsageError("a request's args must be a JSON object")
    return op, args


def _is_too_deep(line: bytes) -> bool:
    """Ask this before parsing: with a raised recursion limit, deep JSON can crash Python."""
    outside_strings = line.replace(b"\\\\", b"").replace(b'\\"', b"").split(b'"')[::2]
    brackets = b"".join(outside_strings).translate(None, _NOT_BRACKETS)
    depths = itertools.accumulate(1 if bracket in b"[{" else -1 for bracket in brackets)
    return any(depth > MAX_DEPTH for depth in depths)
