"""Asks a program's processes for a plugin's history, and makes one list of their answers."""

from __future__ import annotations

from typing import Any, NamedTuple

from hotplug.base.errors import HotplugError
from hotplug.cli import remote
from hotplug.control import identity
from hotplug.control.answers import Answers

Row = dict[str, Any]


class ProgramHistory(NamedTuple):
    """A plugin's history in all the processes of a program."""

    rows: list[Row]
    """These are the sources that have served in any process, newest first."""
    lacking: dict[str, list[Row]]
    """This has, by digest, the processes whose own history lacks a source."""
    fullest: remote.ProcessInfo
    """This process has the longest history."""
    errors: list[str]
    """Each names a process that did not answer, and why."""


def ask(program: remote.Program, name: str) -> ProgramHistory:
    return of_answers(remote.ask(program, "history", {"name": name}), name)


def of_answers(exchange: Answers, name: str) -> ProgramHistory:
    """Raises `HotplugError` if no process answers, or if one is too old to keep a history."""
    faults = (str(error) for worker, error in exchange.faults.items() if not worker.machine)
    if any(error.startswith("unknown operation") for error in faults):
        raise HotplugError(
            "the program runs an older hotplug, which keeps no history; restart it with this one, "
            f"or go back one source with `hotplug rollback {name}`"
        )
    if not (answers := exchange.results):
        exchange.check()
    fullest = max(answers, key=lambda worker: len(answers[worker]))
    rows = _merged([answers[fullest], *answers.values()])
    known = {worker: {row["sha256"] for row in own} for worker, own in answers.items()}
    lacking = {
        row["sha256"]: some
        for row in rows
        if (some := [each.identity for each in known if row["sha256"] not in known[each]])
    }
    errors = [f"{identity.label(w.identity)}: {error}" for w, error in exchange.faults.items()]
    return ProgramHistory(rows, lacking, fullest, errors)


def resolve(history: ProgramHistory, name: str, prefix: str) -> str:
    """Return the whole digest, so that no two processes take a prefix for different sources."""
    from hotplug.host.state.history import GoodSource, find

    rows = reversed(history.rows)
    sources = [GoodSource(row["sha256"], row["plugin_sha256"], {}, None, {}) for row in rows]
    return find(name, sources, prefix).sha256


def _merged(answers: list[list[Row]]) -> list[Row]:
    """Keep the first answer's order, unless the others have sources that it lacks."""
    merged: dict[str, Row] = {}
    for row in (row for answer in answers for row in answer):
        first = merged.setdefault(row["sha256"], dict(row))
        first["time"] = first["time"] or row["time"]
        first["serving"] |= row["serving"]
    if len(merged) == len(answers[0]):
        return list(merged.values())
    return sorted(merged.values(), key=lambda row: -(row["time"] or 0))
