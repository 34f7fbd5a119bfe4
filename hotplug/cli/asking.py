"""What the commands that talk to a running program share. See `control/protocol.py`."""

from __future__ import annotations

import signal
import threading
from typing import Any, Self

import click

from hotplug.base.problems import HotplugError
from hotplug.control import client
from hotplug.control.client import Program, ask, choose
from hotplug.control.runtime import Worker

__all__ = [
    "Exchange",
    "Program",
    "Worker",
    "ask",
    "choose",
    "complete_plugin",
    "host_option",
    "json_option",
]


def _complete_host(context: click.Context, parameter: click.Parameter, begun: str) -> list[str]:
    try:
        names = {program.name for program in client.programs()}
    except HotplugError:
        return []
    return sorted(name for name in names if name.startswith(begun) and name.isprintable())


def complete_plugin(context: click.Context, parameter: click.Parameter, begun: str) -> list[str]:
    try:
        exchange = ask(choose(context.params.get("host")), "status", silence=1.0)
    except HotplugError:
        return []
    names = {plugin["name"] for host in exchange.results.values() for plugin in host["plugins"]}
    return sorted(name for name in names if name.startswith(begun) and name.isprintable())


host_option = click.option(
    "--host",
    metavar="NAME|PID",
    shell_complete=_complete_host,
    help="Which program.  [default: the only one, or the one started from this folder]",
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


class Exchange(client.Exchange):
    """The first Ctrl-C asks the hosts to finish, and reading goes on. The second aborts."""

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
