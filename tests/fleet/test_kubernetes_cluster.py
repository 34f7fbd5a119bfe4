"""The Kubernetes example and `--on k8s:`, on a real cluster."""

import json

import pytest

from support.common import HOTPLUG, ROOT
from support.kubernetes import Cluster, fit_to_node


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_the_example_follows_its_config_map_and_obeys_commands(launch, tmp_path):
    yaml = pytest.importorskip("yaml")
    manifest = (ROOT / "examples/kubernetes/greeter.yaml").read_text()
    config_map, deployment = yaml.safe_load_all(manifest)
    cluster = Cluster(tmp_path, launch)

    def hotplug(*words):
        return cluster.run(*HOTPLUG, *words, "--on", "k8s:app=greeter")

    def both_say(text):
        logs = ("kubectl", "logs", "--tail=1", "--selector=app=greeter")
        cluster.wait_for(lambda: cluster.run(*logs).stdout.count(text) == 2)

    def ready():
        listed = cluster.run("kubectl", "get", "deployment", "greeter", "--output=json")
        return json.loads(listed.stdout)["status"].get("readyReplicas")

    def update(source):
        cluster.apply(config_map | {"data": {"hello.py": source}})

    fit_to_node(deployment["spec"]["template"]["spec"])
    cluster.apply(config_map, deployment)
    cluster.wait_for(lambda: ready() == 2)  # Both probes have passed.
    both_say("hello world")
    hosts = json.loads(hotplug("status", "--json").stdout)["hosts"]
    assert len({host["machine"] for host in hosts}) == 2 and {host["pid"] for host in hosts} == {1}

    update(config_map["data"]["hello.py"].replace("hello {", "salut {"))
    both_say("salut world")
    assert (
        hotplug("rollback", "hello", "--namespace=default", "--container=greeter").returncode == 0
    )
    both_say("hello world")

    profiled = hotplug("profile", "-d", "1", "--set", "idle=true", "-f", "chrome")
    assert "2 processes, 2 machines" in profiled.stdout
    events = json.loads((tmp_path / "profile.trace.json").read_text())["traceEvents"]
    assert len({event["pid"] for event in events}) == 2
    assert "cannot run absent there" in hotplug("status", "--remote-command", "absent").stderr

    update("def broken(:")
    cluster.wait_for(lambda: hotplug("health", "--json").stdout.count('"kind": "stale"') == 2)
    assert hotplug("health", "--ready").returncode == 0 and ready() == 2
