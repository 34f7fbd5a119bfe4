"""`ps`, `status`, `events`, the commands that steer a host, `install`, `check` and `new`."""

import json
import os
import pty
import signal
import subprocess
import sys
import sysconfig
import venv
import zipfile

import pytest
from operating import HOOKS, command, hosts, processes

from hotplug import HotplugError, UsageError

from support import HOTPLUG, ROOT, answering, declare_greet, plugin, run, saying, states, write

OURS = "ps status events reload rollback disable enable install check new".split()  # noqa: SIM905
APP = HOOKS + "def main():\n    import time\n    print('running')\n    time.sleep(600)\n"


@pytest.mark.parametrize("name", OURS)
def test_help_has_an_example(name):
    assert f"hotplug {name}" in command(name, "--help").stdout.partition("Example")[2]


@pytest.mark.parametrize("words", ["ps", "status", "events", "reload", "disable a", "install a"])
def test_with_no_program_a_command_fails(words):
    result = command(*words.split())
    assert result.exit_code == 1 and "no program is running" in result.stderr


def test_choosing_among_programs(make_host, tmp_path, monkeypatch):
    for name in ("web", "jobs"):
        (tmp_path / name).mkdir()
        monkeypatch.chdir(tmp_path / name)
        make_host(f"{name}/plugins", name=name).start()
    assert hosts()[0]["name"] == "jobs"
    assert hosts("--host", "web")[0]["name"] == "web"
    monkeypatch.chdir(tmp_path)
    unsure = command("status")
    assert unsure.exit_code == 2 and all(w in unsure.stderr for w in ("--host", "web", "jobs"))
    unknown = command("status", "--host", "wbe")
    assert unknown.exit_code == 1 and "did you mean 'web'" in unknown.stderr
    listed = json.loads(command("ps", "--json").stdout)["programs"]
    assert [(p["name"], p["cwd"]) for p in listed] == [
        (n, f"{tmp_path}/{n}") for n in ("web", "jobs")
    ]


def test_status_json_is_the_host_s_status(host, greet):
    host.write("hello.py", saying("hi"))
    host.write("broken.py", "x = (")
    assert hosts("--host", os.getpid()) == [json.loads(json.dumps(host.status().as_json()))]
    assert [entry["name"] for entry in hosts("hello")[0]["plugins"]] == ["hello"]
    assert command("status", "helo").exit_code == 2


def test_status_shows_what_is_wrong(host, greet):
    host.write("hello.py", saying("hi"))
    host.write("hello.py", "\nrates = {}\nrates['eur']")
    host.write("typo.py", saying("hi").replace("def greet", "def gret"))
    host.write("heavy.py", '# /// script\n# dependencies = ["hotplug-absent"]\n# ///')
    text = command("status").stdout
    assert ["hello", "stale", "1"] in [line.split()[:3] for line in text.splitlines()]
    for expected in (
        "hello.py:2",
        "KeyError: 'eur'",
        "did you mean 'greet'",
        "hotplug install heavy",
    ):
        assert expected in text
    assert "\x1b" not in text


def on_terminal(*words, **env):
    ours, theirs = pty.openpty()
    env = os.environ | {"TERM": "xterm-256color", "NO_COLOR": ""} | env
    subprocess.run([*HOTPLUG, *words], stdout=theirs, env=env, check=True, timeout=60)
    os.write(theirs, b"<end>")
    with open(ours, "rb", buffering=0) as screen, open(theirs):
        shown = b""
        while not shown.endswith(b"<end>"):
            shown += screen.read(4096)
    return shown.decode()


def test_a_plugin_s_text_stays_text_on_a_terminal(make_host):
    host = make_host(name="[blink]\x1b[2J").start()
    host.write("bad.py", r"raise ValueError('\x1b]0;owned\x07 [/red] :smile:')")
    shown = on_terminal("status")
    assert "\x1b[31m" in shown
    assert r"\x1b]0;owned\x07 [/red] :smile:" in shown and r"[blink]\x1b[2J" in shown
    assert "\x1b[31m" not in on_terminal("status", NO_COLOR="1")
    for words in ("events", "ps", "reload"):
        assert "\x1b" not in command(words).output


def test_status_does_not_import_the_host_nor_the_host_the_client(host, tmp_path):
    loaded = run(
        "-X", "importtime", "-m", "hotplug", "status", cwd=tmp_path, command=[sys.executable]
    )
    assert loaded.returncode == 0 and "hotplug.host" not in loaded.stderr
    code = "import hotplug, sys; hotplug.start(); print(*sys.modules)"
    served = run("-c", code, cwd=tmp_path, command=[sys.executable]).stdout.split()
    assert "hotplug.control.server" in served
    assert not {"rich", "click", "multiprocessing", "hotplug.control.client"} & set(served)


def test_the_shell_completes_plugin_names(host, tmp_path):
    host.write("hello.py", saying("hi"))
    env = {"_HOTPLUG_COMPLETE": "bash_complete", "COMP_WORDS": "hotplug disable he"}
    assert run(cwd=tmp_path, env=env | {"COMP_CWORD": "2"}).stdout == "plain,hello\n"


def test_events_are_listed_and_followed(host, launch):
    host.write("hello.py", saying("one"))
    host.write("hello.py", "x = (")
    listed = json.loads(command("events", "--json").stdout)["events"]
    assert [(e["kind"], e["pid"]) for e in listed] == [
        (k, os.getpid()) for k in ("loaded", "failed")
    ]
    follower = launch("events", "-f")
    follower.prints("hello: failed (syntax at line 1)")
    host.write("hello.py", saying("two"))
    follower.prints("hello: reloaded, generation 2")
    assert follower.end(signal.SIGINT) == 0
    assert len(follower.out) == 3


def test_following_ends_with_the_program(host, launch):
    host.write("hello.py", saying("one"))
    follower = launch("events", "-f", "--json")
    follower.prints('"kind": "loaded"')
    host.stop()
    assert follower.wait() == 0 and "has ended" in follower.stderr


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


def test_a_rollback_lasts_until_the_file_changes(host, greet):
    host.write("hello.py", saying("one"))
    assert "no earlier good source" in command("rollback", "hello").stderr
    path = host.write("hello.py", saying("two"))
    assert command("rollback", "hello").stdout == "hello: rolled back, generation 3 is live\n"
    assert command("reload").exit_code == 0
    assert greet() == ["one"] and "two" in path.read_text()
    assert "rolled back" in command("status").stdout
    host.write("hello.py", saying("three"))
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


def test_install_goes_into_the_program_s_environment(launch, tmp_path):
    venv.create(tmp_path / "env", symlinks=True)
    python = tmp_path / "env/bin/python"
    [site] = tmp_path.glob("env/lib/*/site-packages")
    write(site / "outer.pth", f"{ROOT}\n{sysconfig.get_path('purelib')}\n")
    make_wheel(tmp_path / "wheels")
    write(tmp_path / "app.py", APP)
    block = '# /// script\n# dependencies = ["tiny-need>=1"]\n# ///\nimport tiny_need'
    write(tmp_path / "plugins/heavy.py", saying("hi", block))
    program = launch("serve", "app:main", command=[python, "-m", "hotplug"])
    processes(1, program.explain)
    planned = command("install", "heavy", "--dry-run").stdout
    assert planned == f"{python} -m pip install 'tiny-need>=1'\n"
    env = {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(tmp_path / "wheels")}
    result = run("install", "heavy", cwd=tmp_path, env=env)
    assert (result.returncode, result.stdout) == (0, "heavy: generation 1 is live\n"), result.stderr
    assert (site / "tiny_need.py").exists()
    assert "needs nothing" in command("install", "heavy").stdout


def test_install_explains_a_need_that_it_cannot_meet(host):
    host.write("heavy.py", '# /// script\n# [tool.hotplug]\n# env = ["HOTPLUG_X"]\n# ///')
    result = command("install", "heavy")
    assert result.exit_code == 1 and "HOTPLUG_X" in result.stderr


@pytest.mark.parametrize("target", ["app:main", "app:api", "app", "app.py", "-m app"])
def test_check_loads_plugins_and_runs_nothing(tmp_path, target):
    rest = "def api(environ, respond): ...\nprint('imported')\nif __name__ == '__main__': main()"
    write(tmp_path / "app.py", APP + rest)
    job = "import app, hotplug\n@hotplug.background\ndef job(stop): print('running')"
    write(tmp_path / "plugins/hello.py", saying("hi", job))
    result = run("check", *target.split(), "--json", cwd=tmp_path)
    assert (result.returncode, result.stderr) == (0, "imported\n")
    assert json.loads(result.stdout)["hosts"][0]["plugins"][0]["hooks"] == ["greet"]


@pytest.mark.parametrize(
    ("source", "said"),
    [
        ("x = (", "never closed"),
        (saying("hi").replace("def greet", "def gret"), "did you mean 'greet'"),
        (saying("hi").replace("(name)", "(nmae)"), "nmae"),
        ("import hotplug\n@hotplug.around('wave:opne')\ndef f(call): ...", "opne"),
        (None, "does not exist"),
    ],
)
def test_check_fails_on_a_problem(tmp_path, source, said):
    write(tmp_path / "app.py", APP)
    if source:
        write(tmp_path / "plugins/hello.py", source)
    result = run("check", "app:main", cwd=tmp_path)
    assert result.returncode == 1 and said in result.stdout


ADOPTED = """
import pluggy
class Specs:
    @pluggy.HookspecMarker("shop")
    def price(self, item, rate): "The price."
manager = pluggy.PluginManager("shop")
manager.add_hookspecs(Specs)
"""


def test_new_and_check_know_adopted_hooks(launch, tmp_path):
    write(tmp_path / "app.py", APP + ADOPTED)
    launch("serve", "app:main", "--adopt", "shop").prints("running")
    assert command("new", "sale", "--hook", "price").exit_code == 0
    assert command("reload").exit_code == 0
    assert "not called since it loaded: price" in command("status").stdout
    assert run("check", "app:main", "--adopt", "shop", cwd=tmp_path).returncode == 0
    path = tmp_path / "plugins/sale.py"
    path.write_text(path.read_text().replace("def price(item, rate)", "def prise(item)"))
    result = run("check", "app:main", "--adopt", "shop", cwd=tmp_path)
    assert result.returncode == 1 and "did you mean 'price'" in result.stdout


def test_new_writes_what_the_running_program_can_load(host, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    @host.hookpoint(name="on-save")
    async def saved(path, /, mode=1, *, force=False): ...

    assert command("new", "audit", "--hook", "on-save").exit_code == 0
    written = (host.folder / "audit.py").read_text()
    assert "async def answer_on_save(path, /, mode, *, force):" in written
    assert host.reload() and plugin(host, "audit").hooks == ["on-save"]
    assert "already has" in command("new", "audit", "--hook", "on-save").stderr
    assert "did you mean 'on-save'" in command("new", "other", "--hook", "on_save").stderr


def test_new_reads_the_source_when_nothing_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "shop/hooks.py", HOOKS + "raise SystemExit")
    write(tmp_path / "shop/broken.py", "hookpoint (")
    assert command("new", "french", "--hook", "greet").stdout == "wrote plugins/french.py\n"
    assert "def greet(name):\n    # Say hello." in (tmp_path / "plugins/french.py").read_text()
    for name in ("../up", "_helper", "a b"):
        assert command("new", name, "--hook", "greet").exit_code == 2
