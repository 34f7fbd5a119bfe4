"""What a server's first process, which never imports the app, learns from its workers."""

import os
import signal

import pytest

from support.common import free_port, saying, wait_until, write
from support.operating import HOOKS, command, hosts, processes
from support.servers import GUNICORN, UVICORN, WEB, all_answer, all_have

both_servers = pytest.mark.parametrize("line", [GUNICORN, UVICORN], ids=["gunicorn", "uvicorn"])
KILLS_WORKERS = """
import os, hotplug
@hotplug.background
def job(stop):
    if os.getpid() != os.getpgrp():
        os._exit(70)
"""


@pytest.fixture
def serve(launch, tmp_path):
    def start(line, plugin, *flags):
        write(tmp_path / "hooks.py", HOOKS)
        write(tmp_path / "web.py", WEB.format(start=""))
        write(tmp_path / "plugins/hello.py", plugin)
        port = free_port()
        module, *arguments = line.format(port=port).split()
        return launch("serve", *flags, "-m", module, "--", *arguments), port

    return start


def with_parameter(name, text):
    return saying(text).replace("greet(name)", f"greet({name})")


def replace_workers(server, old):
    for pid in old:
        os.kill(pid, signal.SIGKILL)
    wait_until(lambda: not set(old) & set(processes(3, server.explain)))


@pytest.mark.long
@both_servers
def test_it_judges_a_wrong_signature_as_its_workers_do(serve, tmp_path, line):
    server, port = serve(line, saying("one"))
    all_answer(port, ["one"], server)
    wait_until(lambda: all_have("hooks", ["greet"], 3), explain=hosts)
    write(tmp_path / "plugins/hello.py", saying("two"))
    assert command("reload").exit_code == 0
    for wrong in ("nam", "nme"):
        write(tmp_path / "plugins/hello.py", with_parameter(wrong, "bad"))
        assert command("reload").exit_code == 1
        assert all_have("state", "stale", 3)
    replace_workers(server, processes(3)[1:])
    all_answer(port, ["two"], server)
    wait_until(lambda: all_have("state", "stale", 3), explain=hosts)
    assert command("rollback", "hello").exit_code == 0
    all_answer(port, ["one"], server)
    assert len({host["plugins"][0]["sha256"] for host in hosts()}) == 1


def test_a_deployment_may_change_a_signature_together_with_a_required_plugin(serve, tmp_path):
    server, port = serve(GUNICORN, saying("one"), "--require", "hello")
    all_answer(port, ["one"], server)
    wait_until(lambda: all_have("hooks", ["greet"], 3), explain=hosts)
    old = processes(3)[1:]
    write(tmp_path / "hooks.py", HOOKS.replace("name:", "person:"))
    write(tmp_path / "plugins/hello.py", with_parameter("person", "two"))
    assert command("reload").exit_code == 1
    server.popen.send_signal(signal.SIGHUP)
    wait_until(lambda: not set(old) & set(processes(3, server.explain)))
    all_answer(port, ["two"], server)
    wait_until(lambda: all_have("state", "live", 3), explain=hosts)


@pytest.mark.long
@pytest.mark.parametrize(
    ("line", "plugin", "code"),
    [
        (UVICORN, "import os\nif os.getpid() != os.getpgrp(): os._exit(70)", 70),
        pytest.param(GUNICORN, KILLS_WORKERS, 70, marks=pytest.mark.slow),
    ],
    ids=["uvicorn", "gunicorn"],
)
def test_no_plugin_is_live_while_every_worker_dies(serve, tmp_path, line, plugin, code):
    server, port = serve(line, saying("one", plugin))
    server.logs("its workers keep dying", 60)
    # On a busy machine, uvicorn itself kills a worker that is slow to start.
    wait_until(lambda: f"exit code {code}" in str(hosts()[0]["problems"]), 60, hosts)
    assert hosts()[0]["plugins"][0]["state"] == "failed"
    health = command("health")
    assert health.exit_code == 1 and "keep dying" in health.stdout
    ready = command("health", "--ready")
    assert ready.exit_code == 1 and "no worker survives" in ready.stdout
    result = command("reload")
    assert result.exit_code == 1 and "keep dying" in result.stderr
    write(tmp_path / "plugins/hello.py", saying("two"))
    assert command("reload").exit_code == 0
    all_answer(port, ["two"], server)
    assert all_have("state", "live", 3) and not hosts()[0]["problems"]
    assert command("health", "--ready").exit_code == 0
