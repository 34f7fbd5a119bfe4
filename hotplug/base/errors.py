"""The ways in which a load, or a request, is turned down."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Literal, NamedTuple

Reason = Literal[
    "syntax",
    "exception",
    "mismatch",
    "timeout",
    "requirement",
    "conflict",
    "untrusted",
    "too-large",
    "restart-needed",
    "config",
    "rejected",
]


class HotplugError(RuntimeError):
    """hotplug cannot do what was asked. The message has the cause and the next step."""


class UsageError(HotplugError, ValueError):
    """A setting, name or declaration is wrong."""


class Problem(NamedTuple):
    """Why a plugin's source is not live. It holds only text, so it keeps no generation alive."""

    reason: Reason
    message: str
    file: str | None = None
    line: int | None = None
    detail: str = ""
    """The frames and source lines that a report prints above the message."""
    install: tuple[str, ...] = ()
    """The requirements whose installation would mend it."""


class LoadError(HotplugError):
    """An error that ends a load, and already has the `Problem` to report.

    `retry` tells when another try is worthwhile although no file has changed. The loader thread
    polls it, so it must be quick and must not refer to the generation.
    """

    def __init__(self, problem: Problem, retry: Callable[[], bool] | None = None) -> None:
        super().__init__(problem.message)
        self.problem = problem
        self.retry = retry


def closest(word: str, known: Iterable[str]) -> str | None:
    import difflib

    return next(iter(difflib.get_close_matches(word, sorted(known), n=1)), None)


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """Return "; did you mean 'x'?" for the closest known word, or nothing."""
    match = closest(word, known)
    return f"; did you mean {match!r}?" if match else ""
