"""What goes on trial, what goes together, and what a candidate may do before its promotion."""

import os
import sys
import threading
import types

import pluggy
import pytest

import hotplug
from hotplug.base.errors import Problem
from hotplug.host.state.overrides import Overrides, Rejection

from support.common import (
    answering,
    declare_greet,
    plugin,
    saying,
    states,
    stays,
    wait_until,
    write,
)
from support.operating import command
from support.trials import RAISING, answers, call_until, key_for, kinds, trial

IMPORTER = answering("_shared.value()", "import _shared")
LIVING = """
import hotplug, probe
counter = hotplug.keep("counter", list, close=lambda _: probe.note("closed"))
hotplug.on_unload(lambda: probe.note("unloaded {0}"))
@hotplug.while_live
def hold():
    probe.note("begin {0}")
    yield
    probe.note("end {0}")
@hotplug.background
def job(stop):
    probe.note("job {0}")
"""
AROUND = "import hotplug\n@hotplug.around('shop:{}')\n{}\n"


@pytest.fixture
def shop(monkeypatch):
    module = sys.modules.setdefault("shop", types.ModuleType("shop"))
    exec("def price(n): return 10 // n\ndef items(): yield from 'ab'", vars(module))
    yield module
    del sys.modules["shop"]


def test_a_bad_candidate_does_not_take_a_good_one_with_it(start):
    greet = declare_greet(host := start({"a.py": saying("a1"), "b.py": saying("b1")}))
    host.write("a.py", RAISING, sync=False)
    host.write("b.py", saying("b2"))
    assert answers(greet) == {"['a1', 'b1']", "['b1']", "['a1', 'b2']"}
    call_until(host, greet, "reloaded", "b")
    assert states(host) == {"a": "stale", "b": "live"} and answers(greet) == {"['a1', 'b2']"}


def test_a_helper_and_its_importers_are_one_candidate(start, logged):
    host = start({"a.py": IMPORTER, "b.py": IMPORTER, "_shared.py": "def value(): return 1"})
    greet = declare_greet(host)
    host.write("_shared.py", "def value(): return 1 / 0")
    assert trial(host, "a") and trial(host, "b")
    problem = call_until(host, greet, "rejected").problem
    assert problem.file.endswith("_shared.py") and plugin(host, "b").problem == problem
    assert logged[-1].endswith("held back with it: b") and answers(greet) == {"[1, 1]"}
    assert host.reload("b") and trial(host, "a") and trial(host, "b")
    host.write("_shared.py", "def value(): return 2")
    assert answers(greet) == {"[1, 1]", "[2, 2]"}
    assert host.promote("b") and answers(greet) == {"[2, 2]"}


def test_a_release_is_one_candidate(make_host, tmp_path):
    for release, sources in {
        "1": (saying("a1"), saying("b1")),
        "2": (RAISING, saying("b2")),
    }.items():
        for name, source in zip("ab", sources, strict=True):
            write(tmp_path / release / f"{name}.py", source)
    (tmp_path / "plugins").symlink_to("1")
    greet = declare_greet(host := make_host(canary=0.1).start())
    (tmp_path / "next").symlink_to("2")
    os.replace(tmp_path / "next", tmp_path / "plugins")
    host.sync()
    assert answers(greet) == {"['a1', 'b1']", "['b2']"}
    host.sync()
    assert states(host) == {"a": "stale", "b": "stale"}


def test_a_rejected_release_is_reported_under_the_plugin_at_fault(make_host, tmp_path, logged):
    for release, second in {"1": saying("b1"), "2": RAISING}.items():
        write(tmp_path / release / "a.py", saying(f"a{release}"))
        write(tmp_path / release / "b.py", second)
    (tmp_path / "plugins").symlink_to("1")
    greet = declare_greet(host := make_host(canary=0.1).start())
    (tmp_path / "next").symlink_to("2")
    os.replace(tmp_path / "next", tmp_path / "plugins")
    host.sync()
    call_until(host, greet, "rejected")
    assert logged[-1].startswith("hotplug: b: rejected, generation 1 keeps serving")
    assert logged[-1].endswith("`hotplug reload b`\n  held back with it: a")
    shown = command("status").output
    assert "b: generation 1 keeps serving (rejected)" in shown and "the same for: a" in shown


@pytest.mark.parametrize(
    ("change", "expected", "state"),
    [
        (lambda host: host.write("a.py", saying("newer")), {"['old']", "['newer']"}, "live"),
        (lambda host: host.write("a.py", saying("old")), {"['old']"}, "live"),
        (lambda host: host.write("a.py", "def"), {"['old']"}, "stale"),
        (lambda host: host.remove("a.py"), {"[]"}, None),
        (lambda host: host.disable("a"), {"[]"}, "disabled"),
        (lambda host: host.stop(), {"[]"}, None),
    ],
)
def test_another_change_ends_the_trial(start, probe, change, expected, state):
    greet = declare_greet(host := start())
    host.write("a.py", saying("new", "import hotplug, probe; hotplug.on_unload(probe.seen.clear)"))
    probe.note("not cleaned up")
    change(host)
    assert answers(greet) == expected and states(host).get("a") == state
    wait_until(lambda: not probe.seen)


def test_a_new_plugin_goes_on_trial_and_so_does_its_fix(start):
    greet = declare_greet(host := start())
    host.write("b.py", RAISING)
    assert (plugin(host, "b").state, plugin(host, "b").generation) == ("trial", 0)
    assert call_until(host, greet, "rejected", "b").state == "failed"
    host.write("b.py", saying("b"))
    assert answers(greet) == {"['old']", "['old', 'b']"}
    assert call_until(host, greet, "loaded", "b").generation == 1


def test_what_goes_live_at_once(start, monkeypatch):
    waiting = "# /// script\n# [tool.hotplug]\n# env = ['TRIAL_NEED']\n# ///\n" + saying("w")
    host = start({"a.py": saying("a"), "broken.py": "def", "waiting.py": waiting})
    greet = declare_greet(host)

    @host.hookpoint(required=True)
    def guard(): ...

    host.write("broken.py", saying("mended"))
    monkeypatch.setenv("TRIAL_NEED", "1")
    host.write("job.py", "import hotplug\n@hotplug.hookimpl\ndef nobody_calls(): ...")
    host.write("guard.py", "import hotplug\n@hotplug.hookimpl\ndef guard(): return 1")
    host.reload("a")
    host.disable("a")
    host.enable("a")
    (host.folder / "a.py").rename(host.folder / "z.py")
    host.sync()
    assert answers(greet) == {"['mended', 'w', 'a']"} and answers(guard) == {"[1]"}
    assert "trial" not in [event.kind for event in host.events]


def test_a_deletion_does_not_wait_for_a_trial_unless_the_serving_code_needs_it(start):
    files = {"a.py": answering("b.WORD", "from . import b"), "b.py": "WORD = 'old'"}
    greet = declare_greet(host := start(files | {"c.py": saying("c", "from . import a")}))
    host.remove("b.py", sync=False)
    host.remove("c.py", sync=False)
    host.write("a.py", saying("new"))
    assert answers(greet) == {"['old']", "['new']"} and list(states(host)) == ["a", "b"]
    assert host.promote("a") and list(states(host)) == ["a"]


def test_a_candidate_follows_other_commits_and_declarations(start):
    host = start(
        {"a.py": saying("a1"), "_shared.py": "def value(): return 'one'", "b.py": IMPORTER}
    )
    greet = declare_greet(host)
    late = "@hookimpl\ndef late(x): return x\n"
    host.write("a.py", IMPORTER + late)
    host.remove("b.py")
    assert answers(greet) == {"['a1']", "['one']"}

    @host.hookpoint
    def late(): ...

    host.sync()
    assert plugin(host, "a").problem.reason == "mismatch" and answers(greet) == {"['a1']"}


def test_jobs_wait_for_the_promotion_and_a_rejection_disturbs_nothing(start, probe):
    def source(name):
        return answering("counter.append(1) or len(counter)", LIVING.format(name))

    greet = declare_greet(host := start({"a.py": source("old")}))
    wait_until(lambda: len(probe.seen) == 2)
    probe.seen.clear()
    host.write("a.py", source("bad"))
    assert [greet() for _ in range(100)][-1] == [100] and trial(host)["calls"]
    host.rollback("a")
    wait_until(lambda: probe.seen == ["unloaded bad"])
    host.write("a.py", source("new"))
    assert host.promote("a") and greet() == [101]
    wait_until(lambda: len(probe.seen) == 5)
    assert set(probe.seen[1:]) == {"end old", "begin new", "job new", "unloaded old"}
    assert probe.seen.index("end old") < probe.seen.index("begin new")


def test_a_value_that_is_first_kept_on_trial_outlives_the_next_reload(start):
    source = answering("keep('seen', list)")
    greet = declare_greet(host := start())
    host.write("a.py", source)
    with hotplug.pinned(key=key_for(greet, [[]])):
        greet()[0].append("kept")
    host.promote("a")
    host.reload("a")
    assert greet() == [["kept"]]


def test_each_side_finds_its_own_modules_by_name(start):
    source = """
        import importlib, pickle, hotplug
        class Word(str): ...
        @hotplug.hookimpl
        def greet(name):
            helper = importlib.import_module("._shared", __package__)
            return str(pickle.loads(pickle.dumps(Word(helper.WORD))))
    """
    greet = declare_greet(host := start({"a.py": source, "_shared.py": "WORD = 'old'"}))
    host.write("_shared.py", "WORD = 'new'")
    assert answers(greet) == {"['old']", "['new']"}
    [name] = [name for name in sys.modules if name.endswith("._shared")]
    assert sys.modules[name].WORD == "old"
    host.rollback("a")
    assert type(sys.modules[name]) is types.ModuleType and sys.modules[name].WORD == "old"


def test_a_hook_point_that_a_candidate_declares_has_its_answers(start):
    own = "@hotplug.hookpoint\ndef word(): ...\n"
    answer = "import hotplug\n@hotplug.hookimpl\ndef word(): return 'word'"
    greet = declare_greet(host := start({"a.py": saying("old"), "b.py": answer}))
    host.write("a.py", answering("word()", "import hotplug\n" + own))
    assert answers(greet) == {"['old']", "[['word']]"}
    assert host.promote("a") and answers(greet) == {"[['word']]"}


def test_a_candidate_gets_each_historic_call_once(start):
    above = (
        "seen = []\nimport hotplug\n@hotplug.hookimpl\ndef configure(n): seen.append(1 // n + n)"
    )
    greet = declare_greet(host := start(auto_promote=False))

    @host.hookpoint(historic=True)
    def configure(n): ...

    configure(2)
    host.write("a.py", answering("seen[:]", above))
    assert answers(greet) == {"['old']", "[[2]]"}
    configure(3)
    assert wait_until(lambda: answers(greet) - {"['old']"}) == {"[[2, 3]]"}
    configure(4)
    assert host.promote("a") and greet() == [[2, 3, 4]]
    host.write("a.py", answering("'newer'", above))
    configure(0)
    assert "a historic call raised" in call_until(host, greet, "rejected").problem.message


def test_a_wrapper_goes_on_trial_and_is_not_blamed_for_its_target(start, shop):
    host, price = start({}), shop.price
    host.write("a.py", AROUND.format("price", "def half(call, n): return call(n) // 2"))
    assert answers(lambda: price(1)) == {"10", "5"}
    call_until(host, lambda: price(0), "loaded")
    host.write("a.py", AROUND.format("price", "def half(call, n): return call(n) / 0"))
    call_until(host, lambda: price(1), "rejected")
    assert answers(lambda: price(1)) == {"5"}


def test_a_new_wrapper_of_a_generator_is_rejected_and_leaves_no_layer(start, shop):
    host, code = start({}), shop.items.__code__
    host.write("a.py", AROUND.format("items", "def more(call):\n  yield from call()\n  1 / 0"))
    assert call_until(host, lambda: list(shop.items()), "rejected").problem.line == 5
    wait_until(lambda: shop.items.__code__ is code)


def test_an_adopted_plugin_goes_on_trial(start):
    class Specs:
        @pluggy.HookspecMarker("tried")
        def label(self): ...

    source = "import pluggy\n@pluggy.HookimplMarker('tried')\ndef label(): return {}"
    manager = pluggy.PluginManager("tried")
    manager.add_hookspecs(Specs)
    host = start({"a.py": source.format("'old'")}, adopt="tried")
    host.write("a.py", source.format("1 / 0"))
    call_until(host, manager.hook.label, "rejected")
    host.write("b.py", source.format("'b'"))
    assert answers(manager.hook.label) == {"['old']", "['old', 'b']"}
    assert answers(lambda: len(manager.get_plugins())) == {"1"}
    call_until(host, manager.hook.label, "loaded", "b")
    assert kinds(host, "b") == ["trial", "loaded"] and len(manager.get_plugins()) == 2


@pytest.mark.parametrize("last", ["a", "c"])
def test_a_plugin_that_is_renamed_again_as_it_loads_leaves_no_gap(start, probe, last):
    probe.gate = threading.Event()
    probe.gate.set()
    source = f"import probe\nprobe.note(0)\nprobe.gate.wait()\n{saying('old')}"
    greet = declare_greet(host := start({"a.py": source}, watch=True, auto_promote=False))
    probe.gate.clear()
    (host.folder / "a.py").rename(host.folder / "b.py")
    wait_until(lambda: len(probe.seen) == 2)
    (host.folder / "b.py").rename(host.folder / f"{last}.py")
    stays(lambda: greet() == ["old"], 0.3)
    probe.gate.set()
    host.sync()
    assert [(each.name, each.state) for each in host.status().plugins] == [(last, "live")]
    assert "trial" not in [event.kind for event in host.events]


def test_each_rename_in_a_row_goes_live_at_once(start):
    greet = declare_greet(host := start(auto_promote=False))
    for old, new in ["ab", "bc", "cb"]:
        (host.folder / f"{old}.py").rename(host.folder / f"{new}.py")
        host.sync()
        assert states(host) == {new: "live"} and answers(greet) == {"['old']"}


def test_a_change_of_many_plugins_needs_as_many_calls_as_a_change_of_one(start):
    files = {f"p{number:02}.py": IMPORTER for number in range(20)}
    files["_shared.py"] = "def value(): return 'old'"
    greet = declare_greet(host := start(files, canary=1, trial_calls=20))
    host.write("_shared.py", "def value(): return 'new'")
    answers(greet, 19)
    host.sync()
    assert trial(host, "p00")["calls"] == 19 * 20
    assert call_until(host, greet, "reloaded", "p00").trial is None


def test_the_rejections_of_one_change_share_their_digests():
    overrides, digests = Overrides(), dict.fromkeys("abc", "1f")
    for name in digests:
        sent = Rejection(name, digests, Problem("rejected", "why"), 1.0).as_json()
        overrides.reject(Rejection.from_json(sent))
    assert [each.plugin for each in overrides.rejections] == ["a", "b", "c"]
    assert len({id(each.digests) for each in overrides.rejections}) == 1
