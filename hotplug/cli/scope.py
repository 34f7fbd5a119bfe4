"""Where a command acts: on a program of this machine or, with `--on`, on those of a fleet."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import click

from hotplug.base.errors import HotplugError, UsageError
from hotplug.base.text import some
from hotplug.cli import output, remote
from hotplug.control.answers import MALFORMED, Answers
from hotplug.control.client import Program

if TYPE_CHECKING:
    from hotplug.fleet.fleet import Fleet

_OPTIONS = [
    click.option(
        "--on",
        multiple=True,
        envvar="HOTPLUG_ON",
        metavar="MACHINES",
        help="Act on ssh:HOST,HOST or k8s:SELECTOR or ray:ADDRESS; repeatable.",
    ),
    click.option("--namespace", metavar="NAME", help="With k8s: the pods' namespace."),
    click.option("--container", metavar="NAME", help="With k8s: the program's container."),
    click.option("--remote-command", metavar="PATH", help="With --on: where hotplug is there."),
]


class CommandScope:
    """The program that `--host` chooses, on each machine that `--on` names, or else on this one."""

    def __init__(self, host: str | None, fleet: Fleet | None = None) -> None:
        self.host, self.fleet = host, fleet

    def gather(self, work: Callable[[Program], Answers]) -> Answers:
        """Do some work with the program. In a fleet it runs for each machine, on many threads."""
        return self.fleet.gather(work) if self.fleet else work(remote.choose(self.host))

    def ask(self, op: str, args: Mapping[str, Any] | None = None) -> Answers:
        return self.gather(lambda program: remote.ask(program, op, args))

    def ask_one(self, worker: remote.ProcessInfo, op: str, args: Mapping[str, Any]) -> Answers:
        if self.fleet is None:
            return remote.ask(Program([worker]), op, args)
        own = [each for each in self.fleet.machines if each.name == worker.machine]
        return self.fleet.gather(lambda program: remote.ask(program.only([worker]), op, args), own)

    def stream(self) -> Program:
        """Return all machines' processes as one program, for one exchange that streams."""
        return self.fleet.stream() if self.fleet else remote.choose(self.host)


def scope_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add `--host`, `--on` and their like, which the command gets as one argument, `scope`."""
    return remote.host_option(fleet_options(command))


def fleet_options(command: Callable[..., None]) -> Callable[..., None]:
    """Do the same without `--host`, for a command that is about every program."""

    @functools.wraps(command)
    def run(on: tuple[str, ...], host: str | None = None, **flags: Any) -> None:
        far = {name: flags.pop(name) for name in ("remote_command", "namespace", "container")}
        if on:
            with _fleet(on, host, far) as fleet:
                command(scope=CommandScope(host, fleet), **flags)
        elif given := [name for name, value in far.items() if value is not None]:
            raise UsageError(f"--{given[0].replace('_', '-')} needs --on")
        else:
            command(scope=CommandScope(host), **flags)

    decorated: Callable[..., None] = run
    for option in reversed(_OPTIONS):
        decorated = option(decorated)
    return decorated


@contextlib.contextmanager
def _fleet(on: tuple[str, ...], host: str | None, far: dict[str, Any]) -> Iterator[Fleet]:
    from hotplug.fleet import targets
    from hotplug.fleet.fleet import Fleet
    from hotplug.fleet.transports.machine import Options

    fleet = Fleet(lambda: targets.machines(on, Options(**far)), host)
    try:
        yield fleet
    except HotplugError:
        raise
    except MALFORMED as error:
        # Each machine's answers have been tried out alone, but they may not fit together.
        raise HotplugError(
            f"a machine has sent what this hotplug cannot show ({repr(error)[:200]}); "
            "use the same release at both ends"
        ) from error
    finally:
        fleet.close()
        for text, machines in fleet.notes.copy().items():
            output.note(f"{some(sorted(machines))}: {text}")
