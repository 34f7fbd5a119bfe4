"""`hotplug ps`, `status` and `events`."""

from __future__ import annotations

import time
from collections.abc import Iterable
from typing import Any

import click

from hotplug.base.errors import HotplugError, UsageError, did_you_mean
from hotplug.base.text import counted, some
from hotplug.cli import output, remote
from hotplug.cli.views import plugin_table
from hotplug.cli.views.plugin_table import Json
from hotplug.control import client

_WORKER_POLL_INTERVAL = 1.0
_MAX_DIFFERENCES = 10


@click.command()
@remote.json_option
def ps(as_json: bool) -> None:
    """List the running programs.

    \b
    Example:
      hotplug ps
    """
    programs = client.programs()
    if as_json:
        output.print_json({"programs": list(map(_describe, programs))})
    elif programs:
        table = output.table("pid", "name", "processes", "up", "folder", right=("pid", "processes"))
        for each in programs:
            age = _age(time.time() - each.workers[0].started)
            cells = (each.pid, each.name, len(each.workers), age, each.cwd)
            table.add_row(*map(output.text, cells))
        output.console().print(table)
    if not programs:
        raise HotplugError("no program is running; start one with `hotplug serve`")


def _describe(program: client.Program) -> Json:
    return {
        "pid": program.pid,
        "name": program.name,
        "cwd": program.cwd,
        "started": program.workers[0].started,
        "workers": [worker.pid for worker in program.workers[1:]],
    }


def _age(seconds: float) -> str:
    for unit, size in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds // size:.0f} {unit}"
    return f"{max(seconds, 0):.0f} s"


@click.command()
@click.argument("name", required=False, shell_complete=remote.complete_plugin)
@click.option(
    "--args",
    "with_args",
    is_flag=True,
    help="Show the first calls, with their arguments, that NAME's shadow trial found to differ.",
)
@remote.host_option
@remote.json_option
def status(name: str | None, with_args: bool, host: str | None, as_json: bool) -> None:
    """Show plugins and their problems, in every worker.

    \b
    Examples:
      hotplug status
      hotplug status hello --json
    """
    if with_args and name is None:
        raise UsageError("--args needs a plugin: hotplug status NAME --args")
    exchange = remote.ask(remote.choose(host), "status", {"name": name} if name else {})
    hosts = list(exchange.results.values())
    if hosts:
        hosts = hosts if name is None else _only(name, hosts)
        more: Json = {}
        if with_args:
            more["differences"] = _differences(exchange.program, name)
        if silent := [worker.pid for worker in exchange.faults]:
            more["unanswered"] = silent
        if as_json:
            output.print_json({"hosts": hosts} | more)
        else:
            output.echo(_heading(hosts) + "\n")
            plugin_table.show(hosts, in_detail=name is not None)
            if with_args:
                _show_differences(more["differences"])
    exchange.check()


def _differences(program: client.Program, name: str | None) -> list[Json]:
    results = remote.ask(program, "trials", {"name": name}).results
    return [it | {"pid": each.pid} for each in results for it in results[each]["differences"]]


def _show_differences(differences: list[Json]) -> None:
    if not differences:
        output.echo("\nno shadow trial of it has found a difference")
    for each in differences[:_MAX_DIFFERENCES]:
        output.echo(f"\n{each['call']}: {each['remark']}")
        output.echo(f"  serving:   {each['serving']}\n  candidate: {each['candidate']}")


def _only(name: str, hosts: list[Json]) -> list[Json]:
    known = {plugin["name"] for host in hosts for plugin in host["plugins"]}
    if name not in known:
        advice = did_you_mean(name, known) or "; `hotplug status` lists them"
        raise UsageError(f"there is no plugin named {name!r}{advice}")
    keys = {"plugins": "name", "stuck": "plugin", "dead_jobs": "plugin"}
    return [
        host
        | {f: [each for each in host.get(f, ()) if each[key] == name] for f, key in keys.items()}
        for host in hosts
    ]


def _heading(hosts: list[Json]) -> str:
    first = hosts[0]
    facts = [
        f"pid {first['pid']}",
        f"Python {first['python']}",
        counted(first["cpus"], "CPU"),
        counted(first["gpus"], "GPU"),
        f"watcher: {_each(host['watcher'] for host in hosts)}",
    ]
    lines = [f"{first['name']}  ({', '.join(facts)})"]
    if len(hosts) > 1:
        lines.append(f"{len(hosts)} processes: {some(h['pid'] for h in hosts)}")
    if instruments := _each(name for host in hosts for name in host["instruments"]):
        lines.append(f"instruments: {instruments}")
    return "\n".join(lines)


def _each(words: Iterable[str]) -> str:
    return ", ".join(dict.fromkeys(words))


@click.command()
@click.option("-f", "--follow", is_flag=True, help="Go on printing events until Ctrl-C.")
@remote.host_option
@remote.json_option
def events(follow: bool, host: str | None, as_json: bool) -> None:
    """Show the history of loads.

    With --follow, --json prints one object a line.

    \b
    Example:
      hotplug events -f
    """
    program = remote.choose(host)
    with remote.InterruptibleExchange(program, "events", {"follow": follow}) as exchange:
        if follow:
            _follow(exchange, as_json)
        elif as_json:
            output.print_json({"events": _in_order(exchange)})
        else:
            _print_events(_in_order(exchange), as_json)
    if not follow or exchange.faults:
        exchange.check()


def _follow(exchange: remote.InterruptibleExchange, as_json: bool) -> None:
    """Print events as they come, also those of workers that start meanwhile."""
    known, due = set(exchange.program.workers), 0.0
    while not exchange.is_over:
        _print_events(_in_order(exchange.read(0.1)), as_json)
        if time.monotonic() > due and not exchange.is_ending:
            due = time.monotonic() + _WORKER_POLL_INTERVAL
            for worker in client.new_processes(exchange.program, known):
                known.add(worker)
                exchange.add(worker)
    if not exchange.is_ending and not exchange.faults:
        output.note(f"{exchange.program.name} has ended")


def _in_order(batches: Iterable[tuple[remote.ProcessInfo, Any]]) -> list[Json]:
    found = [event | {"pid": worker.pid} for worker, batch in batches for event in batch]
    return sorted(found, key=lambda event: event["time"])


def _print_events(history: list[Json], as_json: bool) -> None:
    for event in history:
        if as_json:
            output.print_json(event, one_line=True)
            continue
        when = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(event["time"]))
        detail = f", generation {event['generation']}" if event["kind"].endswith("oaded") else ""
        detail += " (rolled back)" if event.get("rolled_back") else ""
        if problem := event["problem"]:
            line = f" at line {problem['line']}" if problem["line"] else ""
            first_line = problem["message"].partition("\n")[0]
            detail = f" ({problem['reason']}{line}): {first_line}"
        output.echo(f"{when}  pid {event['pid']}  {event['plugin']}: {event['kind']}{detail}")
