"""What happens when an implementation raises. Runs on the caller's thread."""

from __future__ import annotations

import time
from collections.abc import Callable

from hotplug.base import exceptions, log, reports
from hotplug.hooks.dispatch import recursion
from hotplug.hooks.model.provider import Impl

_REMIND_AFTER = 60.0
_MAX_KINDS = 32

skip_listeners: list[Callable[[Impl, BaseException], None]] = []
"""These hear of every error that is skipped, since the log has only the first of each kind."""


def skip(impl: Impl, error: BaseException) -> None:
    """For `errors="isolate"`: count the error, and log it or summarise its repeats.

    The error of a recursion through hook points is raised again, for a call further out to skip.
    """
    if recursion.passes_up(error):
        raise error
    provider = impl.provider
    impl.count_error()
    for listener in skip_listeners:
        listener(impl, error)
    line = _line(error) if len(impl.failures) < _MAX_KINDS else None
    kind = (exceptions.type_name(error), line)
    count, logged = impl.failures.get(kind, (0, 0.0))
    count, now = count + 1, time.monotonic()
    is_power_of_ten = str(count).rstrip("0") == "1"
    due = is_power_of_ten or now - logged > _REMIND_AFTER
    impl.failures[kind] = (count, now if due else logged)
    if not due:
        return
    who = f"{provider.label}: {impl.hook} of generation {provider.number}"
    if count == 1:
        log.error(reports.render(f"{who} raised, and was skipped", reports.from_error(error)))
    else:
        log.error(f"{who} has now raised the same {kind[0]} {count:,} times")


def annotate(impl: Impl, error: BaseException) -> None:
    """For `errors="raise"`: count the error, and note on it where it came from."""
    provider = impl.provider
    impl.count_error()
    place = reports.culprit([p for p in reports.places_of(error) if p.origin]) or impl.place
    where = str(place).replace("\n ", ":")
    note = f"hotplug: raised in plugin {provider.label}, generation {provider.number}, at {where}"
    exceptions.add_note(error, note)


def _line(error: BaseException) -> int | None:
    """The line in the implementation's own frame."""
    frames = exceptions.traceback_of(error)
    return frames.tb_next.tb_lineno if frames and frames.tb_next else None
