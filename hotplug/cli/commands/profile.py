"""`hotplug profile`, `record` and `merge`."""

from __future__ import annotations

import json
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from hotplug.base.errors import UsageError
from hotplug.base.log import short_path
from hotplug.base.text import counted
from hotplug.cli import options, output, remote
from hotplug.cli.options import F
from hotplug.cli.remote_instrument import Attached
from hotplug.cli.scope import CommandScope, scope_options
from hotplug.cli.views import profile_report
from hotplug.cli.views.profile_report import OutputOptions
from hotplug.control import identity
from hotplug.instruments.profile import formats

_OUTPUT_OPTIONS = [
    click.option(
        "-r", "--rate", type=float, metavar="HZ", help="Samples a second.  [default: 100]"
    ),
    click.option(
        "--mode",
        type=click.Choice(["wall", "cpu", "tasks"]),
        help="Count time on the clock, only time on a CPU, or the time of asyncio tasks and "
        "greenlets, waits included.  [default: wall]",
    ),
    click.option(
        "-o",
        "--output",
        "folder",
        default=".",
        metavar="DIR",
        help="Where the files go.  [default: this folder]",
    ),
    click.option(
        "-f",
        "--format",
        "kinds",
        type=click.Choice(list(formats.FILES)),
        multiple=True,
        help="A file to write; repeatable.  [default: html]",
    ),
    click.option("--clean", is_flag=True, help="Remove the files that hotplug wrote there before."),
    click.option(
        "--using",
        default="profile",
        metavar="NAME",
        help="Another instrument: torch, or one that a plugin offers.",
    ),
    click.option(
        "--set",
        "pairs",
        multiple=True,
        metavar="K=V",
        help="An option of the instrument; repeatable.",
    ),
    remote.json_option,
]


def _output_options(command: F) -> F:
    for option in reversed(_OUTPUT_OPTIONS):
        command = option(command)
    return command


def _take_output_options(flags: dict[str, Any]) -> OutputOptions:
    """Take the options that `profile` and `record` share out of `flags`."""
    given = {name: flags.pop(name) for name in ("duration", "rate", "mode")}
    chosen = {name: value for name, value in given.items() if value is not None}
    chosen |= dict(map(_setting, flags.pop("pairs")))
    folder, kinds = Path(flags.pop("folder")).absolute(), flags.pop("kinds") or ("html",)
    return OutputOptions(
        flags.pop("using"), chosen, folder, kinds, flags.pop("clean"), flags.pop("as_json")
    )


def _setting(pair: str) -> tuple[str, Any]:
    name, equals, text = pair.partition("=")
    if not (name and equals):
        raise UsageError(f"--set takes a name and a value, as in --set idle=true, not {pair!r}")
    try:
        return name, json.loads(text)
    except (ValueError, RecursionError):
        return name, {"True": True, "False": False}.get(text, text)


@click.command()
@click.option("-d", "--duration", type=float, metavar="S", help="Seconds.  [default: 10]")
@_output_options
@scope_options
def profile(scope: CommandScope, **flags: Any) -> None:
    """Show where a running program's time goes.

    Samples all threads of all its processes, prints the time by plugin, generation and line, and
    writes a flame graph. Ctrl-C ends it early, and keeps what it has.

    \b
    Examples:
      hotplug profile -d 5
      hotplug profile --mode cpu -o out -f html -f speedscope
      hotplug profile --mode tasks
      hotplug profile --using torch
    """
    wanted, program = _take_output_options(flags), scope.stream()
    formats.prepare(wanted.folder)
    with Attached(program, wanted.instrument, wanted.options) as attached:
        _follow(attached, wanted)
    if outcomes := attached.outcomes:
        if dropped := sum(outcome.dropped for outcome in outcomes.values()):
            output.note(f"{dropped:,} items came too fast to be shown")
        results = {identity.key(w.identity): each.result for w, each in outcomes.items()}
        profile_report.deliver(wanted, results)
        for worker, error in attached.failures.items():
            output.note(f"{identity.label(worker.identity)} is left out: {error}")
        if {worker.machine for worker in attached.faults} - {each.machine for each in outcomes}:
            raise SystemExit(1)
    else:
        attached.check()


def _follow(attached: Attached, wanted: OutputOptions) -> None:
    """Show a progress bar, and the items of an instrument that streams some."""
    from rich import progress

    console, items = output.console(stderr=True), output.console(stderr=wanted.as_json)
    label = progress.TextColumn("{task.description}", markup=False)
    columns = label, progress.BarColumn(), progress.TimeElapsedColumn()
    bar = progress.Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal
    )
    has_workers, began = len(attached.program.workers) > 1, None
    with bar:
        task = bar.add_task("attaching", total=None)
        while not attached.is_over:
            for worker, item in attached.items(0.1):
                is_named = has_workers or worker.machine
                profile_report.show_value(items, item, worker.identity if is_named else None)
            if attached.started and began is None:
                began = time.monotonic()
                limit = f" for {attached.duration:g} s" if attached.duration else ""
                what = f"profiling {attached.program.name}{limit}; Ctrl-C ends it early"
                bar.update(task, description=output.text(what).plain, total=attached.duration)
                if bar.disable:
                    output.note(what)
            if began is not None:
                bar.update(task, completed=time.monotonic() - began)


@click.command()
@click.option("-d", "--duration", type=float, metavar="S", help="Measure only the first S seconds.")
@_output_options
@options.host_options
@click.argument("words", nargs=-1, metavar=f"{options.TARGET} [-- ARGS]")
def record(words: tuple[str, ...], **flags: Any) -> Callable[[], object]:
    """Run a program as `serve` does, and profile all of its run.

    The files are written however the program ends, and the exit code is the program's own. The
    summary goes to stderr.

    \b
    Examples:
      hotplug record train.py -- --epochs 2
      hotplug record -o out -f chrome --using torch app:main
    """
    from hotplug.cli.runner.recording import Recording
    from hotplug.cli.runner.target_runner import TargetRunner

    wanted = _take_output_options(flags)
    runner = TargetRunner(words, flags)
    formats.prepare(wanted.folder)
    return Recording(runner, wanted).run


@click.command()
@click.argument("paths", nargs=-1, required=True, metavar="FILE_OR_DIR...")
@click.option("-o", "--output", "file", required=True, metavar="FILE", help="The file to write.")
@remote.json_option
def merge(paths: tuple[str, ...], file: str, as_json: bool) -> None:
    """Join Chrome traces into one timeline.

    Takes those of `profile -f chrome` and of other tools, such as torch's profiler, also gzipped.
    A folder is searched with its subfolders.

    \b
    Example:
      hotplug merge rank0 rank1 torch.json -o all.json
    """
    from hotplug.instruments.profile.formats import merging

    target = Path(file)
    if target.is_dir():
        raise UsageError(f"{file} is a folder; give -o a file, such as {target / 'merged.json'}")
    traces = merging.gather([Path(path) for path in paths], target)
    formats.prepare(target.parent)
    formats.replace(target, merging.join(traces))
    if as_json:
        output.print_json({"file": file, "merged": [str(trace.path) for trace in traces]})
    else:
        count = counted(len(traces), "trace")
        output.echo(f"wrote {short_path(file)} from {count}; open it at https://ui.perfetto.dev")
