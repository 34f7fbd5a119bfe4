"""Trials of configuration, data files and signed releases, and secrets that change meanwhile."""

import threading

import pytest

from hotplug.host.reload.transaction import Reload

from support.common import answering, declare_greet, plugin, stays, wait_until
from support.configuration import KEYED, configured
from support.trials import RAISING, answers, call_until, kinds, trial
from support.trust import EVIL, Site, needs_ssh_keygen

DIVIDING = configured("1000 // limits.max_amount")
REVEALING = configured("'old ' + limits.api_key.reveal()", KEYED)
WITH_SECRET = {"a.py": REVEALING, "a.toml": "api_key = { file = 'key' }", "key": "first"}
NOTING = "\nimport probe\n@hotplug.while_live\ndef note():\n    probe.note(greet(0))\n    yield\n"
READING_LATE = answering("hotplug.read_text('word.txt')", "import hotplug")


@pytest.mark.parametrize("files", [{}, {"a.toml": "max_amount = 500"}], ids=["new", "edited"])
def test_a_configuration_edit_goes_on_trial(start, files):
    greet = declare_greet(host := start({"a.py": DIVIDING} | files))
    before = plugin(host, "a").sha256
    host.write("a.toml", "max_amount = 0")
    assert trial(host)["sha256"] != before
    assert call_until(host, greet, "rejected").state == "stale" and answers(greet) == {"[2]"}
    host.write("a.toml", "max_amount = 100")
    on_trial = trial(host)["sha256"]
    assert answers(greet) == {"[2]", "[10]"}
    assert call_until(host, greet, "reloaded").sha256 == on_trial
    host.write("a.toml", "max_amount = 0")
    assert plugin(host, "a").problem.reason == "rejected" and answers(greet) == {"[10]"}


@pytest.mark.parametrize(
    ("name", "before", "after", "source"),
    [
        ("a.toml", "max_amount = 0", "max_amount = 1", configured("{} // limits.max_amount")),
        ("_rates.py", "RATE = 0", "RATE = 1", answering("{} // _rates.RATE", "import _rates")),
    ],
    ids=["configuration", "helper"],
)
def test_rejected_code_is_tried_again_once_what_it_uses_is_mended(
    start, name, before, after, source
):
    greet = declare_greet(host := start({"a.py": source.format("7 #"), name: before}))
    host.write("a.py", source.format("8"))
    call_until(host, greet, "rejected")
    host.write(name, after)
    assert answers(greet) == {"[7]", "[8]"}


def test_a_file_that_only_the_candidate_has_read_is_followed(start):
    greet = declare_greet(host := start(auto_promote=False))
    host.write("word.txt", "one")
    host.write("a.py", READING_LATE)
    assert answers(greet) == {"['old']", "['one']"}
    host.write("word.txt", "two")
    assert answers(greet) == {"['old']", "['two']"}
    assert host.promote("a") and answers(greet) == {"['two']"}
    host.write("word.txt", "three")
    assert answers(greet) == {"['two']", "['three']"}


def test_a_changed_secret_goes_live_at_once(start):
    greet = declare_greet(host := start(WITH_SECRET))
    host.write("key", "second")
    assert answers(greet) == {"['old second']"} and kinds(host) == ["loaded", "reloaded"]


@pytest.mark.parametrize("together", [False, True])
def test_both_sides_of_a_trial_get_a_changed_secret(start, together):
    greet = declare_greet(host := start(WITH_SECRET, auto_promote=False))
    host.write("a.py", REVEALING.replace("old", "new"), sync=not together)
    host.write("key", "second")
    wanted = {"['old second']", "['new second']"}
    wait_until(lambda: answers(greet) == wanted, explain=lambda: answers(greet))
    assert host.promote("a") and answers(greet) == {"['new second']"}


def test_a_secret_that_changes_during_a_promotion_brings_no_old_code_back(
    start, probe, monkeypatch
):
    source = REVEALING + NOTING
    host = start(WITH_SECRET | {"a.py": source}, auto_promote=False, watch=True)
    greet = declare_greet(host)
    host.write("a.py", source.replace("old", "new"))
    has_begun, may_commit, prepare = threading.Event(), threading.Event(), Reload.prepare

    def prepare_slowly(reload):
        prepare(reload)
        has_begun.set()
        may_commit.wait(60)

    monkeypatch.setattr(Reload, "prepare", prepare_slowly)
    threading.Thread(target=host.promote, args=["a"], daemon=True).start()
    wait_until(has_begun.is_set)
    host.write("key", "second", sync=False)
    stays(lambda: probe.seen == ["old first"])
    may_commit.set()
    wait_until(lambda: "new second" in probe.seen, explain=lambda: probe.seen)
    # The promoted generation may be replaced before its `while_live` has begun.
    assert probe.seen in (["old first", "new first", "new second"], ["old first", "new second"])
    assert plugin(host, "a").generation == 3 and greet(0) == ["new second"]
    assert answers(greet) == {"['new second']"}


def test_a_changed_secret_leaves_no_gap_for_a_plugin_that_is_renamed_on_trial(start):
    helped = answering("_word.WORD", "import _word")
    files = WITH_SECRET | {"b.py": helped, "_word.py": "WORD = 'old'"}
    greet = declare_greet(host := start(files, auto_promote=False, watch=False))
    (host.folder / "b.py").rename(host.folder / "c.py")
    host.write("_word.py", "WORD = 'new'", sync=False)
    host.write("a.py", REVEALING.replace("old", "new"))
    host.write("key", "second")
    wanted = {"['old second', 'old']", "['new second', 'old']", "['old second', 'new']"}
    wait_until(lambda: answers(greet) == wanted, explain=lambda: answers(greet))
    assert "unloaded" not in kinds(host, "b")


def test_the_code_that_serves_after_a_rejection_gets_a_changed_secret(start):
    greet = declare_greet(host := start(WITH_SECRET))
    host.write("a.py", REVEALING.replace("'old '", "1"))
    call_until(host, greet, "rejected")
    host.write("key", "second")
    wait_until(lambda: answers(greet) == {"['old second']"}, explain=lambda: answers(greet))
    wait_until(lambda: plugin(host, "a").state == "stale")
    assert plugin(host, "a").problem.reason == "rejected"


def test_a_trial_goes_on_if_the_serving_code_cannot_have_its_secret_again(start):
    greet = declare_greet(host := start(WITH_SECRET | {"other": "second"}, auto_promote=False))
    host.write("a.toml", "api_key = { file = 'other' }", sync=False)
    host.remove("key")
    wanted = {"['old first']", "['old second']"}
    wait_until(lambda: answers(greet) == wanted, explain=lambda: answers(greet))
    wait_until(lambda: "failed" in kinds(host) and kinds(host)[-1] == "trial")
    stays(lambda: kinds(host).count("failed") == 1)
    assert host.promote("a") and answers(greet) == {"['old second']"}


def test_a_rejection_does_not_show_a_secret(start, logged):
    greet = declare_greet(host := start(WITH_SECRET))
    host.write("a.py", configured("int(limits.api_key.reveal())", KEYED))
    assert "<secret>" in call_until(host, greet, "rejected").problem.message
    assert not [message for message in logged if "'first'" in message]


@pytest.mark.process
@needs_ssh_keygen
def test_a_signed_release_is_tried_and_rejected_whole(tmp_path, make_host, probe):
    site = Site(tmp_path, make_host)
    site.release(1)
    host, greet = site.start(canary=0.1)
    site.release(2, a=RAISING)
    host.sync()
    assert answers(greet) == {"['a1', 'b1']", "['b2']"}
    call_until(host, greet, "rejected")
    assert answers(greet) == {"['a1', 'b1']"} and plugin(host, "b").state == "stale"
    site.release(3)
    host.sync()
    host.write("a.py", EVIL)
    assert answers(greet) <= {"['a1', 'b1']", "['a3', 'b3']"} and not probe.seen
    site.release(3)
    host.sync()
    call_until(host, greet, "reloaded")
    assert answers(greet) == {"['a3', 'b3']"}
