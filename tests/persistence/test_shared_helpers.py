"""A helper has one version at a time, so the sources that a start falls back to must agree."""

import os
import queue

import pytest

from hotplug.persistence import pruning

from support.common import DEADLINE, answering, saying, states, wait_until, write
from support.restarts import BROKEN, history, mentions
from support.trials import answers

USING = answering("_words.WORD", "import _words")
FILES = {"a.py": USING, "b.py": USING, "_words.py": "WORD = 'old'"}
with_and_without_trials = pytest.mark.parametrize("settings", [{}, {"canary": 0.1}])


def test_every_importer_is_stored_at_once_while_reloads_outpace_the_disk(program, monkeypatch):
    names, real = "abcdef", os.fsync
    files = {f"{name}.py": USING for name in names} | {"_words.py": "WORD = 0"}
    program.start(files, watch=True)
    wait_until(lambda: program.has_stored("a"))
    turns, seen = queue.SimpleQueue(), []

    def slow_fsync(file):
        seen.append(
            {entry["history"][-1]["units"]["_words"] for entry in program.stored().values()}
        )
        turns.get(timeout=DEADLINE)
        real(file)

    with monkeypatch.context() as slow:
        slow.setattr(os, "fsync", slow_fsync)
        try:
            for number in range(1, 13):
                write(program.folder / "_words.py", f"WORD = {number}")
                wait_until(lambda n=number: program.greet() == [n] * len(names))
                turns.put(None)  # A reload needs two: for the helper, and for the entries.
                wait_until(turns.empty)
        finally:
            slow.undo()
            turns.put(None)
    assert {len(versions) for versions in seen} == {1} and len(set().union(*seen)) > 2


def store_out_of_step(program, **unrelated):
    """A slow process stores a save of `a` with the old helper, after another has stored the new."""
    program.start(FILES | {f"{name}.py": saying("first") for name in unrelated}).sync()
    slow = program.make_host(state_dir=program.state, control=False).start()
    slow.sync()
    program.host.write("_words.py", "WORD = 'new'")
    for name, text in unrelated.items():
        program.host.write(f"{name}.py", saying(text))
    program.stop()
    for name in unrelated:
        write(program.folder / f"{name}.py", saying("first"))
    write(program.folder / "_words.py", FILES["_words.py"])  # The slow one has seen none of that.
    slow.write("a.py", f"{USING}\nN = 1")
    slow.stop()
    write(program.folder / "_words.py", "WORD = 'new'")


@with_and_without_trials
@pytest.mark.parametrize("broken", ["a.py", "b.py", "_words.py"])
def test_a_start_falls_back_to_sources_that_served_together(program, settings, broken):
    store_out_of_step(program)
    host = program.start({broken: BROKEN}, **settings)
    assert answers(program.greet) == {"['old', 'old']"}
    assert states(host) == {"a": "stale", "b": "stale"}
    host.write(broken, "WORD = 'new'" if broken == "_words.py" else USING)
    if settings:
        host.promote("a")
    assert program.greet() == ["new", "new"] and states(host) == {"a": "live", "b": "live"}
    program.start({broken: BROKEN}, **settings)
    assert answers(program.greet) == {"['new', 'new']"}


def test_nothing_goes_back_if_the_files_load(program):
    store_out_of_step(program)
    program.start()
    assert program.greet() == ["new", "new"] and len(history("b")) == 2


def test_a_plugin_with_no_part_in_the_disagreement_does_not_go_back(program):
    store_out_of_step(program, c="second")
    program.start({"c.py": BROKEN})
    assert program.greet() == ["new", "new", "second"]


def test_a_reload_that_does_not_fit_is_stored_for_none_of_its_plugins(program, monkeypatch):
    monkeypatch.setattr(pruning, "MAX_BYTES", 100_000)
    (host := program.start(FILES | {"c.py": saying("first")})).sync()
    write(program.folder / "a.py", USING + "#" * 100_000)
    write(program.folder / "c.py", saying("second"))
    host.write("_words.py", "WORD = 'new'")
    program.start({"a.py": BROKEN, "c.py": BROKEN})
    assert program.greet() == ["old", "old", "second"]


@pytest.mark.parametrize("large", [USING, saying("no import")], ids=["imports", "stops importing"])
def test_no_new_importer_is_stored_ahead_of_the_others(program, monkeypatch, large):
    monkeypatch.setattr(pruning, "MAX_BYTES", 100_000)
    (host := program.start(FILES)).sync()
    write(program.folder / "a.py", large + "#" * 100_000)
    host.write("_words.py", "WORD = 'new'")
    host.write("d.py", USING)
    host = program.start({"a.py": BROKEN, "b.py": BROKEN})
    assert program.greet()[:2] == ["old", "old"]


def test_a_source_that_did_not_fit_holds_nothing_back_once_it_is_replaced(program, monkeypatch):
    monkeypatch.setattr(pruning, "MAX_BYTES", 100_000)
    (host := program.start(FILES)).sync()
    host.write("a.py", USING + "#" * 100_000)
    host.write("a.py", f"{USING}\nN = 1")
    host.write("_words.py", "WORD = 'new'")
    program.start({"b.py": BROKEN})
    assert program.greet() == ["new", "new"] and len(history("a")) == 3


def reject_helper(program, importers):
    files = {f"p{number}.py": USING for number in range(importers)} | {"_words.py": "WORD = 'old'"}
    host = program.start(files, canary=0.1)
    host.write("_words.py", "WORD = 'new'")
    host.rollback("p0")  # This rejects the candidate.
    program.stop()


def test_the_digests_of_a_rejected_helpers_importers_are_stored_once(program):
    reject_helper(program, 30)
    assert program.entries_file.read_text().count('"p29": ') < 5
    assert set(states(program.start()).values()) == {"stale"}
    assert program.greet() == ["old"] * 30


def test_a_rejection_whose_digests_are_damaged_costs_one_warning(program, logged):
    reject_helper(program, 2)
    [rejection] = program.stored()["p0"]["rejections"]
    (program.entries_file.with_name("blobs") / rejection["blob"]).write_text("{}")
    program.start()
    program.start()
    assert program.greet() == ["new", "new"]
    assert len(mentions(logged, "starting without a stored rejection")) == 1


def test_a_rejection_that_cannot_be_read_for_once_stays_stored(program):
    reject_helper(program, 2)
    [rejection] = program.stored()["p0"]["rejections"]
    (blob := program.entries_file.with_name("blobs") / rejection["blob"]).chmod(0o666)
    program.start().stop()
    blob.chmod(0o600)
    assert program.stored()["p0"]["rejections"] == [rejection]


def test_a_source_with_no_room_keeps_no_other_from_being_stored(program, monkeypatch, logged):
    monkeypatch.setattr(pruning, "MAX_BYTES", 100_000)
    program.start(FILES | {"ab.py": saying("large") + "#" * 100_000})
    host = program.start({"b.py": BROKEN}, canary=0.1)
    assert states(host) == {"a": "live", "ab": "live", "b": "stale"}
    assert mentions(logged, "at its limit")


def test_the_sources_of_one_reload_stay_within_the_limit_together(program, monkeypatch):
    monkeypatch.setattr(pruning, "MAX_BYTES", 100_000)
    program.start({f"{name}.py": saying(name) + "#" * 40_000 for name in "abcd"}).stop()
    assert list(program.stored()) == ["a", "b"] and len(program.stored_bytes()) <= 100_000
