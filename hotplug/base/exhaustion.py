"""A process that is out of descriptors or memory: no fault of any file, and it may pass."""

from __future__ import annotations

import errno
import os

_CODES = (errno.EMFILE, errno.ENFILE, errno.ENOMEM)
_MOST_TRIES = 3


def is_shortage(error: BaseException) -> bool:
    if isinstance(error, ImportError):  # all that a compiled extension gives is the text
        return any(str(error.msg).endswith(os.strerror(code)) for code in _CODES)
    return isinstance(error, OSError) and error.errno in _CODES


class RetryWhenFreed:
    """A reason to retry a load. Only a few times, since the plugin may itself use them all up."""

    def __init__(self, source: str, earlier: object) -> None:
        self._source: str = source
        self._tries: int = 1
        if isinstance(earlier, RetryWhenFreed) and earlier._source == source:
            self._tries += earlier._tries

    def __call__(self) -> bool:
        if self._tries > _MOST_TRIES:
            return False
        try:
            ends = os.pipe()
        except OSError:
            return False
        for end in ends:
            os.close(end)
        return True
