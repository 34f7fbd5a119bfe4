"""`hotplug reload`, `promote`, `rollback`, `disable` and `enable`."""

from __future__ import annotations

import contextlib
from collections import Counter

import click

from hotplug.base.errors import HotplugError
from hotplug.base.text import some
from hotplug.cli import histories, output, remote
from hotplug.cli.views import plugin_table
from hotplug.cli.views.plugin_table import Json
from hotplug.control import client

_name = click.argument("name", shell_complete=remote.complete_plugin)


@click.command()
@click.argument("name", required=False, shell_complete=remote.complete_plugin)
@click.option("--wait", is_flag=True, help="Wait for the verdict of each trial too.")
@remote.host_option
@remote.json_option
def reload(name: str | None, wait: bool, host: str | None, as_json: bool) -> None:
    """Apply what is on disk, and wait.

    With NAME, load that plugin even if its bytes are the same, and end its rollback or its
    rejection. The exit code is 1 if a load failed, or was rejected, in any process.

    \b
    Examples:
      hotplug reload
      hotplug reload hello
      hotplug reload --wait
    """
    program = remote.choose(host)
    exchange = _send(program, "reload", {"name": name})
    plugins = (plugin for result in exchange.results.values() for plugin in result["plugins"])
    on_trial = {
        each["name"] for each in plugins if each.get("trial") and name in (None, each["name"])
    }
    if wait and on_trial and not exchange.faults:
        output.note(f"on trial: {some(sorted(on_trial))}; waiting for the verdict")
        exchange = _await_verdicts(program, name)
    _conclude(exchange, name, as_json)


@click.command()
@_name
@click.option("--force", is_flag=True, help="Make it live even if it has been rejected.")
@remote.host_option
@remote.json_option
def promote(name: str, force: bool, host: str | None, as_json: bool) -> None:
    """End a plugin's trial, and make the new source live.

    \b
    Example:
      hotplug promote hello
    """
    program = remote.choose(host)
    exchange = remote.ask(program, "trials", {"name": name})
    exchange.check()
    found = list(exchange.results.values())
    if not any(each["is_on_trial"] or (force and each["is_rejected"]) for each in found):
        raise HotplugError(found[0]["why_not"])
    apply(program, "promote", name, as_json, force=force)


@click.command()
@_name
@click.option("--to", metavar="SHA256", help="A source that `history` lists; a prefix will do.")
@remote.host_option
@remote.json_option
def rollback(name: str, to: str | None, host: str | None, as_json: bool) -> None:
    """Go back to a plugin's previous good source.

    It is loaded as a new generation, and serves until the file changes again. A second rollback
    undoes the first, so use --to to go further back. During a trial, it rejects the candidate.

    \b
    Examples:
      hotplug rollback hello
      hotplug rollback hello --to 3bbcaf7b
    """
    program = remote.choose(host)
    if to is None and _is_on_trial(program, name):
        # One process passes its rejection on, and the others must not then go back a step more.
        apply(program, "reject", name, as_json)
    elif to is None:
        apply(program, "rollback", name, as_json)
        _mention_older_sources(program, name)
    else:
        digest = histories.resolve(histories.ask(program, name), name, to)
        apply(program, "rollback-to", name, as_json, to=digest)


def _is_on_trial(program: remote.Program, name: str) -> bool:
    found = remote.ask(program, "trials", {"name": name}).results.values()
    return any(each["is_on_trial"] for each in found)


def _mention_older_sources(program: remote.Program, name: str) -> None:
    with contextlib.suppress(HotplugError):  # The rollback itself has worked.
        if older := histories.ask(program, name).rows[2:]:
            output.note(
                f"a second rollback would undo this one; to go further back, run `hotplug rollback "
                f"{name} --to {older[0]['sha256'][:12]}`, or see `hotplug history {name}`"
            )


@click.command()
@_name
@remote.host_option
@remote.json_option
def disable(name: str, host: str | None, as_json: bool) -> None:
    """Unload a plugin without touching its file.

    \b
    Example:
      hotplug disable hello
    """
    apply(remote.choose(host), "disable", name, as_json)


@click.command()
@_name
@remote.host_option
@remote.json_option
def enable(name: str, host: str | None, as_json: bool) -> None:
    """Load a disabled plugin again.

    \b
    Example:
      hotplug enable hello
    """
    apply(remote.choose(host), "enable", name, as_json)


def apply(
    program: remote.Program, op: str, name: str | None, as_json: bool, **more: object
) -> None:
    """Send an operation to every process of the program, and print how it went."""
    _conclude(_send(program, op, {"name": name, **more}), name, as_json)


def _send(program: remote.Program, op: str, args: Json) -> client.Exchange:
    exchange = remote.ask(program, op, args)
    if late := client.new_processes(program, program.workers):
        client.ask(client.Program(late), "catch-up")
    return exchange


def _await_verdicts(program: remote.Program, name: str | None) -> client.Exchange:
    """Wait in every process. If a server replaces them all meanwhile, wait in the new ones."""
    while True:
        exchange = remote.ask(program, "await-verdicts", {"name": name})
        successors = client.new_processes(program, program.workers)
        if exchange.results or exchange.faults or not successors:
            return exchange
        program = client.Program(successors)


def _conclude(exchange: client.Exchange, name: str | None, as_json: bool) -> None:
    hosts = [{"pid": worker.pid} | result for worker, result in exchange.results.items()]
    for host in hosts:
        host["plugins"] = [plugin for plugin in host["plugins"] if name in (None, plugin["name"])]
    succeeded = bool(hosts) and not exchange.faults and all(host["ok"] for host in hosts)
    if as_json:
        errors = [{"pid": w.pid, "ok": False, "error": str(e)} for w, e in exchange.faults.items()]
        output.print_json({"ok": succeeded, "hosts": hosts + errors})
    elif hosts:
        _report(hosts, name)
    if hosts and exchange.ended:
        pids = some(sorted(worker.pid for worker in exchange.ended))
        output.note(f"pid {pids} ended before it had answered; if it crashed, the log may say why")
    exchange.check()
    if not succeeded:
        raise SystemExit(1)


def _report(hosts: list[Json], name: str | None) -> None:
    for text, _ in plugin_table.troubles(hosts):
        output.note(text)
    for text in sorted({host["unstored"] for host in hosts if "unstored" in host}):
        output.note(text)
    plugins = plugin_table.versions(hosts)
    everywhere = f" in {len(hosts)} processes" if len(hosts) > 1 else ""
    if name is None:
        counts = Counter(map(_summary, plugins.values()))
        listed = ", ".join(f"{count} {state}" for state, count in counts.most_common())
        output.echo(f"plugins{everywhere}: {listed or 'none'}")
        if line := plugin_table.patched_files(hosts):
            output.echo(line)
    elif not plugins:
        output.echo(f"{name}: unloaded, its file is gone")
    else:
        for group in (group for group in plugins[name] if not group[0].get("problem")):
            output.echo(
                f"{name}: {_outcome(group)}{plugin_table.where(group, hosts) or everywhere}"
            )
            if group[0].get("rolled_back"):
                for warning in group[0].get("warnings", ()):
                    output.note(f"{name}: {warning}")


def _summary(groups: list[list[Json]]) -> str:
    entry = groups[0][0]
    if len(groups) > 1:
        return "on which the workers disagree"
    if entry.get("trial"):
        return "on trial"
    return "rolled back" if entry["rolled_back"] and entry["state"] == "live" else entry["state"]


def _outcome(group: list[Json]) -> str:
    if group[0].get("trial"):
        return "on trial"
    if group[0]["state"] != "live":
        return str(group[0]["state"])
    back = "rolled back, " if group[0]["rolled_back"] else ""
    return f"{back}generation {plugin_table.generations(group)} is live"
