"""`reload`, `rollback`, `disable`, `enable` and `install`."""

import json
import os
import shutil
import sysconfig
import threading
import venv
import zipfile

import pytest

from hotplug import HotplugError, UsageError
from hotplug.control import client

from support.common import (
    ROOT,
    answering,
    declare_greet,
    plugin,
    run,
    saying,
    states,
    stays,
    wait_until,
    write,
)
from support.operating import APP, command, hosts, processes


def test_reload_applies_the_disk_and_reports_failure(host, greet):
    host.write("hello.py", saying("one"), sync=False)
    assert command("reload").exit_code == 0 and greet() == ["one"]
    assert command("reload").exit_code == 0 and plugin(host, "hello").generation == 1
    assert command("reload", "hello").stdout == "hello: generation 2 is live\n"
    host.write("hello.py", "x = (", sync=False)
    for words in (["reload"], ["reload", "hello"]):
        result = command(*words)
        assert result.exit_code == 1 and "hello.py:1" in result.stderr
    assert json.loads(command("reload", "--json").stdout)["ok"] is False
    assert greet() == ["one"]


@pytest.mark.parametrize("verb", ["reload", "rollback", "disable", "enable", "install"])
def test_an_unknown_plugin_is_bad_usage(host, verb):
    host.write("hello.py", saying("one"))
    result = command(verb, "helo")
    assert result.exit_code == 2 and "did you mean 'hello'" in result.stderr


def test_a_rollback_lasts_until_the_file_changes(host, greet, logged):
    host.write("hello.py", saying("one"))
    assert "no earlier good source" in command("rollback", "hello").stderr
    path = host.write("hello.py", saying("two"))
    assert command("rollback", "hello").stdout == "hello: rolled back, generation 3 is live\n"
    assert "hotplug: hello: generation 3 is live (rolled back)" in logged
    assert command("reload").exit_code == 0
    assert greet() == ["one"] and "two" in path.read_text()
    assert "rolled back" in command("status").stdout
    host.write("hello.py", saying("three"))
    assert [event.rolled_back for event in host.events] == [False, False, True, False]
    assert "hello: reloaded, generation 3 (rolled back)\n" in command("events").stdout
    assert greet() == ["three"] and not plugin(host, "hello").rolled_back


def test_reloading_by_name_ends_a_rollback(host, greet):
    for text in ("one", "two"):
        host.write("hello.py", saying(text))
    host.rollback("hello")
    assert host.reload("hello") and greet() == ["two"]


def test_a_rollback_takes_the_helpers_back_too(host, greet):
    host.write("_words.py", "WORD = 'one'")
    host.write("hello.py", answering("_words.WORD", "import _words"))
    host.write("_words.py", "WORD = 'two'")
    host.rollback("hello")
    assert greet() == ["one"]


def test_a_rollback_undoes_a_save_that_a_later_hook_point_has_rejected(host):
    host.write("hello.py", saying("one"))
    host.write("hello.py", saying("two").replace("(name)", "(nmae)"))

    @host.hookpoint
    def greet(name="world"): ...

    assert greet() == []
    assert command("rollback", "hello").exit_code == 0
    assert greet() == ["one"]


def test_a_rollback_that_fails_changes_nothing(host, greet, probe):
    probe.allowed = True
    host.write("hello.py", saying("one", "import probe\nassert probe.allowed"))
    host.write("hello.py", saying("two"))
    probe.allowed = False
    with pytest.raises(HotplugError, match="cannot be rolled back"):
        host.rollback("hello")
    assert greet() == ["two"] and states(host) == {"hello": "live"}


def test_disable_outlasts_edits_and_enable_loads_the_latest(host, greet, probe):
    host.write(
        "hello.py", saying("one", "import probe, hotplug\nhotplug.on_unload(probe.seen.clear)")
    )
    probe.note("loaded")
    assert command("disable", "hello").stdout == "hello: disabled\n"
    assert probe.seen == []
    host.write("hello.py", saying("two"))
    assert greet() == [] and states(host) == {"hello": "disabled"}
    assert "enable it first" in command("reload", "hello").stderr
    assert command("disable", "hello").exit_code == command("enable", "hello").exit_code == 0
    assert greet() == ["two"]


def test_a_broken_plugin_can_be_disabled_and_fails_to_enable(host):
    host.write("hello.py", "x = (")
    host.disable("hello")
    assert host.reload() and states(host) == {"hello": "disabled"}
    assert command("enable", "hello").exit_code == 1


def test_a_required_plugin_cannot_be_disabled(make_host):
    host = make_host(require=["hello"])
    host.write("hello.py", saying("one"))
    greet = declare_greet(host.start())
    assert "is required" in command("disable", "hello").stderr and greet() == ["one"]
    with pytest.raises(UsageError):
        host.disable("nobody")


def test_a_plugin_that_another_imports_is_not_disabled_halfway(host, greet):
    host.write("base.py", saying("base"))
    host.write("user.py", saying("user", "from . import base"))
    with pytest.raises(HotplugError, match="cannot be disabled"):
        host.disable("base")
    assert greet() == ["base", "user"] and set(states(host).values()) == {"live"}


@pytest.mark.parametrize(
    "words", ["disable other", "enable other", "rollback other", "install other", "disable typo"]
)
def test_only_reload_reads_the_disk_of_a_host_that_does_not_watch(host, greet, words):
    for name, text in [("hello", "old"), ("other", "one"), ("other", "two")]:
        host.write(f"{name}.py", saying(text))
    host.write("hello.py", saying("new"), sync=False)
    assert command(*words.split()).exit_code == (2 if "typo" in words else 0)
    assert greet()[0] == "old"
    assert command("reload").exit_code == 0 and greet()[0] == "new"


def test_reload_finds_a_new_plugin_by_name(host, greet):
    host.write("hello.py", saying("one"), sync=False)
    assert command("reload", "hello").stdout == "hello: generation 1 is live\n"


def test_a_rollback_just_after_a_save_undoes_that_save(make_host):
    host = make_host(watch=True, poll=True).start()
    greet = declare_greet(host)
    host.write("hello.py", saying("good"))
    host.write("hello.py", saying("bad"), sync=False)
    host.rollback("hello")
    assert greet() == ["good"] and plugin(host, "hello").rolled_back


def test_reload_counts_the_plugins_by_state(host):
    for name, text in [("a", "a"), ("b", "b"), ("c", "c"), ("d", "old"), ("d", "new")]:
        host.write(f"{name}.py", saying(text))
    host.disable("c")
    host.rollback("d")
    assert command("reload").stdout == "plugins: 2 live, 1 disabled, 1 rolled back\n"


def test_reload_fails_if_the_folder_has_vanished_beneath_its_plugins(host, greet):
    host.write("hello.py", saying("one"))
    host.folder.rename(host.folder.with_name("moved"))
    result = command("reload")
    assert result.exit_code == 1 and "does not exist" in result.stderr
    assert greet() == ["one"]


def test_a_worker_that_dies_of_a_reload_is_named(launch, tmp_path):
    write(tmp_path / "app.py", "import os, time\nos.fork()\ntime.sleep(600)")
    program = launch("serve", "app.py", "--no-watch")
    _, child = processes(2, program.explain)
    write(tmp_path / "plugins/fatal.py", f"import os\nif os.getpid() == {child}: os._exit(1)")
    assert f"pid {child} ended before it had answered" in command("reload").stderr


def test_a_command_that_gave_up_behind_another_has_no_effect(host, probe):
    probe.go = threading.Event()
    host.write("hello.py", saying("one"))
    host.write("slow.py", "import probe\nif probe.seen: probe.note('loading'); probe.go.wait(60)")
    host.write("slow.py", "LATER = True")
    probe.note("armed")
    program = client.choose(None)
    with client.Exchange(program, "rollback", {"name": "slow"}) as first:
        wait_until(lambda: "loading" in probe.seen)
        with client.Exchange(program, "disable", {"name": "hello"}):
            assert hosts()  # asked later, so the host has taken up the request by now
        assert hosts()  # and by now it has seen its client go
        probe.go.set()
        assert list(first) == []
    stays(lambda: states(host)["hello"] == "live")


def make_wheel(folder):
    folder.mkdir()
    info = "tiny_need-1.0.dist-info"
    with zipfile.ZipFile(folder / "tiny_need-1.0-py3-none-any.whl", "w") as wheel:
        wheel.writestr("tiny_need.py", "")
        wheel.writestr(f"{info}/METADATA", "Metadata-Version: 2.1\nName: tiny-need\nVersion: 1.0\n")
        wheel.writestr(
            f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
        )
        wheel.writestr(f"{info}/RECORD", f"tiny_need.py,,\n{info}/METADATA,,\n{info}/RECORD,,\n")


@pytest.mark.long
@pytest.mark.parametrize("installer", ["pip", "uv"])
def test_install_goes_into_the_program_s_environment(launch, tmp_path, monkeypatch, installer):
    monkeypatch.setenv("PATH", sysconfig.get_path("scripts"), prepend=os.pathsep)
    if installer == "uv" and not shutil.which("uv"):
        pytest.skip("uv is not installed")
    venv.create(tmp_path / "env", symlinks=True)
    python = tmp_path / "env/bin/python"
    [site] = tmp_path.glob("env/lib/*/site-packages")
    write(site / "outer.pth", f"{ROOT}\n{sysconfig.get_path('purelib')}\n")
    make_wheel(tmp_path / "wheels")
    without_pip = "import sys\nsys.modules['pip'] = None\n" * (installer == "uv")
    write(tmp_path / "app.py", without_pip + APP)
    block = '# /// script\n# dependencies = ["tiny-need>=1"]\n# ///\nimport tiny_need'
    write(tmp_path / "plugins/heavy.py", saying("hi", block))
    program = launch("serve", "app:main", command=[python, "-m", "hotplug"])
    processes(1, program.explain)
    planned = command("install", "heavy", "--dry-run").stdout
    words = {"pip": f"{python} -m pip install", "uv": f"uv pip install --python {python}"}
    assert planned == f"{words[installer]} 'tiny-need>=1'\n"
    write(tmp_path / "uv.toml", 'no-index = true\nno-cache = true\nfind-links = ["wheels"]')
    env = {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(tmp_path / "wheels")}
    env["UV_CONFIG_FILE"] = str(tmp_path / "uv.toml")
    result = run("install", "heavy", cwd=tmp_path, env=env)
    assert (result.returncode, result.stdout) == (0, "heavy: generation 1 is live\n"), result.stderr
    assert (site / "tiny_need.py").exists()
    assert "needs nothing" in command("install", "heavy").stdout


def test_install_explains_a_need_that_it_cannot_meet(host):
    host.write("heavy.py", '# /// script\n# [tool.hotplug]\n# env = ["HOTPLUG_X"]\n# ///')
    result = command("install", "heavy")
    assert result.exit_code == 1 and "HOTPLUG_X" in result.stderr


def test_install_does_not_say_that_a_disabled_plugin_needs_nothing(host):
    host.write("heavy.py", '# /// script\n# dependencies = ["hotplug-absent"]\n# ///')
    host.disable("heavy")
    result = command("install", "heavy", "--dry-run")
    assert result.exit_code == 1 and "enable it first" in result.stderr
