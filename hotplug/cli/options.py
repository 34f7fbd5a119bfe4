"""The options of every command that runs a host in its own process."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import click

F = TypeVar("F", bound=Callable[..., Any])
TARGET = "(module:function | script.py | -m module | console-script)"

_OPTIONS = [
    click.option("-m", "module", metavar="MODULE", help="Run a module, as `python -m` does."),
    click.option(
        "-p",
        "--plugins",
        multiple=True,
        metavar="DIR",
        help="A plugins folder; repeatable. If absent, it is waited for.  [default: plugins]",
    ),
    click.option(
        "--patch",
        multiple=True,
        metavar="DIR",
        help="Apply saves to the program's own source in this folder; repeatable.",
    ),
    click.option("--app-dir", metavar="DIR", help="Import the target from here.  [default: .]"),
    click.option("--name", metavar="NAME", help="The program's name.  [default: the target]"),
    click.option("--group", metavar="GROUP", help="Entry-point group.  [default: hotplug]"),
    click.option("--no-group", is_flag=True, default=None, help="Load no entry points."),
    click.option("--poll/--no-poll", default=None, help="Poll instead of waiting for events."),
    click.option("--watch/--no-watch", default=None, help="Off: reload only when asked."),
    click.option(
        "--settle",
        type=float,
        metavar="S",
        help="For slow copies: reload once the folder has been still this long.",
    ),
    click.option(
        "--require",
        multiple=True,
        metavar="NAME",
        help="Do not start without this plugin, and never unload it; repeatable.",
    ),
    click.option(
        "--load-timeout", type=float, metavar="S", help="Give up a hung reload.  [default: 30]"
    ),
    click.option(
        "--drain-timeout",
        type=float,
        metavar="S",
        help="Clean up an old generation even if calls remain.  [default: 30]",
    ),
    click.option("--canary", metavar="SHARE", help="Try each change on this share of calls: 10%."),
    click.option("--shadow", metavar="SHARE", help="Run each change beside the serving code."),
    click.option(
        "--trial-calls", type=int, metavar="N", help="Promote after this many.  [default: 200]"
    ),
    click.option(
        "--trial-timeout",
        type=float,
        metavar="S",
        help="Promote after this long, if calls are few.  [default: 300]",
    ),
    click.option(
        "--trial-slowdown",
        type=float,
        metavar="X",
        help="Reject a change that is this many times slower.  [default: 3]",
    ),
    click.option("--auto-promote/--no-auto-promote", default=None, help="Off: wait for `promote`."),
    click.option(
        "--hold-on-error",
        is_flag=True,
        default=None,
        help="After an uncaught exception, keep the process so that its work can be saved.",
    ),
    click.option(
        "--state-dir", metavar="DIR", help="Keep history, rollbacks and disables across restarts."
    ),
    click.option("--adopt", metavar="PROJECT", help="Take over this project's pluggy managers."),
    click.option("--tuning-cache", metavar="FILE", help="Where tuned winners are stored."),
    click.option("--allowed-signers", metavar="FILE", help="Load only releases that these sign."),
    click.option("--identity", metavar="FILE", help="The age or SSH key for NAME.py.age files."),
    click.option(
        "--allow-world-writable",
        is_flag=True,
        default=None,
        help="Load files and folders that any user can write to.",
    ),
    click.option(
        "--metrics/--no-metrics", default=None, help="On: count and time every hook call."
    ),
    click.option("--control/--no-control", default=None, help="Off: no socket for commands."),
    click.option("--workers/--no-workers", default=None, help="Off: leave workers alone."),
    click.option(
        "--verbose",
        is_flag=True,
        default=None,
        help="Keep the frames of hotplug, pluggy and importlib in reports.",
    ),
]


def host_options(command: F) -> F:
    for option in reversed(_OPTIONS):
        command = option(command)
    return command


def given(options: dict[str, Any]) -> dict[str, Any]:
    """The settings that were given as flags, by their names."""
    settings = {name: value for name, value in options.items() if value not in (None, ())}
    if settings.pop("no_group", False):
        if "group" in settings:
            raise click.UsageError("--group and --no-group contradict each other; give one")
        settings["group"] = None
    return settings
