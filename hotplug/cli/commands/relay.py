"""`hotplug relay`."""

from __future__ import annotations

import os

import click

from hotplug.base.errors import UsageError
from hotplug.fleet.relay import Relay


@click.command()
def relay() -> None:
    """Be the far end of another machine's --on.

    It joins its standard input and output to this user's programs, and opens no port. A command
    with --on runs it for you.

    \b
    Example:
      hotplug status --on ssh:web1   (which runs `ssh web1 hotplug relay`)
    """
    if os.isatty(0):
        raise UsageError("relay needs no terminal, and `--on` runs it for you; see `relay --help`")
    Relay(0, 1).run()
