"""What can be wrong with a value in a configuration file."""

from __future__ import annotations

from collections.abc import Callable

Key = tuple[str | int, ...]
"""The way from the top of the file to one value: keys as the file spells them, and positions."""


class Mistake(Exception):
    """A value does not fit its field. The message never quotes the value, which may be a secret."""

    def __init__(
        self, message: str, key: Key = (), retry: Callable[[], bool] | None = None
    ) -> None:
        super().__init__(message)
        self.message, self.key, self.retry = message, key, retry
