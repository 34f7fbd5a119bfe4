"""Makes a served program's new run of itself a `hotplug serve` with the same flags."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Iterator
from typing import Any

from hotplug.base import log
from hotplug.cli.runner.targets import RunTarget
from hotplug.workers.rerun import successor
from hotplug.workers.rerun.commands import Match, is_this_python


class Invocation:
    """The settings that `hotplug serve` was given as flags, and the folder that it began in."""

    def __init__(self, flags: dict[str, Any]) -> None:
        earlier = successor.served_options()
        self.flags: dict[str, Any] = earlier["flags"] if earlier else flags
        self._folder: str = earlier["folder"] if earlier else _current_folder()

    @contextlib.contextmanager
    def in_its_folder(self) -> Iterator[None]:
        """Have relative paths mean what they first did, though the program may have moved since."""
        with contextlib.ExitStack() as back:
            with contextlib.suppress(OSError):
                back.enter_context(contextlib.chdir(self._folder))
            yield

    def repeat_for(self, target: RunTarget, name: str | None) -> None:
        options = {"flags": self.flags | {"name": name}, "folder": self._folder}
        successor.prepare(successor.Serving(options, functools.partial(_command_for, target)))


def _current_folder() -> str:
    """Return it as the shell names it. After a deployment, a symlink leads to the new release."""
    with contextlib.suppress(KeyError, OSError):
        if os.path.samefile(os.environ["PWD"], "."):
            return os.environ["PWD"]
    return os.path.abspath(".")


def _command_for(target: RunTarget, match: Match) -> list[str] | None:
    if not is_this_python(match.python):
        log.warning(
            f"the program runs itself with another interpreter, {match.python}, and has no plugins "
            "there; use sys.executable, or call hotplug.start() in the program"
        )
        return None
    if target.is_module:
        words = ["-m", target.text]
    else:
        words = [match.script if match.script and target.is_script else target.text]
    return [match.python, *match.options, "-m", "hotplug", "serve", *words, "--", *match.arguments]
