"""Refuses, with the reason and the next step, a process that cannot be given a host."""

from __future__ import annotations

import contextlib
import os
import platform
import sys

from hotplug.base.errors import HotplugError
from hotplug.inject.process import Process

_OLDEST = (3, 11)
_FIRST_WITH_REMOTE_EXEC = (3, 14)
_INSTEAD = "start the program with `hotplug serve` instead"
_SCOPE_RULES = {
    "1": "lets a process debug only its own children",
    "2": "lets only an administrator debug a process",
    "3": "forbids all debugging",
}


def check(process: Process) -> tuple[int, int]:
    """Return the process's version of Python. Raises `HotplugError` if it cannot get a host."""
    if sys.platform != "linux":
        raise HotplugError(f"attach works only on Linux; {_INSTEAD}")
    if not process.is_running():
        raise HotplugError(f"there is no process {process.pid}")
    _check_status(process.pid, process.status())
    if os.readlink(f"/proc/{process.pid}/ns/mnt") != os.readlink("/proc/self/ns/mnt"):
        raise HotplugError(
            f"process {process.pid} sees other files than this command, as in a container; run "
            f"the command there, with `docker exec` or `nsenter --all --target {process.pid}`"
        )
    if (version := process.python_version()) is None:
        raise HotplugError(
            f"process {process.pid} is {os.readlink(process.executable)}, not CPython; if that "
            f"starts Python, `pgrep -P {process.pid}` lists its children"
        )
    name = f"process {process.pid} runs Python {version[0]}.{version[1]}"
    if version < _OLDEST:
        raise HotplugError(f"{name}, and hotplug needs 3.11 or later")
    if not (has_remote_exec(process, version) or can_call_functions()):
        raise HotplugError(f"{name}, which attach can reach only on x86-64; {_INSTEAD}")
    return version


def _check_status(pid: int, status: dict[str, str]) -> None:
    if status["Tgid"] != str(pid):
        raise HotplugError(f"{pid} is a thread; give its process, {status['Tgid']}")
    if (user := int(status["Uid"].split()[1])) != os.geteuid():
        raise HotplugError(
            f"process {pid} belongs to another user (uid {user}); run this command as that user"
        )
    if status["TracerPid"] != "0":
        raise HotplugError(f"process {status['TracerPid']} is debugging {pid}; end that first")
    if status["State"][0] == "T":
        raise HotplugError(f"process {pid} is stopped; `kill -CONT {pid}` continues it")


def has_remote_exec(process: Process, version: tuple[int, int]) -> bool:
    return version >= _FIRST_WITH_REMOTE_EXEC and process.is_interpreter()


def can_call_functions() -> bool:
    """Whether `stopped_thread.py` knows this machine's registers."""
    return platform.machine() == "x86_64" and sys.maxsize > 2**32


def forbidden(pid: int) -> HotplugError:
    """Explain why the system has refused. hotplug never changes the settings that it names."""
    why = "it needs the capability CAP_SYS_PTRACE (in a container, `--cap-add SYS_PTRACE`)"
    with contextlib.suppress(OSError, KeyError), open("/proc/sys/kernel/yama/ptrace_scope") as file:
        scope = file.read().strip()
        why = f"kernel.yama.ptrace_scope is {scope}, which {_SCOPE_RULES[scope]}"
    return HotplugError(
        f"the system does not let this command debug process {pid}: {why}; "
        f"get the rights that gdb would need, or {_INSTEAD}"
    )
