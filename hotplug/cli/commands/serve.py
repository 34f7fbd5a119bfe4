"""`hotplug serve`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import click

from hotplug.cli import options
from hotplug.cli.runner.target_runner import TargetRunner


@click.command()
@options.host_options
@click.argument("words", nargs=-1, metavar=f"{options.TARGET} [-- ARGS]")
def serve(words: tuple[str, ...], **flags: Any) -> Callable[[], object]:
    """Run a program, with plugins that follow their files.

    The program runs in this process, with its own arguments, signals and exit code. A flag beats
    HOTPLUG_<SETTING>, which beats [tool.hotplug] in pyproject.toml.

    \b
    Examples:
      hotplug serve app:main
      hotplug serve train.py -p experiments -- --epochs 90
      hotplug serve -m uvicorn -- app:api --port 8000
    """
    return TargetRunner(words, flags).run
