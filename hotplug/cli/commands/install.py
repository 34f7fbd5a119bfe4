"""`hotplug install`."""

from __future__ import annotations

import shlex
import shutil
import sys

import click

from hotplug.base.errors import HotplugError
from hotplug.cli import output, remote
from hotplug.cli.views import outcome, plugin_table
from hotplug.cli.views.plugin_table import Json
from hotplug.control import changes, client


@click.command()
@click.argument("name", shell_complete=remote.complete_plugin)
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
    needs = _ask_needs(program, name)
    arguments = _arguments(needs, name)
    command = _installer(needs, arguments) if arguments else []
    if command and not dry_run:
        _run_installer(command)
        if needs["has_pip"] and _direct_references(arguments):
            _replace_what_pip_kept(program, name)
        # Unlike `reload`, `enable` waits for the load without forcing a second one.
        outcome.conclude(changes.send(program, "enable", {"name": name}), name, as_json)
    elif as_json:
        output.print_json({"ok": True, "command": command})
    else:
        output.echo(shlex.join(command) or f"{name} needs nothing installed")


def _ask_needs(program: remote.Program, name: str) -> Json:
    exchange = remote.ask(client.Program(program.workers[:1]), "needs", {"name": name})
    exchange.check()
    [needs] = exchange.results.values()
    return dict(needs)


def _arguments(needs: Json, name: str) -> list[str]:
    """What the installer is given. Raises `HotplugError` if it cannot mend the plugin's problem."""
    plugin = needs["plugin"] or {}
    if plugin.get("state") == "disabled":
        raise HotplugError(f"{name} is disabled, so its needs are unknown; enable it first")
    problem = plugin.get("problem")
    if problem and not problem["install"]:
        headline = f"{name} is not waiting for a package that this command can install"
        raise HotplugError(plugin_table.problem_text(headline, problem))
    return list(problem["install"]) if problem else []


def _direct_references(arguments: list[str]) -> list[str]:
    return [argument for argument in arguments if "@ " in argument]


def _replace_what_pip_kept(program: remote.Program, name: str) -> None:
    """Given `name @ URL`, pip keeps a package from elsewhere if its version is the same."""
    needs = _ask_needs(program, name)
    problem = (needs["plugin"] or {}).get("problem")
    if kept := _direct_references(problem["install"] if problem else []):
        _run_installer(_installer(needs, ["--force-reinstall", "--no-deps", *kept]))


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
