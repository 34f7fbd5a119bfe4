"""Guards fail closed: required hook points, and required plugins with a misspelt function."""

import asyncio

import pytest

import hotplug

from support.common import answering, declare_greet, plugin, saying, states, wait_until
from support.plugins import impl

MISSPELT = impl("def gret(name): return 'refused'")


@pytest.fixture
def greet(host):
    return declare_greet(host, required=True)


def test_an_unanswered_call_raises_with_or_without_a_host(make_host):
    host = make_host()
    greet = declare_greet(host, required=True)
    for step in (lambda: None, host.start):
        step()
        with pytest.raises(hotplug.HotplugError, match=r"greet .* required, and no plugin answers"):
            greet()
    host.write("a.py", saying("a"))
    assert greet() == ["a"]
    host.stop()
    with pytest.raises(hotplug.HotplugError, match="no plugin answers"):
        greet()


def test_neither_the_body_nor_a_wrapper_is_an_answer(host):
    @host.hookpoint(required=True, firstresult=True)
    async def allow(user):
        return True

    host.write("timing.py", impl("def allow(user): return (yield)", "wrapper=True"))
    with pytest.raises(hotplug.HotplugError, match="only wrappers implement it"):
        asyncio.run(allow("x"))
    host.write("guard.py", impl("def allow(user): return False if user == 'x' else None"))
    assert [asyncio.run(allow(user)) for user in "xy"] == [False, True]


def test_errors_pass_unless_the_declaration_says_otherwise(host, greet):
    host.write("a.py", answering("1 / 0"))
    with pytest.raises(ZeroDivisionError):
        greet()
    assert declare_greet(host, required=True, errors="isolate")() == []


def test_a_save_that_drops_the_last_answer_is_refused(host, greet):
    host.write("a.py", saying("a"))
    host.write("a.py", MISSPELT)
    problem = plugin(host, "a").problem
    assert (greet(), states(host), problem.reason) == (["a"], {"a": "stale"}, "mismatch")
    assert "required hook point greet" in problem.message and "'gret' misspelt" in problem.message


def test_a_deletion_waits_for_another_answer(host, greet):
    host.write("a.py", saying("a"))
    host.remove("a.py")
    assert (greet(), states(host)) == (["a"], {"a": "stale"})
    host.write("b.py", saying("b"))
    wait_until(lambda: states(host) == {"b": "live"})
    assert greet() == ["b"]


def test_only_the_last_answer_cannot_be_disabled(host, greet):
    host.write("a.py", saying("a"))
    host.write("b.py", saying("b"))
    host.disable("a")
    with pytest.raises(hotplug.HotplugError, match=r"(?s)b cannot be disabled.*required hook"):
        host.disable("b")
    assert (greet(), states(host)) == (["b"], {"a": "disabled", "b": "live"})


def test_the_last_answer_may_be_renamed_but_not_to_a_broken_file(host, greet):
    host.write("a.py", saying("a")).rename(host.folder / "b.py")
    host.sync()
    assert (greet(), states(host)) == (["a"], {"b": "live"})
    host.remove("b.py", sync=False)
    host.write("c.py", "1 / 0")
    assert (greet(), states(host)) == (["a"], {"b": "stale", "c": "failed"})


def test_the_last_answer_outlasts_a_plugin_that_it_needs(host, greet):
    host.write("database.py", "X = 1")
    host.write("a.py", saying("a", '# /// script\n# [tool.hotplug]\n# needs = ["database"]\n# ///'))
    host.remove("database.py")
    assert (greet(), states(host)) == (["a"], {"a": "stale"})


def test_a_misspelt_required_plugin_stops_the_start(make_host):
    host = make_host(require=["guard"])
    declare_greet(host)
    host.write("guard.py", MISSPELT)
    with pytest.raises(hotplug.HotplugError, match=r"answers nothing.*did you mean 'greet'"):
        host.start()


def test_a_hook_point_declared_later_fails_closed_until_the_name_is_mended(make_host):
    host = make_host(require=["guard"])
    host.write("guard.py", MISSPELT)
    greet = declare_greet(host.start())
    with pytest.raises(hotplug.HotplugError, match=r"guard is a mismatch.*did you mean 'greet'"):
        greet()
    assert plugin(host, "guard").problem.reason == "mismatch"
    host.write("guard.py", saying("refused"))
    assert (greet(), states(host)) == (["refused"], {"guard": "live"})


def test_a_similar_name_is_no_mismatch_once_it_is_declared_too(make_host):
    host = make_host(require=["guard"])
    host.write("guard.py", MISSPELT)
    greet = declare_greet(host.start())
    gret = host.hookpoint(name="gret")(lambda name: None)
    assert (greet(), gret("x"), states(host)) == ([], ["refused"], {"guard": "live"})


@pytest.mark.parametrize("is_declared_first", [True, False])
@pytest.mark.parametrize(
    ("source", "advice"),
    [
        (impl("def ALLOW_REQUEST(): return False"), "did you mean 'allow_request'"),
        (impl("def request_allow(): return False"), "did you mean 'allow_request'"),
        ("def allow_request(): return False", "add @hookimpl"),
        (
            "import hotplug\nclass Guard:\n    @hotplug.hookimpl\n    def allow_request(self): ...",
            r"add `hotplug.register\(Guard",
        ),
    ],
)
def test_other_slips_in_a_required_plugin_fail_closed(make_host, source, advice, is_declared_first):
    host = make_host(require=["guard"])
    host.write("guard.py", source)
    if not is_declared_first:
        host.start()
    allow_request = host.hookpoint(name="allow_request")(lambda: None)
    with pytest.raises(hotplug.HotplugError, match=f"answers nothing.*{advice}"):
        host.start() if is_declared_first else allow_request()
