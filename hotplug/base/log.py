"""The `hotplug` logger: the only way in which a host writes anything."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING

from hotplug.base.redaction import redact

if TYPE_CHECKING:
    import logging

verbose = False
"""Whether reports keep the frames of hotplug, pluggy and importlib."""

_owned = False
"""Whether `to_stderr` has taken the logger over from the program's own logging."""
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


def warning(text: str, *, in_status: bool = False) -> None:
    """Log a warning. Pass `in_status` if the plugin's status reports the same thing."""
    _write(30, text, in_status)


def error(text: str, *, in_status: bool = False) -> None:
    _write(40, text, in_status)


def internal_error(doing: str) -> None:
    """Log the exception being handled as a fault of hotplug's own."""
    import traceback

    error(f"internal error while {doing}; carrying on\n{traceback.format_exc().rstrip()}")


def adds_to_status(record: logging.LogRecord) -> bool:
    """A filter for commands that print the status: it passes only the other warnings and errors."""
    return record.levelno > 20 and not getattr(record, "hotplug_in_status", False)


@functools.cache
def _logger() -> logging.Logger:
    import logging  # It is imported late, so that `import hotplug` does not pay for it.

    return logging.getLogger("hotplug")


def _write(level: int, text: str, in_status: bool = False) -> None:
    logger = _logger()
    # dictConfig and fileConfig switch off every existing logger that they do not name, and take
    # the handlers from one that they do name. Neither means that bad saves should go unreported.
    logger.disabled = False
    if _owned and not logger.handlers and not logger.propagate:
        logger.addHandler(_stderr_handler())
    # A closed stderr or a broken handler must not end a call or a load.
    with contextlib.suppress(Exception):
        logger.log(
            level, "hotplug: %s", plain(redact(text)), extra={"hotplug_in_status": in_status}
        )


def _print(text: str) -> None:
    stream = sys.__stderr__
    if stream is None or sys.stderr is not stream:
        sys.stderr.write(text)
        sys.stderr.flush()
        return
    # This bypasses the stream's buffer. Text that cannot be written would stay in the buffer, and
    # Python would then end with the exit code 120.
    stream.flush()
    data = text.encode(stream.encoding, "backslashreplace")
    while data:
        data = data[os.write(stream.fileno(), data) :]


def _stderr_handler() -> logging.Handler:
    import logging

    class Stderr(logging.Handler):
        """Prints each message as it is."""

        def handle(self, record: logging.LogRecord) -> bool:
            """Skip the handler's lock, which gevent replaces with one unfit for real threads."""
            _print(record.getMessage() + "\n")
            return True

    return Stderr()


def to_stderr() -> None:
    """Send the log to stderr alone, however the program sets up its own logging."""
    global _owned
    if not _owned:
        _owned = True
        logger = _logger()
        logger.addHandler(_stderr_handler())
        logger.setLevel("INFO")
        logger.propagate = False


@contextlib.contextmanager
def on_stderr() -> Iterator[None]:
    """Do as `to_stderr` does for a block, and then give the logger back as it was."""
    global _owned
    logger = _logger()
    before = _owned, list(logger.handlers), logger.level, logger.propagate
    to_stderr()
    try:
        yield
    finally:
        _owned, logger.handlers, level, logger.propagate = before
        logger.setLevel(level)
