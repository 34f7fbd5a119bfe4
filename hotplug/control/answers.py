"""What came of a request in each process."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from hotplug.base.errors import HotplugError, UsageError
from hotplug.control import identity
from hotplug.control.discovery import ProcessInfo

MALFORMED = (LookupError, TypeError, ValueError, AttributeError, ArithmeticError, RecursionError)
"""Code raises one of these when it is given JSON of another shape than it expects."""
Reader = Callable[[Any], object]
"""It uses a value as the command will, but prints nothing. It raises if the value is malformed."""


def unreadable(error: Exception) -> HotplugError:
    return HotplugError(
        f"this hotplug cannot read what it has sent ({type(error).__name__}: {error!s:.200}); "
        "use the same release at both ends"
    )


class Answers:
    """The result or failure of each process. A machine that failed as a whole has one entry."""

    def __init__(self) -> None:
        self.results: dict[ProcessInfo, Any] = {}
        self.failures: dict[ProcessInfo, HotplugError] = {}
        self.ended: set[ProcessInfo] = set()
        """The processes among `failures` that are no longer running."""

    @property
    def faults(self) -> dict[ProcessInfo, HotplugError]:
        """The failures of processes that are still running."""
        return {w: error for w, error in self.failures.items() if w not in self.ended}

    def update(self, other: Answers) -> None:
        self.results |= other.results
        self.failures |= other.failures
        self.ended |= other.ended

    def fail(self, worker: ProcessInfo, error: HotplugError) -> None:
        self.results.pop(worker, None)
        self.failures[worker] = error

    def can_read(self, worker: ProcessInfo, value: object, reader: Reader) -> bool:
        """Try out what another machine has sent. If it is malformed, only that process fails."""
        try:
            if worker.machine:
                reader(value)
        except (*MALFORMED, OSError, HotplugError) as error:  # An absurd time raises `OSError`.
            self.fail(worker, unreadable(error))
            return False
        return True

    def keep_readable(self, reader: Reader) -> None:
        for worker, result in list(self.results.items()):
            self.can_read(worker, result, reader)

    def check(self) -> None:
        """Raise an error for the failures. Ended processes count only if no other is left."""
        failures = self.faults if self.faults or self.results else self.failures
        if not failures:
            return
        having: dict[str, list[identity.Identity]] = {}
        for worker, error in failures.items():
            having.setdefault(str(error), []).append(worker.identity)
        is_usage = not self.results and all(isinstance(e, UsageError) for e in failures.values())
        if len(having) == 1 and not self.results and not next(iter(failures)).machine:
            text = next(iter(having))
        else:
            everyone = [worker.identity for worker in self.results | failures]
            lines = (f"{identity.listed(group, everyone)}: {why}" for why, group in having.items())
            text = "\n".join(lines)
        raise (UsageError if is_usage else HotplugError)(text)
