"""Keeps a command that cannot reach other machines from acting here as if it had."""

from __future__ import annotations

import os

import click

from hotplug.base.errors import UsageError

_NEVER_AIMED_AT_A_PROGRAM = ("merge", "relay", "sign")
_RUNNING_THEIR_OWN_PROGRAM = ("serve", "dev", "record", "check")
"""These only warn of HOTPLUG_ON: a stray variable must not keep a service from starting."""


def refusing_on(command: click.Command) -> click.Command:
    """Have a command refuse `--on`, unless it has that option. A new command is safe by default."""
    if not any(param.name == "on" for param in command.params):
        refusal = click.Option(["--on"], hidden=True, expose_value=False, callback=_refuse)
        command.params.append(refusal)
    return command


def _refuse(context: click.Context, parameter: click.Parameter, value: str | None) -> None:
    name = context.info_name
    if context.resilient_parsing:
        return
    if value is not None:
        raise UsageError(f"{name} does not take --on; run it on the machine itself")
    if not os.environ.get("HOTPLUG_ON", "").strip() or name in _NEVER_AIMED_AT_A_PROGRAM:
        return
    if name not in _RUNNING_THEIR_OWN_PROGRAM:
        raise UsageError(
            f"HOTPLUG_ON is set, but {name} acts only on this machine; "
            f"if that is what you mean, run `HOTPLUG_ON= hotplug {name} ...`"
        )
    click.echo(f"hotplug: HOTPLUG_ON is ignored: {name} runs the program here", err=True)
