"""`hotplug health` and `metrics`."""

from __future__ import annotations

import contextlib
import signal
from collections.abc import Callable

import click

from hotplug.base.errors import HotplugError, UsageError
from hotplug.cli import output, remote
from hotplug.cli.scope import CommandScope, scope_options
from hotplug.control import client, identity
from hotplug.health import program
from hotplug.health.model import MAX_ERRORS, Health, error_share

_max_errors_option = click.option(
    "--max-errors",
    default=str(MAX_ERRORS),
    metavar="SHARE",
    callback=lambda context, parameter, value: error_share(value),
    help="How much of a plugin's last 100 calls may raise, under --metrics.  [default: 10%]",
)


@click.command()
@click.option(
    "--ready", is_flag=True, help="Fail only if the program is not serving what it needs."
)
@_max_errors_option
@scope_options
@remote.json_option
def health(ready: bool, max_errors: float, scope: CommandScope, as_json: bool) -> None:
    """List what is wrong, and exit with 1 if anything is.

    \b
    Examples:
      hotplug health
      hotplug health --ready --json
    """
    try:
        found = program.check_all(scope.gather, max_errors, ready)
    except UsageError:
        raise
    except HotplugError as error:
        if not as_json:
            raise
        found = program.not_running(str(error))
    if as_json:
        output.print_json(found.as_json())
    else:
        _print_problems(found)
    if not found.ok:
        raise SystemExit(1)


def _print_problems(found: Health) -> None:
    """Print a line for each problem, however many processes have it."""
    places: dict[str, list[identity.Identity]] = {}
    for each in found.problems:
        text = f"{each.plugin}: {each.message}" if each.plugin else each.message
        having = places.setdefault(text.replace("\n", "\\n"), [])
        having += [each.as_json()] if each.pid or each.machine else []
    for text, having in places.items():
        output.echo(f"{text}  [{identity.listed(having)}]" if having else text)


@click.command()
@click.option(
    "--listen", metavar="HOST:PORT", help="Serve /metrics and /health there, until Ctrl-C."
)
@_max_errors_option
@scope_options
def metrics(listen: str | None, max_errors: float, scope: CommandScope) -> None:
    """Print or serve the program's metrics for Prometheus.

    Calls are counted and timed only if the program runs with --metrics.

    \b
    Examples:
      hotplug metrics
      hotplug metrics --listen 127.0.0.1:9464
    """
    # These are slow to import, and `health` is run by probes.
    from prometheus_client import generate_latest

    from hotplug.health import exporter, prometheus

    if listen is None:
        answers = scope.gather(lambda running: prometheus.ask(running, max_errors))
        click.echo(generate_latest(prometheus.registry_of(answers)), nl=False)
        if {w.machine for w in answers.faults} - {w.machine for w in answers.results}:
            answers.check()  # The sums lack a whole machine.
        return
    find = _follower(scope.host)
    gather: program.Gather = scope.fleet.gather_anew if scope.fleet else lambda work: work(find())
    server = exporter.Exporter(listen, gather, max_errors)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Process 1 would ignore it.
    with server, contextlib.suppress(KeyboardInterrupt):
        output.note(f"serving {server.url}/metrics and {server.url}/health")
        server.serve_forever()


def _follower(host: str | None) -> Callable[[], remote.Program]:
    """Return what finds the same program each time and, once that has ended, its successor."""
    first: remote.ProcessInfo | None = None

    def find() -> remote.Program:
        nonlocal first
        same = (
            each for each in client.programs() if first and each.workers[0].program == first.program
        )
        found = next(same, None) or remote.choose(first.name if first else host)
        first = found.workers[0]
        return found

    return find
