"""What the commands that talk to a running program share. See `control/protocol.py`."""

from __future__ import annotations

import os
import signal
import threading
from collections.abc import Iterable
from typing import Any, Self

import click

from hotplug.base.errors import HotplugError
from hotplug.control import client
from hotplug.control.client import Program, ask
from hotplug.control.discovery import ProcessInfo

__all__ = [
    "InterruptibleExchange",
    "ProcessInfo",
    "Program",
    "ask",
    "choose",
    "complete_hook",
    "complete_plugin",
    "host_option",
    "json_option",
]


def choose(wanted: str | None) -> Program:
    """Do as `client.choose` does, and suggest `attach` for a Python process that has no host."""
    try:
        return client.choose(wanted)
    except HotplugError:
        from hotplug.inject.process import runs_python

        pids = {str(each.pid) for program in client.programs() for each in program.workers}
        if wanted and wanted.isdecimal() and wanted not in pids and runs_python(int(wanted)):
            raise HotplugError(
                f"process {wanted} runs Python, but has no host that this command can find; "
                f"`hotplug attach {wanted}` starts one in it"
            ) from None
        raise


def _complete_host(context: click.Context, parameter: click.Parameter, begun: str) -> list[str]:
    try:
        return _beginning(begun, (program.name for program in client.programs()))
    except HotplugError:
        return []


def complete_plugin(context: click.Context, parameter: click.Parameter, begun: str) -> list[str]:
    hosts = _ask_briefly(context, "status")
    return _beginning(begun, (plugin["name"] for host in hosts for plugin in host["plugins"]))


def complete_hook(context: click.Context, parameter: click.Parameter, begun: str) -> list[str]:
    hosts = _ask_briefly(context, "hookpoints")
    return _beginning(begun, (hook for host in hosts for hook in host["hooks"]))


def _ask_briefly(context: click.Context, op: str) -> list[Any]:
    if context.params.get("on") or os.environ.get("HOTPLUG_ON"):
        return []  # This machine's names would mislead, and a key press must not reach a fleet.
    try:
        return list(ask(choose(context.params.get("host")), op, silence=2.0).results.values())
    except HotplugError:
        return []


def _beginning(begun: str, names: Iterable[str]) -> list[str]:
    return sorted({name for name in names if name.startswith(begun) and name.isprintable()})


host_option = click.option(
    "--host",
    metavar="NAME|PID",
    shell_complete=_complete_host,
    help="Which program.  [default: the only one, or the one started from this folder]",
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


class InterruptibleExchange(client.Exchange):
    """An exchange in which the first Ctrl-C asks the hosts to finish, and the second aborts."""

    _previous: Any = None

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            self._previous = signal.signal(signal.SIGINT, self._on_interrupt)
        return super().__enter__()

    def __exit__(self, *error: object) -> None:
        if self._previous is not None:
            signal.signal(signal.SIGINT, self._previous)
        super().__exit__(*error)

    def _on_interrupt(self, *_: object) -> None:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        self.end()
