"""The commands, flags and JSON keys of the first release. Later ones may only add to them."""

import json
import re
import shutil
import subprocess

import pytest

import hotplug

pytestmark = pytest.mark.process

SERVING = """
    -m -p --plugins --app-dir --name --group --no-group --poll --no-poll --watch --no-watch
    --require --load-timeout --drain-timeout --adopt --tuning-cache --allowed-signers --identity
    --allow-world-writable --control --no-control --workers --no-workers --verbose
"""
SAMPLING = "-d --duration -r --rate --mode -o --output -f --format --clean --using --set --json"
ASKING = "--host --json"
CACHE = f"--tuning-cache -p --plugins {ASKING}"
FLAGS = {
    "serve": SERVING,
    "check": f"{SERVING} --json",
    "new": f"--hook -p --plugins {ASKING}",
    "ps": "--json",
    "status": ASKING,
    "events": f"-f --follow {ASKING}",
    "reload": ASKING,
    "rollback": ASKING,
    "disable": ASKING,
    "enable": ASKING,
    "install": f"--dry-run {ASKING}",
    "profile": f"{SAMPLING} --host",
    "record": f"{SAMPLING} {SERVING}",
    "merge": "-o --output --json",
    "trace": f"-n --count -d --duration --args --lines --slower-than --depth --libraries {ASKING}",
    "top": f"-d --duration --every --mode {ASKING}",
    "stacks": ASKING,
    "memory": f"-d --duration --trim --frames {ASKING}",
    "tune": f"-d --duration --tolerance --detailed --all -o --output --timeout {ASKING} "
    "--max-workloads",
    "cache clear": CACHE,
    "cache dump": CACHE,
    "cache show": CACHE,
    "sign": "--key --json",
}


@pytest.fixture
def lost_keys(samples, run_json, key_paths):
    """Runs a command, and returns the keys that the release printed and it does not."""
    released = json.loads((samples / "json-keys.json").read_text())

    def lost(command, *words, code=0):
        printed = run_json(*command.split(), *words, code=code)
        return set(released[command]) - key_paths(printed)

    return lost


def test_the_version_is_printed(run):
    assert hotplug.__version__ in run("--version")


@pytest.mark.parametrize("command", FLAGS)
def test_a_command_keeps_its_flags(command, run):
    text = run(*command.split(), "--help")
    headings = re.findall(r"^  (-\S+(?: \S+)*)", text, re.MULTILINE)
    assert set(FLAGS[command].split()) <= set(re.findall(r"--?[a-z][\w-]*", " ".join(headings)))


@pytest.mark.long
def test_the_operating_commands_keep_their_keys(served, lost_keys):
    assert not lost_keys("ps")
    assert not lost_keys("status")
    assert not lost_keys("events")
    assert not lost_keys("reload", code=1)
    assert not lost_keys("rollback", "hello")
    assert not lost_keys("disable", "hello")
    assert not lost_keys("enable", "hello")
    assert not lost_keys("install", "hello", "--dry-run")
    assert not lost_keys("new", "french", "--hook", "greet")
    assert not lost_keys("check", "app:main", code=1)


@pytest.mark.long
def test_the_measuring_commands_keep_their_keys(served, lost_keys):
    assert not lost_keys("profile", "-d", "0.5", "-f", "chrome")
    assert not lost_keys("merge", "profile.trace.json", "-o", "all.json")
    assert not lost_keys("trace", "greet", "-n", "1", "--args")
    assert not lost_keys("top", "-d", "1", "--every", "0.5")
    assert not lost_keys("stacks")
    assert not lost_keys("memory", "-d", "0.2", "--trim")


@pytest.mark.long
def test_the_tuning_commands_keep_their_keys(served, lost_keys):
    assert not lost_keys("tune", "double", "-d", "1")
    assert not lost_keys("cache show")
    assert not lost_keys("cache dump", "copy.json")
    assert not lost_keys("cache clear")


def test_record_keeps_its_keys(launch, samples, key_paths, tmp_path):
    (tmp_path / "job.py").write_text("import time\ntime.sleep(0.5)\n")
    process = launch("record", "--json", "job.py")
    assert process.wait() == 0
    printed, _ = json.JSONDecoder().raw_decode(process.stderr, process.stderr.index("{"))
    assert key_paths(printed) >= set(json.loads((samples / "json-keys.json").read_text())["record"])


@pytest.mark.skipif(not shutil.which("ssh-keygen"), reason="needs ssh-keygen")
def test_sign_keeps_its_keys(copy_sample, lost_keys, tmp_path):
    copy_sample("program")
    subprocess.run(["ssh-keygen", "-qt", "ed25519", "-N", "", "-f", tmp_path / "key"], check=True)
    assert not lost_keys("sign", "--key", "key")
