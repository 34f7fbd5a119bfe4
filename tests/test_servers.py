"""Real servers on loopback, Ray in a network namespace, and the Kubernetes example."""

import http.client
import json
import os
import signal
import sys

import pytest
import yaml
from operating import HOOKS, command, hosts, processes

from support import ROOT, free_port, run, saying, wait_until, write

WEB = """
import json, os
from hooks import greet
{start}

def body():
    return json.dumps([os.getpid(), greet()]).encode()

def wsgi(environ, respond):
    respond("200 OK", [])
    return [body()]

async def asgi(scope, receive, send):
    await send(dict(type="http.response.start", status=200))
    await send(dict(type="http.response.body", body=body()))
"""
GUNICORN = "gunicorn web:wsgi --workers 2 --bind 127.0.0.1:{port} --no-control-socket"
UVICORN = "uvicorn web:asgi --workers 2 --host 127.0.0.1 --port {port} --lifespan off"
JOB = "import hotplug\n@hotplug.background\ndef job(stop): stop.wait()"
PATCHED = "import gevent.monkey; gevent.monkey.patch_all()\n"
START = "import hotplug; hotplug.start()"


def get(port):
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=30)
    try:
        connection.request("GET", "/")
        return json.load(connection.getresponse())[1]
    except ConnectionError:
        return None
    finally:
        connection.close()


def all_have(field, value, count):
    return [host["plugins"][0][field] for host in hosts()] == [value] * count


@pytest.mark.parametrize(
    ("line", "start", "count"),
    [
        (GUNICORN, "", 3),
        (GUNICORN + " --preload", "", 3),
        (GUNICORN + " -k gevent", "", 3),
        (UVICORN, "", 3),
        (GUNICORN, START, 2),
        (GUNICORN + " --preload", START, 3),
        (GUNICORN + " -k gevent", START, 2),
        (GUNICORN + " -k gevent --preload", PATCHED + START, 3),
        (UVICORN, START, 2),
    ],
    ids=[
        *(f"serve-{name}" for name in ("gunicorn", "preload", "gevent", "uvicorn")),
        *(f"start-{name}" for name in ("gunicorn", "preload", "gevent", "patched", "uvicorn")),
    ],
)
def test_every_worker_of_a_web_server_follows(launch, tmp_path, line, start, count):
    write(tmp_path / "hooks.py", HOOKS)
    write(tmp_path / "web.py", WEB.format(start=start))
    write(tmp_path / "plugins/hello.py", saying("one", JOB))
    port = free_port()
    module, *arguments = line.format(port=port).split()
    if start:
        server = launch("-m", module, *arguments, command=[sys.executable])
    else:
        server = launch("serve", "-m", module, "--", *arguments)
    pids = processes(count, server.explain)
    wait_until(lambda: get(port) == ["one"], explain=server.explain)
    write(tmp_path / "plugins/hello.py", saying("two", JOB))
    wait_until(lambda: all_have("generation", 2, count), explain=lambda: (hosts(), server.stderr))
    assert [get(port) for _ in range(6)] == [["two"]] * 6
    assert command("rollback", "hello").exit_code == 0
    assert [get(port) for _ in range(6)] == [["one"]] * 6
    os.kill(pids[-1], signal.SIGKILL)
    wait_until(lambda: pids[-1] not in processes(count, server.explain))
    wait_until(lambda: all_have("rolled_back", True, count), explain=hosts)
    assert server.end() == 0, server.stderr
    assert "Traceback" not in server.stderr and "internal error" not in server.stderr


TASKS = """
import celery
from hooks import greet
{start}
folders = dict(data_folder_in="queue", data_folder_out="queue", control_folder="queue/control")
app = celery.Celery("tasks", broker="filesystem://localhost", broker_transport_options=folders)

@app.task
def record(path):
    with open(path, "w") as file:
        file.write(repr(greet()))
"""


@pytest.mark.parametrize("start", ["", START], ids=["serve", "start"])
def test_every_process_of_a_celery_worker_follows(launch, tmp_path, start):
    write(tmp_path / "hooks.py", HOOKS)
    write(tmp_path / "tasks.py", TASKS.format(start=start))
    write(tmp_path / "plugins/hello.py", saying("one"))
    (tmp_path / "queue").mkdir()
    arguments = ["-A", "tasks", "worker", "--pool=prefork", "-c2", "--without-mingle"]
    if start:
        worker = launch("-m", "celery", *arguments, command=[sys.executable])
    else:
        worker = launch("serve", "-m", "celery", "--", *arguments)
    processes(3, worker.explain)
    write(tmp_path / "plugins/hello.py", saying("two"))
    wait_until(lambda: all_have("generation", 2, 3), explain=worker.explain)
    run("-c", "import tasks; tasks.record.delay('out')", cwd=tmp_path, command=[sys.executable])
    out = tmp_path / "out"
    wait_until(lambda: out.exists() and out.read_text() == "['two']", 60, worker.explain)
    assert worker.end() == 0, worker.stderr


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

    def step(expected):
        print(file=driver.popen.stdin, flush=True)
        driver.has_printed(repr([expected] * 2), 180)

    step((1, ["one"]))
    write(tmp_path / "plugins/hello.py", saying("two"))
    wait_until(lambda: sum(host["plugins"][0]["generation"] == 2 for host in hosts()) >= 2)
    step((2, ["two"]))
    assert command("disable", "hello", "--host", "actors").exit_code == 0
    step((3, []))


def test_the_kubernetes_example_follows_its_config_map(launch, tmp_path):
    """The volumes are laid out and updated as the kubelet does it. No cluster is involved."""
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


def test_a_link_that_is_re_pointed_as_by_git_sync_is_followed(launch, tmp_path):
    folder = tmp_path / "current/plugins"
    program = launch("serve", "app:main", "-p", folder, cwd=ROOT / "examples/greeter")
    program.prints("[]")
    for revision in ("one", "two"):
        write(tmp_path / f".worktrees/{revision}/plugins/hello.py", saying(revision))
        (tmp_path / "next").symlink_to(f".worktrees/{revision}")
        (tmp_path / "next").rename(tmp_path / "current")
        program.prints(revision)
