"""What outlasts a restart with `state_dir`, and what a start on a bad file serves."""

import shutil

import pytest

from hotplug import HotplugError

from support.common import answering, declare_greet, plugin, saying, states, write
from support.configuration import configured, reading
from support.restarts import BROKEN, history, mentions
from support.trials import RAISING, answers, call_until, trial

MISFIT = "from hotplug import *\n@hookimpl\ndef greet(nom): return 'misfit'"


def test_the_history_outlasts_a_restart_and_any_of_it_can_be_gone_back_to(program):
    program.start()
    good, *_ = program.save("good", "bad", "worse")
    before = history("a", "--diff")
    host = program.start()
    assert history("a", "--diff") == before and len(before) == 3
    host.rollback("a", to=good[:8])
    assert program.greet() == ["good"]


@pytest.mark.long
def test_only_ten_sources_are_kept(program):
    program.start()
    digests = program.save(*map(str, range(14)))
    program.start()
    assert [row["sha256"] for row in history()] == digests[:3:-1]
    assert len(list(program.state.glob("*/blobs/*"))) == 10


def test_a_rollback_lasts_until_it_is_ended(program, probe, logged):
    host = program.start({"a.py": saying("good")})
    host.write("a.py", saying("bad", "import probe; probe.note('bad ran')"))
    host.rollback("a")
    for _ in range(2):
        host = program.start()
        assert program.greet() == ["good"] and plugin(host, "a").rolled_back
    assert probe.seen == ["bad ran"] and len(mentions(logged, "a: still rolled back to")) == 2
    host.reload("a")
    program.start()
    assert program.greet() == ["bad"]


@pytest.mark.parametrize("changed", ["a.py", "_words.py"])
def test_a_file_that_changed_meanwhile_ends_a_rollback(program, logged, changed):
    sources = {"a.py": answering("_words.WORD", "import _words"), "_words.py": "WORD = 'good'"}
    host = program.start(sources)
    host.write("_words.py", "WORD = 'bad'")
    host.rollback("a")
    host = program.start({changed: {"a.py": saying("new"), "_words.py": "WORD = 'new'"}[changed]})
    assert program.greet() == ["new"] and not plugin(host, "a").rolled_back
    program.start()
    assert len(mentions(logged, "its files have changed, so its rollback ends")) == 1


def test_a_rollback_waits_for_a_folder_that_is_filled_after_the_start(program):
    host = program.start()
    program.save("good", "bad")
    host.rollback("a")
    program.stop()
    shutil.rmtree(program.folder)
    program.start()
    assert states(program.start()) == {}
    program.save("bad")
    assert program.greet() == ["good"]
    program.start()
    assert program.greet() == ["good"]


def test_a_disable_lasts_until_the_enable(program, probe):
    program.start({"a.py": saying("a", "import probe; probe.note('ran')")}).disable("a")
    host = program.start()
    assert states(host) == {"a": "disabled"} and probe.seen == ["ran"]
    host.enable("a")
    assert states(program.start()) == {"a": "live"}


def test_deleting_a_file_ends_its_history(program):
    program.start({"a.py": saying("old")}).remove("a.py")
    assert states(program.start({"a.py": BROKEN})) == {"a": "failed"}


@pytest.mark.long
@pytest.mark.parametrize("settings", [{}, {"canary": 0.1}, {"require": "a"}])
@pytest.mark.parametrize("bad", [BROKEN, "1 / 0", "import nowhere_at_all", MISFIT])
def test_a_start_on_a_broken_file_serves_the_last_good_source(program, settings, bad):
    program.start()
    _, last = program.save("older", "good")
    program.start({"a.py": bad}, **settings)
    host = program.start(**settings)
    assert answers(program.greet) == {"['good']"}
    status = plugin(host, "a")
    assert (status.state, status.sha256, status.rolled_back) == ("stale", last, False)
    assert status.problem.file == str(program.folder / "a.py")
    program.save("mended")
    if trial(host):
        host.promote("a")
    assert program.greet() == ["mended"]


def test_the_log_has_the_problem_once_and_says_what_serves(program, logged):
    program.start()
    [good] = program.save("good")
    program.start({"a.py": "1 / 0"})
    assert len(mentions(logged, "ZeroDivisionError")) == 1
    assert f"a: its last good source, {good[:12]}, serves" in logged[-1]


@pytest.mark.parametrize("settings", [{}, {"canary": 0.1}])
def test_a_misfit_that_shows_only_after_the_start_falls_back_too(program, settings):
    program.start({"a.py": saying("good")})
    for _ in range(2):
        host = program.start({"a.py": MISFIT}, declares_late=True, **settings)
        assert answers(program.greet) == {"['good']"}
        host.sync()
        assert program.condition() == ("stale", "mismatch") and len(history()) == 1


def test_an_unchanged_file_that_fails_does_not_bring_back_older_source(program, probe):
    program.start({"a.py": saying("older")}).write("a.py", saying("a", "from probe import note"))
    del probe.note
    assert states(program.start()) == {"a": "failed"}


def test_the_importers_of_a_changed_helper_go_back_together(program):
    def using(word):
        return answering("WORD", f"from _words import {word} as WORD")

    program.start({"a.py": using("OLD"), "b.py": using("OLD"), "_words.py": "OLD = 'old'"})
    host = program.start({"b.py": using("NEW"), "c.py": saying("c"), "_words.py": "NEW = 'new'"})
    assert program.greet() == ["old", "old", "c"] and len(history("b")) == 1
    assert states(host) == {"a": "stale", "b": "stale", "c": "live"}
    host.write("a.py", using("NEW"))
    assert program.greet() == ["new", "new", "c"]


@pytest.mark.parametrize("settings", [{}, {"canary": 0.1}])
def test_a_plugin_that_had_failed_takes_no_other_back_to_an_older_helper(program, settings):
    using = answering("_words.WORD", "import _words")
    host = program.start({"a.py": using, "b.py": using, "_words.py": "WORD = 'old'"})
    host.disable("b")
    host.write("_words.py", "WORD = 'new'")
    host.write("b.py", BROKEN)
    host.enable("b")
    assert states(program.start(**settings)) == {"a": "live", "b": "failed"}
    assert answers(program.greet) == {"['new']"}


def test_a_start_and_a_stop_with_no_change_rewrite_no_entry(program):
    program.start({"a.py": saying("a")})
    program.stop()
    before = program.entries_file.stat()
    program.start()
    program.stop()
    assert program.entries_file.stat().st_mtime_ns == before.st_mtime_ns


@pytest.mark.parametrize("settings", [{}, {"canary": 0.1}])
def test_broken_configuration_falls_back_with_its_plugin(program, settings):
    program.start({"a.py": configured(), "a.toml": "max_amount = 1"})
    host = program.start({"a.toml": "max_amount = 'many'"}, **settings)
    assert program.greet() == [1] and program.condition() == ("stale", "config")
    host.write("a.toml", "max_amount = 1")
    assert program.condition() == ("live", None)


def test_a_rollback_of_a_data_file_outlasts_a_restart(program):
    host = program.start({"a.py": reading(), "words.txt": "good"})
    host.write("words.txt", "bad")
    host.rollback("a")
    host = program.start()
    assert program.greet() == ["good"]
    host.write("words.txt", "mended")
    assert program.greet() == ["mended"]


@pytest.mark.parametrize("settings", [{}, {"canary": 0.1}])
def test_a_rejected_file_stays_rejected_until_it_is_reloaded(program, probe, settings):
    host = program.start({"a.py": saying("good")}, canary=0.1)
    host.write("a.py", f"import probe; probe.note('ran')\n{RAISING}")
    problem = call_until(host, program.greet, "rejected").problem
    host = program.start(**settings)
    assert answers(program.greet) == {"['good']"} and probe.seen == ["ran"]
    assert plugin(host, "a").problem == problem and program.condition() == ("stale", "rejected")
    host.reload("a")
    program.start(**settings)
    assert probe.seen == ["ran"] * 3


def test_rejected_configuration_stays_rejected(program):
    host = program.start({"a.py": configured(), "a.toml": "max_amount = 1"}, canary=0.1)
    host.write("a.toml", "max_amount = 2")
    host.rollback("a")
    program.start()
    assert program.greet() == [1] and program.condition() == ("stale", "rejected")


@pytest.mark.parametrize("declares_late", [False, True])
def test_a_file_that_changed_while_the_program_was_down_goes_on_trial(program, declares_late):
    program.start({"a.py": saying("old")})
    settings = {"canary": 0.5, "auto_promote": False, "declares_late": declares_late}
    for _ in range(2):  # A restart during the trial does not promote it.
        host = program.start({"a.py": saying("new")}, **settings)
        assert answers(program.greet) == {"['old']", "['new']"}
    host.promote("a")
    host = program.start(**settings)
    assert answers(program.greet) == {"['new']"} and not trial(host)


def test_a_new_plugin_goes_on_trial_but_not_at_the_first_start_or_if_only_renamed(program):
    host = program.start({"a.py": saying("a"), "b.py": saying("b")}, canary=0.1)
    assert states(host) == {"a": "live", "b": "live"}
    program.stop()
    (program.folder / "b.py").rename(program.folder / "c.py")
    host = program.start({"d.py": saying("d")}, canary=0.1)
    assert states(host) == {"a": "live", "c": "live", "d": "trial"}


def test_no_plugin_is_taken_as_new_after_a_first_run_that_was_cut_short(program):
    program.start({"a.py": saying("a"), "b.py": saying("b")}).stop()
    program.entries_file.unlink()
    assert states(program.start(canary=0.1)) == {"a": "live", "b": "live"}


@pytest.mark.parametrize("declares_late", [False, True])
def test_a_plugin_that_changed_with_its_hook_point_serves_at_once(program, declares_late):
    program.start({"a.py": saying("old")}).stop()
    write(program.folder / "a.py", MISFIT)
    host = program.make_host(state_dir=program.state, canary=0.1)
    if declares_late:
        host.start()

    @host.hookpoint
    def greet(nom="world"): ...

    host.start()
    assert answers(greet) == {"['misfit']"} and states(host) == {"a": "live"}


def test_overrides_end_if_they_would_stop_the_start(program, logged):
    needs = "# /// script\n# [tool.hotplug]\n# needs = ['b']\n# ///\n"
    host = program.start({"a.py": needs + saying("a"), "b.py": saying("b"), "c.py": saying("c")})
    for name in "abc":
        host.disable(name)
    assert states(program.start(require="a")) == {"a": "live", "b": "live", "c": "disabled"}
    assert len(mentions(logged, "no longer disabled, because the start needs a")) == 2


def test_a_start_that_fails_changes_nothing(program):
    program.start({"a.py": saying("a")}).disable("a")
    program.stop()
    before = program.stored_bytes()
    with pytest.raises(HotplugError, match="required plugin"):
        program.start({"b.py": saying("b")}, require=["a", "absent"])
    assert program.stored_bytes() == before


@pytest.mark.parametrize("other", [{"name": "other"}, {"folder": "elsewhere"}])
def test_entries_are_kept_by_the_name_and_the_folders(program, other):
    program.start({"a.py": saying("a")}).disable("a")
    host = program.make_host(state_dir=program.state, **other)
    host.write("a.py", saying("a"))
    assert declare_greet(host.start())() == ["a"]
    host.stop()
    assert states(program.start()) == {"a": "disabled"}
