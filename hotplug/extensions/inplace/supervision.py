"""How a served process tells `hotplug dev` about saves: one byte each, through a named pipe."""

from __future__ import annotations

import contextlib
import os
import sys

VARIABLE = "HOTPLUG_DEV_PIPE"
RESTART = b"r"
PATCHED = b"p"


def ask_for_restart() -> None:
    _send(RESTART)


def report_patch() -> None:
    """Say that a save is being applied. A program that has crashed needs a restart all the same."""
    _send(RESTART if hasattr(sys, "last_value") else PATCHED)


def _send(message: bytes) -> None:
    if path := os.environ.get(VARIABLE):
        with contextlib.suppress(OSError):  # The supervisor has gone.
            descriptor = os.open(path, os.O_WRONLY | os.O_NONBLOCK)
            try:
                os.write(descriptor, message)
            finally:
                os.close(descriptor)
