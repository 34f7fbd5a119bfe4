"""`hotplug ps`, `status` and `events`."""

from __future__ import annotations

import time
from collections.abc import Iterable
from typing import Any

import click

from hotplug.base.errors import HotplugError, UsageError, did_you_mean
from hotplug.base.text import counted, some
from hotplug.cli import output, remote
from hotplug.cli.scope import CommandScope, fleet_options, scope_options
from hotplug.cli.views import plugin_table
from hotplug.cli.views.plugin_table import Json
from hotplug.control import client, identity
from hotplug.control.answers import Answers
from hotplug.control.reach import THIS_MACHINE

_WORKER_POLL_INTERVAL = 1.0
_MAX_DIFFERENCES = 10


@click.command()
@fleet_options
@remote.json_option
def ps(scope: CommandScope, as_json: bool) -> None:
    """List the running programs.

    \b
    Example:
      hotplug ps
    """
    found = scope.fleet.processes() if scope.fleet else Answers()
    programs = (
        client.grouped(list(found.results), THIS_MACHINE) if scope.fleet else client.programs()
    )
    if as_json:
        output.print_json({"programs": list(map(_describe, programs))})
    elif programs:
        headings = ["machine"] * bool(scope.fleet) + ["pid", "name", "processes", "up", "folder"]
        table = output.table(*headings, right=("pid", "processes"))
        for each in programs:
            age = _age(time.time() - each.workers[0].started)
            cells = (each.workers[0].machine, each.pid, each.name, len(each.workers), age, each.cwd)
            table.add_row(*map(output.text, cells[-len(headings) :]))
        output.console().print(table)
    found.check()
    if not programs:
        raise HotplugError("no program is running; start one with `hotplug serve`")


def _describe(program: client.Program) -> Json:
    return program.workers[0].identity | {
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
@scope_options
@remote.json_option
def status(name: str | None, with_args: bool, scope: CommandScope, as_json: bool) -> None:
    """Show plugins and their problems, in every worker.

    \b
    Examples:
      hotplug status
      hotplug status hello --json
    """
    if with_args and name is None:
        raise UsageError("--args needs a plugin: hotplug status NAME --args")
    exchange = scope.ask("status", {"name": name} if name else {})
    exchange.keep_readable(plugin_table.try_out)
    hosts = [identity.named(worker.identity, it) for worker, it in exchange.results.items()]
    if hosts:
        hosts = hosts if name is None else _only(name, hosts)
        more: Json = {}
        if with_args:
            more["differences"] = _differences(scope, name)
        if exchange.faults:
            more["unanswered"] = _unanswered(exchange)
        if as_json:
            output.print_json({"hosts": hosts} | more)
        else:
            output.echo(_heading(hosts) + "\n")
            plugin_table.show(hosts, in_detail=name is not None)
            if with_args:
                _show_differences(more["differences"])
    elif as_json and scope.fleet:
        output.print_json({"hosts": [], "unanswered": _unanswered(exchange)})
    exchange.check()


def _unanswered(answers: Answers) -> list[object]:
    faults = answers.faults.items()
    return [w.identity | {"error": str(error)} if w.machine else w.pid for w, error in faults]


def _differences(scope: CommandScope, name: str | None) -> list[Json]:
    results = scope.ask("trials", {"name": name}).results
    return [it | each.identity for each in results for it in results[each]["differences"]]


def _show_differences(differences: list[Json]) -> None:
    if not differences:
        output.echo("\nno shadow trial of it has found a difference")
    form = "\n{call}: {remark}\n  serving:   {serving}\n  candidate: {candidate}"
    distinct = dict.fromkeys(map(form.format_map, differences))  # Workers may find the same one.
    for text in list(distinct)[:_MAX_DIFFERENCES]:
        output.echo(text)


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
    lines = _fleet_heading(hosts) if "machine" in hosts[0] else _program_heading(hosts)
    if instruments := _each(name for host in hosts for name in host["instruments"]):
        lines.append(f"instruments: {instruments}")
    return "\n".join(lines)


def _program_heading(hosts: list[Json]) -> list[str]:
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
    return lines


def _fleet_heading(hosts: list[Json]) -> list[str]:
    name, python, watcher = (
        _each(h[field] for h in hosts) for field in ("name", "python", "watcher")
    )
    machines = dict.fromkeys(host["machine"] for host in hosts)
    processes = f", {len(hosts):,} processes" if len(hosts) > len(machines) else ""
    return [
        f"{name}  (Python {python}, watcher: {watcher})",
        f"{counted(len(machines), 'machine')}{processes}: {some(machines)}",
    ]


def _each(words: Iterable[str]) -> str:
    return ", ".join(dict.fromkeys(words))


@click.command()
@click.option("-f", "--follow", is_flag=True, help="Go on printing events until Ctrl-C.")
@scope_options
@remote.json_option
def events(follow: bool, scope: CommandScope, as_json: bool) -> None:
    """Show the history of loads.

    With --follow, --json prints one object a line.

    \b
    Example:
      hotplug events -f
    """
    if follow:
        with _ask_for_events(scope.stream(), follow) as exchange:
            _follow(exchange, as_json)
        if exchange.faults:
            exchange.check()
        return
    batches: list[tuple[remote.ProcessInfo, Any]] = []

    def read(program: remote.Program) -> Answers:
        with _ask_for_events(program, follow) as exchange:
            batches.extend(list(exchange))
        return exchange

    answers = scope.gather(read)
    if as_json:
        output.print_json({"events": _in_order(batches)})
    else:
        _print_events(_in_order(batches), as_json)
    answers.check()


def _ask_for_events(program: remote.Program, follow: bool) -> remote.InterruptibleExchange:
    def read(batch: list[Json]) -> list[str]:
        return [_event_text(event, "") for event in batch]

    return remote.InterruptibleExchange(program, "events", {"follow": follow}, data_reader=read)


def _follow(exchange: remote.InterruptibleExchange, as_json: bool) -> None:
    """Print events as they come, also those of workers that start meanwhile."""
    known, due = set(exchange.program.workers), 0.0
    reported: set[remote.ProcessInfo] = set()
    while not exchange.is_over:
        _print_events(_in_order(exchange.read(0.1)), as_json)
        for worker in exchange.faults.keys() - reported:  # The command may run for days yet.
            reported.add(worker)
            if worker.machine and not exchange.is_over:
                why = exchange.faults[worker]
                output.note(f"{identity.label(worker.identity)} is left out: {why}")
        if time.monotonic() > due and not exchange.is_ending:
            due = time.monotonic() + _WORKER_POLL_INTERVAL
            for worker in client.new_processes(exchange.program, known):
                known.add(worker)
                exchange.add(worker)
    if not exchange.is_ending and not exchange.faults:
        output.note(f"{exchange.program.name} has ended")


def _in_order(batches: Iterable[tuple[remote.ProcessInfo, Any]]) -> list[Json]:
    found = [event | worker.identity for worker, batch in batches for event in batch]
    return sorted(found, key=lambda event: event["time"])


def _print_events(history: list[Json], as_json: bool) -> None:
    for event in history:
        if as_json:
            output.print_json(event, one_line=True)
        else:
            output.echo(_event_text(event, identity.label(event)))


def _event_text(event: Json, process: str) -> str:
    when = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(event["time"] + 0.0))
    detail = f", generation {event['generation']}" if event["kind"].endswith("oaded") else ""
    detail += " (rolled back)" if event.get("rolled_back") else ""
    if problem := event["problem"]:
        line = f" at line {problem['line']}" if problem["line"] else ""
        cause = f"{problem['reason']}{line}".removeprefix(event["kind"]).strip()
        first_line = problem["message"].partition("\n")[0]
        detail = f" ({cause}): {first_line}" if cause else f": {first_line}"
    return f"{when}  {process}  {event['plugin']}: {event['kind']}{detail}"
