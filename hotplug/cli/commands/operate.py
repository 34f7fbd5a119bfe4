"""`hotplug reload`, `promote`, `rollback`, `disable` and `enable`."""

from __future__ import annotations

import contextlib

import click

from hotplug.base.errors import HotplugError, UsageError
from hotplug.base.text import some
from hotplug.cli import histories, output, remote
from hotplug.cli.scope import CommandScope, scope_options
from hotplug.cli.views.outcome import conclude
from hotplug.control import changes
from hotplug.control.answers import Answers

_name = click.argument("name", shell_complete=remote.complete_plugin)


@click.command()
@click.argument("name", required=False, shell_complete=remote.complete_plugin)
@click.option("--wait", is_flag=True, help="Wait for the verdict of each trial too.")
@click.option(
    "--batch",
    type=click.IntRange(1),
    metavar="N",
    help="With --on: release to N machines at a time, and take all back at the first failure.",
)
@scope_options
@remote.json_option
def reload(
    name: str | None, wait: bool, batch: int | None, scope: CommandScope, as_json: bool
) -> None:
    """Apply what is on disk, and wait.

    With NAME, load that plugin even if its bytes are the same, and end its rollback or its
    rejection. The exit code is 1 if a load failed, or was rejected, in any process.

    \b
    Examples:
      hotplug reload
      hotplug reload hello
      hotplug reload --wait
      hotplug reload --on ssh:web1,web2,web3 --batch 1
    """
    if batch:
        if scope.fleet is None:
            raise UsageError("--batch needs --on; for this machine's trials, use --wait")
        from hotplug.cli.commands import staged

        staged.release(scope.fleet, name, batch, as_json)
        return
    announced: set[str] = set()

    def reload_one(program: remote.Program) -> Answers:
        answers = changes.send(program, "reload", {"name": name})
        on_trial = changes.on_trial(answers, name)
        if not (wait and on_trial) or answers.faults:
            return answers
        if new := on_trial - announced:
            announced.update(new)
            output.note(f"on trial: {some(sorted(new))}; waiting for the verdict")
        return changes.await_verdicts(program, name)

    conclude(scope.gather(reload_one), name, as_json)


@click.command()
@_name
@click.option("--force", is_flag=True, help="Make it live even if it has been rejected.")
@scope_options
@remote.json_option
def promote(name: str, force: bool, scope: CommandScope, as_json: bool) -> None:
    """End a plugin's trial, and make the new source live.

    \b
    Example:
      hotplug promote hello
    """
    reasons: list[str | None] = []

    def promote_one(program: remote.Program) -> Answers:
        exchange = remote.ask(program, "trials", {"name": name})
        exchange.check()
        found = list(exchange.results.values())
        can = any(each["is_on_trial"] or (force and each["is_rejected"]) for each in found)
        # In a fleet, a machine whose trial has already promoted it is no failure.
        if not can and (not scope.fleet or any(each["is_rejected"] for each in found)):
            raise HotplugError(found[0]["why_not"])
        reasons.append(None if can else found[0]["why_not"])
        return changes.send(program, "promote", {"name": name, "force": force})

    answers = scope.gather(promote_one)
    if all(reasons) and not answers.faults:
        raise HotplugError(reasons[0])
    conclude(answers, name, as_json)


@click.command()
@_name
@click.option("--to", metavar="SHA256", help="A source that `history` lists; a prefix will do.")
@scope_options
@remote.json_option
def rollback(name: str, to: str | None, scope: CommandScope, as_json: bool) -> None:
    """Go back to a plugin's previous good source.

    It is loaded as a new generation, and serves until the file changes again. A second rollback
    undoes the first, so use --to to go further back. During a trial, it rejects the candidate.

    \b
    Examples:
      hotplug rollback hello
      hotplug rollback hello --to 3bbcaf7b
    """
    stepped_back: list[remote.Program] = []

    def roll_back_one(program: remote.Program) -> Answers:
        if to is not None:
            digest = histories.resolve(histories.ask(program, name), name, to)
            return changes.send(program, "rollback-to", {"name": name, "to": digest})
        if _is_on_trial(program, name):
            # One process passes its rejection on, and the others must not then go back a step more.
            return changes.send(program, "reject", {"name": name})
        stepped_back.append(program)
        return changes.send(program, "rollback", {"name": name})

    answers = scope.gather(roll_back_one)
    if scope.fleet and stepped_back and answers.results and answers.faults:
        output.note(
            "running this again would undo it where it has worked; to finish, name only the "
            f"other machines, or give --to a source from `hotplug history {name}`"
        )
    conclude(answers, name, as_json)
    if stepped_back and not scope.fleet:
        _mention_older_sources(stepped_back[0], name)


def _is_on_trial(program: remote.Program, name: str) -> bool:
    found = remote.ask(program, "trials", {"name": name}).results.values()
    return any(each["is_on_trial"] for each in found)


def _mention_older_sources(program: remote.Program, name: str) -> None:
    with contextlib.suppress(HotplugError):  # The rollback itself has worked.
        if older := histories.ask(program, name).rows[2:]:
            output.note(
                f"a second rollback would undo this one; to go further back, run `hotplug rollback "
                f"{name} --to {older[0]['sha256'][:12]}`, or see `hotplug history {name}`"
            )


@click.command()
@_name
@scope_options
@remote.json_option
def disable(name: str, scope: CommandScope, as_json: bool) -> None:
    """Unload a plugin without touching its file.

    \b
    Example:
      hotplug disable hello
    """
    _apply(scope, "disable", name, as_json)


@click.command()
@_name
@scope_options
@remote.json_option
def enable(name: str, scope: CommandScope, as_json: bool) -> None:
    """Load a disabled plugin again.

    \b
    Example:
      hotplug enable hello
    """
    _apply(scope, "enable", name, as_json)


def _apply(scope: CommandScope, op: str, name: str, as_json: bool) -> None:
    conclude(scope.gather(lambda program: changes.send(program, op, {"name": name})), name, as_json)
