"""The `hotplug` command. A command's module is imported only when that command runs."""

from __future__ import annotations

import gc
import importlib
import sys
from typing import Any, NoReturn

import click

import hotplug
from hotplug.base import log
from hotplug.base.errors import HotplugError, UsageError, did_you_mean

COMMANDS = {
    "serve": "serve",
    "check": "check",
    "new": "check",
    "ps": "status",
    "status": "status",
    "events": "status",
    "reload": "operate",
    "rollback": "operate",
    "disable": "operate",
    "enable": "operate",
    "install": "install",
    "profile": "profile",
    "record": "profile",
    "merge": "profile",
    "trace": "inspect",
    "top": "inspect",
    "stacks": "inspect",
    "memory": "inspect",
    "tune": "tune",
    "cache": "tune",
    "sign": "sign",
}
"""Each command, in the order of `--help`, and the module in `commands` that defines it."""


class _Commands(click.Group):
    """The group of commands. It imports each on demand, and reports a `HotplugError`."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        module = importlib.import_module(f"hotplug.cli.commands.{COMMANDS[cmd_name]}")
        return _completing_paths(getattr(module, cmd_name))

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        if not (args[0] in COMMANDS or args[0].startswith("-") or ctx.resilient_parsing):
            advice = did_you_mean(args[0], COMMANDS)
            raise click.UsageError(f"there is no command {args[0]!r}{advice}", ctx)
        return super().resolve_command(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            result = super().invoke(ctx)
        except HotplugError as error:
            fail(error)
        if callable(result):
            raise _Handoff(result)
        return result


def _completing_paths(command: click.Command) -> click.Command:
    """Have the shell complete file names wherever a parameter takes one."""
    for param in command.params:
        shown = param.metavar or param.human_readable_name
        if param.type is click.STRING and any(w in shown for w in ("DIR", "FILE", "script.py")):
            param.type = click.Path(file_okay=shown != "DIR", readable=False)
    for inner in getattr(command, "commands", {}).values():
        _completing_paths(inner)
    return command


class _Handoff(BaseException):
    """Carries a program out of click, which would catch its Ctrl-C and own its context."""

    def __init__(self, run: Any) -> None:
        self.run = run


def fail(error: HotplugError) -> NoReturn:
    click.echo(f"hotplug: {log.plain(str(error))}", err=True)
    raise SystemExit(2 if isinstance(error, UsageError) else 1)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(hotplug.__version__, prog_name="hotplug", message="%(prog)s %(version)s")
def commands() -> None:
    """Run a Python program with plugins that reload while it runs.

    \b
    Example:
      hotplug serve app:main
    """


def main() -> None:
    """Run the command line. If a command returns a function, run that outside click."""
    if is_brief := sys.argv[1:2] in (["status"], ["ps"]):
        # Health checks run these often, and garbage collection is a tenth of their time.
        gc.disable()
    try:
        commands(prog_name="hotplug")
    except _Handoff as handoff:
        run = handoff.run
    finally:
        if is_brief:
            gc.freeze()  # This spares the collection at exit.
    run()
