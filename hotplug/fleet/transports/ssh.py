"""`--on ssh:web1,deploy@web2`, through the user's ssh and its configuration."""

from __future__ import annotations

import functools
import re

from hotplug.base.errors import UsageError
from hotplug.fleet.transports.machine import Machine, Options, ProcessLink

_DESTINATION = re.compile(r"(\w[\w.+-]*@)?[\w:][\w.:-]*", re.ASCII)
"""ssh may put a name into a ProxyCommand, so it must mean nothing to a shell either."""


def machines(names: str, options: Options) -> list[Machine]:
    command = options.remote_command or "hotplug"
    return [_machine(name.strip(), command) for name in names.split(",")]


def _machine(name: str, command: str) -> Machine:
    if not _DESTINATION.fullmatch(name):
        raise UsageError(
            f"{name!r} is not a machine's name; give HOST or USER@HOST, "
            "and put ports and other options in ssh's configuration"
        )
    # Many machines cannot share one prompt, and the relay's bytes must not pass through a terminal.
    arguments = ["ssh", "-T", "-o", "BatchMode=yes", "--", name, f"{_quoted(command)} relay"]
    return Machine(name, command, functools.partial(ProcessLink, arguments))


def _quoted(word: str) -> str:
    """Quote for the far shell. `shlex.quote` would leave `a=b`, which there is an assignment."""
    return "'" + word.replace("'", "'\\''") + "'"
