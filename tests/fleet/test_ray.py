"""`--on ray:`, on a real cluster of three nodes that has a network of its own."""

import json
import os
import sys

import pytest

from support.common import HOTPLUG, answering, needs, wait_until, write
from support.operating import HOOKS

# Ray looks up its address and its cloud by contacting outside hosts. Here there are none, and
# everything in the process namespace ends with its first process.
ISOLATED = [
    "unshare",
    "--map-root-user",
    "--net",
    "--pid",
    "--fork",
    "--kill-child",
    "--mount-proc",
]
NODES = ["10.77.0.1", "10.77.0.2", "10.77.0.3"]
CLUSTER = """
set -e
ip link set lo up
ip link add name cluster type bridge
ip address add 10.77.0.1/24 dev cluster
ip link set cluster up
start="$BIN/ray start --num-cpus 1 --object-store-memory 100000000 --disable-usage-stats"
# Without fixed ports, a raylet gives up on agents that are slow to start on a busy machine.
start="$start --metrics-export-port 7001 --dashboard-agent-grpc-port 7002"
start="$start --dashboard-agent-listen-port 7003 --runtime-env-agent-port 7004"
(cd node1; HOTPLUG_RUNTIME_DIR=$SHORT/1 $start --head --node-ip-address 10.77.0.1 \\
    --include-dashboard false --temp-dir $SHORT/ray) >&2
for n in 2 3; do
    unshare --net sleep 3600 &
    while [ "$(readlink /proc/$!/ns/net)" = "$(readlink /proc/self/ns/net)" ]; do sleep 0.05; done
    ip link add name node$n type veth peer name eth0 netns $!
    ip link set node$n master cluster up
    (cd node$n; HOTPLUG_RUNTIME_DIR=$SHORT/$n nsenter --target $! --net sh -ec "
        ip link set lo up; ip address add 10.77.0.$n/24 dev eth0; ip link set eth0 up
        $start --address 10.77.0.1:6379 --node-ip-address 10.77.0.$n") >&2
done
exec $BIN/python driver.py
"""
DRIVER = """
import json, subprocess, sys, threading, time
import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

@ray.remote(max_concurrency=2)
class Counter:
    steps = 0

    def serve(self):
        from hooks import greet
        while True:
            try:
                greet()
            except ZeroDivisionError:
                pass
            time.sleep(0.01)

    def step(self):
        from hooks import greet
        self.steps += 1
        return self.steps, greet()

settings = {"PLUGINS": "plugins", "WATCH": "0", "CANARY": "50%", "TRIAL_CALLS": "10"}
env = {f"HOTPLUG_{name}": value for name, value in settings.items()}
ray.init(
    "auto",
    log_to_driver=False,
    runtime_env={"worker_process_setup_hook": "hotplug.ray.setup", "env_vars": env},
)
places = [NodeAffinitySchedulingStrategy(node["NodeID"], soft=False) for node in ray.nodes()]
actors = [Counter.options(scheduling_strategy=place).remote() for place in places]
serving = [actor.serve.remote() for actor in actors]
for line in sys.stdin:
    words = json.loads(line)
    done = subprocess.run(words or ["true"], input="", capture_output=True, text=True)
    steps = ray.get([actor.step.remote() for actor in actors])
    print(json.dumps([done.returncode, done.stdout, done.stderr, steps]))
"""


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_actors_keep_their_state_through_a_staged_release(launch, tmp_path):
    needs("ray")

    def save(result):
        for number in (1, 2, 3):
            write(tmp_path / f"node{number}/plugins/hello.py", answering(result))

    def ask(*words):
        """Run a command on the head. Return its outcome, and each actor's count and answer."""
        known = len(driver.out)
        line = json.dumps([*HOTPLUG, *words, "--on", "ray:auto"] if words else [])
        print(line, file=driver.popen.stdin, flush=True)
        wait_until(lambda: driver.out[known:] or driver.popen.poll(), 240, driver.explain)
        assert driver.out[known:], driver.explain()
        return json.loads(driver.out[-1])

    save("'one'")
    write(tmp_path / "hooks.py", HOOKS)
    write(tmp_path / "driver.py", DRIVER)
    env = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_memory_monitor_refresh_ms": "0"}
    short = os.environ["HOTPLUG_RUNTIME_DIR"]  # It holds Unix sockets.
    env |= {"SHORT": short, "BIN": os.path.dirname(sys.executable), "PYTHONPATH": str(tmp_path)}
    env |= {"RAY_ADDRESS": f"{NODES[0]}:6379", "RAY_TMPDIR": short}
    env |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": os.urandom(16).hex()}
    env |= {"RAY_raylet_start_wait_time_s": "150"}  # Three nodes share a few cores.
    driver = launch(CLUSTER, command=[*ISOLATED, "sh", "-c"], env=env)
    assert ask()[3] == [[1, ["one"]]] * 3

    save("'two'")
    code, out, errors, steps = ask("reload", "--batch", "2", "--json")
    assert code == 0, errors
    assert json.loads(out)["released"] == NODES and steps == [[2, ["two"]]] * 3

    save("'three' if 'node3' not in __file__ else 1 / 0")
    code, out, errors, steps = ask("reload", "--batch", "2", "--json")
    assert code == 1 and json.loads(out)["taken_back"] == NODES, errors
    assert json.loads(out)["failed"] == NODES[2:] and steps == [[3, ["two"]]] * 3

    code, out, errors, _ = ask("profile", "-d", "1", "--set", "idle=true", "--json")
    assert code == 0, errors
    assert json.loads(out)["machines"] == NODES and (tmp_path / "profile.html").exists()

    code, _, errors, _ = ask("status", "--host", "another")
    assert code == 1 and "left out, as the program has no process there" in errors
    assert "running on none of these machines" in errors

    code, _, errors, _ = ask("status", "--remote-command", "/absent/hotplug")
    assert code == 1 and f"{', '.join(NODES)}: cannot run /absent/hotplug there" in errors
