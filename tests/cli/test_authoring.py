"""`check` and `new`."""

import json

import pytest

from support.common import plugin, run, saying, write
from support.operating import APP, HOOKS, command


@pytest.mark.process
@pytest.mark.parametrize("target", ["app:main", "app:api", "app", "app.py", "-m app"])
def test_check_loads_plugins_and_runs_nothing(tmp_path, target):
    rest = "def api(environ, respond): ...\nprint('imported')\nif __name__ == '__main__': main()"
    write(tmp_path / "app.py", APP + rest)
    job = "import app, hotplug\n@hotplug.background\ndef job(stop): print('running')"
    write(tmp_path / "plugins/hello.py", saying("hi", job))
    result = run("check", *target.split(), "--json", cwd=tmp_path)
    assert (result.returncode, result.stderr) == (0, "imported\n")
    assert json.loads(result.stdout)["hosts"][0]["plugins"][0]["hooks"] == ["greet"]


@pytest.mark.process
@pytest.mark.parametrize(
    ("source", "said"),
    [
        ("x = (", "never closed"),
        (saying("hi").replace("def greet", "def gret"), "did you mean 'greet'"),
        (saying("hi").replace("(name)", "(nmae)"), "nmae"),
        ("import hotplug\n@hotplug.around('wave:opne')\ndef f(call): ...", "opne"),
        ('# /// script\n# dependencies = ["hotplug-absent"]\n# ///', "install with: "),
        (None, "does not exist"),
    ],
)
def test_check_fails_on_a_problem(tmp_path, source, said):
    write(tmp_path / "app.py", APP)
    if source:
        write(tmp_path / "plugins/hello.py", source)
    result = run("check", "app:main", cwd=tmp_path)
    assert result.returncode == 1 and said in result.stdout
    assert result.stdout.count("a folder has a problem") == (source is None) and not result.stderr
    assert "hotplug install" not in result.stdout  # which needs a running program


@pytest.mark.process
def test_check_does_not_pass_a_target_that_exits_first(tmp_path):
    write(tmp_path / "app.py", "raise SystemExit(0)")
    result = run("check", "app.py", cwd=tmp_path)
    assert result.returncode == 1 and "nothing was checked" in result.stderr


@pytest.mark.process
def test_check_needs_no_folder_for_entry_points(tmp_path):
    write(tmp_path / "app.py", APP)
    write(tmp_path / "site/extra.py", saying("hi"))
    info = tmp_path / "site/extra-1.0.dist-info"
    write(info / "METADATA", "Metadata-Version: 2.1\nName: extra\nVersion: 1.0\n")
    write(info / "entry_points.txt", "[hotplug]\nextra = extra\n")
    write(info / "INSTALLER", "pip\n")
    write(info / "RECORD", f"extra.py,,\n{info.name}/RECORD,,\n")
    result = run("check", "app:main", cwd=tmp_path, env={"PYTHONPATH": str(tmp_path / "site")})
    assert result.returncode == 0 and "extra" in result.stdout, result.stdout


@pytest.mark.process
def test_check_takes_a_program_that_starts_its_own_host(tmp_path):
    write(tmp_path / "app.py", HOOKS + "hotplug.start('rules')")
    write(tmp_path / "rules/hello.py", saying("hi"))
    result = run("check", "app", "-p", "rules", cwd=tmp_path)
    assert result.returncode == 0 and "hello" in result.stdout


ASYNC_KEEP = """
import hotplug
async def connect(): return "pool"
async def close(pool): print("closed", pool)
hotplug.keep("pool", connect, close=close)
"""
ASYNC_HOOK = "@hotplug.hookpoint\nasync def on_message(text): ...\n"


@pytest.mark.process
@pytest.mark.parametrize(
    ("app", "target", "state"),
    [
        ("async def main(): ...", "app:main", "live"),
        (ASYNC_HOOK, "app", "live"),
        (ASYNC_HOOK + "hotplug.start()", "app", "live"),
        ("def main(): ...", "app:main", "waiting"),
    ],
)
def test_check_gives_a_loop_only_where_the_program_would(tmp_path, app, target, state):
    write(tmp_path / "app.py", f"import hotplug\n{app}")
    write(tmp_path / "plugins/pool.py", ASYNC_KEEP)
    result = run("check", target, "--json", cwd=tmp_path)
    assert json.loads(result.stdout)["hosts"][0]["plugins"][0]["state"] == state
    assert result.returncode == (state != "live")
    assert ("closed pool" in result.stderr) == (state == "live")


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
    written = (tmp_path / "plugins/french.py").read_text()
    assert "def greet(name: str) -> str | None:\n    # Say hello." in written
    for name in ("../up", "_helper", "a b"):
        assert command("new", name, "--hook", "greet").exit_code == 2
