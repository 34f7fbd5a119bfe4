"""Tells from a file's path whose code it holds: hotplug's, a library's or the user's.

This is the only module that knows where hotplug's own packages lie.
"""

from __future__ import annotations

import functools
import os

_PACKAGE = os.path.join(os.path.dirname(os.path.dirname(__file__)), "")
_LIBRARIES = (f"{os.sep}pluggy{os.sep}_", f"{os.sep}importlib{os.sep}")

COMMAND = os.path.join(_PACKAGE, "cli", "")
"""The folder of the `hotplug` command, whose frames lie under those of a served program."""
FOUNDATIONS = tuple(os.path.join(_PACKAGE, name, "") for name in ("base", "concurrency"))
"""The folders that every layer uses for logging, reporting and waiting."""


def is_machinery(file: str) -> bool:
    """Whether a file belongs to hotplug, pluggy or importlib."""
    return file.startswith((_PACKAGE, "<hotplug", "<frozen importlib")) or any(
        part in file for part in _LIBRARIES
    )


def in_stdlib(file: str) -> str:
    """A file's path within the standard library, or an empty string if it is not there."""
    inside = file.startswith(_stdlib()) and "-packages" not in file
    return file.removeprefix(_stdlib()) if inside else ""


def is_library(file: str) -> bool:
    """Whether a file is installed code, and not the user's own."""
    is_installed = "/site-packages/" in file or "/dist-packages/" in file
    return is_installed or file.startswith((_stdlib(), "<frozen")) or is_machinery(file)


def is_users(file: str) -> bool:
    """Whether the user wrote a file: it is neither installed, nor generated like `<string>`."""
    return not (file.startswith("<") or is_library(file))


@functools.cache
def _stdlib() -> str:
    # It is imported late, so that `import hotplug` does not pay for it.
    import sysconfig

    return os.path.join(sysconfig.get_path("stdlib"), "")
