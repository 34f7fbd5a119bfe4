"""A command's end of an instrument that is attached to every process of a program.

with Attached(scope.stream(), "trace", {"count": 5}) as attached:
    for worker, item in attached:      # or `attached.items(0.1)` until `attached.is_over`
        ...                            # `attached.end()` or Ctrl-C: detach, and finish reading
attached.outcomes                      # {worker: Outcome}
attached.check()                       # raises for the processes that failed
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from hotplug.cli import remote
from hotplug.cli.remote import ProcessInfo, Program
from hotplug.control.answers import Reader
from hotplug.instruments.profile.model import Profile
from hotplug.instruments.wire import from_wire


class Outcome(NamedTuple):
    """What an instrument gave in one process, and why it ended."""

    result: Any
    ending: str
    dropped: int
    """How many items were lost because they came faster than they were read."""


class Attached(remote.InterruptibleExchange):
    """An instrument that is attached to every process of a program, as a command sees it."""

    def __init__(
        self,
        program: Program,
        name: str,
        options: Mapping[str, Any],
        item_reader: Reader = lambda item: None,
        result_reader: Reader = lambda result: None,
    ) -> None:
        arguments = {"name": name, "options": dict(options)}
        super().__init__(program, "instrument", arguments, data_reader=self._read_data)
        self._item_reader, self._result_reader = item_reader, result_reader
        self.started: set[ProcessInfo] = set()
        """The processes in which the instrument has begun to measure."""
        self.duration: float | None = None
        """The instrument's limit in seconds. It is known once the instrument has begun."""

    def __iter__(self) -> Iterator[tuple[ProcessInfo, Any]]:
        while not self.is_over:
            yield from self.items(0.1)

    def items(self, timeout: float) -> list[tuple[ProcessInfo, Any]]:
        """Wait once, for no longer than `timeout`, and return the items that have come."""
        found = []
        for worker, data in self.read(timeout):
            if "attached" in data:
                self.started.add(worker)
                self.duration = data["attached"]
            found += [(worker, item) for item in data.get("items", ())]
        return found

    @property
    def outcomes(self) -> dict[ProcessInfo, Outcome]:
        """A machine whose result cannot be read becomes a failure, so the others still count."""
        self.keep_readable(lambda done: self._result_reader(from_wire(done["result"])))
        return {
            worker: Outcome(_result(worker, done), done["ending"], done["dropped"])
            for worker, done in self.results.items()
        }

    def _read_data(self, data: dict[str, Any]) -> None:
        format(data.get("attached") or 0, "g")
        for item in data.get("items", ()):
            self._item_reader(item)


def _result(worker: ProcessInfo, done: dict[str, Any]) -> Any:
    result = from_wire(done["result"])
    if isinstance(result, Profile) and worker.machine:
        for track in result.tracks:
            track.machine = worker.machine
    return result
