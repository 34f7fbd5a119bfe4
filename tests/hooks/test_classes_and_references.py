"""`register`, `implements`, and marked code that can never be called."""

import re
import sys

import pytest

import hotplug

from support.common import ROOT, plugin, run, saying, write
from support.installs import Scratch
from support.operating import APP

GREETER = """
import hotplug

class Greeter:
    def __init__(self, word="hello"):
        self.word = word

    @hotplug.hookimpl
    def greet(self, name):
        return f"{self.word} {name}"
"""


def test_a_registered_object_answers_and_reloads(host, greet):
    host.write("a.py", GREETER + "hotplug.register(Greeter())")
    assert greet("you") == ["hello you"]
    assert (plugin(host, "a").hooks, plugin(host, "a").unmatched) == (["greet"], [])
    host.write("a.py", GREETER + "for word in 'ab': hotplug.register(Greeter(word))")
    assert greet("you") == ["b you", "a you"]
    host.remove("a.py")
    assert greet("you") == []


def test_one_object_answers_once(host, greet):
    again = "it = hotplug.register(hotplug.register(Greeter()))\ngreet = it.greet"
    host.write("a.py", GREETER + again)
    assert greet("you") == ["hello you"]


def test_a_helper_may_have_the_class_and_make_the_call(host, greet):
    host.write("_kit.py", GREETER + "def install(word): hotplug.register(Greeter(word))")
    host.write("a.py", "import _kit\n_kit.install('a')")
    host.write("b/inner.py", "import _kit\n_kit.install('b')")
    host.write("b/__init__.py", "from . import inner\nfrom .. import a")
    assert greet("you") == ["a you", "b you"]


def test_a_registered_method_is_checked_against_its_hook_point(host, greet):
    host.write("a.py", GREETER.replace("self, name", "self, nmae") + "hotplug.register(Greeter())")
    problem = plugin(host, "a").problem
    assert (problem.reason, problem.line) == ("mismatch", 8)


@pytest.mark.parametrize(
    ("call", "said"),
    [
        ("hotplug.register(Greeter)", "write register(Greeter())"),
        ("hotplug.register(object())", "no marked methods"),
        ("import _kit", "top of a helper"),
    ],
)
def test_a_wrong_registration_fails_the_load(host, call, said):
    host.write("_kit.py", GREETER + "hotplug.register(Greeter())")
    host.write("a.py", GREETER + call)
    assert said in plugin(host, "a").problem.message


def test_it_is_too_late_to_register_in_a_call(host):
    host.write("a/late.py", GREETER + "hotplug.register(Greeter())")
    host.write(
        "a/__init__.py", GREETER + "hotplug.register(Greeter())\ndef load(): from . import late"
    )
    package = sys.modules["hotplug_plugins.a"]
    with pytest.raises(hotplug.UsageError, match="only while a plugin loads"):
        package.load()
    with pytest.raises(hotplug.UsageError, match="only in the top-level code"):
        hotplug.register(package.Greeter())


def test_each_entry_point_gets_its_own_objects(tmp_path, launch):
    def files(word):
        source = GREETER + "hotplug.register(Greeter({!r}))"
        return {
            "acme/__init__.py": "",
            "acme/one.py": source.replace("{!r}", repr(word)),
            "acme/two.py": source.replace("{!r}", "'two'"),
        }

    scratch, points = Scratch(tmp_path, launch), "one = acme.one\ntwo = acme.two"
    scratch.install(files("one"), points=points)
    scratch.serve().prints("['one world', 'two world']")
    scratch.install(files("new"), version=2, points=points)
    scratch.served.prints("['new world', 'two world']")


@pytest.mark.parametrize(
    "source",
    [
        GREETER,
        saying("other", GREETER),
        GREETER + "plugin = Greeter()",
        "from _kit import Greeter\nplugin = Greeter()",
        GREETER.replace("    @hotplug", "    @classmethod\n    @hotplug"),
        "import functools"
        + GREETER.replace("    def greet", "    @functools.cache\n    def greet"),
    ],
)
def test_a_class_that_is_not_registered_is_unmatched(host, greet, logged, source):
    host.write("_kit.py", GREETER)
    host.write("a.py", source)
    assert plugin(host, "a").unmatched == ["Greeter.greet"]
    assert "hotplug.register(Greeter())" in plugin(host, "a").awaiting["Greeter.greet"]
    assert sum("hotplug.register(Greeter())" in message for message in logged) == 1


def test_a_base_class_of_a_registered_object_is_not_unmatched(host, greet):
    heir = "class Loud(Greeter):\n    @hotplug.hookimpl\n    def greet(self): return 'HI'\n"
    host.write("a.py", GREETER + heir + "hotplug.register(Loud())")
    assert greet() == ["HI"] and plugin(host, "a").unmatched == []


def test_a_function_that_its_package_does_not_import_is_unmatched(host, greet):
    host.write("a/rules.py", saying("hi"))
    host.write("a/__init__.py", "from . import rules")
    assert plugin(host, "a").unmatched == ["rules.greet"]
    host.write("a/__init__.py", plugin(host, "a").awaiting["rules.greet"].split("`")[1])
    assert greet() == ["hi"] and plugin(host, "a").unmatched == []


@pytest.mark.process
def test_check_fails_on_a_class_that_is_not_registered(tmp_path):
    write(tmp_path / "app.py", APP)
    write(tmp_path / "plugins/a.py", saying("hi", GREETER))
    done = run("check", "app:main", cwd=tmp_path)
    assert done.returncode == 1 and "hotplug.register(Greeter())" in done.stdout
    assert "no hook point is named" not in done.stdout and not done.stderr


def test_implements_takes_the_name_and_the_options(host, probe):
    @host.hookpoint(name="on-greeting")
    def greet(name): ...

    probe.greet = greet
    head = "import probe\nfrom hotplug import implements\n"
    host.write("a.py", head + "@implements(probe.greet)\ndef any_name(name): return name")
    host.write("b.py", head + "@implements(probe.greet, tryfirst=True)\ndef f(): return 'b'")
    host.write("c.py", head + "@implements(probe.greet, wrapper=True)\ndef f(): return [(yield)]")
    assert greet("a") == [["b", "a"]]


def test_implements_refuses_what_it_cannot_do(host, greet):
    @host.hookpoint
    def leave(name): ...

    for wrong in ("greet", print, lambda name: name):
        with pytest.raises(hotplug.UsageError, match="needs a hook point"):
            hotplug.implements(wrong)
    with pytest.raises(hotplug.UsageError, match="remove specname"):
        hotplug.implements(greet, specname="leave")
    with pytest.raises(hotplug.UsageError, match="already implements greet"):
        hotplug.implements(leave)(hotplug.implements(greet)(lambda name: name))


@pytest.mark.long
@pytest.mark.process
@pytest.mark.parametrize("checker", ["mypy", "pyright"])
def test_type_checkers_reject_the_wrong_implementations_and_no_others(checker, tmp_path):
    path = ROOT / "tests/typing/implementations.py"
    options = {"mypy": ["--cache-dir", tmp_path], "pyright": ["--pythonpath", sys.executable]}
    command, offline = [sys.executable, "-m", checker], {"PYRIGHT_PYTHON_IGNORE_WARNINGS": "1"}
    done = run(*options[checker], path, cwd=ROOT, command=command, env=offline)
    rejected = set(map(int, re.findall(r"\.py:(\d+)[: \d-]* error", done.stdout)))
    lines = enumerate(path.read_text().splitlines(), 1)
    assert rejected == {number for number, line in lines if line.endswith("# caught")}, done.stdout
