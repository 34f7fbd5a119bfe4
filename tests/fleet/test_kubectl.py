"""`--on k8s:`, against a stand-in for kubectl that follows its documented output and exit codes."""

import json
import os
import sys

import pytest

from support.common import saying, write
from support.fleet import Machine, as_json, script
from support.operating import command

KUBECTL = """
import argparse, json, os, subprocess, sys

parser = argparse.ArgumentParser(allow_abbrev=False)
parser.add_argument("words", nargs="+")
parser.add_argument("-i", action="store_true")
parser.add_argument("--namespace", default="default")
for flag in ("--selector", "--output", "--container"):
    parser.add_argument(flag)
own = sys.argv[1 : sys.argv.index("--")] if "--" in sys.argv else sys.argv[1:]
given, folder = parser.parse_intermixed_args(own), os.path.dirname(__file__)
pods = json.load(open(f"{folder}/pods.json"))
if given.namespace == "secret":
    sys.exit('Error from server (Forbidden): pods is forbidden: User "dev" cannot list resource')
pods = [pod for pod in pods if pod["metadata"]["namespace"] == given.namespace]
if given.words == ["get", "pods"] and given.output == "json":
    key, _, value = given.selector.partition("=")
    items = [pod for pod in pods if pod["metadata"]["labels"].get(key) == value]
    print(json.dumps({"apiVersion": "v1", "kind": "List", "items": items}))
    sys.exit()
verb, name = given.words
assert verb == "exec"
if not os.path.isdir(f"{folder}/{name}"):
    sys.exit(f'Error from server (NotFound): pods "{name}" not found')
if given.container is None:
    print('Defaulted container "app" out of: app, metrics', file=sys.stderr)
elif given.container != "app":
    sys.exit(f"Error from server (BadRequest): container {given.container} is not valid for pod")
words = sys.argv[sys.argv.index("--") + 1 :]
runtime = f"{os.environ['HOTPLUG_RUNTIME_DIR']}/{name}"
env = os.environ | {"PATH": f"{folder}/{name}/bin", "HOTPLUG_RUNTIME_DIR": runtime}
try:
    code = subprocess.call(words, env=env, stdin=None if given.i else subprocess.DEVNULL)
except FileNotFoundError:
    sys.exit(f'error: OCI runtime exec failed: "{words[0]}": executable file not found in $PATH')
if code:
    print(f"command terminated with exit code {code}", file=sys.stderr)
sys.exit(code)
"""
SHOP = ("--on", "k8s:app=shop", "--namespace", "prod")


def pod(name, app="shop", phase="Running", **metadata):
    metadata |= {"name": name, "namespace": "prod", "labels": {"app": app}}
    return {"metadata": metadata, "status": {"phase": phase}}


@pytest.fixture
def cluster(tmp_path, monkeypatch, launch):
    kubectl = write(tmp_path / "kubectl.py", KUBECTL)
    script(tmp_path / "bin/kubectl", f'exec {sys.executable} -S {kubectl} "$@"')
    monkeypatch.setenv("PATH", f"{tmp_path}/bin:{os.environ['PATH']}")
    return lambda *pods: write(tmp_path / "pods.json", json.dumps(pods))


def test_the_running_pods_of_a_selector_are_released_and_rolled_back(cluster, tmp_path, launch):
    leaving = pod("shop-d", deletionTimestamp="2025-01-01T00:00:00Z")
    cluster(pod("shop-a"), pod("shop-b"), pod("shop-c", phase="Pending"), leaving, pod("db", "db"))
    pods = [Machine(tmp_path / name, launch) for name in ("shop-a", "shop-b")]
    for each in pods:
        each.serve("--no-watch")
    for each in pods:
        each.says("one")
        each.save(saying("two"))
    assert as_json("reload", "--batch", "1", *SHOP)["released"] == ["shop-a", "shop-b"]
    for each in pods:
        each.says("two")
    assert command("rollback", "hello", *SHOP, "--container", "app").exit_code == 0
    for each in pods:
        each.says("one")


def test_pods_that_fail_are_named(cluster, tmp_path, launch):
    cluster(pod("gone"), pod("bare"), pod("old"))
    (tmp_path / "bare").mkdir()
    Machine(tmp_path / "old", launch).has_hotplug("echo \"No such command 'relay'.\" >&2; exit 2")
    result = command("status", *SHOP)
    assert result.exit_code == 1
    assert 'gone: cannot be reached (Error from server (NotFound): pods "gone"' in result.stderr
    assert "bare: cannot run hotplug there" in result.stderr
    assert "old: its hotplug is too old" in result.stderr
    assert "container --x is not valid" in command("status", *SHOP, "--container=--x").stderr


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--on k8s:app=shop", "no running pod fits 'app=shop'"),
        ("--on k8s:--all-namespaces --namespace prod", "no running pod fits '--all-namespaces'"),
        ("--on k8s:app=shop --namespace secret", "cannot list the pods (Error from server (Forb"),
        ("--on k8s:app=shop --namespace prod", "is not a list of pods"),
    ],
)
def test_pods_that_cannot_be_listed(cluster, words, message):
    cluster(pod("--kubeconfig=x"))
    result = command("status", *words.split())
    assert result.exit_code == 1 and message in result.stderr
