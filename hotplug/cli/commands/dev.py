"""`hotplug dev`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import click

from hotplug.cli import options
from hotplug.cli.dev.supervisor import DevSupervisor


@click.command()
@options.host_options
@click.argument("words", nargs=-1, metavar=f"{options.TARGET} [-- ARGS]")
def dev(words: tuple[str, ...], **flags: Any) -> Callable[[], object]:
    """Run a program, and apply each save to its own code.

    This is `serve --patch .` with restarts: a save is patched in place if it can be, and restarts
    the program if not. After a crash, the next save starts the program again.

    \b
    Examples:
      hotplug dev app.py
      hotplug dev -m uvicorn -- app:api --port 8000
    """
    if flags["module"] is None and not words:
        raise click.UsageError(f"give a target: {options.TARGET}")
    return DevSupervisor(words, flags).run
