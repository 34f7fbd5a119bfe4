"""Tells whether a command line runs this very program again."""

from __future__ import annotations

import os
import sys
from typing import NamedTuple

_OPTIONS_WITH_VALUE = ("-W", "-X", "--check-hash-based-pycs")


class Command(NamedTuple):
    """A command that the program is about to run."""

    executable: str
    words: list[str]
    environment: dict[str, str]
    cwd: str = "."


class Match(NamedTuple):
    """The parts of a command that runs the program again."""

    python: str
    options: list[str]
    """These are the interpreter's own options, such as `-u`."""
    script: str | None
    arguments: list[str]
    is_verbatim: bool = False
    """This says whether it repeats the whole line that started this process."""


class ProgramNames:
    """The names under which the running program may run itself."""

    def __init__(self) -> None:
        self._name = sys.argv[0] if sys.argv else ""
        self._arguments = sys.argv[1:]
        main = sys.modules.get("__main__")
        spec, file = getattr(main, "__spec__", None), getattr(main, "__file__", None)
        self._module = spec.name.removesuffix(".__main__") if spec else None
        is_named = os.path.isfile(self._name)
        is_script = file and os.path.basename(file) == os.path.basename(self._name)
        script = file if is_script and not is_named else self._name
        self._script = os.path.realpath(script) if script and os.path.isfile(script) else None

    def match(self, command: Command) -> Match | None:
        if command.executable == "/proc/self/exe":
            command = command._replace(executable=sys.executable)
        executable, words = command.executable, command.words[1:]
        if not _is_python(executable):
            script = _on_path(command)
            is_ours = self._is_script(script, command.cwd)
            return Match(sys.executable, [], script, words) if is_ours else None
        python = _on_path(command)
        options, rest = _split_options(words)
        if rest and rest == _split_options(sys.orig_argv[1:])[1] and self._is_here(rest, command):
            return Match(python, options, None, [], is_verbatim=True)
        if rest[:1] == ["-m"] and rest[1:] and self._is_module(rest[1], rest[2:]):
            return Match(python, options, None, rest[2:])
        if rest and self._is_script(rest[0], command.cwd):
            return Match(python, options, rest[0], rest[1:])
        return None

    def is_run_indirectly(self, command: Command) -> bool:
        """Whether a command that does not match runs the program all the same.

        It may go through a tool such as `env` or `taskset`, or name a script as a module.
        """
        words = command.words
        for start, word in enumerate(words):
            if _is_python(word):
                match = self.match(command._replace(executable=word, words=words[start:]))
                rest = _split_options(words[start + 1 :])[1]
                if not match and rest[:1] == ["-m"] and rest[1:]:
                    return self._is_script(rest[1].replace(".", os.sep) + ".py", command.cwd)
                return bool(match and not match.is_verbatim)
        return False

    def _is_here(self, rest: list[str], command: Command) -> bool:
        """Whether this process's own line means the same program in the command's folder."""
        return rest[0].startswith("-") or os.path.isabs(rest[0]) or command.cwd == "."

    def _is_module(self, name: str, arguments: list[str]) -> bool:
        # When a function is served, `__main__` is hotplug's, and a reloader takes it for the app.
        is_alike = name != "hotplug" or arguments == self._arguments != []
        return name.removesuffix(".__main__") == self._module and is_alike

    def _is_script(self, word: str, cwd: str) -> bool:
        if os.path.exists(path := os.path.join(cwd, word)):
            return os.path.realpath(path) == self._script
        return word == self._name and word not in ("", "-", "-c", "-m")  # As for "app:main".


def is_this_python(python: str) -> bool:
    """Whether an interpreter has this environment. A symlink in another folder may have another."""
    folders = {os.path.realpath(os.path.dirname(each)) for each in (python, sys.executable)}
    return len(folders) == 1 and os.path.realpath(python) == os.path.realpath(sys.executable)


def _is_python(executable: str) -> bool:
    name = os.path.basename(executable).lower()
    return executable == sys.executable or name.rstrip("0123456789.t") in ("python", "pypy")


def _on_path(command: Command) -> str:
    if os.sep not in command.executable:
        for folder in os.get_exec_path(command.environment):
            if os.access(path := os.path.join(folder, command.executable), os.X_OK):
                return path
    return command.executable


def _split_options(words: list[str]) -> tuple[list[str], list[str]]:
    """Split the words after `python` into its own options, and what it is to run."""
    count = 0
    while count < len(words) and words[count].startswith("-"):
        word = words[count]
        if word[:2] in ("-m", "-c") and word[2:]:
            return words[:count], [word[:2], word[2:], *words[count + 1 :]]
        if word in ("-m", "-c", "-"):
            break
        count += 2 if word in _OPTIONS_WITH_VALUE else 1
    return words[:count], words[count:]
