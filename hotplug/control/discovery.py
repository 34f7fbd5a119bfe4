"""The runtime folder. Each host has a socket there, and beside it a card that says whose it is.

A command reads the cards, so it can name a host that is too frozen to answer. A card is written
once its socket listens: if the socket then refuses a connection, its host is dead.
"""

from __future__ import annotations

import contextlib
import functools
import json
import os
import re
import stat
import warnings
from typing import NamedTuple

from hotplug.base.errors import HotplugError
from hotplug.control import sockets, supervisors

_VERSION = 1
_FILE = re.compile(r"(\d{1,9})-[0-9a-f]{8}\.(?:sock|new|json)")


class ProcessInfo(NamedTuple):
    """One process of a program, the first one included."""

    pid: int
    name: str
    program: str
    """The same in all the processes of one program."""
    cwd: str
    started: float
    socket: str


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
    draft = _beside(worker.socket, ".new")
    with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
        file.write(json.dumps({"version": _VERSION, **worker._asdict()}).encode())
    os.rename(draft, _beside(worker.socket, ".json"))


def withdraw(socket: str) -> None:
    for suffix in (".sock", ".new", ".json"):
        with contextlib.suppress(OSError):
            os.unlink(_beside(socket, suffix))


def is_withdrawn(socket: str) -> bool:
    """Whether something has deleted a host's files, as a logout or a cleaner of /tmp does."""
    try:
        os.stat(socket)
        os.stat(_beside(socket, ".json"))
    except OSError as error:  # a worker that has changed its user may no longer look
        return isinstance(error, FileNotFoundError)
    return False


def running() -> list[ProcessInfo]:
    """Every live host of this user, oldest first. What dead ones have left is cleared."""
    found, refusal = [], ""
    for folder in filter(os.path.isdir, _folders()):
        try:
            _check(folder)
            sweep(folder)
            cards = filter(None, map(_read_card, _sockets(folder)))
            found += [worker for worker in cards if not _clear_if_dead(worker.socket)]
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
            _clear_if_dead(socket)  # it may be alive in another container
    supervisors.sweep(folder)


def _folders() -> tuple[str, ...]:
    chosen = os.environ.get("HOTPLUG_RUNTIME_DIR")
    return (os.path.abspath(chosen),) if chosen else _usual_folders(os.geteuid())


@functools.cache
def _usual_folders(user: int) -> tuple[str, ...]:
    """The second is for a service that began while its user had no runtime folder."""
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
        _check(parent)  # anyone can make that in /tmp, and then swap what is in it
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
    files = filter(None, map(_FILE.fullmatch, os.listdir(folder)))
    return {_beside(os.path.join(folder, file[0]), ".sock"): int(file[1]) for file in files}


def _clear_if_dead(socket: str) -> bool:
    try:
        sockets.connect(socket).close()
    except (ConnectionRefusedError, FileNotFoundError):
        withdraw(socket)
        return True
    except OSError:
        pass  # frozen, with a full queue
    return False


def _read_card(socket: str) -> ProcessInfo | None:
    try:
        with open(_beside(socket, ".json"), "rb") as file:
            card = json.load(file)
        pid, name, program, cwd, started = (card[field] for field in ProcessInfo._fields[:-1])
        return ProcessInfo(int(pid), str(name), str(program), str(cwd), float(started), socket)
    except (OSError, ValueError, KeyError, TypeError):
        return None


def _beside(path: str, suffix: str) -> str:
    return os.path.splitext(path)[0] + suffix
