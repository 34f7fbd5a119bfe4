"""The terminal that the supervisor shares with the program."""

from __future__ import annotations

import contextlib
import os
import termios
from typing import Any


def is_in_foreground() -> bool:
    """Whether this is a terminal's foreground job, so that Ctrl-C has reached the program too."""
    try:
        with open("/dev/tty", "rb", buffering=0) as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False


def modes() -> list[Any] | None:
    """Return the terminal's modes. In the background they are another program's, so return none."""
    with contextlib.suppress(OSError, termios.error), open("/dev/tty", "rb", 0) as terminal:
        return termios.tcgetattr(terminal) if is_in_foreground() else None
    return None


def restore(earlier: list[Any] | None) -> None:
    """Undo what a run has left behind: one that is ended at a prompt may have turned echo off."""
    with contextlib.suppress(OSError, termios.error), open("/dev/tty", "rb", 0) as terminal:
        if earlier and is_in_foreground():
            termios.tcsetattr(terminal, termios.TCSANOW, earlier)
