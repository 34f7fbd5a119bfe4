"""Fixtures that reach hotplug only as its users do."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.fixture
def samples():
    return Path(__file__).parent / "samples"


@pytest.fixture
def copy_sample(samples, tmp_path):
    """Copies the files of a sample into the test's folder, with ordinary permissions."""

    def copy(name):
        for path in (samples / name).rglob("*"):
            if path.is_file() and "__pycache__" not in path.parts:
                target = tmp_path / path.relative_to(samples / name)
                target.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(path, target)

    return copy


@pytest.fixture
def run(tmp_path):
    """Runs a command to its end in the test's folder, and returns what it printed."""

    def run(*words, code=0, command=("-m", "hotplug")):
        done = subprocess.run(
            [sys.executable, *command, *words],
            cwd=tmp_path,
            capture_output=True,
            text=True,
            timeout=120,
        )
        assert done.returncode == code, done.stdout + done.stderr
        return done.stdout

    return run


@pytest.fixture
def run_json(run):
    """Runs a command with `--json`. Of one that prints a value a line, it returns the first."""
    return lambda *words, code=0: json.JSONDecoder().raw_decode(run(*words, "--json", code=code))[0]


@pytest.fixture
def key_paths():
    """Lists every key of a JSON value, as in `hosts[].plugins[].name`."""

    def paths(value, above=""):
        if isinstance(value, list):
            return {path for item in value for path in paths(item, f"{above}[]")}
        found = set()
        for key, item in value.items() if isinstance(value, dict) else ():
            path = f"{above}.{key}".removeprefix(".")
            found |= {path} | paths(item, path)
        return found

    return paths


@pytest.fixture
def served(copy_sample, launch, tmp_path):
    """The sample program, running. Its plugin `hello` has an edit that is not yet loaded."""
    copy_sample("program")
    (tmp_path / "plugins/broken.py").write_text("x = (\n")
    process = launch("serve", "app:main", "--no-watch", "--no-group", "--tuning-cache", "won.json")
    process.has_printed("ready")
    hello = tmp_path / "plugins/hello.py"
    hello.write_text(hello.read_text().replace("hello", "hi"))
    return process
