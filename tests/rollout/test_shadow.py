"""Shadow trials: both sides run, and the caller sees only the serving one."""

import asyncio
import json
import threading

from support.common import answering, declare_greet, plugin, saying, stays, wait_until
from support.operating import command
from support.trials import RAISING, answers, call_until, kinds, trial

OTHER = "@hookimpl\ndef send(): return {!r}\n"


def test_only_the_serving_code_answers_until_promote(start):
    host = start({"a.py": saying("old") + OTHER.format("old")}, shadow="50%", trial_calls=5)
    greet = declare_greet(host, pure=True)

    @host.hookpoint
    def send(): ...

    host.write("a.py", saying("new") + OTHER.format("new"))
    assert answers(greet) == answers(send) == {"['old']"}
    counts = trial(host)
    assert (counts["mode"], counts["serving_calls"]) == ("shadow", 300)
    assert 100 < counts["calls"] == counts["differences"] < 200
    stays(lambda: kinds(host)[-1] == "trial", 0.2)
    assert host.promote("a") and answers(greet) == answers(send) == {"['new']"}


def test_errors_reject_it_and_are_no_differences(start):
    greet = declare_greet(host := start(shadow=1), pure=True, firstresult=True)
    host.write("a.py", RAISING)
    assert answers(greet, 3) == {"'old'"}
    assert (trial(host)["errors"], trial(host)["differences"]) == (3, 0)
    assert "KeyError" in call_until(host, greet, "rejected").problem.message


def test_the_serving_codes_error_reaches_the_caller(start):
    greet = declare_greet(host := start({"a.py": RAISING}, shadow=1), pure=True, firstresult=True)
    host.write("a.py", saying("new"))
    assert answers(greet, 3) == {"KeyError('country')"} and trial(host)["differences"] == 3


def test_the_candidate_gets_copies_or_is_skipped(start, logged):
    greet = declare_greet(host := start(shadow=1), pure=True)
    host.write("a.py", answering("name.clear() or 'old'"))
    assert greet(given := [1]) == ["old"] and given == [1]
    assert greet(threading.Lock()) == ["old"] and trial(host)["calls"] == 1
    wait_until(lambda: "the arguments of greet cannot be copied" in logged[-1])


def test_same_compares_the_results_of_an_async_hook_point(start):
    source = "import hotplug\n@hotplug.hookimpl\nasync def score(n): return n * {}"
    host = start({"a.py": source.format(1)}, shadow=1)

    @host.hookpoint(pure=True, same=lambda a, b: abs(a - b) < 1)
    async def score(n): ...

    async def main():
        return [await score(n) for n in (1, 2, 100)]

    host.write("a.py", source.format(1.1))
    assert asyncio.run(main()) == [[1], [2], [100]] and trial(host)["differences"] == 1


def test_a_change_with_no_pure_hook_point_goes_live_and_the_log_says_why(start, logged):
    greet = declare_greet(host := start(shadow=1))
    host.write("a.py", saying("new"))
    assert greet() == ["new"] and plugin(host, "a").trial is None
    assert "hotplug: a: no trial, as a shadow trial needs a hook point that is `pure`" in logged


def test_status_shows_arguments_only_when_asked(start):
    greet = declare_greet(host := start(shadow=1), pure=True, firstresult=True)
    host.write("a.py", answering("'new' if name == 'private' else 'old'"))
    greet(), greet("private")
    plain = command("status", "a").stdout
    assert "0 of 2 calls went wrong, against 0 of 2; 1 difference" in plain
    assert "private" not in plain + command("status", "--json").stdout
    shown = "greet(name='private'): the results differ\n  serving:   'old'\n  candidate: 'new'"
    assert shown in command("status", "a", "--args").stdout
    [example] = json.loads(command("status", "a", "--args", "--json").stdout)["differences"]
    assert example["candidate"] == "'new'"
    assert command("status", "--args").exit_code == 2
    greet("private")
    assert command("status", "a", "--args").stdout.count(shown) == 1
