"""Each way to install gives a working product outside the checkout. These use the package index."""

import json
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.version import Version

from support.common import ROOT, run, saying, write

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]
UV = Path(sys.executable).with_name("uv")
APP = """
import hotplug

@hotplug.hookpoint
def greet(name): ...

def main():
    shown = None
    while True:
        if shown != (shown := greet("world")):
            print(shown)
"""
USING_DEPENDENCIES = [
    "cli/test_authoring.py",
    "cli/test_commands.py",
    "cli/test_inspecting_commands.py",
    "cli/test_profile_commands.py",
    "cli/test_serve.py",
    "cli/test_tuning_commands.py",
    "configuration/test_conversion.py",
    "control/test_runtime_folder.py",
    "extensions/test_adoption_packages.py",
    "extensions/test_adoption_swaps.py",
    "hooks/test_against_pluggy.py",
    "metrics/test_metrics.py",
    "reload/test_needs.py",
    "reload/test_needs_and_installers.py",
    "rescue/test_attach.py::test_attach_wraps_a_function_and_detach_undoes_it",
    "security/test_encrypted_plugins.py",
    "sources/test_entry_points.py",
    "sources/test_install_layouts.py",
    "sources/test_other_systems.py",
    "sources/test_watching.py",
    "web/test_mounts.py",
]


def succeed(*command, cwd=None):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree, committed to a repository of its own, and built."""
    folder = tmp_path_factory.mktemp("source") / "hotplug"
    shutil.copytree(ROOT, folder, ignore=shutil.ignore_patterns(".venv*", ".git", "build", "dist"))
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for step in (["init"], ["add", "."], ["commit", "--message", "All"]):
        succeed(*git, *step, cwd=folder)
    succeed(UV, "build", "--python", sys.executable, cwd=folder)
    return folder


@pytest.fixture
def programs(tmp_path):
    """The `bin` folder of a fresh environment."""
    succeed(sys.executable, "-m", "venv", tmp_path / "env")
    return tmp_path / "env" / "bin"


@pytest.mark.parametrize("form", ["*.tar.gz", "*.whl", "git"])
def test_it_installs_reloads_and_profiles(form, repository, programs, launch, tmp_path):
    source = (
        f"git+{repository.as_uri()}" if form == "git" else next(repository.glob(f"dist/{form}"))
    )
    succeed(programs / "pip", "install", source)
    assert next(programs.parent.glob("lib/*/site-packages/hotplug/py.typed"))
    hotplug = [programs / "hotplug"]
    write(tmp_path / "app.py", APP)
    hello = write(tmp_path / "plugins/hello.py", saying("one"))
    served = launch("serve", "app:main", command=hotplug)
    served.prints("['one']")
    write(hello, "def (")
    served.logs("generation 1 keeps serving")
    write(hello, saying("two"))
    served.prints("['two']")

    done = run("profile", "-d", 1, "-o", "out", command=hotplug, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    page = (tmp_path / "out/profile.html").read_text()
    for part in ("page.js", "page.css"):
        assert (ROOT / "hotplug/instruments/profile/formats" / part).read_text().strip() in page
    assert "app.py" in page

    hello.unlink()
    served.prints("[]")
    assert served.out == ["['one']", "['two']", "[]"]


def test_the_lowest_versions_that_are_allowed(repository, programs):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    floors = {
        Requirement(text).name: re.search(r">=([\d.]+)", text)[1]
        for text in project["dependencies"] + project["optional-dependencies"]["age"]
    }
    install = [UV, "pip", "install", "--compile-bytecode", "--python", programs / "python"]
    tools = ["editables", "hatchling", "hypothesis", "numpy", "pytest", "pytest-timeout", "uv"]
    tools += ["fastapi", "flask", "httpx"]
    pins = [f"{name}=={version}" for name, version in floors.items()]
    succeed(*install, f"{repository}[age]", *pins, *tools, "setuptools>=70.1")
    listed = json.loads(succeed(programs / "pip", "list", "--format", "json"))
    installed = {each["name"].replace("_", "-"): Version(each["version"]) for each in listed}
    assert {name: installed[name] for name in floors} == {n: Version(v) for n, v in floors.items()}

    files = [f"tests/{name}" for name in USING_DEPENDENCIES]
    succeed(programs / "pytest", "-q", "-m", "not slow", "--tb=short", *files, cwd=repository)
