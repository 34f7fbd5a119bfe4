"""`hotplug tune` and `hotplug cache`."""

from __future__ import annotations

import contextlib
import math
import os
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import click

from hotplug.base import log
from hotplug.base.errors import HotplugError, UsageError
from hotplug.base.text import counted
from hotplug.cli import options, output, remote
from hotplug.control import client
from hotplug.host.state import settings
from hotplug.tuning import forms
from hotplug.tuning.racing.inputs import MAX_WORKLOADS
from hotplug.tuning.recorder import TOLERANCE
from hotplug.tuning.results import Dropped, Tuning
from hotplug.tuning.tuner import TuningOptions
from hotplug.tuning.winners import entries, identity
from hotplug.tuning.winners.cache import Cache, path_for

F = TypeVar("F", bound=Callable[..., Any])


@click.command()
@click.argument("hook")
@click.option(
    "-d",
    "--duration",
    type=float,
    default=5.0,
    metavar="S",
    help="How long to copy live arguments for.  [default: 5]",
)
@click.option(
    "--tolerance",
    type=float,
    default=TOLERANCE,
    metavar="FRACTION",
    help="Times this close count as equal.  [default: 0.01]",
)
@click.option("--detailed", is_flag=True, help="Also show the time of every config.")
@click.option("--all", "everything", is_flag=True, help="Write every config, not only the best.")
@click.option("-o", "--output", "folder", metavar="DIR", help="Write the results here, as JSON.")
@click.option(
    "--timeout",
    type=float,
    metavar="S",
    help="When a call counts as hung.  [default: 5, plus 10 times the reference's time]",
)
@click.option(
    "--max-workloads",
    type=int,
    default=MAX_WORKLOADS,
    metavar="N",
    help=f"Race no more workloads than this.  [default: {MAX_WORKLOADS}]",
)
@remote.host_option
@remote.json_option
def tune(
    hook: str,
    duration: float,
    detailed: bool,
    everything: bool,
    folder: str | None,
    host: str | None,
    as_json: bool,
    **chosen: Any,
) -> None:
    """Race strategies on live inputs, and route to the winners.

    \b
    Example:
      hotplug tune multiply -d 10 -o results
    """
    from hotplug.cli.commands import tune_client

    if not 0 < duration < math.inf:
        raise UsageError(f"-d must be more than 0 seconds, not {duration:g}")
    if folder and os.path.exists(folder) and not os.path.isdir(folder):
        raise UsageError(f"-o needs a folder, and {folder} is a file; choose another name")
    TuningOptions.checked(chosen)
    result = tune_client.tune(remote.choose(host), hook, duration, chosen)
    if as_json:
        output.print_json(result.as_json())
    else:
        _show_tuning(result, detailed)
    for note in result.notes:
        output.note(note)
    if folder:
        names = [path.name for path in result.recorder.write(folder, all=everything)]
        output.note(f"wrote {', '.join(names)} in {folder}")
    elif everything:
        output.note(
            "--all only changes the files that -o DIR writes; --detailed shows every config"
        )


def _show_tuning(result: Tuning, detailed: bool) -> None:
    table = output.table("workload", "winner", "time", "speed-up", right=("time", "speed-up"))
    speedups = result.speedups
    for workload, won in result.winners.items():
        winner = forms.show_candidate(won.strategy, won.config)
        cells = forms.show(workload), winner, won.measurement, _times(speedups[workload])
        table.add_row(*map(output.text, cells))
    output.console().print(table)
    if detailed:
        output.echo("\n" + result.recorder.summary(detailed=True).partition("\n\n")[2])
        if any(record.measurement.rounds == 1 for record in result.recorder.records()):
            output.echo("\nA time with no ± is rough: it was far behind after one round.")
    if result.dropped:
        output.echo("\ndropped:")
        for line in _dropped_lines(result.dropped, detailed):
            output.echo(f"  {line}")
    if any(each.reason.startswith("answered differently") for each in result.dropped):
        output.echo("To allow a difference, such as in rounding, give the hook point same=.")


def _dropped_lines(dropped: list[Dropped], detailed: bool) -> Iterator[str]:
    """Unless detailed, one line for each strategy and kind of fault."""
    groups: dict[object, list[Dropped]] = {}
    for index, each in enumerate(dropped):
        key = index if detailed else (each.strategy, each.reason.partition(":")[0])
        groups.setdefault(key, []).append(each)
    for first, *others in groups.values():
        who = forms.show_candidate(first.strategy, first.config)
        more = f" (and {len(others)} more like it)" if others else ""
        yield f"{who} on {forms.show(first.workload)}: {first.reason}{more}"


def _times(speedup: float) -> str:
    return f"{speedup:,.0f}x" if speedup >= 100 else f"{speedup:.2f}x"


@click.group()
def cache() -> None:
    """Show, export or empty the stored winners of `hotplug tune`.

    \b
    Example:
      hotplug cache show
    """


def _which_cache(command: F) -> F:
    for option in (
        remote.host_option,
        click.option("-p", "--plugins", metavar="DIR", help="The default cache of this folder."),
        click.option("--tuning-cache", metavar="FILE", help="This cache file."),
    ):
        command = option(command)
    return command


@cache.command()
@_which_cache
@remote.json_option
def show(as_json: bool, **which: str | None) -> None:
    """List the stored winners.

    \b
    Example:
      hotplug cache show --json
    """
    with _opened(**which) as found:
        winners = found.read()
    if as_json:
        rows = [entry.as_json() | {"speedup": entry.speedup} for entry in winners]
        output.print_json({"version": entries.VERSION, "file": found.path, "winners": rows})
    elif winners:
        _show_winners(winners)
        output.echo(f"\n{counted(len(winners), 'winner')} in {log.short_path(found.path)}")
    else:
        output.echo(f"no winners in {log.short_path(found.path)}; `hotplug tune HOOK` finds some")


@cache.command()
@click.argument("file")
@_which_cache
@remote.json_option
def dump(file: str, as_json: bool, **which: str | None) -> None:
    """Export the winners to FILE, or with `-` to stdout.

    FILE can be another program's cache.

    \b
    Example:
      hotplug cache dump winners.json
    """
    with _opened(**which) as found:
        winners = found.read()
    try:
        with click.open_file(file, "wb", atomic=os.path.isfile(file)) as target:
            target.write(entries.render(winners))
    except OSError as error:
        raise HotplugError(f"cannot write {file} ({error.strerror}); choose another file") from None
    if as_json and file != "-":
        output.print_json({"file": file, "written": len(winners)})
    elif file != "-":
        output.echo(f"wrote {counted(len(winners), 'winner')} to {file}")


@cache.command()
@_which_cache
@remote.json_option
def clear(as_json: bool, **which: str | None) -> None:
    """Forget every winner.

    Running programs go back to their references.

    \b
    Example:
      hotplug cache clear
    """
    with _opened(**which) as found:
        count = found.clear()
    for program in client.programs():
        remote.ask(program, "tune", {"step": "forget", "file": found.path})
    if as_json:
        output.print_json({"file": found.path, "removed": count})
    else:
        output.echo(f"removed {counted(count, 'winner')} from {log.short_path(found.path)}")


@contextlib.contextmanager
def _opened(host: str | None, **flags: str | None) -> Iterator[Cache]:
    log.to_stderr()
    path = _path(host, options.given(flags))
    try:
        yield Cache(path)
    except OSError as error:
        raise HotplugError(
            f"cannot use the tuning cache {path} ({error.strerror}); "
            "mend that, or name another with --tuning-cache"
        ) from None


def _path(host: str | None, flags: dict[str, Any]) -> str:
    """The file that is named, or else a running program's, or else this folder's default."""
    if host and flags:
        raise UsageError("--host, --plugins and --tuning-cache each choose a cache; give one")
    if not host:
        chosen = settings.resolve(flags)
        if flags or chosen.tuning_cache or not client.programs():
            return path_for(chosen)
    exchange = remote.ask(remote.choose(host), "tune", {"step": "file"})
    if not exchange.results:
        exchange.check()
    return str(next(iter(exchange.results.values())))


def _show_winners(winners: list[entries.StoredWinner]) -> None:
    headings = "hook point", "workload", "winner", "time", "speed-up", "tuned", "machine"
    table = output.table(*headings, right=("time", "speed-up"))
    for entry in sorted(winners, key=lambda entry: entry.hook):
        cells = (
            entry.hook,
            forms.show(entry.workload),
            forms.show_candidate(entry.strategy, entry.config),
            forms.show_seconds(entry.seconds),
            _times(entry.speedup),
            time.strftime("%Y-%m-%d %H:%M", time.localtime(min(entry.tuned_at, 2**35))),
            "this one" if entry.machine == identity.machine() else entry.machine,
        )
        table.add_row(*map(output.text, cells))
    output.console().print(table)
