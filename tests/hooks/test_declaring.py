"""Hook points that are declared late, again, or by a plugin."""

import sys

import pytest

import hotplug

from support.common import answering, declare_greet, plugin, saying, states, wait_until
from support.plugins import impl


def test_a_late_declaration_finds_its_plugins_and_puts_out_misfits(host, logged):
    other = host.hookpoint(name="other")(lambda: None)
    host.write("a.py", saying("a"))
    host.write("b.py", impl("def greet(colour): ...") + "@hookimpl\ndef other(): return 1")
    assert (plugin(host, "a").unmatched, other()) == (["greet"], [1])
    greet = declare_greet(host)
    assert (greet(), other(), states(host)) == (["a"], [], {"a": "live", "b": "failed"})
    assert (plugin(host, "a").unmatched, plugin(host, "b").problem.reason) == ([], "mismatch")
    host.sync()
    assert states(host) == {"a": "live", "b": "failed"}
    assert len([message for message in logged if "colour" in message and "failed" in message]) == 1


def test_declaring_again_updates_and_old_references_stay_valid(host):
    first = declare_greet(host)
    host.write("a.py", saying("a"))
    host.write("b.py", impl("def greet(colour): return colour"))

    def greet(name, colour="red"):
        return "body"

    greet.__module__ = first.__module__
    assert host.hookpoint(greet) is first
    host.sync()
    assert first("x") == ["a", "red"]
    greet.__module__ = "elsewhere"
    with pytest.raises(hotplug.UsageError, match=r"in support\.common \(.*and again in elsewhere"):
        host.hookpoint(greet)


def test_an_unmatched_implementation_gets_a_suggestion(host, greet, logged):
    extra = "@hookimpl\ndef gret(): ...\n@hookimpl(optionalhook=True)\ndef maybe(): ..."
    host.write("p.py", saying("p") + extra)
    status = plugin(host, "p")
    assert (greet(), status.state, status.unmatched) == (["p"], "live", ["gret"])
    assert status.suggestions == {"gret": "greet"}
    assert "did you mean 'greet'?" in logged[-1]


def test_the_suggestion_also_comes_with_a_late_declaration(host, logged):
    host.write("p.py", impl("def gret(): ..."))
    declare_greet(host)
    wait_until(lambda: "did you mean 'greet'?" in logged[-1])


DECLARER = "import hotplug\n@hotplug.hookpoint(firstresult=True)\ndef rate(): return {}\n"


@pytest.mark.long
def test_a_plugin_declares_a_hook_point(host, greet):
    host.write("base.py", DECLARER.format(1) + answering("AT_LOAD, rate()", "AT_LOAD = rate()"))
    rate = sys.modules["hotplug_plugins.base"].rate
    assert (greet(), rate()) == ([(1, 1)], 1)
    host.write("base.py", DECLARER.format(2) + "1 / 0")
    assert rate() == 1
    host.write("base.py", DECLARER.format(3) + answering("AT_LOAD, rate()", "AT_LOAD = rate()"))
    assert (greet(), rate()) == ([(3, 3)], 3)
    wait_until(lambda: plugin(host, "base").lingering == 0)
    host.write("more.py", impl("def rate(): return 9"))
    assert (greet(), plugin(host, "more").hooks) == ([(3, 9)], ["rate"])
    host.write("rival.py", DECLARER.format(4))
    assert plugin(host, "rival").problem.reason == "conflict"
    host.remove("rival.py")
    host.remove("base.py")
    assert (rate(), plugin(host, "more").unmatched) == (9, ["rate"])
    host.remove("more.py")
    host.write("rival.py", DECLARER.format(4))
    assert rate() == 4
