"""What a program hands to a new run of itself, so that this goes on as the same program.

It travels in one environment variable, which only that run gets. The overrides are too large for
that, so they are in a file. Both are JSON, as the new run may be of another release.
"""

from __future__ import annotations

import contextlib
import functools
import json
import os
from collections.abc import Callable
from typing import Any, NamedTuple

from hotplug.base import log
from hotplug.control import supervisors
from hotplug.control.server.endpoint import Endpoint
from hotplug.control.supervisors import Supervisor
from hotplug.host.engine import Engine
from hotplug.host.state import snapshot
from hotplug.workers import hosts
from hotplug.workers.rerun import launching
from hotplug.workers.rerun.commands import Command, Match, ProgramNames

_VARIABLE = "HOTPLUG_RERUN"
_VERSION = 1
_LOCK_TIMEOUT = 2.0


class Serving(NamedTuple):
    """How `hotplug serve` runs this program."""

    options: dict[str, Any]
    """The new run gets these from `served_options`."""
    command_for: Callable[[Match], list[str] | None]
    """This returns the command that serves the program again, if there is one."""


class Predecessor(NamedTuple):
    """The host of the run that started this one."""

    program: str
    cwd: str
    socket: str | None
    is_replaced: bool
    """This says whether that run was in this very process."""
    first: Supervisor
    """This process runs the `once` jobs, for as long as it lives."""
    runs_jobs: bool
    overrides: snapshot.OverridesSnapshot


_program: ProgramNames | None = None
_serving: Serving | None = None
_engine: Engine | None = None
_first: Supervisor | None = None


def prepare(serving: Serving | None = None) -> None:
    """Begin to look at the commands that this program runs. `sys.argv` must be the program's."""
    global _program, _serving
    if _program is None:
        launching.intercept(_replace, _warn_of_shell)
    if serving or not _serving:
        _program, _serving = ProgramNames(), serving


def offer(engine: Engine, first: Supervisor | None = None) -> None:
    """Have new runs join this host's program. By default this process is its first."""
    global _engine, _first
    prepare()
    _engine, _first = engine, first or supervisors.of_pid(os.getpid())


def served_options() -> dict[str, Any] | None:
    """Return the `options` of the `hotplug serve` that has started this run, if one has."""
    options: dict[str, Any] | None = _received().pop("serve", None)
    return options


def claim(engine: Engine) -> Predecessor | None:
    """Return the host that this one is to carry on from, if there is one with the same plugins."""
    sent = _received().pop("host", None)
    if sent is None:
        return None
    overrides = _take_overrides(sent["overrides"], engine)
    if [sent["name"], *sent["plugins"]] != [engine.name, *engine.settings.plugins]:
        return None
    is_replaced, first = sent["pid"] == os.getpid(), Supervisor(*sent["first"])
    place = (sent["program"], sent["cwd"], sent["socket"])
    return Predecessor(*place, is_replaced, first, sent["runs_jobs"], overrides)


@functools.cache
def _received() -> dict[str, Any]:
    """Take the variable out of the environment, so that no other subprocess sees it."""
    with contextlib.suppress(KeyError, TypeError, ValueError):
        sent: dict[str, Any] = json.loads(os.environ.pop(_VARIABLE))
        if sent["version"] == _VERSION:
            return sent
    return {}


def _replace(command: Command, in_place: bool) -> Command | None:
    if _VARIABLE in command.environment or _program is None:
        return None
    if (match := _program.match(command)) is None:
        if _serving and _program.is_run_indirectly(command):
            log.warning(
                "the program runs itself by another command, and has no plugins there; run "
                "[sys.executable, *sys.argv], or call hotplug.start() in the program"
            )
        return None
    if _engine and _engine.is_loading_here():
        return None  # The new run would load that plugin too, and so on without end.
    sent: dict[str, Any] = {"version": _VERSION}
    if _serving:
        if not match.is_verbatim:
            if (words := _serving.command_for(match)) is None:
                return None
            command = command._replace(executable=words[0], words=words)
        ours = {name: value for name, value in os.environ.items() if name.startswith("HOTPLUG_")}
        command = command._replace(environment=ours | command.environment)
        sent["serve"] = _serving.options
    if _engine and _engine in hosts.engines() and (in_place or _engine.settings.workers):
        sent["host"] = _describe(_engine, in_place)
    return command._replace(environment=command.environment | {_VARIABLE: json.dumps(sent)})


def _warn_of_shell(line: object) -> None:
    if not (_serving and _program and isinstance(line, str)):
        return
    import shlex

    with contextlib.suppress(ValueError, IndexError):
        words = shlex.split(line)
        match = _program.match(Command(words[0], words, dict(os.environ)))
        if match and not match.is_verbatim:
            log.warning(
                "the program runs itself through a shell, and has no plugins there; give "
                "subprocess a list without shell=True, or call hotplug.start() in the program"
            )


def _describe(engine: Engine, in_place: bool) -> dict[str, Any]:
    endpoint = engine.service(Endpoint)
    return {
        "name": engine.name,
        "plugins": engine.settings.plugins,
        "program": endpoint.program,
        "cwd": endpoint.cwd,
        "socket": endpoint.socket,
        "pid": endpoint.pid,
        "first": supervisors.of_pid(endpoint.pid) if engine.role.is_first else _first,
        "runs_jobs": engine.role.runs_jobs and (in_place or not hosts.is_in_callback()),
        "overrides": _leave_overrides(engine, endpoint.folder),
    }


def _leave_overrides(engine: Engine, folder: str | None) -> str | None:
    """Write the overrides to a file that is swept once this process has ended. Return its path."""
    from hotplug.workers import overrides_file

    # After the fork of `os.spawnv` or gevent's `subprocess`, a thread that is gone may hold this.
    if not (folder and engine.state.lock.acquire(timeout=_LOCK_TIMEOUT)):
        return None
    try:
        overrides = snapshot.take(engine.state)
    finally:
        engine.state.lock.release()
    if not any(overrides):
        return None
    me = supervisors.of_pid(os.getpid())
    stem = os.path.join(folder, f"{me.pid}-{me.started}-{os.urandom(8).hex()}")
    try:
        overrides_file.write(stem, overrides)
    except OSError as error:
        log.warning(
            "the program's new run loads what is on disk, without any `disable` or `rollback`: "
            f"{error.filename}: {error.strerror}; check the runtime folder, and repeat them"
        )
        return None
    return f"{stem}.orders"


def _take_overrides(path: str | None, engine: Engine) -> snapshot.OverridesSnapshot:
    from hotplug.workers import overrides_file

    stored = None
    if path:
        stored = overrides_file.read(path, engine.settings)
        with contextlib.suppress(OSError):
            os.unlink(path)
    if stored and (lost := stored.standing.keys() - stored.snapshot.standing.keys()):
        log.warning(
            f"the rollback of {', '.join(sorted(lost))} ends with this new run of the program, as "
            "signed or encrypted source is not handed over; put the earlier release on disk"
        )
    return stored.snapshot if stored else snapshot.take(engine.state)
