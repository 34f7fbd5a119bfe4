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
from hotplug.cli.local_only import refusing_on

GROUPS = {
    "Run a program, and write plugins": {
        "serve": "serve",
        "dev": "dev",
        "attach": "attach",
        "detach": "attach",
        "check": "check",
        "new": "check",
    },
    "Watch a running program": {
        "ps": "status",
        "status": "status",
        "events": "status",
        "history": "history",
        "health": "monitor",
        "metrics": "monitor",
    },
    "Change what it serves": {
        "reload": "operate",
        "promote": "operate",
        "rollback": "operate",
        "disable": "operate",
        "enable": "operate",
        "install": "install",
    },
    "Find out what it is doing": {
        "top": "inspect",
        "stacks": "inspect",
        "trace": "inspect",
        "memory": "inspect",
        "profile": "profile",
        "record": "profile",
        "merge": "profile",
    },
    "Tune and release": {
        "tune": "tune",
        "cache": "tune",
        "sign": "sign",
        "relay": "relay",
    },
}
"""Under each heading of `--help`: its commands, and the module in `commands` that defines each."""
COMMANDS = {name: module for group in GROUPS.values() for name, module in group.items()}


class _Commands(click.Group):
    """The group of commands. It imports each on demand, and reports a `HotplugError`."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        width = max(map(len, COMMANDS))
        for heading, names in GROUPS.items():
            found = filter(None, (self.get_command(ctx, name) for name in names))
            summaries = [each.get_short_help_str(formatter.width - width - 6) for each in found]
            with formatter.section(heading):
                formatter.write_dl(
                    list(zip((n.ljust(width) for n in names), summaries, strict=True))
                )

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        module = importlib.import_module(f"hotplug.cli.commands.{COMMANDS[cmd_name]}")
        return refusing_on(_completing_paths(getattr(module, cmd_name)))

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
    if is_brief := sys.argv[1:2] in (["status"], ["ps"], ["health"]):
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
