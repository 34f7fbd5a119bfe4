"""A start after a helper's reload was stored for `a`, and not yet for `b`."""

import json
import os
import queue

import pytest

from support.common import DEADLINE, answering, states, wait_until, write
from support.restarts import BROKEN, history
from support.trials import answers

USING = answering("_words.WORD", "import _words")
with_and_without_trials = pytest.mark.parametrize("settings", [{}, {"canary": 0.1}])


def store_in_part(program, *later):
    """Leave what a kill between the two entries does. `later` are further saves, stored for `a`."""
    program.start({"a.py": USING, "b.py": USING, "_words.py": "WORD = 'old'"})
    program.stop()
    before = program.entry("b").read_bytes()
    host = program.start()
    for name, source in [("_words.py", "WORD = 'new'"), *later]:
        host.write(name, source)
    program.stop()
    program.entry("b").write_bytes(before)


@with_and_without_trials
@pytest.mark.parametrize("later", [[], [("_words.py", "WORD = 'new' + ''")]])
def test_all_go_back_if_the_one_that_was_not_stored_is_broken(program, settings, later):
    store_in_part(program, *later)
    host = program.start({"b.py": BROKEN}, **settings)
    assert answers(program.greet) == {"['old', 'old']"}
    assert states(host) == {"a": "stale", "b": "stale"} and len(history("a")) == 2 + len(later)
    host.write("b.py", USING)
    if settings:
        host.promote("a")
    assert program.greet() == ["new", "new"] and states(host) == {"a": "live", "b": "live"}


@with_and_without_trials
@pytest.mark.parametrize("broken", [None, "a.py", "_words.py"])
def test_nothing_goes_back_if_the_newest_source_will_do(program, settings, broken):
    store_in_part(program)
    program.start({broken: BROKEN} if broken else {}, **settings)
    assert answers(program.greet) == {"['new', 'new']"} and len(history("a")) == 2


@with_and_without_trials
def test_no_plugin_goes_back_by_several_saves(program, settings):
    store_in_part(program, *(("a.py", f"{USING}\nN = {number}") for number in (1, 2)))
    host = program.start({"b.py": BROKEN}, **settings)
    assert states(host) == {"a": "live", "b": "failed"} and answers(program.greet) == {"['new']"}


@with_and_without_trials
def test_nothing_goes_back_for_a_plugin_that_only_waits(program, settings):
    store_in_part(program)
    needs = '# /// script\n# [tool.hotplug]\n# env = ["NEVER_SET"]\n# ///\n'
    host = program.start({"b.py": needs + USING}, **settings)
    assert states(host) == {"a": "live", "b": "waiting"} and answers(program.greet) == {"['new']"}


@with_and_without_trials
def test_all_go_back_although_a_later_reload_was_stored_for_none(program, settings):
    store_in_part(program)
    host = program.start({"b.py": BROKEN, "_words.py": "WORD = 'newest'"}, **settings)
    assert answers(program.greet) == {"['old', 'old']"}
    host.write("b.py", USING)
    if settings:
        assert answers(program.greet) == {"['old', 'old']", "['newest', 'newest']"}
        host.promote("a")
    assert program.greet() == ["newest", "newest"] and len(history("a")) == 3


def test_no_importer_is_passed_over_while_reloads_outpace_the_disk(program, monkeypatch):
    names, real = "abcdef", os.fsync
    files = {f"{name}.py": USING for name in names} | {"_words.py": "WORD = 0"}
    program.start(files, watch=True)
    wait_until(lambda: list(program.state.glob("*/complete")))

    def has_moved_on(name):
        return len(json.loads(program.entry(name).read_bytes())["history"]) > 1

    turns = queue.SimpleQueue()
    with monkeypatch.context() as slow:
        slow.setattr(os, "fsync", lambda file: (turns.get(timeout=DEADLINE), real(file)))
        try:
            for number in range(1, 25):
                write(program.folder / "_words.py", f"WORD = {number}")
                wait_until(lambda n=number: program.greet() == [n] * len(names))
                for _ in range(3):  # The disk takes the helper and two of the six entries.
                    turns.put(None)
                wait_until(turns.empty)
            assert all(map(has_moved_on, names))
        finally:
            slow.undo()
            turns.put(None)
