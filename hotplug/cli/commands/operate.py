"""`hotplug reload`, `rollback`, `disable`, `enable` and `install`."""

from __future__ import annotations

import shlex
import shutil
import sys
from collections import Counter

import click

from hotplug.base.errors import HotplugError
from hotplug.base.text import some
from hotplug.cli import output, remote
from hotplug.cli.views import plugin_table
from hotplug.cli.views.plugin_table import Json
from hotplug.control import client

_name = click.argument("name", shell_complete=remote.complete_plugin)


@click.command()
@click.argument("name", required=False, shell_complete=remote.complete_plugin)
@remote.host_option
@remote.json_option
def reload(name: str | None, host: str | None, as_json: bool) -> None:
    """Apply what is on disk, and wait.

    With NAME, load that plugin even if its bytes are the same, and end its rollback. The exit code
    is 1 if a load failed in any process.

    \b
    Examples:
      hotplug reload
      hotplug reload hello
    """
    _steer(remote.choose(host), "reload", name, as_json)


@click.command()
@_name
@remote.host_option
@remote.json_option
def rollback(name: str, host: str | None, as_json: bool) -> None:
    """Go back to a plugin's previous good source.

    It is loaded as a new generation, and serves until the file changes again.

    \b
    Example:
      hotplug rollback hello
    """
    _steer(remote.choose(host), "rollback", name, as_json)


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
    _steer(remote.choose(host), "disable", name, as_json)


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
    _steer(remote.choose(host), "enable", name, as_json)


def _steer(program: remote.Program, op: str, name: str | None, as_json: bool) -> None:
    exchange = remote.ask(program, op, {"name": name})
    if late := client.newcomers(program, program.workers):
        client.ask(client.Program(late), "catch-up")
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
    plugins = plugin_table.versions(hosts)
    everywhere = f" in {len(hosts)} processes" if len(hosts) > 1 else ""
    if name is None:
        counts = Counter(map(_summary, plugins.values()))
        listed = ", ".join(f"{count} {state}" for state, count in counts.most_common())
        output.echo(f"plugins{everywhere}: {listed or 'none'}")
    elif not plugins:
        output.echo(f"{name}: unloaded, its file is gone")
    else:
        for group in (group for group in plugins[name] if not group[0].get("problem")):
            output.echo(
                f"{name}: {_outcome(group)}{plugin_table.where(group, hosts) or everywhere}"
            )


def _summary(groups: list[list[Json]]) -> str:
    entry = groups[0][0]
    if len(groups) > 1:
        return "on which the workers disagree"
    return "rolled back" if entry["rolled_back"] and entry["state"] == "live" else entry["state"]


def _outcome(group: list[Json]) -> str:
    if group[0]["state"] != "live":
        return str(group[0]["state"])
    back = "rolled back, " if group[0]["rolled_back"] else ""
    return f"{back}generation {plugin_table.generations(group)} is live"


@click.command()
@_name
@click.option("--dry-run", is_flag=True, help="Print the command, and install nothing.")
@remote.host_option
@remote.json_option
def install(name: str, dry_run: bool, host: str | None, as_json: bool) -> None:
    """Install the dependencies that a plugin waits for.

    They go into the running program's environment, with its pip or else with uv. This command runs
    the installer; the program never does.

    \b
    Example:
      hotplug install embeddings --dry-run
    """
    program = remote.choose(host)
    exchange = remote.ask(client.Program(program.workers[:1]), "needs", {"name": name})
    exchange.check()
    [needs] = exchange.results.values()
    plugin = needs["plugin"] or {}
    if plugin.get("state") == "disabled":
        raise HotplugError(f"{name} is disabled, so its needs are unknown; enable it first")
    problem = plugin.get("problem")
    if problem and not problem["install"]:
        headline = f"{name} is not waiting for a package"
        raise HotplugError(plugin_table.problem_text(headline, problem))
    command = _installer(needs, problem["install"]) if problem else []
    if command and not dry_run:
        _run_installer(command)
        _steer(program, "enable", name, as_json)  # waits for the load, and forces no second one
    elif as_json:
        output.print_json({"ok": True, "command": command})
    else:
        output.echo(shlex.join(command) or f"{name} needs nothing installed")


def _installer(needs: Json, requirements: list[str]) -> list[str]:
    if needs["has_pip"]:
        return [needs["python"], "-m", "pip", "install", *requirements]
    if shutil.which("uv"):
        return ["uv", "pip", "install", "--python", needs["python"], *requirements]
    raise HotplugError(
        f"{needs['python']} has no pip, and uv is not on PATH; "
        f"install uv, or run `{shlex.join([needs['python'], '-m', 'ensurepip'])}`"
    )


def _run_installer(command: list[str]) -> None:
    import subprocess

    output.note(f"running {shlex.join(command)}")
    try:
        code = subprocess.run(command, stdout=sys.stderr, check=False).returncode
    except OSError as error:
        raise HotplugError(
            f"cannot run {command[0]} ({error.strerror}); run this command where the program runs"
        ) from None
    if code:
        raise HotplugError(f"the installer failed with exit code {code}; its output is above")
