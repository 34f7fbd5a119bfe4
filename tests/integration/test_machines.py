"""Many machines: Ray in a network namespace, and the volumes of Kubernetes."""

import os
import sys

import pytest

from support.common import ROOT, saying, wait_until, write
from support.operating import HOOKS, command, hosts

DRIVER = """
import os, socket, sys
assert [name for _, name in socket.if_nameindex()] == ["lo"], "Ray must not reach a network"
import hotplug.ray, ray

@ray.remote(num_cpus=0)
class Counter:
    count = 0

    def step(self):
        from hooks import greet
        self.count += 1
        return self.count, greet()

ray.init(
    address="local",
    num_cpus=1,
    include_dashboard=False,
    object_store_memory=100 << 20,
    _temp_dir=sys.argv[1],
    runtime_env={"worker_process_setup_hook": hotplug.ray.setup_hook("plugins", name="actors")},
)
actors = [Counter.remote() for _ in range(2)]
for line in sys.stdin:
    if line == "replace\\n":
        for actor in actors:
            ray.kill(actor)
        actors = [Counter.remote() for _ in range(2)]
    print(ray.get([actor.step.remote() for actor in actors]))
ray.shutdown()
"""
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


@pytest.mark.slow
@pytest.mark.timeout(400)
def test_ray_actors_keep_their_state_while_plugins_reload(launch, tmp_path):
    write(tmp_path / "hooks.py", HOOKS)
    write(tmp_path / "driver.py", DRIVER)
    write(tmp_path / "plugins/hello.py", saying("one"))
    shell = ["sh", "-c", 'ip link set lo up && exec "$@"', "sh", sys.executable]
    short = os.path.join(os.environ["HOTPLUG_RUNTIME_DIR"], "ray")  # it holds Unix sockets
    env = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_memory_monitor_refresh_ms": "0"}
    driver = launch("driver.py", short, command=[*ISOLATED, *shell], env=env)

    def step(expected, line=""):
        print(line, file=driver.popen.stdin, flush=True)
        driver.has_printed(repr([expected] * 2), 180)

    step((1, ["one"]))
    write(tmp_path / "plugins/hello.py", saying("two"))
    wait_until(lambda: sum(host["plugins"][0]["generation"] == 2 for host in hosts()) >= 2)
    step((2, ["two"]))
    assert command("disable", "hello", "--host", "actors").exit_code == 0
    step((3, []))
    step((1, []), "replace")


@pytest.mark.long
def test_the_kubernetes_example_follows_its_config_map(launch, tmp_path):
    """The volumes are laid out and updated as the kubelet does it. No cluster is involved."""
    yaml = pytest.importorskip("yaml")
    example = ROOT / "examples/kubernetes"
    config_map, deployment = yaml.safe_load_all((example / "greeter.yaml").read_text())
    pod = deployment["spec"]["template"]["spec"]
    [container] = pod["containers"]
    mounts = {mount["name"]: mount for mount in container["volumeMounts"]}
    assert "subPath" not in mounts["plugins"]
    assert pod["volumes"][0]["configMap"]["name"] == config_map["metadata"]["name"]
    volume = tmp_path / "volume"

    def project(version, files):
        for name, source in files.items():
            write(volume / version / name, source)
        (volume / "..data_tmp").symlink_to(version)
        (volume / "..data_tmp").rename(volume / "..data")
        for name in files.keys() - set(os.listdir(volume)):
            (volume / name).symlink_to(f"..data/{name}")

    project("..1", config_map["data"])
    words = [
        str(volume) if w == mounts["plugins"]["mountPath"] else w for w in container["command"]
    ]
    program = launch(*words[1:], cwd=ROOT / "examples/greeter")
    program.prints("hello world")
    project(
        "..2", {name: s.replace("hello {", "salut {") for name, s in config_map["data"].items()}
    )
    program.prints("salut world")
    project("..3", dict.fromkeys(config_map["data"], "def broken(:"))
    program.logs("keeps serving")
    probes = [container[name]["exec"]["command"][1:] for name in ("startupProbe", "readinessProbe")]
    assert [launch(*words).wait() for words in (*probes, ["health"])] == [0, 0, 1]
    program.end()
    assert [launch(*words).wait() for words in probes] == [1, 1]


@pytest.mark.long
def test_a_link_that_is_re_pointed_as_by_git_sync_is_followed(launch, tmp_path):
    folder = tmp_path / "current/plugins"
    program = launch("serve", "app:main", "-p", folder, cwd=ROOT / "examples/greeter")
    program.prints("[]")
    for revision in ("one", "two"):
        write(tmp_path / f".worktrees/{revision}/plugins/hello.py", saying(revision))
        (tmp_path / "next").symlink_to(f".worktrees/{revision}")
        (tmp_path / "next").rename(tmp_path / "current")
        program.prints(revision)
