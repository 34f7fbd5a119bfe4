"""`Host`, `start`, settings, subscribers and the public names."""

import os
import sys
import threading

import pytest

import hotplug

from support.common import ROOT, declare_greet, run, saying, states, wait_until, write


def python(tmp_path, code, **options):
    return run("-c", code, cwd=tmp_path, command=[sys.executable], **options)


@pytest.mark.process
def test_importing_starts_nothing(tmp_path):
    code = """
import builtins, sys, threading
before = builtins.__import__, list(sys.meta_path)
import hotplug
assert before == (builtins.__import__, sys.meta_path) and threading.active_count() == 1
print([m for m in ("watchdog", "click", "logging", "hotplug.host") if m in sys.modules])
"""
    assert python(tmp_path, code).stdout == "[]\n"


def test_start_returns_the_one_default_host(tmp_path):
    write(tmp_path / "here" / "hello.py", saying("hi"))

    @hotplug.hookpoint
    def greet(name): ...

    with hotplug.start(tmp_path / "here", group=None) as host:
        assert greet("x") == ["hi"]
        assert hotplug.start() is hotplug.start(str(tmp_path / "here"), poll=False) is host
        with pytest.raises(hotplug.UsageError, match="already has poll=False"):
            hotplug.start(poll=True)
    assert greet("x") == []
    with hotplug.start(tmp_path / "here", group=None, poll=True):
        assert greet("x") == ["hi"]


def test_a_stopped_host_leaves_nothing_and_starts_again(make_host):
    def usage():
        return threading.active_count(), len(os.listdir("/dev/fd")), sys.getswitchinterval()

    host = make_host(watch=True)
    greet = declare_greet(host)
    host.write("hello.py", saying("hi"))
    before = usage()
    for _ in range(3):
        with host:
            assert greet() == ["hi"]
        assert (greet(), states(host)) == ([], {})
    wait_until(lambda: usage() == before, explain=lambda: (before, usage()))
    assert not [name for name in sys.modules if name.startswith("hotplug_plugins")]
    with pytest.raises(hotplug.HotplugError, match="not running"):
        host.sync()


def test_subscribers_hear_every_event_in_order(host, logged):
    heard = []
    host.subscribe(lambda event: 1 / 0)
    unsubscribe = host.subscribe(heard.append)
    for source in (saying(1), saying(2), "def broken(:", saying(2)):
        host.write("a.py", source)
    host.remove("a.py")
    unsubscribe()
    host.write("b.py", saying(1))
    assert [(event.kind, event.plugin, event.generation) for event in heard] == [
        ("loaded", "a", 1),
        ("reloaded", "a", 2),
        ("failed", "a", 2),
        ("restored", "a", 2),
        ("unloaded", "a", 2),
    ]
    assert heard[2].problem.reason == "syntax"
    assert any("a subscriber raised" in message for message in logged)


def test_a_plugin_cannot_wait_for_its_own_load(host, probe):
    probe.host = host
    host.write("a.py", "import probe; probe.host.sync()")
    assert "cannot wait" in host.status().plugin("a").problem.message


def test_an_argument_beats_the_environment_which_beats_pyproject(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert hotplug.Host().settings.plugins == (str(tmp_path / "plugins"),)
    table = (
        'plugins = ["a", "b"]\nload_timeout = 1\ndrain_timeout = 1\nname = "file"\ngroup = false'
    )
    (tmp_path / "pyproject.toml").write_text(f"[tool.hotplug]\n{table}", encoding="utf-8-sig")
    monkeypatch.setenv("HOTPLUG_LOAD_TIMEOUT", "2")
    monkeypatch.setenv("HOTPLUG_NAME", "environment")
    monkeypatch.setenv("HOTPLUG_WATCH", "No")
    monkeypatch.setenv("HOTPLUG_REQUIRE", "x, y")
    chosen = hotplug.Host(name="argument").settings
    assert (chosen.name, chosen.load_timeout, chosen.drain_timeout) == ("argument", 2, 1)
    assert (chosen.watch, chosen.require, chosen.group) == (False, ("x", "y"), None)
    assert chosen.plugins == (str(tmp_path / "a"), str(tmp_path / "b"))


@pytest.mark.process
def test_a_flag_beats_the_environment(tmp_path):
    write(tmp_path / "app.py", "import hotplug; print(hotplug.start().status().watcher)")
    env = {"HOTPLUG_POLL": "1"}
    assert run("serve", "app.py", cwd=tmp_path, env=env).stdout == "poll\n"
    assert run("serve", "app.py", "--no-poll", cwd=tmp_path, env=env).stdout == "events\n"


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("load_timeot = 1", "'load_timeot' is unknown; did you mean 'load_timeout'"),
        ("poll = 'yes'", "poll must be true or false, not 'yes'"),
        ("load_timeout = true", "load_timeout must be a number of seconds"),
        ("load_timeout = nan", "load_timeout must be a number of seconds"),
        ("plugins = [1]", "plugins must be a list, each item a path"),
        ("poll =", "not valid TOML: .*line 2"),
    ],
)
def test_a_wrong_setting_names_its_place(tmp_path, monkeypatch, table, message):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "pyproject.toml", f"[tool.hotplug]\n{table}\n")
    with pytest.raises(hotplug.UsageError, match=f"^pyproject.toml: .*{message}"):
        hotplug.Host()


def test_wrong_arguments_and_variables(monkeypatch):
    with pytest.raises(hotplug.UsageError, match="did you mean 'poll'"):
        hotplug.Host(pol=True)
    monkeypatch.setenv("HOTPLUG_POLL", "maybe")
    with pytest.raises(hotplug.UsageError, match="HOTPLUG_POLL must be true or false"):
        hotplug.Host()


@pytest.mark.long
@pytest.mark.process
def test_what_type_checkers_see(tmp_path):
    arguments = ["--strict", "--cache-dir", tmp_path, ROOT / "tests" / "typing" / "usage.py"]
    done = run(*arguments, cwd=ROOT, command=[sys.executable, "-m", "mypy"])
    assert done.returncode == 0, done.stdout


def test_a_subscriber_that_waits_for_a_loop_holds_up_no_other(host):
    async def waiting(event): ...

    heard = []
    host.subscribe(waiting)
    host.subscribe(heard.append)
    host.write("a.py", saying(1))
    host.write("a.py", saying(2))
    assert [event.generation for event in heard] == [1, 2]
