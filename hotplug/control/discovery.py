"""The runtime folder. Each host has a socket there, and an info file that says whose it is.

A command reads the info files, so it can name a host that is too frozen to answer. An info file is
written only once its socket listens. So if that socket refuses a connection, its host is dead.
"""

from __future__ import annotations

import contextlib
import functools
import json
import os
import re
import stat
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

from hotplug.base import files
from hotplug.base.errors import HotplugError
from hotplug.control import sockets, supervisors

_VERSION = 1
_FILE = re.compile(r"(\d{1,9})-[0-9a-f]{8}\.(?:sock|new|json)")
_COUNTS_FILE = re.compile(r"(\d{1,9}-[0-9a-f]{8})\.counts(?:-lock|-draft)?")
"""`health/program_counts.py` keeps these for a program that has a first process of its own."""
_given_folder: str | None = None


class ProcessInfo(NamedTuple):
    """One process of a program, the first one included."""

    pid: int
    name: str
    program: str
    """An id that all the processes of one program share."""
    cwd: str
    started: float
    socket: str
    machine: str | None = None
    """It is set under `--on`. With a pid of 0, this entry stands for the whole machine."""

    @property
    def identity(self) -> dict[str, Any]:
        """The fields that name this process in JSON."""
        return {"pid": self.pid or None} | ({"machine": self.machine} if self.machine else {})


def new_id() -> str:
    return f"{os.getpid()}-{os.urandom(4).hex()}"


def make_folder(earlier: str | None) -> str:
    """The folder for this process's socket. Raises `OSError` or `HotplugError`."""
    if earlier:
        with contextlib.suppress(OSError):
            return _make(earlier)
    *preferred, last = _folders()
    for folder in preferred:
        with contextlib.suppress(OSError):
            return _make(folder)
    return _make(last)


def publish(worker: ProcessInfo) -> None:
    """Write the info file. Other releases read it, so its keys must stay as they are."""
    info = {
        "version": _VERSION,
        "pid": worker.pid,
        "name": worker.name,
        "program": worker.program,
        "cwd": worker.cwd,
        "started": worker.started,
        "socket": worker.socket,
    }
    path, draft = _beside(worker.socket, ".json"), _beside(worker.socket, ".new")
    files.replace(path, json.dumps(info).encode(), draft, mode=0o600, durable=False)


def withdraw(socket: str) -> None:
    for suffix in (".sock", ".new", ".json"):
        with contextlib.suppress(OSError):
            os.unlink(_beside(socket, suffix))


def is_withdrawn(socket: str) -> bool:
    """Whether something has deleted a host's files, as a logout or a cleaner of /tmp does."""
    try:
        os.stat(socket)
        os.stat(_beside(socket, ".json"))
    except OSError as error:  # A worker that has changed its user may no longer have access.
        return isinstance(error, FileNotFoundError)
    return False


def running() -> list[ProcessInfo]:
    """Every live host of this user, oldest first. What dead ones have left is cleared."""
    found, refusal = [], ""
    for folder in filter(os.path.isdir, _folders()):
        try:
            _check(folder)
            sweep(folder)
            listed = filter(None, map(_read_info, _sockets(folder)))
            found += [worker for worker in listed if not _clear_if_dead(worker.socket)]
        except HotplugError as error:
            refusal = str(error)
        except OSError as error:
            refusal = f"cannot read the runtime folder {folder} ({error.strerror}); `chmod 700` it"
    if refusal and not found:
        raise HotplugError(refusal)
    return sorted(found, key=lambda worker: worker.started)


def sweep(folder: str) -> None:
    """Clear what killed hosts have left, without disturbing the live ones."""
    for socket, pid in _sockets(folder).items():
        try:
            os.kill(pid, 0)
        except OSError:
            # The pid is unknown here, but the host may be alive in another container.
            _clear_if_dead(socket)
    supervisors.sweep(folder)
    _sweep_counts(folder)


def _sweep_counts(folder: str) -> None:
    """Clear the counters of each program whose last process has ended."""
    left = list(filter(None, map(_COUNTS_FILE.fullmatch, os.listdir(folder))))
    if not left:
        return
    infos = list(map(_read_info, _sockets(folder)))
    if None in infos:
        return  # A process is just starting, and it may be a worker of any program.
    running = {info.program for info in infos if info}
    for file in left:
        if file[1] not in running:
            with contextlib.suppress(OSError):
                os.unlink(os.path.join(folder, file[0]))


@contextlib.contextmanager
def using_folder(folder: str) -> Iterator[None]:
    """Use this runtime folder in the block, whatever the environment says."""
    global _given_folder
    _given_folder = folder
    try:
        yield
    finally:
        _given_folder = None


def _folders() -> tuple[str, ...]:
    chosen = _given_folder or os.environ.get("HOTPLUG_RUNTIME_DIR")
    return (os.path.abspath(chosen),) if chosen else _usual_folders(os.geteuid())


@functools.cache
def _usual_folders(user: int) -> tuple[str, ...]:
    """The user's runtime folder, and a spare for a service that began while there was none."""
    import platformdirs

    spare = os.path.join(os.environ.get("TMPDIR") or "/tmp", f"runtime-{user}", "hotplug")
    with warnings.catch_warnings(action="ignore"), contextlib.suppress(OSError):
        return tuple(dict.fromkeys([platformdirs.user_runtime_dir("hotplug"), spare]))
    return (spare,)


def _make(folder: str) -> str:
    os.makedirs(os.path.dirname(folder), 0o700, exist_ok=True)
    os.makedirs(folder, 0o700, exist_ok=True)
    _check(folder)
    return folder


def _check(folder: str) -> None:
    if os.path.basename(parent := os.path.dirname(folder)) == f"runtime-{os.geteuid()}":
        # Anyone could have made the parent in /tmp, and could then swap what is in it.
        _check(parent)
    status, advice = os.stat(folder), "set HOTPLUG_RUNTIME_DIR to a folder of your own"
    if status.st_uid != os.geteuid():
        raise HotplugError(
            f"the runtime folder {folder} belongs to another user (uid {status.st_uid}); "
            f"run this as that user, or {advice}"
        )
    if status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        raise HotplugError(
            f"other users can write to the runtime folder {folder}; `chmod 700` it, or {advice}"
        )


def _sockets(folder: str) -> dict[str, int]:
    """The socket and pid of each host that has any file here."""
    matches = filter(None, map(_FILE.fullmatch, os.listdir(folder)))
    return {_beside(os.path.join(folder, file[0]), ".sock"): int(file[1]) for file in matches}


def _clear_if_dead(socket: str) -> bool:
    try:
        sockets.connect(socket).close()
    except (ConnectionRefusedError, FileNotFoundError):
        withdraw(socket)
        return True
    except OSError:
        pass  # The host is alive but frozen, and its queue of connections is full.
    return False


def _read_info(socket: str) -> ProcessInfo | None:
    try:
        with open(_beside(socket, ".json"), "rb") as file:
            info = json.load(file)
        return ProcessInfo(
            pid=int(info["pid"]),
            name=str(info["name"]),
            program=str(info["program"]),
            cwd=str(info["cwd"]),
            started=float(info["started"]),
            socket=socket,
        )
    except (OSError, ValueError, KeyError, TypeError):
        return None


def _beside(path: str, suffix: str) -> str:
    return os.path.splitext(path)[0] + suffix
