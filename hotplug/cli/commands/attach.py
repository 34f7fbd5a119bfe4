"""`hotplug attach` and `hotplug detach`."""

from __future__ import annotations

import os
import time
from typing import Any

import click

from hotplug.base.errors import HotplugError, UsageError
from hotplug.base.text import some
from hotplug.cli import options, output, remote
from hotplug.control import discovery
from hotplug.control.client import Exchange
from hotplug.host.state import settings
from hotplug.inject.process import Process

_ONLY_IF_GIVEN: dict[str, Any] = {
    "plugins": (),
    "group": None,
    "require": (),
    "name": None,
    "adopt": None,
    "workers": False,
    "patch": (),
    "state_dir": None,
}
"""Only flags set these: the command's environment and pyproject.toml may be another program's."""
_HELP = {
    "plugins": "A plugins folder; repeatable. If absent, it is waited for.  [default: none]",
    "name": "The program's name.  [default: its script]",
    "group": "Entry-point group.  [default: none]",
    "workers": "On: start a host in each new worker too.  [default: off]",
}
_NOT_FOR_ATTACH = ("module", "app_dir", "no_group", "control")
_CLOSE_TIMEOUT = 30.0


def _with_own_help(command: click.Command) -> click.Command:
    """Correct the help of the options that are not as they are for `serve`."""
    for option in command.params:
        if isinstance(option, click.Option):
            option.help = _HELP.get(option.name or "", option.help)
            option.hidden = option.name in _NOT_FOR_ATTACH
    return command


@_with_own_help
@click.command()
@options.host_options
@click.option(
    "--timeout",
    type=click.FloatRange(0, min_open=True),
    default=10.0,
    metavar="S",
    help="Give up if the process runs no Python for this long.  [default: 10]",
)
@click.argument("pid", type=click.IntRange(1))
def attach(pid: int, timeout: float, **flags: Any) -> None:
    """Start a host inside a running Python process.

    Every command then works on it. It loads no plugins unless -p or --group is given. Workers
    that are running are not reached; attach to each. You need the rights of a debugger.

    \b
    Examples:
      hotplug attach 4242
      hotplug attach 4242 -p fixes
    """
    from hotplug.inject.attach import attach as start_host

    if flags.pop("module") is not None:
        raise UsageError("attach takes a process that is running, so -m does not apply")
    if flags["control"] is False:
        raise UsageError("with --no-control no command could reach the host, not even detach")
    chosen = settings.resolve(_ONLY_IF_GIVEN | options.given(flags) | {"control": True})
    if _hosts_in(pid):
        raise HotplugError(f"process {pid} has a host already; see `hotplug status --host {pid}`")
    start_host(pid, chosen._asdict(), timeout)
    if not _hosts_in(pid):
        raise HotplugError(f"the host in process {pid} has no socket; the program's log says why")
    exchange = remote.ask(remote.Program(_hosts_in(pid)), "status")
    exchange.check()
    output.echo(f"attached to {exchange.program.name}; `hotplug detach {pid}` stops the host")
    plugins = [each for host in exchange.results.values() for each in host["plugins"]]
    for plugin in plugins:
        output.echo(f"{plugin['name']}: {plugin['state']}")
    reached = {each.pid for each in discovery.running()}
    if children := [each for each in Process(pid).children() if each not in reached]:
        output.note(f"its children have no host; attach to each that needs one: {some(children)}")
    if any(plugin["problem"] for plugin in plugins):
        raise HotplugError(f"not every plugin is live; `hotplug status --host {pid}` says why")


@click.command()
@remote.host_option
@click.argument("pid", required=False)
def detach(pid: str | None, host: str | None) -> None:
    """Stop the host that `attach` has started.

    Its plugins are unloaded, and the program goes on.

    \b
    Example:
      hotplug detach 4242
    """
    if pid and host:
        raise UsageError("give a pid or --host, not both")
    exchange = remote.ask(remote.choose(pid or host), "detach")
    exchange.check()
    deadline = time.monotonic() + _CLOSE_TIMEOUT
    for process, reply in exchange.results.items():
        while os.path.exists(reply["stopping"]) and Process(process.pid).is_running():
            if time.monotonic() > deadline:
                raise HotplugError(f"the host in process {process.pid} is still stopping")
            time.sleep(0.01)
    output.echo(f"detached from {exchange.program.name}")
    if forks := _forks_with_plugins(exchange):
        output.note(
            f"children that it forked meanwhile keep the plugins as they were: {some(forks)}; "
            "to unload them there, attach to each and detach"
        )


def _forks_with_plugins(exchange: Exchange) -> list[int]:
    detached = {process.pid for process in exchange.results}
    return [
        child
        for process, reply in exchange.results.items()
        if reply["had_plugins"]
        for child in Process(process.pid).children(forked_since=process.started)
        if child not in detached
    ]


def _hosts_in(pid: int) -> list[remote.ProcessInfo]:
    return [each for each in discovery.running() if each.pid == pid]
