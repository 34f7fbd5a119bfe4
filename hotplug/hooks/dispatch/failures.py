"""What happens when an implementation raises. Runs on the caller's thread."""

from __future__ import annotations

import contextlib
import time

from hotplug.base import log, reports
from hotplug.hooks.model.impls import Impl

_REMIND_AFTER = 60.0
_MOST_KINDS = 32


def skip(impl: Impl, error: BaseException) -> None:
    """For `errors="isolate"`: count the error, and log it or summarise its repeats."""
    provider = impl.provider
    provider.errors += 1
    kind = (type(error).__name__, _line(error) if len(impl.failures) < _MOST_KINDS else None)
    count, logged = impl.failures.get(kind, (0, 0.0))
    count, now = count + 1, time.monotonic()
    due = str(count).rstrip("0") == "1" or now - logged > _REMIND_AFTER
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
    provider.errors += 1
    place = reports.culprit([p for p in reports.places_of(error) if p.origin]) or impl.place
    where = str(place).replace("\n ", ":")
    note = f"hotplug: raised in plugin {provider.label}, generation {provider.number}, at {where}"
    with contextlib.suppress(Exception):  # a frozen exception takes no notes
        if note not in getattr(error, "__notes__", ()):
            error.add_note(note)


def _line(error: BaseException) -> int | None:
    """The line in the implementation's own frame."""
    frames = error.__traceback__
    return frames.tb_next.tb_lineno if frames and frames.tb_next else None
