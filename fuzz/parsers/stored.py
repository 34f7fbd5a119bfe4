"""The files that hotplug writes and reads again: caches, state, overrides and counts."""

import contextlib
import json
import math
import pickle
import tempfile
from collections.abc import Iterator
from pathlib import Path

from hotplug.base import reports
from hotplug.base.errors import Problem
from hotplug.health import program_counts, series
from hotplug.host.state.history import GoodSource
from hotplug.host.state.overrides import Rejection, Rollback
from hotplug.host.state.settings import Settings
from hotplug.host.state.snapshot import OverridesSnapshot
from hotplug.persistence import entries as state
from hotplug.persistence.entries_file import EntriesFile, OtherVersion
from hotplug.sources import packing
from hotplug.sources.unit import SourceFile, Unit
from hotplug.tuning.winners import entries
from hotplug.workers import overrides_file

from parsers.target import JSON, Parser


@contextlib.contextmanager
def _file_with(data: bytes) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "file.orders")).write_bytes(data)
        yield path


def check_cache(data: bytes) -> bool:
    try:
        winners = entries.parse(data)
    except entries.Unusable:
        return False
    for winner in winners:
        hash(winner.key)
        assert winner.speedup >= 0
    stored = entries.render(winners)
    assert entries.render(entries.parse(stored)) == stored
    return True


def check_entries(data: bytes) -> bool:
    try:
        file = EntriesFile(data)
    except OtherVersion:
        return False
    again = EntriesFile(file.render())
    assert again.lines == file.lines and again.is_whole
    return bool(file.lines)


def check_state(data: bytes) -> bool:
    try:
        entry = state.parse("a", data)
    except state.Damaged:
        return False
    _check_rejections(tuple(each.own for each in entry.rejections))
    assert state.render(state.parse("a", stored := state.render(entry))) == stored
    state.render(state.merged(entry, state.Entry(entry.plugin, []), _ENTRY))
    for packed in entry.contents.values():
        with contextlib.suppress(*packing.MALFORMED):
            units = [packing.unpack_unit(each, str.encode) for each in packed.values()]
            break
    else:
        units = []
    _check_units(units)
    return True


def check_overrides(data: bytes) -> bool:
    with _file_with(data) as path:
        if (stored := overrides_file.read(str(path), Settings())) is None:
            return False
        given = stored.snapshot
        assert all(type(it) is str for it in (*given.disabled, *(given.known or ())))
        assert all(type(it) is str for pair in stored.standing.items() for it in pair)
        _check_rejections(given.rejections)
        for source in (each for sources in given.good.values() for each in sources):
            _check_time(source.time or 0)
            _check_units(source.units.values())
        for rollback in given.rollbacks.values():
            _check_units([*rollback.units.values(), *filter(None, rollback.over.values())])
        pickle.dumps(given)
        overrides_file.write(str(path.with_suffix("")), given)
        assert overrides_file.read(str(path), Settings()).snapshot.standing == given.standing
    return True


def _check_rejections(rejections: tuple[Rejection, ...]) -> None:
    for rejection in rejections:
        _check_time(rejection.time)
        _check_problem(rejection.problem)


def _check_units(units) -> None:
    for unit in units:
        assert isinstance(unit, Unit)
        if unit.problem:
            _check_problem(unit.problem)


def _check_problem(problem: Problem) -> None:
    assert type(problem.reason) is str
    assert isinstance(problem.file, str | None) and isinstance(problem.line, int | None)
    reports.render("a headline", problem)


def _check_time(seconds: float) -> None:
    assert 0 <= seconds < 2**35, "it cannot be shown as a date"


def check_counts(data: bytes) -> bool:
    """Whatever is read is added to and written again, so a bad count would stay for good."""
    with _file_with(data) as path:
        try:
            counts = program_counts._read(str(path))
        except OSError:
            return False
    assert all(type(part) is str for key in counts for part in key)
    assert all(0 <= count < math.inf for count in counts.values())
    assert series.from_rows(json.loads(json.dumps(series.to_rows(counts)))) == counts
    return bool(counts)


def _entries_sample() -> bytes:
    file = EntriesFile()
    file.serving = {"a": _SOURCE.short}
    file.put("a", state.render(_ENTRY))
    return file.render()


def _overrides_sample() -> bytes:
    rollback = Rollback(_SOURCE.units, {"a": _UNIT._replace(problem=_REJECTION.problem)})
    good = {"a": [_SOURCE] * 3}
    given = OverridesSnapshot({"b"}, {"a": rollback}, good, {"a"}, (_REJECTION,), frozenset("a"))
    with _file_with(b"") as path:
        overrides_file.write(str(path.with_suffix("")), given)
        return path.read_bytes()


_WINNER = entries.StoredWinner(
    "f", (1, ("a", None)), "s", {"n": 8}, 0.5, 2, {"s": "0"}, "r", "m", 1.5
)
_UNIT = Unit("a", True, "/a.py", "1f", {"": SourceFile("/a.py", b"X = 1")})
_SOURCE = GoodSource.of("a", {"a": _UNIT}, 1.5)
_REJECTION = Rejection("a", {"a": "2e"}, Problem("rejected", "why", "/a.py", 3, "X"), 2.5)
_ENTRY = state.Entry(
    "a",
    [_SOURCE],
    True,
    state.StoredRollback(_SOURCE, {"a": "2e"}),
    (state.StoredRejection(_REJECTION, "3d"),),
    {_SOURCE.sha256: {"a": packing.pack_unit(_UNIT, bytes.decode)}},
)
_COUNTS = {"version": 1, "counts": [["calls", "a", "greet", 7], ["0.5", "a", "greet", 2.5]]}

PARSERS = {
    "cache": Parser(check_cache, [entries.render([_WINNER]), entries.render([])], JSON),
    "entries": Parser(check_entries, [_entries_sample()], [*JSON, b"\t", b"\n"]),
    "state": Parser(check_state, [state.render(_ENTRY)], JSON),
    "overrides": Parser(check_overrides, [_overrides_sample()], JSON),
    "counts": Parser(check_counts, [json.dumps(_COUNTS).encode()], JSON),
}
