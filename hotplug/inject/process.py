"""What Linux's /proc tells about the process that is to get a host."""

from __future__ import annotations

import os
import re
import subprocess
import time
from typing import NamedTuple

from hotplug.base import processes
from hotplug.base.errors import HotplugError

_INTERPRETER = re.compile(r"python[\d.]*[dt]*")
_LIBRARY = re.compile(r"libpython(\d)\.(\d+)[dmt]*\.so.*")
_DELETED = " (deleted)"
_PRINT_VERSION = "import sys; sys.stdout.write('%d %d' % sys.version_info[:2])"


class Mapping(NamedTuple):
    """A program or library, and the address at which the process has its first byte."""

    path: str
    start: int

    @property
    def name(self) -> str:
        return os.path.basename(self.path.removesuffix(_DELETED))

    @property
    def is_replaced(self) -> bool:
        return self.path.endswith(_DELETED)


class Process:
    """Another process. Its methods raise `OSError` if it has ended, or may not be looked at."""

    def __init__(self, pid: int) -> None:
        self.pid = pid
        self.executable = f"/proc/{pid}/exe"

    def read(self, name: str) -> str:
        with open(f"/proc/{self.pid}/{name}", "rb") as file:
            return os.fsdecode(file.read())

    def status(self) -> dict[str, str]:
        lines = (line.partition(":") for line in self.read("status").split("\n"))
        return {key: value.strip() for key, _, value in lines}

    def is_running(self) -> bool:
        try:
            return self.status()["State"][0] not in "ZX"
        except OSError:
            return False

    def children(self, forked_since: float | None = None) -> list[int]:
        """Return its children that run Python, or only the copies of itself made since a time."""
        return [
            pid
            for pid in processes.all_pids()
            if processes.stat_field(pid, processes.PARENT) == self.pid
            and (forked_since is None or _was_forked_since(pid, forked_since))
            and runs_python(pid)
        ]

    def mappings(self) -> list[Mapping]:
        found: dict[str, Mapping] = {}
        for line in self.read("maps").split("\n"):
            fields = line.split(maxsplit=5)
            if len(fields) == 6 and int(fields[2], 16) == 0:
                found.setdefault(fields[5], Mapping(fields[5], int(fields[0].split("-")[0], 16)))
        return list(found.values())

    def python(self) -> Mapping | None:
        """Return the file that has the interpreter's code, if the process runs CPython."""
        mappings, program = self.mappings(), os.readlink(self.executable)
        libraries = (each for each in mappings if _LIBRARY.fullmatch(each.name))
        programs = (m for m in mappings if m.path == program and _INTERPRETER.fullmatch(m.name))
        return next(libraries, None) or next(programs, None)

    def is_interpreter(self) -> bool:
        """Whether the program is `python` itself, and not one such as uWSGI that embeds it."""
        return bool(_INTERPRETER.fullmatch(Mapping(os.readlink(self.executable), 0).name))

    def python_version(self) -> tuple[int, int] | None:
        if (python := self.python()) is None:
            return None
        if library := _LIBRARY.fullmatch(python.name):
            return int(library[1]), int(library[2])
        major, minor = self.run_its_python(_PRINT_VERSION).split()
        return int(major), int(minor)

    def run_its_python(self, code: str, *arguments: str) -> str:
        """Run code in a new process of the same interpreter, and return what it prints."""
        path = os.readlink(self.executable).removesuffix(_DELETED)
        done = subprocess.run(
            [path, "-E", "-S", "-c", code, *arguments],
            executable=self.executable,
            cwd="/",
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
        )
        if done.returncode:
            raise HotplugError(done.stderr.strip().rpartition("\n")[2] or f"{path} has failed")
        return done.stdout


def runs_python(pid: int) -> bool:
    try:
        return Process(pid).python() is not None
    except OSError:
        return False


def _was_forked_since(pid: int, moment: float) -> bool:
    booted = time.time() - time.clock_gettime(time.CLOCK_BOOTTIME)
    ticks = processes.stat_field(pid, processes.START_TIME) + 1
    is_copy = processes.stat_field(pid, processes.FLAGS) & processes.FORKED_WITHOUT_EXEC
    return bool(is_copy) and booted + ticks / os.sysconf("SC_CLK_TCK") >= moment
