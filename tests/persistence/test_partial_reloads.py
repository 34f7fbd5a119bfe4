"""A start after a helper's reload was stored for `a`, and not yet for `b`."""

import pytest

from support.common import answering, states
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
