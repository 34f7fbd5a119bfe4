"""`trace`, `top`, `stacks` and `memory`: looking into a running program."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Iterator
from typing import Any

import click

from hotplug.base.text import counted
from hotplug.cli import output
from hotplug.cli.options import F
from hotplug.cli.remote import ProcessInfo, Program, json_option
from hotplug.cli.remote_instrument import Attached
from hotplug.cli.scope import CommandScope, scope_options
from hotplug.cli.views import instruments
from hotplug.control import identity
from hotplug.control.answers import Answers
from hotplug.instruments.builtin.top import merge

_SECONDS = click.FloatRange(0, min_open=True)
_TRACED_CALLS = 100
_TOP_ON_TERMINAL, _TOP_IN_PIPE = 3600, 3


def _duration_option(default: str) -> Callable[[F], F]:
    text = f"Stop after this many seconds.  [default: {default}]"
    return click.option("-d", "--duration", type=_SECONDS, metavar="S", help=text)


@click.command()
@click.argument("target")
@click.option(
    "-n",
    "--count",
    type=click.IntRange(1),
    metavar="N",
    help=f"Stop after this many calls.  [default: {_TRACED_CALLS}, or no limit with -d]",
)
@_duration_option("60")
@click.option("--args", is_flag=True, help="Show the arguments and the result.")
@click.option("--lines", is_flag=True, help="Show the time of each line.")
@click.option("--errors", is_flag=True, help="Show only the calls that raised.")
@click.option(
    "--slower-than",
    type=click.FloatRange(0),
    default=0,
    metavar="MS",
    help="Leave out calls that take less.",
)
@click.option(
    "--depth",
    type=click.IntRange(0, 50),
    default=8,
    metavar="N",
    help="Levels of the tree.  [default: 8]",
)
@click.option("--libraries", is_flag=True, help="Show the calls inside installed packages too.")
@scope_options
@json_option
def trace(scope: CommandScope, as_json: bool, count: int | None, **options: Any) -> None:
    """Show each call of a function or hook point, and its tree.

    TARGET is module:qualname or the name of a hook point. Both may have globs, and a plugin's
    name stands for its module.

    \b
    Examples:
      hotplug trace shop.pricing:total --args
      hotplug trace 'shop.*:Cart.*' --slower-than 50
      hotplug trace greet -n 1 --lines
      hotplug trace greet --errors --args
    """
    if not options["errors"]:
        del options["errors"]  # An older host does not know the option.
    limit = count or (math.inf if options["duration"] else _TRACED_CALLS)
    program, shown, has_begun = scope.stream(), 0, False
    options["count"] = limit
    with Attached(program, "trace", options, _call_text, _calls_seen) as attached:
        while not attached.is_over:
            items = attached.items(0.1)
            if attached.started and not has_begun:
                has_begun = True
                output.note(f"tracing {options['target']}{_until(attached.duration, limit)}")
            for worker, call in items:
                if shown < limit:
                    shown += 1
                    _show_call(worker, call, as_json, len(program.workers) > 1)
            if shown >= limit:
                attached.end()
    _sum_up(attached, shown, bool(options["slower_than"]) or "errors" in options)


def _until(seconds: float | None, calls: float) -> str:
    limits = [f"{seconds:g} s"] if seconds else []
    limits += [counted(int(calls), "call")] if calls < math.inf else []
    return f" for {' or '.join(limits)}; Ctrl-C ends it" if limits else "; Ctrl-C ends it"


def _show_call(worker: ProcessInfo, call: dict[str, Any], as_json: bool, with_pid: bool) -> None:
    if as_json:
        output.print_json(identity.named(worker.identity, call), one_line=True)
    else:
        process = identity.label(worker.identity) if with_pid or worker.machine else ""
        output.echo(_call_text(call, process))


def _call_text(call: dict[str, Any], process: str = "") -> str:
    return "\n".join([*instruments.call(call, process), ""])


def _calls_seen(result: dict[str, Any]) -> tuple[int, int]:
    """Return how many calls a process saw, and how many of those came too fast to send."""
    return int(result["seen"]), int(result["dropped"])


def _sum_up(attached: Attached, shown: int, is_filtered: bool) -> None:
    """Print the closing notes, and raise for the processes that failed."""
    if attached.results:
        # The target need not exist in every process: a manager seldom imports what workers do.
        for worker in set(attached.failures) - attached.started:
            if worker.machine in {each.machine for each in attached.results}:
                why = attached.failures.pop(worker)
                output.note(f"{identity.label(worker.identity)} was not traced: {why}")
    outcomes = attached.outcomes.values()
    seen = sum(_calls_seen(each.result)[0] for each in outcomes)
    if dropped := sum(_calls_seen(each.result)[1] + each.dropped for each in outcomes):
        output.note(f"{counted(dropped, 'call')} came too fast to show; try --slower-than")
    if outcomes and is_filtered:
        output.note(f"showed {shown:,} of {counted(seen, 'call')}")
    elif outcomes and not shown:
        output.note("no call began meanwhile; `hotplug stacks` shows those that began earlier")
    attached.check()


@click.command()
@_duration_option(f"{_TOP_ON_TERMINAL}, or {_TOP_IN_PIPE} without a terminal")
@click.option(
    "--every",
    type=click.FloatRange(0.05, 3600),
    default=1.0,
    metavar="S",
    help="Seconds for each snapshot.  [default: 1]",
)
@click.option(
    "--mode",
    type=click.Choice(["cpu", "wall"]),
    default="cpu",
    help="Whether lines are ranked by CPU or elapsed time.  [default: cpu]",
)
@scope_options
@json_option
def top(scope: CommandScope, as_json: bool, duration: float | None, **options: Any) -> None:
    """Watch each plugin's calls, times and errors, and hot lines.

    \b
    Examples:
      hotplug top
      hotplug top -d 10 --every 10 --json
    """
    is_live = sys.stdout.isatty() and not as_json
    duration = duration or (_TOP_ON_TERMINAL if is_live else max(_TOP_IN_PIPE, options["every"]))
    program, console = scope.stream(), output.console()
    with Attached(program, "top", options | {"duration": duration}, _read_snapshot) as attached:
        if is_live:
            from rich.live import Live

            with Live(output.text("measuring..."), console=console, auto_refresh=False) as live:
                live.refresh()
                for snapshot in _snapshots(attached):
                    live.update(
                        instruments.top(snapshot, program.name, console.height), refresh=True
                    )
        for snapshot in _snapshots(attached):
            if as_json:
                output.print_json(snapshot, one_line=True)
            else:
                instruments.show(instruments.top(snapshot, program.name))
                output.echo()
    attached.check()


def _read_snapshot(snapshot: dict[str, Any]) -> None:
    instruments.top(merge([snapshot, snapshot]) | {"pids": []}, "")


def _snapshots(attached: Attached) -> Iterator[dict[str, Any]]:
    """Merge the processes' snapshots. Do not wait for one that is a whole snapshot behind."""
    waiting: dict[ProcessInfo, list[dict[str, Any]]] = {}
    while not attached.is_over or waiting:
        if not attached.is_over:
            for worker, item in attached.items(0.1):
                waiting.setdefault(worker, []).append(item)
        running = set(attached.program.workers) - {*attached.results, *attached.failures}
        if waiting and (running <= waiting.keys() or max(map(len, waiting.values())) > 1):
            pids = sorted(worker.pid for worker in waiting)
            far = (
                {"processes": [w.identity for w in waiting]} if next(iter(waiting)).machine else {}
            )
            yield merge([items.pop(0) for items in waiting.values()]) | {"pids": pids} | far
            waiting = {worker: items for worker, items in waiting.items() if items}


@click.command()
@click.option("--locals", "with_locals", is_flag=True, help="Show each frame's variables.")
@scope_options
@json_option
def stacks(scope: CommandScope, as_json: bool, with_locals: bool) -> None:
    """Show where every thread, asyncio task and greenlet is, now.

    \b
    Examples:
      hotplug stacks
      hotplug stacks --locals
      hotplug stacks --host 4242 --json
    """
    options = {"locals": True} if with_locals else {}  # An older host does not know the option.

    def look(program: Program) -> Answers:
        with Attached(program, "stacks", options) as attached:
            list(attached)
        return attached

    # It measures no stretch of time, so the machines of a fleet can take turns.
    _report(scope.gather(look), instruments.stacks, as_json)


@click.command()
@_duration_option("5")
@click.option(
    "--trim",
    is_flag=True,
    help="Give free memory back to the system. Without -d, nothing is watched first.",
)
@click.option(
    "--frames",
    type=click.IntRange(1, 100),
    default=10,
    metavar="N",
    help="How many callers to search for your own line; fewer is faster.  [default: 10]",
)
@scope_options
@json_option
def memory(scope: CommandScope, as_json: bool, **options: Any) -> None:
    """Show which lines make memory grow, or give free memory back.

    Code that allocates much runs many times slower while it is watched, so keep -d short.

    \b
    Examples:
      hotplug memory -d 3
      hotplug memory --trim
    """
    options["growth"] = bool(options["duration"]) or not options["trim"]
    with Attached(scope.stream(), "memory", options) as attached:
        while not attached.is_over and not attached.started:
            attached.items(0.1)
        if attached.duration:
            output.note(f"watching for {attached.duration:g} s; the program is slower meanwhile")
        list(attached)
    _report(attached, instruments.memory, as_json)


def _report(answers: Answers, view: Callable[[dict[str, Any]], Any], as_json: bool) -> None:
    """Print each process's result, for an instrument that has only one."""
    answers.keep_readable(lambda done: view(done["result"]))
    hosts = [
        identity.named(worker.identity, {"name": worker.name} | done["result"])
        for worker, done in answers.results.items()
    ]
    if not as_json:
        for index, each in enumerate(hosts):
            machine = f" on {each['machine']}" if "machine" in each else ""
            output.echo("\n" * bool(index) + f"{each['name']}{machine} (pid {each['pid']})")
            instruments.show(view(each))
    elif hosts:
        output.print_json({"hosts": hosts})
    answers.check()
