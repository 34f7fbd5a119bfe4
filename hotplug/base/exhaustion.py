"""Recognises that the process is out of descriptors, threads or memory, through no file's fault."""

from __future__ import annotations

import contextlib
import errno
import os
from collections.abc import Callable

_CODES = (errno.EMFILE, errno.ENFILE, errno.ENOMEM)
_MAX_TRIES = 3


def is_shortage(error: BaseException) -> bool:
    with contextlib.suppress(BaseException):  # A plugin's exception may raise when it is read.
        if isinstance(error, ImportError):  # A compiled extension gives only the error's text.
            return any(str(error.msg).endswith(os.strerror(code)) for code in _CODES)
        if type(error) is RuntimeError:
            return error.args == ("can't start new thread",)
        return isinstance(error, OSError) and error.errno in _CODES
    return False


class RetryWhenFreed:
    """Asks for a failed load to be retried once what it ran out of is free again.

    It asks only a few times for the same source, since the plugin may itself use them all up.
    """

    def __init__(self, source: str, earlier: object, is_free: Callable[[], bool]) -> None:
        self._is_free = is_free
        self._source: str = source
        self._tries: int = 1
        if isinstance(earlier, RetryWhenFreed) and earlier._source == source:
            self._tries += earlier._tries

    def __call__(self) -> bool:
        return self._tries <= _MAX_TRIES and self._is_free()


def has_descriptors() -> bool:
    try:
        ends = os.pipe()
    except OSError:
        return False
    for end in ends:
        os.close(end)
    return True
