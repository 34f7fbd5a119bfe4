"""What came of a request in each process."""

from __future__ import annotations

from typing import Any

from hotplug.base.errors import HotplugError, UsageError
from hotplug.control import identity
from hotplug.control.discovery import ProcessInfo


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
