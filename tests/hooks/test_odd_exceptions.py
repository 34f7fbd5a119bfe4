"""An error is reported, and the host carries on, whatever the exception object does."""

import shlex

import pytest

from support.common import answering, plugin, saying, wait_until
from support.plugins import impl

HEADER = """\
import hotplug
class Rude(BaseException): pass
def refuse(*args): raise Rude
def nested(depth):
    group = ValueError()
    for _ in range(depth): group = ExceptionGroup("deep", [group] * 4)
    return group
def circular():
    member = ValueError()
    group = member.__cause__ = ExceptionGroup("circle", [member])
    group.__context__ = member
    return group
class Text(str):
    __getitem__ = __format__ = __add__ = __len__ = __hash__ = refuse
class Meta(type):
    __getattribute__ = __eq__ = __hash__ = __repr__ = refuse
"""
FAILING = "def wrapper(call, *args): raise Odd()\n"
ATTRIBUTES = ["__cause__", "__context__", "__traceback__", "__notes__", "__class__", "__dict__"]
CLASSES = {
    "str": "class Odd(Exception): __str__ = __repr__ = refuse",
    "str gives a subclass": "class Odd(Exception): __str__ = lambda self: Text('x')",
    "false": "class Odd(Exception): __bool__ = lambda self: False",
    "empty": "class Odd(Exception): __len__ = lambda self: 0",
    "bool": "class Odd(Exception): __bool__ = refuse",
    "eq": "class Odd(Exception): __eq__ = __hash__ = refuse",
    "getattribute": "class Odd(Exception): __getattribute__ = refuse",
    "frozen": "class Odd(Exception): __setattr__ = refuse",
    "endless notes": "class Odd(Exception): __notes__ = iter(int, 1)",
    "metaclass": "class Odd(Exception, metaclass=Meta): pass",
    "errno": "class Odd(OSError): errno = property(refuse)",
    "import": "class Odd(ModuleNotFoundError): msg = name = property(refuse)",
    "members": "class G(ExceptionGroup): exceptions = property(refuse)\n"
    "Odd = lambda: G('g', [ValueError()])",
    "deep group": "Odd = lambda: nested(2000)",
    "circular group": "Odd = circular",
    **{name: f"class Odd(Exception): {name} = property(refuse)" for name in ATTRIBUTES},
}


@pytest.fixture(params=CLASSES.values(), ids=CLASSES)
def odd(request):
    """The start of a plugin, which defines `Odd`."""
    return f"{HEADER}{request.param}\n"


def escapes(call):
    """What a call raises. pytest itself could not report such an exception."""
    try:
        call()
    except BaseException as error:
        return [error]
    return []


@pytest.mark.filterwarnings("ignore::pluggy.PluggyTeardownRaisedWarning")
def test_an_isolated_call(host, greet, logged, odd):
    host.write("a.py", odd + impl("def greet(): raise Odd()"))
    host.write("b.py", odd + impl("def greet(): yield; raise Odd()", "wrapper=True"))
    host.write("c.py", odd + impl("def greet(): raise KeyError from Odd()"))
    host.write("d.py", odd + "@hotplug.around('shlex:join', errors='isolate')\n" + FAILING)
    host.write("e.py", saying("sound"))
    results = []
    count = len(escapes(lambda: results.extend([*greet(), shlex.join("ab")])))
    assert (count, results) == (0, ["sound", "a b"])
    assert [plugin(host, name).errors for name in "abcd"] == [1, 1, 1, 1]
    assert sum("raised, and was skipped" in line for line in logged) == 4


def test_a_call_that_is_being_measured(host, greet, logged, odd):
    host.write("a.py", odd + impl("def greet(): raise Odd()"))
    host.write("b.py", odd + impl("def greet(): yield; raise Odd()", "wrapper=True"))
    with host.attach("top"):
        count = len(escapes(greet))
    assert count == 0
    assert [plugin(host, name).errors for name in "ab"] == [1, 1]
    assert not [line for line in logged if "Rude" in line]


def test_a_call_that_raises_gives_the_very_object(host, probe, odd):
    greet = host.hookpoint(name="greet", errors="raise")(lambda: None)
    host.write("a.py", f"{odd}import probe\n" + impl("def greet(): probe.e = Odd(); raise probe.e"))
    host.write("b.py", impl("def greet(): return (yield)", "wrapper=True"))
    is_same = escapes(greet)[0] is probe.e
    assert is_same
    assert [plugin(host, name).errors for name in "ab"] == [1, 0]


def test_a_load(host, greet, odd):
    host.write("a.py", saying("old"))
    host.write("a.py", f"{odd}raise Odd()\n{saying('new')}")
    assert greet() == ["old"]
    assert plugin(host, "a").problem.reason == "exception"
    host.write("a.py", saying("mended"))
    assert greet() == ["mended"]


def test_a_wrapper_that_raises_gives_the_very_object(host, probe, odd):
    wrapper = "def wrapper(call, *args): probe.e = Odd(); raise probe.e\n"
    host.write("a.py", f"{odd}import probe\n@hotplug.around('shlex:join')\n{wrapper}")
    is_same = escapes(lambda: shlex.join("ab"))[0] is probe.e
    assert is_same
    assert plugin(host, "a").errors == 1


def test_a_clean_up(host, greet, logged, probe, odd):
    callbacks = """
import probe
hotplug.on_unload(lambda: probe.note("last"))
@hotplug.on_unload
def fail(): raise Odd()
"""
    host.write("a.py", answering("1", odd + callbacks))
    host.write("a.py", saying("new"))
    wait_until(lambda: probe.seen == ["last"])
    assert any("raised" in line and "in fail" in line for line in logged)
