"""Wraps the functions by which Python runs a command, so that a command can be replaced.

A command that is not replaced reaches the original function with its arguments untouched.
"""

from __future__ import annotations

import contextlib
import functools
import os
import sys
from collections.abc import Callable
from typing import Any

from hotplug.base import log
from hotplug.patching.import_hook import Imports
from hotplug.workers.os_functions import replace_in_os
from hotplug.workers.rerun.commands import Command

Replace = Callable[[Command, bool], Command | None]
"""Given a command and whether it takes over this process, it returns another one, or `None`."""
OnShell = Callable[[object], None]
"""It is told of each line that goes to a shell. Such a line cannot be replaced safely."""


def intercept(replace: Replace, on_shell: OnShell) -> None:
    """Call this once. The other `os.exec*` and `os.spawn*` functions use the ones wrapped here."""
    _wrap_exec(replace)
    for name in ("posix_spawn", "posix_spawnp"):
        if hasattr(os, name):
            replace_in_os(_spawning(getattr(os, name), replace))

    original_system = os.system

    @functools.wraps(original_system)
    def system(command: Any) -> int:
        on_shell(command)
        return original_system(command)

    def wrap_popen() -> None:
        imports.expect(())
        popen = sys.modules["subprocess"].Popen
        popen.__init__ = _opening(popen.__init__, replace, on_shell)

    replace_in_os(system)
    imports = Imports(wrap_popen)
    if "subprocess" in sys.modules:
        wrap_popen()
    else:
        imports.expect({"subprocess"})


def _wrap_exec(replace: Replace) -> None:
    original_execv, original_execve = os.execv, os.execve

    @functools.wraps(original_execv)
    def execv(path: Any, argv: Any, /) -> None:
        if _is_runnable(path) and (new := _ask(replace, path, argv, None, in_place=True)):
            original_execve(new.executable, new.words, new.environment)
        original_execv(path, argv)

    @functools.wraps(original_execve)
    def execve(path: Any, argv: Any, env: Any) -> None:
        if _is_runnable(path) and (new := _ask(replace, path, argv, env, in_place=True)):
            original_execve(new.executable, new.words, new.environment)
        original_execve(path, argv, env)

    replace_in_os(execv)
    replace_in_os(execve)


def _is_runnable(path: Any) -> bool:
    """Whether an `exec` is more than one of `os.execvp`'s misses on its way along the PATH."""
    return isinstance(path, str | bytes | os.PathLike) and os.path.exists(path)


def _spawning(original: Callable[..., int], replace: Replace) -> Callable[..., int]:
    @functools.wraps(original)
    def posix_spawn(path: Any, argv: Any, env: Any, /, **options: Any) -> int:
        if new := _ask(replace, path, argv, env):
            path, argv, env = new.executable, new.words, new.environment
        return original(path, argv, env, **options)

    return posix_spawn


def _opening(
    original: Callable[..., None], replace: Replace, on_shell: OnShell
) -> Callable[..., None]:
    @functools.wraps(original)
    def __init__(self: Any, *given: Any, **named: Any) -> None:
        args = given[0] if given else named.get("args")
        if named.get("shell"):
            on_shell(args)
        elif isinstance(args, list | tuple) and args and len(given) < 3:
            path = named.get("executable") or args[0]
            if new := _ask(replace, path, args, named.get("env"), named.get("cwd")):
                named.pop("args", None)
                named.update(executable=new.executable, env=new.environment)
                given = (new.words, *given[1:])
        original(self, *given, **named)

    return __init__


def _ask(
    replace: Replace, path: Any, argv: Any, env: Any, cwd: Any = None, in_place: bool = False
) -> Command | None:
    if command := _read(path, argv, os.environ if env is None else env, cwd or "."):
        try:
            return replace(command, in_place)
        except Exception:
            log.internal_error("passing the plugins on to a new run of the program")
    return None


def _read(path: Any, argv: Any, env: Any, cwd: Any) -> Command | None:
    """Return `None` for arguments that the original function is going to refuse."""
    with contextlib.suppress(TypeError, AttributeError):
        environment = {os.fsdecode(name): os.fsdecode(value) for name, value in env.items()}
        words = [os.fsdecode(word) for word in argv[:]]
        command = Command(os.fsdecode(path), words, environment, os.fsdecode(cwd))
        if not any("\0" in text for text in (command.executable, command.cwd, *words)):
            return command
    return None
