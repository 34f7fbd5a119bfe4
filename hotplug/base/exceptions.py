"""Reads an exception object without trusting it.

A plugin's exception class can override any attribute, have a metaclass, or raise from `__str__`
or `__bool__`. These functions read what the interpreter itself has stored, and never raise.
Code that holds a plugin's exception should use them, and test it only with `is None`.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from types import FrameType, TracebackType
from typing import Any

from hotplug.base.redaction import redact


def is_a(error: object, *kinds: type[BaseException]) -> bool:
    """Like `isinstance`, which would ask the object for its `__class__`."""
    return issubclass(type(error), kinds)


def type_name(error: BaseException) -> str:
    return str.__str__(_stored(type, "__name__", type(error)))


def message(error: BaseException) -> str:
    with contextlib.suppress(BaseException):
        # `__str__` may return an instance of a subclass of `str`.
        return redact(str.__str__(str(error)))
    return "(its message cannot be printed)"


def traceback_of(error: BaseException) -> TracebackType | None:
    traceback: TracebackType | None = _stored(BaseException, "__traceback__", error)
    return traceback


def frames_of(error: BaseException) -> Iterator[tuple[FrameType, int]]:
    """Each frame of the traceback with its line number, outermost first."""
    entry = traceback_of(error)
    while entry is not None:
        yield entry.tb_frame, entry.tb_lineno
        entry = entry.tb_next


def cause_of(error: BaseException) -> BaseException | None:
    """The exception that it was raised `from`."""
    cause: BaseException | None = _stored(BaseException, "__cause__", error)
    return cause


def predecessor_of(error: BaseException) -> BaseException | None:
    """The exception that Python would print above it: its cause, or else its context."""
    cause = cause_of(error)
    if cause is None and not _stored(BaseException, "__suppress_context__", error):
        return context_of(error)
    return cause


def context_of(error: BaseException) -> BaseException | None:
    """The exception that was being handled when it was raised, even if `from None` hides that."""
    context: BaseException | None = _stored(BaseException, "__context__", error)
    return context


def members_of(error: BaseException) -> tuple[BaseException, ...]:
    """The exceptions in a group. Any other exception has none."""
    if not is_a(error, BaseExceptionGroup):
        return ()
    members: tuple[BaseException, ...] = _stored(BaseExceptionGroup, "exceptions", error)
    return members


def add_note(error: BaseException, note: str) -> None:
    """Add a note unless it is there already, or the exception takes none, as a frozen one does."""
    with contextlib.suppress(BaseException):
        notes = getattr(error, "__notes__", [])
        if type(notes) is list and note not in notes:
            BaseException.add_note(error, note)


def _stored(owner: type, name: str, instance: object) -> Any:
    """Read an attribute through the built-in class's own descriptor, past any override."""
    return vars(owner)[name].__get__(instance)
