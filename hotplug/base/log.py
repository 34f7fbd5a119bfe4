"""The `hotplug` logger: the only way in which a host writes anything."""

from __future__ import annotations

import contextlib
import os
import re
import sys

verbose = False
"""Whether reports keep the frames of hotplug, pluggy and importlib."""

_owned = False
_UNPRINTABLE = "[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]"


def plain(text: str) -> str:
    """Spell out the characters that a terminal would obey. Tabs and newlines stay."""
    return re.sub(_UNPRINTABLE, lambda match: ascii(match[0])[1:-1], text)


def short_path(path: str) -> str:
    """Shorten a path under the current folder."""
    with contextlib.suppress(OSError):
        return path.removeprefix(os.path.join(os.getcwd(), ""))
    return path


def info(text: str) -> None:
    _write(20, text)


def warning(text: str) -> None:
    _write(30, text)


def error(text: str) -> None:
    _write(40, text)


def _write(level: int, text: str) -> None:
    import logging  # here, so that `import hotplug` does not pay for it

    logger = logging.getLogger("hotplug")
    if _owned:
        logger.disabled = False  # dictConfig and fileConfig switch off every existing logger
    # A closed stderr or a broken handler must not end a call or a load.
    with contextlib.suppress(Exception):
        logger.log(level, "hotplug: %s", plain(text))


def _print(text: str) -> None:
    stream = sys.__stderr__
    if stream is None or sys.stderr is not stream:
        sys.stderr.write(text)
        sys.stderr.flush()
        return
    # Past the buffer: what cannot be written would stay there, and turn the exit code into 120.
    stream.flush()
    data = text.encode(stream.encoding, "backslashreplace")
    while data:
        data = data[os.write(stream.fileno(), data) :]


def to_stderr() -> None:
    """Send the log to stderr alone, however the program sets up its own logging."""
    import logging

    class Stderr(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            _print(record.getMessage() + "\n")

    global _owned
    if not _owned:
        _owned = True
        logger = logging.getLogger("hotplug")
        logger.addHandler(Stderr())
        logger.setLevel(logging.INFO)
        logger.propagate = False
