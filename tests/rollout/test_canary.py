"""A canary from its save to its verdict, in one process."""

import asyncio
import contextlib
import gc
import itertools
import random
import re
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import FunctionType

import pytest

import hotplug
from hotplug.rollout import split

from support.common import answering, declare_greet, hammering, plugin, saying, stays, wait_until
from support.trials import RAISING, answers, call_until, key_for, kinds, trial

BOTH = {"['old']", "['new']"}


def test_a_good_save_gets_its_share_and_is_promoted(start, logged):
    greet = declare_greet(host := start(canary="10%"))
    serving = plugin(host, "a")
    host.write("a.py", saying("new"))
    results = [greet() for _ in range(1000)]
    during, taken = plugin(host, "a"), results.count(["new"])
    assert 60 < taken < 140 and taken + results.count(["old"]) == 1000
    assert (during.state, during.generation, during.sha256) == ("live", 1, serving.sha256)
    counts = {"calls": taken, "serving_calls": 1000 - taken, "errors": 0, "serving_errors": 0}
    after = call_until(host, greet, "reloaded")
    assert during.trial == {"mode": "canary", "sha256": after.sha256, "differences": 0} | counts
    assert (after.generation, after.trial, answers(greet)) == (2, None, {"['new']"})
    assert kinds(host) == ["loaded", "trial", "reloaded"]
    assert logged[-3] == "hotplug: a: on trial with 10% of calls"
    assert re.fullmatch(
        r"hotplug: a: promoted after its trial: 0 of \d+ calls went wrong, .*", logged[-2]
    )
    assert logged[-1] == "hotplug: a: generation 2 is live"


@pytest.mark.parametrize("errors", ["isolate", "raise"])
def test_four_errors_reject_it_and_the_message_has_the_evidence(start, logged, errors):
    greet = declare_greet(host := start(), errors=errors)
    path = host.write("a.py", RAISING)
    outcomes = [answers(greet, 1) for _ in range(500)]
    assert 500 - outcomes.count({"['old']"}) == 4
    host.sync()
    status = plugin(host, "a")
    assert (status.state, status.generation, status.trial) == ("stale", 1, None)
    assert status.problem[::2][:2] == ("rejected", str(path)) and status.problem.line == 4
    assert kinds(host) == ["loaded", "trial", "rejected"]
    assert re.fullmatch(
        r"hotplug: a: rejected, generation 1 keeps serving: 4 of 4 calls raised, against 0 of \d+\n"
        r"  \S*a.py:4 in greet\n    return {}\['country'\]\n  KeyError: 'country'\n"
        r"  save a fix, or try this source again with `hotplug reload a`",
        logged[-1],
    )


def test_rejected_bytes_do_not_run_again_until_a_reload(start, probe):
    greet = declare_greet(host := start())
    bad = answering("1 / 0", "import probe; probe.note('ran')")
    host.write("a.py", bad)
    call_until(host, greet, "rejected")
    assert not host.reload()
    host.write("a.py", saying("new"))
    assert plugin(host, "a").state == "live" and trial(host)
    host.write("a.py", bad)
    assert plugin(host, "a").problem.reason == "rejected" and probe.seen == ["ran"]
    assert host.reload("a") and trial(host) and probe.seen == ["ran", "ran"]
    call_until(host, greet, "rejected")
    with pytest.raises(hotplug.HotplugError, match="promote a --force"):
        host.promote("a")
    assert host.promote("a", force=True) and answers(greet) == {"[]"}


@pytest.mark.parametrize("rate", [0.05, 1])
def test_errors_that_both_sides_have_do_not_reject_it(start, probe, rate):
    probe.draw = random.Random(2).random
    source = answering(f"1 / (probe.draw() > {rate})", "import probe")
    greet = declare_greet(host := start({"a.py": source}), errors="raise")
    host.write("a.py", source + "# edited")
    assert call_until(host, greet, "reloaded").generation == 2


def test_an_outage_counts_once_in_a_pinned_block(start):
    greet = declare_greet(host := start({"a.py": RAISING}, auto_promote=False), errors="raise")
    host.write("a.py", RAISING + "# edited")
    for _ in range(60):
        with hotplug.pinned():
            answers(greet, 20)
    host.sync()
    assert trial(host)["errors"] == trial(host)["calls"] > 0


@pytest.mark.parametrize("shape", ["many hooks in a block", "many plugins in a call"])
def test_an_outage_counts_once_however_much_fails_together(start, probe, shape):
    probe.is_down = False
    source = "import hotplug, _db\n@hotplug.hookimpl\ndef {}(): return _db.query()\n"
    hooks = [f"step{n if shape == 'many hooks in a block' else 0}" for n in range(6)]
    database = "import probe\ndef query(): return 1 / 0 if probe.is_down else {!r}\n"
    files = {f"p{n}.py": source.format(hook) for n, hook in enumerate(hooks)}
    host = start(files | {"_db.py": database.format("old")}, auto_promote=False)
    steps = [host.hookpoint(FunctionType((lambda: 0).__code__, globals(), n)) for n in set(hooks)]
    host.write("_db.py", database.format("new"))
    probe.is_down = True
    split.chance.seed(31)  # The outage's first request goes to the candidate.
    with hotplug.pinned() if len(steps) > 1 else contextlib.nullcontext():
        assert all(step() == [] for step in steps)
    host.sync()
    assert trial(host, "p0")["errors"] == 6


def test_a_slow_one_is_rejected_within_fifty_of_its_calls(start, probe):
    greet = declare_greet(host := start())
    host.write("a.py", answering("probe.note(time.sleep(0.003))", "import probe, time"))
    problem = call_until(host, greet, "rejected").problem
    assert len(probe.seen) <= 50 and problem.line == 4
    assert re.match(r"a call takes \S+ ms, against .*\n.*promote a --force", problem.message)


def test_a_slow_one_is_rejected_although_both_sides_wait_long(start):
    greet = declare_greet(host := start({"a.py": waiting(0.0005)}, canary=0.5))
    host.write("a.py", waiting(0.005))
    with hammering(greet, threads=3):
        wait_until(lambda: kinds(host)[-1] != "trial", 30)
    assert re.match(r"a call takes .*\n.*promote a --force", plugin(host, "a").problem.message)


def waiting(seconds):
    """Three calls in four also wait for 10 ms, as they might for a core."""
    pause = f"time.sleep({seconds} + random.choice([0, 0.01, 0.01, 0.01]))"
    return answering(pause, "import random, time")


def test_slow_first_calls_are_forgiven(start):
    greet = declare_greet(host := start())
    warming = "import time; pauses = [0.003] * 12"
    host.write("a.py", answering("pauses and time.sleep(pauses.pop())", warming))
    call_until(host, greet, "reloaded")


def test_a_hang_takes_few_calls_and_is_rejected_with_its_line(start, probe):
    probe.release = threading.Event()
    greet = declare_greet(host := start())
    host.write("a.py", answering("probe.note(1) or probe.release.wait()", "import probe"))
    with hammering(greet, threads=16):
        try:
            wait_until(lambda: kinds(host)[-1] == "rejected")
        finally:
            probe.release.set()
    assert len(probe.seen) <= 10
    problem = plugin(host, "a").problem
    assert "did not return within" in problem.message and problem.line == 5


def test_one_call_that_hangs_for_long_rejects_it(start, probe, monkeypatch):
    """A worker that has a single thread makes no second call."""
    monkeypatch.setattr("hotplug.rollout.comparison.HUNG_AFTER", 1.1)
    probe.release = threading.Event()
    greet = declare_greet(host := start())
    host.write("a.py", answering("probe.note(1) or probe.release.wait()", "import probe"))
    with hammering(greet):
        try:
            wait_until(lambda: kinds(host)[-1] == "rejected")
        finally:
            probe.release.set()
    assert probe.seen == [1] and "a call has not returned" in plugin(host, "a").problem.message


def test_a_hang_on_both_sides_does_not_reject_it(start, probe):
    probe.release = threading.Event()
    probe.release.set()
    source = answering("probe.release.wait()", "import probe")
    greet = declare_greet(host := start({"a.py": source}, auto_promote=False))
    host.write("a.py", source + "# edited")
    answers(greet)
    probe.release.clear()
    with ThreadPoolExecutor(60) as pool:
        try:
            for _ in range(60):
                pool.submit(greet)
            wait_until(lambda: trial(host)["errors"] and trial(host)["serving_errors"])
            stays(lambda: kinds(host)[-1] == "trial")
        finally:
            probe.release.set()


def test_async_calls_that_overrun_their_timeout_count_as_errors(start):
    source = "import asyncio, hotplug\n@hotplug.hookimpl\nasync def fetch():\n    return {}\n"
    host = start({"a.py": source.format("'old'")})

    @host.hookpoint(timeout=0.02, pure=True, firstresult=True)
    async def fetch(): ...

    async def main():
        return {await fetch() for _ in range(300)}

    host.write("a.py", source.format("await asyncio.sleep(60)"))
    assert asyncio.run(main()) == {"old"}
    host.sync()
    assert "TimeoutError" in plugin(host, "a").problem.message


def test_plain_calls_that_overrun_their_timeout_count_as_errors(start):
    greet = declare_greet(host := start(), timeout=0.05)
    host.write("a.py", answering("time.sleep(0.06)", "import time"))
    assert "did not return within 50 ms" in call_until(host, greet, "rejected").problem.message


@pytest.mark.parametrize("options", [{}, {"errors": "raise"}, {"firstresult": True}])
def test_on_a_pure_hook_point_the_caller_sees_no_error(start, options):
    greet = declare_greet(host := start(), pure=True, **options)
    before = answers(greet, 1)
    host.write("a.py", RAISING)
    assert answers(greet) == before
    host.sync()
    assert kinds(host)[-1] == "rejected"


def test_a_pinned_block_stays_on_the_serving_side_after_a_fall_back(start):
    host = start({"a.py": saying("old"), "b.py": RAISING}, auto_promote=False)
    greet = declare_greet(host, pure=True)
    host.write("a.py", answering("1 / 0 if name == 'bad' else 'new'"))
    with hotplug.pinned(key=key_for(greet, ["new"])):
        assert answers(greet, 5) == {"['new']"}  # The errors of `b` are not the candidate's.
        with hotplug.pinned():
            assert greet("bad") == ["old"]
        assert answers(greet, 50) == {"['old']"}


def test_a_block_goes_whole_to_one_side_and_a_key_stays_there(start):
    greet = declare_greet(host := start(canary=0.3, auto_promote=False))
    host.write("a.py", saying("new"))

    def side(key):
        with hotplug.pinned(key=key):
            [only] = answers(greet, 5)
            return only

    assert {side(None) for _ in range(100)} == BOTH
    sides = [side(user) for user in range(500)]
    assert 110 < sides.count("['new']") < 190
    assert sides == [side(str(user)) for user in range(500)]
    with pytest.raises(hotplug.UsageError, match="not the same in every process"):
        hotplug.pinned(key=object())


def test_too_few_calls_promote_it_at_the_timeout_and_the_log_says_so(start, logged):
    declare_greet(host := start(trial_timeout=0.2))
    host.write("a.py", saying("new"))
    wait_until(lambda: "hotplug: a: generation 2 is live" in logged)
    assert "hotplug: a: promoted after 0.2 s (trial_timeout), on only 0 calls" in logged


def test_errors_that_may_be_chance_keep_it_on_trial_past_the_timeout(start, logged):
    greet = declare_greet(host := start(trial_timeout=1))
    host.write("a.py", RAISING)
    next(filter(lambda _: greet() == [], itertools.count(1)))
    wait_until(lambda: "still on trial after 1 s" in logged[-1])
    assert trial(host)["errors"] == 1


def test_promote_and_rollback_end_a_trial(start):
    greet = declare_greet(host := start(auto_promote=False, trial_calls=5, trial_timeout=0.01))
    with pytest.raises(hotplug.HotplugError, match="a is not on trial"):
        host.promote("a")
    host.write("a.py", saying("new"))
    stays(lambda: answers(greet) == BOTH, 0.2)
    assert host.promote("a") and answers(greet) == {"['new']"}
    host.write("a.py", saying("newer"))
    host.rollback("a")
    status = plugin(host, "a")
    assert (status.problem.reason, status.rolled_back) == ("rejected", False)
    assert answers(greet) == {"['new']"}
    host.rollback("a")
    assert answers(greet) == {"['old']"}
    host.reload("a")
    assert answers(greet) == {"['old']", "['newer']"}


def test_no_call_is_lost_or_mixed_through_many_trials(start):
    files = {f"{name}.py": answering("_shared.VALUE", "import _shared") for name in "ab"}
    greet = declare_greet(host := start(files | {"_shared.py": "VALUE = 0"}, trial_calls=5))
    with hammering(greet, threads=3) as seen:
        for value in range(1, 8):
            host.write("_shared.py", f"VALUE = {value}")
            wait_until(lambda: kinds(host)[-1] == "reloaded")
    assert seen == {f"[{value}, {value}]" for value in range(8)}


def test_a_rejected_candidate_cleans_up_after_its_calls_and_is_freed(start, probe):
    probe.release = threading.Event()
    greet = declare_greet(host := start(auto_promote=False))
    above = "import hotplug, probe; hotplug.on_unload(lambda: probe.note('cleaned'))"
    host.write("a.py", answering("'new' if name == 'world' else probe.release.wait()", above))
    with hotplug.pinned(key=key_for(greet, ["new"])):
        host.rollback("a")
        time.sleep(0.2)
        assert greet() == ["new"] and probe.seen == []
    wait_until(lambda: probe.seen == ["cleaned"])
    wait_until(lambda: gc.collect() >= 0 and plugin(host, "a").lingering == 0)
    assert type(host.hookpoint.registry.cell.cell_contents).__name__ != "TrialSplit"


def test_the_programs_own_random_numbers_are_left_alone(start):
    greet = declare_greet(host := start())
    host.write("a.py", saying("new"))
    before = random.getstate()
    assert answers(greet) == BOTH and random.getstate() == before


def test_with_all_the_calls_a_broken_one_is_still_rejected(start):
    greet = declare_greet(host := start(canary="100%"))
    host.write("a.py", RAISING)
    assert [greet() for _ in range(100)].count([]) < 20


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"canary": 10}, "such as 0.1 or 10%"),
        ({"canary": "ten"}, "such as 0.1 or 10%"),
        ({"shadow": True}, "such as 0.1 or 10%"),
        ({"canary": 0.1, "shadow": 0.1}, "one or the other"),
        ({"trial_calls": 0.5}, "a whole number"),
        ({"trial_slowdown": 1}, "above 1"),
        ({"trial_timeout": 0}, "more than 0 seconds"),
    ],
)
def test_bad_settings(settings, message):
    with pytest.raises(hotplug.UsageError, match=message):
        hotplug.Host(**settings)
