"""The fixture `hotplug_app`, in test suites such as its users write."""

import datetime
import re
import sys
import tomllib

import pytest

import hotplug

from support.common import run, saying, write

# A default host wraps the functions that start processes, which other tests may not call.
pytestmark = pytest.mark.process
APP = """
import hotplug

@hotplug.hookpoint
def greet(name="world"): ...

@hotplug.hookpoint(firstresult=True)
def price(): return 1

@hotplug.hookpoint(historic=True)
def opened(shop): ...

opened("at import")
{start}
"""
SUITE = """
import pytest, hotplug

def answering(result, hook="greet"):
    return f"import hotplug\\n@hotplug.hookimpl\\ndef {hook}(): return {result}"

NEEDY = '# /// script\\n# [tool.hotplug]\\n# needs = ["b"]\\n# ///\\nx = 1'
HISTORIC = "import app, hotplug\\n@hotplug.hookimpl\\ndef opened(shop): app.seen.append(shop)"

def test_passes_empty(hotplug_app):
    import app
    assert app.greet() == []
    assert hotplug.start("plugins", drain_timeout=3) is hotplug_app
    assert getattr(app, "host", hotplug_app) is hotplug_app

@pytest.mark.parametrize("round", [1, 2])
def test_passes_and_undoes_itself(hotplug_app, round):
    import app
    app.seen = []
    hotplug_app.write("h.py", HISTORIC)
    app.opened("in a test")
    assert app.greet() == [] and app.seen == ["at import", "in a test"]
    hotplug_app.add("plugins/real.py")
    with hotplug.start():
        assert app.greet() == ["real"]
    hotplug_app.write("a.py", answering(2))
    assert app.greet() == [2, "real"]

def test_fails_on_a_load(hotplug_app):
    hotplug_app.write("a.py", "1 / 0")

def test_fails_on_an_isolated_error(hotplug_app):
    import app
    hotplug_app.write("a.py", answering("{}['country']"))
    with hotplug_app.expect_problems() as problems:
        assert app.greet() == []
    assert [each.message for each in problems] == ["KeyError: 'country'"]
    assert app.greet() == []

def test_fails_with_the_cause_beside_its_own_assertion(hotplug_app):
    import app
    hotplug_app.write("a.py", answering("int('cause')"))
    assert app.greet() == [1]

def test_fails_while_a_plugin_waits(hotplug_app):
    hotplug_app.write("a.py", NEEDY)

def test_passes_once_the_wait_is_over(hotplug_app):
    hotplug_app.write("a.py", NEEDY)
    hotplug_app.write("b.py", "x = 1")

def test_passes_with_expected_problems(hotplug_app):
    import app
    with hotplug_app.expect_problems() as problems:
        hotplug_app.write("a.py", NEEDY)
        hotplug_app.write("c.py", "(")
    assert sorted(each.reason for each in problems) == ["requirement", "syntax"]
    hotplug_app.write("d.py", answering("1 / 0", "price"))
    with pytest.raises(ZeroDivisionError):
        app.price()

def test_passes_afterwards():
    import app
    assert app.greet() == AFTERWARDS
"""
START = "host = hotplug.start('plugins')"


@pytest.mark.long
@pytest.mark.parametrize(
    ("start", "head"),
    [
        ("", "AFTERWARDS = []"),
        (START, "AFTERWARDS = []"),
        (START, "import app; AFTERWARDS = ['real']"),
    ],
    ids=["never-started", "started-in-a-test", "started-before"],
)
def test_a_suite_passes_and_fails_as_its_names_say(tmp_path, start, head):
    write(tmp_path / "app.py", APP.format(start=start))
    write(tmp_path / "plugins/real.py", saying("real"))
    write(tmp_path / "test_app.py", head + SUITE)
    done = run("-m", "pytest", "-v", "-W", "error", cwd=tmp_path, command=[sys.executable])
    results = re.findall(r"::test_(passes|fails)\S* ([A-Z]+)", done.stdout)
    assert set(results) == {("passes", "PASSED"), ("fails", "FAILED")}, done.stdout
    assert "4 failed, 6 passed" in done.stdout
    for text in ("hotplug: a: failed", "a.py:3 in greet", "a: still waiting", "expect_problems"):
        assert text in done.stdout
    assert re.search(r"^E +ValueError: .*'cause'", done.stdout, re.M)


def test_configure_writes_every_kind_of_value(hotplug_app, probe):
    values = {"name": 'é "\\\n\x7f😀', "max-amount": 1e22, "on": True, "a.b": [{"c": [-1]}, {}]}
    values |= {"day": datetime.date(2020, 1, 2), "none": float("inf")}
    hotplug_app.write("a.py", "import hotplug, probe\nprobe.note(hotplug.config())")
    path = hotplug_app.configure("a", **values)
    assert probe.seen == [{}, values] and tomllib.loads(path.read_text("utf-8")) == values
    with pytest.raises(hotplug.UsageError, match=r"limit is a NoneType.*leave it out"):
        hotplug_app.configure("a", limit=None)
    with pytest.raises(hotplug.UsageError, match="as in 'a'"):
        hotplug_app.configure("a.py")


def test_configure_takes_secrets_and_a_bad_value_fails_the_test(hotplug_app, probe):
    source = """
        import dataclasses, hotplug, probe

        @dataclasses.dataclass
        class Limits:
            key: hotplug.Secret
            most: int = 1

        probe.note(hotplug.config(Limits).key.reveal())
    """
    path = hotplug_app.configure("a", key=hotplug.Secret("first-key"))
    hotplug_app.write("a.py", source)
    hotplug_app.configure("a", key=hotplug.Secret("second-key"))
    assert probe.seen == ["first-key", "second-key"] and "second-key" not in path.read_text()
    with pytest.raises(pytest.fail.Exception, match=r"(?s)a\.toml.*most"):
        hotplug_app.configure("a", key=hotplug.Secret("second-key"), most="many")


def test_add_takes_a_whole_plugins_folder(hotplug_app, tmp_path, probe):
    write(tmp_path / "plugins/a.py", "import probe, hotplug\nprobe.note(hotplug.read_text('z/b'))")
    write(tmp_path / "plugins/z/b", "data")
    write(tmp_path / "package/__init__.py", "x = 1")
    hotplug_app.add(tmp_path / "plugins")
    hotplug_app.add(tmp_path / "package")
    assert probe.seen == ["data"]
    assert [each.name for each in hotplug_app.status().plugins] == ["a", "package"]


@pytest.mark.long
def test_what_has_no_effect_gets_a_warning(tmp_path):
    suite = """
        import app

        def test_passes(hotplug_app):
            marked = "import hotplug\\nclass A:\\n @hotplug.hookimpl\\n def greet(self): return 1"
            hotplug_app.write("method.py", marked)
            for name in ("gret", "other"):
                source = f"import hotplug\\n@hotplug.hookimpl\\ndef {name}(): 1"
                hotplug_app.write(f"{name}.py", source)
            hotplug_app.configure("methdo", limit=1)
            assert app.greet() == []
    """
    write(tmp_path / "app.py", APP.format(start=""))
    write(tmp_path / "test_app.py", suite)
    done = run("-m", "pytest", cwd=tmp_path, command=[sys.executable])
    assert "1 passed, 3 warnings" in done.stdout, done.stdout
    for text in ("hotplug.register(A())", "did you mean 'greet'?", "did you mean 'method'?"):
        assert text in done.stdout
