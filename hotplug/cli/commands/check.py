"""`hotplug check` and `hotplug new`."""

from __future__ import annotations

import contextlib
import functools
import importlib
import inspect
import os
import sys
import threading
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import click

from hotplug.base import log
from hotplug.base.errors import HotplugError, Problem, UsageError, did_you_mean
from hotplug.cli import options, output, remote
from hotplug.cli.commands import scaffold
from hotplug.cli.main import fail
from hotplug.cli.views import plugin_table
from hotplug.cli.views.plugin_table import Json

if TYPE_CHECKING:
    from hotplug.api.host import Host
    from hotplug.cli.runner.target_runner import TargetRunner


@click.command()
@options.host_options
@remote.json_option
@click.argument("words", nargs=-1, metavar="(module[:name] | script.py | console-script)")
def check(words: tuple[str, ...], as_json: bool, **flags: Any) -> Callable[[], None]:
    """Load every plugin once, without running the program.

    The target is imported, so that its hook points exist. No background job or while_live
    generator runs. The exit code is 1 on a problem or an unmatched implementation.

    \b
    Examples:
      hotplug check app:main
      hotplug check shop.web:api -p rules --json
    """
    import logging

    from hotplug.cli.runner.target_runner import TargetRunner

    runner = TargetRunner(words, flags)
    runner.host._loads_only = True
    logging.getLogger("hotplug").addFilter(log.adds_to_status)
    return functools.partial(_check, runner, as_json)


def _check(runner: TargetRunner, as_json: bool) -> None:
    host = runner.host
    # What the target and the plugins print is not part of the report.
    with contextlib.redirect_stdout(sys.stderr), _event_loop(host, _import_target(runner)):
        runner.start()
        _import_awaited(host)
        found = host.status().as_json()
        host.stop()
    found["problems"] = _folder_problems(host, found)
    faulty = [plugin for plugin in found["plugins"] if plugin["problem"] or plugin["unmatched"]]
    succeeded = not faulty and not found["problems"]
    if as_json:
        output.print_json({"ok": succeeded, "hosts": [found]})
    else:
        plugin_table.show([found], running=False)
    sys.exit(0 if succeeded else 1)


@contextlib.contextmanager
def _event_loop(host: Host, entry: object) -> Iterator[None]:
    """Stand in for the loop of an async program, which a plugin's async `keep` would wait for."""
    specs = host.hookpoint.registry.current.specs.values()
    if not (inspect.iscoroutinefunction(entry) or any(spec.is_async for spec in specs)):
        yield
        return
    import asyncio

    with contextlib.closing(asyncio.new_event_loop()) as loop:
        thread = threading.Thread(target=loop.run_forever, daemon=True)
        thread.start()
        asyncio.run_coroutine_threadsafe(asyncio.sleep(0), loop).result()  # It now runs.
        host.use_loop(loop)
        try:
            yield
        finally:
            loop.call_soon_threadsafe(loop.stop)
            thread.join()


def _import_target(runner: TargetRunner) -> object:
    try:
        return runner.import_only()
    except SystemExit as ending:
        if ending.code:
            raise
        fail(
            HotplugError(
                f"{runner.target.text} exited while it was imported, so nothing was checked; "
                'put what runs it under `if __name__ == "__main__":`'
            )
        )


def _import_awaited(host: Host) -> None:
    """Import the modules that `around` wrappers wait for, to find misspelt targets."""
    plugins = host.status().plugins
    targets = {name for p in plugins for name in p.awaiting if name not in p.unmatched}
    for module in sorted({name.partition(":")[0] for name in targets if ":" in name}):
        with contextlib.suppress(Exception):
            importlib.import_module(module)
    host.sync()


def _folder_problems(host: Host, found: Json) -> list[Json]:
    """Report absent folders, which may be misspelt. Entry points can replace the default one."""
    absent = {path for path in host.settings.plugins if not os.path.exists(path)}
    others = [problem for problem in found["problems"] if problem["file"] not in absent]
    if found["plugins"] and host.settings.plugins == (os.path.abspath("plugins"),):
        return others
    message = "the plugins folder does not exist; make it, or name another with -p"
    missing = (Problem("requirement", message, path)._asdict() for path in sorted(absent))
    return [*others, *missing]


@click.command()
@click.argument("name")
@click.option(
    "--hook",
    "hooks",
    multiple=True,
    required=True,
    metavar="HOOK",
    shell_complete=remote.complete_hook,
    help="The hook point to answer; repeatable.",
)
@click.option("-p", "--plugins", metavar="DIR", help="Where to write it.  [default: the program's]")
@remote.host_option
@remote.json_option
def new(
    name: str, hooks: tuple[str, ...], plugins: str | None, host: str | None, as_json: bool
) -> None:
    """Write a plugin file with the right signature.

    The signature comes from the running program or, if none runs, from the source under the current
    folder. The new implementation returns None, so it changes nothing until you edit it.

    \b
    Example:
      hotplug new french --hook greet
    """
    name = name.removesuffix(".py")
    if not name.isidentifier() or name.startswith("_"):
        raise UsageError(
            f"{name!r} cannot be a plugin's name; use letters, digits and _, and a letter first"
        )
    known, folders = _hook_points(host, set(hooks))
    for hook in hooks:
        if hook not in known:
            listed = ", ".join(sorted(known)) or "none; run the program, or this from its folder"
            advice = did_you_mean(hook, known) or f"; those found are: {listed}"
            raise UsageError(f"no hook point is named {hook!r}{advice}")
    source = scaffold.plugin_source({hook: known[hook] for hook in hooks})
    path = scaffold.write(plugins or next(iter(folders), "plugins"), name, source)
    if as_json:
        output.print_json({"file": path})
    else:
        output.echo(f"wrote {log.short_path(path)}")


def _hook_points(host: str | None, wanted: set[str]) -> tuple[dict[str, Json], list[str]]:
    from hotplug.host.state import settings

    try:
        exchange = remote.ask(remote.choose(host), "hookpoints")
        answers = list(exchange.results.values())
        if not answers:
            exchange.check()
    except HotplugError:
        if host is not None:
            raise
        answers = []
    known = {name: hook for answer in answers for name, hook in answer["hooks"].items()}
    if wanted <= known.keys():
        return known, answers[0]["folders"]
    in_source = scaffold.declared_under(".")
    return known | in_source, list(settings.resolve({}).plugins)
