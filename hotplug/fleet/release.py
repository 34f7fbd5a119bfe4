"""A staged release: some machines at a time, and all of them back at the first failure.

The command stores nothing. A machine that has the release already finds nothing to load, so
running the command again finishes a release that was cut off.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from hotplug.base.errors import HotplugError
from hotplug.base.text import some
from hotplug.concurrency import locks
from hotplug.control import changes, client
from hotplug.control.answers import Answers
from hotplug.control.client import Program
from hotplug.fleet.fleet import Fleet
from hotplug.fleet.transports.machine import Machine

Sources = dict[str, str]
"""The digest of each plugin that serves."""


class StagedRelease:
    """One run of `reload --batch`. After `run`, its attributes say what became of each machine."""

    def __init__(self, fleet: Fleet, name: str | None, size: int) -> None:
        self._fleet, self._name, self._size = fleet, name, size
        self._failed = locks.Flag()
        self._before: dict[str | None, Sources] = {}
        self._reached: set[str | None] = set()
        self.machines: list[Machine] = []
        self.answers = Answers()
        """This has the outcome of the reload in each process that was asked."""
        self.released: list[str] = []
        """These machines have passed, and have not been taken back."""
        self.failed: list[str] = []
        self.taken_back: list[str] = []
        self.not_taken_back: dict[str, str] = {}
        """For each machine that may still serve the release, this says why."""

    @property
    def reached(self) -> list[str]:
        return [each.name for each in self.machines if each.name in self._reached]

    @property
    def untouched(self) -> list[str]:
        return [each.name for each in self.machines if each.name not in self._reached]

    def run(self, announce: Callable[[str], None]) -> None:
        """Raises `HotplugError` only while no machine has been changed."""
        self._survey()
        batches = [
            self.machines[i : i + self._size] for i in range(0, len(self.machines), self._size)
        ]
        for number, batch in enumerate(batches, 1):
            names = [machine.name for machine in batch]
            announce(f"batch {number} of {len(batches)}: {some(names)}")
            answers = self._fleet.gather(self._release, batch, on_failure=self._failed.set)
            self.answers.update(answers)
            if self._failed.is_set():
                failed = {*self.failed, *(worker.machine for worker in answers.faults)}
                self.failed = [name for name in names if name in failed]
                announce("taking the release back")
                self._take_all_back()
                return
            self.released += names

    def differences(self) -> list[str]:
        """Return the plugins that were not the same on all machines before this run."""
        found = self._before.values()
        names = {name for sources in found for name in sources}
        return sorted(name for name in names if len({each.get(name) for each in found}) > 1)

    def _survey(self) -> None:
        """Ask every machine first, so that one that cannot take part stops it before it begins."""
        answers = self._fleet.gather(_serving)
        try:
            answers.check()
        except HotplugError as error:
            raise type(error)(
                f"{error}\nthe release has not begun, and no machine has changed"
            ) from None
        for worker, result in answers.results.items():
            self._before.setdefault(worker.machine, result["sources"])  # The oldest process's.
        self.machines = [each for each in self._fleet.machines if each.name in self._before]

    def _release(self, program: Program) -> Answers:
        machine = program.workers[0].machine
        found = _serving(program)
        if found.faults or not found.results:
            found.results.clear()
            return found
        resumed = sorted({name for each in found.results.values() for name in each["taken_back"]})
        self._reached.add(machine)
        answers = changes.send(program, "release", {"name": self._name, "resume": resumed})
        if _has_passed(answers) and changes.on_trial(answers, None):
            answers = changes.await_verdicts(program, None, until=self._failed.is_set)
            if self._name:  # Another plugin's old problem does not count against this one.
                answers = changes.await_verdicts(program, self._name, until=self._failed.is_set)
        is_cut_short = self._failed.is_set() and not _has_problem(answers)
        if not _has_passed(answers) and not is_cut_short:
            self.failed.append(str(machine))
            self._failed.set()
        return answers

    def _take_all_back(self) -> None:
        reached = [each for each in self.machines if each.name in self._reached]
        answers = self._fleet.gather(self._take_back, reached)
        for worker, error in answers.faults.items():
            self.not_taken_back.setdefault(str(worker.machine), str(error))
        self.taken_back = [each.name for each in reached if each.name not in self.not_taken_back]
        self.released = []

    def _take_back(self, program: Program) -> Answers:
        """Judge by what serves afterwards, in every process that is running by then."""
        wanted = self._before[program.workers[0].machine]
        attempt = changes.send(program, "take-back", {"sources": wanted})
        if attempt.faults:  # A new worker lacks the earlier source, but can get it from the others.
            client.ask(program.only(list(attempt.faults)), "catch-up")
        now = _serving(program.only(client.new_processes(program, ())))
        if not now.results and not now.faults:
            raise HotplugError("the program has ended")
        for worker, result in now.results.items():
            if why := _difference(wanted, result):
                now.failures[worker] = attempt.faults.get(worker) or HotplugError(why)
        for worker, result in attempt.results.items():
            if files := [each["file"] for each in result.get("patches", ())]:
                why = f"the program's own files stay patched: {some(files)}"
                now.failures.setdefault(worker, HotplugError(why))
        return now


def _serving(program: Program) -> Answers:
    answers = client.ask(program, "serving")
    for worker, error in answers.faults.items():
        if str(error).startswith("unknown operation"):
            why = "the program runs an older hotplug, which has no staged release; restart it"
            answers.failures[worker] = HotplugError(why)
    for worker, result in answers.results.items():
        if result["watches"]:
            why = "it loads each save at once, so nothing can be staged; run it with --no-watch"
            answers.failures[worker] = HotplugError(why)
    return answers


def _has_passed(answers: Answers) -> bool:
    results = answers.results.values()
    return bool(results) and not answers.faults and all(each["ok"] for each in results)


def _has_problem(answers: Answers) -> bool:
    return any(it.get("problem") for each in answers.results.values() for it in each["plugins"])


def _difference(wanted: Sources, serving: dict[str, Any]) -> str | None:
    now = serving["sources"]
    if gone := sorted(wanted.keys() - now.keys()):
        return f"{some(gone)} is no longer loaded; put its files back, and run `hotplug reload`"
    if new := sorted(
        {name for name in now if now[name] != wanted.get(name)} | {*serving["on_trial"]}
    ):
        return f"the new {some(new)} is still loaded; `hotplug status` there says why"
    return None
