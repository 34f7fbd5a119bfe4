"""Stock tox, llm and pytest under `hotplug serve --adopt`."""

import shutil
import sys

import pytest

from support.common import run, write
from support.published import fetch

pytestmark = pytest.mark.process

NOTE = """\
from tox.plugin import impl

@impl
def tox_before_run_commands(tox_env):
    print("NOTE one", tox_env.name)
"""
EDIT = """\
import pathlib
path = pathlib.Path("plugins/note.py")
path.write_text(path.read_text().replace("one", "two"))
"""
TOX_INI = f"""\
[tox]
env_list = a, b
[testenv]
skip_install = true
pass_env = HOTPLUG_*
allowlist_externals = *
commands =
    python edit.py
    {sys.executable} -m hotplug reload note
[testenv:b]
runner = ignore_env_name_mismatch
"""
WAVE = """\
import llm
{}

@llm.hookimpl
def register_commands(cli):
    @cli.command()
    def wave():
        print("waved")
"""


@pytest.mark.slow
def test_tox_which_empties_its_manager_before_it_fills_it(tmp_path):
    site = fetch(tmp_path / "site", "tox-ignore-env-name-mismatch")
    write(tmp_path / "plugins/note.py", NOTE)
    shutil.copy(site / "tox_ignore_env_name_mismatch.py", tmp_path / "plugins")
    write(tmp_path / "edit.py", EDIT)
    write(tmp_path / "tox.ini", TOX_INI)
    env = {"VIRTUALENV_NO_SEED": "1", "VIRTUALENV_OVERRIDE_APP_DATA": str(tmp_path / "data")}
    no_pip = "--no-list-dependencies"  # Under CI=true tox would run pip, which is not seeded.
    done = run("serve", "--adopt", "tox", "tox", "--", no_pip, cwd=tmp_path, env=env)
    assert done.returncode == 0, done.stdout + done.stderr
    notes = [line for line in done.stdout.splitlines() if line.startswith("NOTE")]
    assert notes == ["NOTE one a", "NOTE two b"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "imports"), [(["llm"], ""), (["llm"], "import llm.cli"), (["-m", "llm"], "")]
)
def test_llm_which_collects_commands_as_it_is_imported(tmp_path, target, imports):
    write(tmp_path / "plugins/greet.py", WAVE.format(imports))
    env = {"LLM_USER_PATH": str(tmp_path / "llm")}
    done = run("serve", "--adopt", "llm", *target, "--", "wave", cwd=tmp_path, env=env)
    assert done.stdout == "waved\n", done.stderr


def run_pytest(folder):
    write(folder / "pytest.ini", "[pytest]\nfilterwarnings = error\n")
    write(folder / "test_it.py", "def test_it(): pass\n")
    return run("serve", "--adopt", "pytest", "pytest", "--", "test_it.py", cwd=folder)


def test_pytest_with_warnings_as_errors_calls_unmarked_functions(tmp_path):
    source = (
        "def pytest_addoption(parser): parser.addoption('--colour-of', default='teal')\n"
        "def pytest_report_header(config): return 'colour: ' + config.option.colour_of\n"
        "def pytest_runtest_logreport(report): print('<' + report.when + '>')\n"
    )
    write(tmp_path / "plugins/header.py", source)
    done = run_pytest(tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "colour: teal" in done.stdout
    assert "<call>" in done.stdout


def test_a_fixture_in_a_hot_plugin_is_reported(tmp_path):
    source = "import pytest\n@pytest.fixture(autouse=True)\ndef database(): ...\n"
    write(tmp_path / "plugins/fixtures.py", source)
    assert "move database to a conftest.py" in run_pytest(tmp_path).stderr
