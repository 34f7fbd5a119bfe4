"""The runtime folder: who may use it, and what is left in it."""

import os
import shutil
import signal
import stat
import subprocess
import sys
from pathlib import Path

import pytest

from hotplug.control import client, sockets
from hotplug.control.server import server

from support.common import run, stays, wait_until, write
from support.operating import APP, command, hosts, processes, runtime_files


def test_only_the_owner_can_reach_the_socket(make_host, tmp_path, monkeypatch):
    monkeypatch.setenv("HOTPLUG_RUNTIME_DIR", str(tmp_path / "run"))
    make_host().start()
    modes = {p.suffix: stat.S_IMODE(p.stat().st_mode) for p in (tmp_path / "run").iterdir()}
    assert modes == {".sock": 0o600, ".json": 0o600}
    assert stat.S_IMODE((tmp_path / "run").stat().st_mode) == 0o700


def test_a_folder_of_another_user_is_refused(make_host, logged, monkeypatch):
    user = os.geteuid()
    monkeypatch.setattr(os, "geteuid", lambda: user + 1)
    assert make_host().start().is_running
    assert len(logged) == 1 and "belongs to another user" in logged[0]
    assert runtime_files() == []
    assert "belongs to another user" in command("ps").stderr


def test_a_folder_that_others_can_write_to_is_refused(make_host, logged):
    os.chmod(os.environ["HOTPLUG_RUNTIME_DIR"], 0o777)
    make_host().start()
    assert "chmod 700" in logged[0]
    assert runtime_files() == []


@pytest.mark.process
def test_without_a_socket_the_program_runs_with_one_warning(tmp_path):
    write(tmp_path / "app.py", "import os\nif os.fork(): os.wait(); print('ran')")
    env = {"HOTPLUG_RUNTIME_DIR": str(tmp_path / "app.py" / "run")}
    result = run("serve", "app.py", cwd=tmp_path, env=env)
    assert (result.returncode, result.stdout) == (0, "ran\n")
    assert result.stderr.count("no control socket") == 1


def test_control_can_be_switched_off(make_host):
    make_host(control=False).start()
    assert runtime_files() == []


def test_the_usual_folder_is_the_user_s_runtime_folder(launch, tmp_path):
    (tmp_path / "xdg").mkdir(0o700)
    env = {"HOTPLUG_RUNTIME_DIR": "", "XDG_RUNTIME_DIR": str(tmp_path / "xdg")}
    env["TMPDIR"] = str(tmp_path)
    write(tmp_path / "app.py", APP)
    launch("serve", "app:main", env=env)
    wait_until(lambda: list(tmp_path.glob("xdg/hotplug/*.json")))
    assert "app:main" in run("ps", cwd=tmp_path, env=env).stdout


@pytest.mark.parametrize("has_proc", [True, False])
def test_a_long_path_works(make_host, tmp_path, monkeypatch, has_proc):
    monkeypatch.setenv("HOTPLUG_RUNTIME_DIR", str(tmp_path / ("deep" * 50) / ("er" * 100)))
    if not has_proc:
        isdir = os.path.isdir
        monkeypatch.setattr(os.path, "isdir", lambda p: "/proc" not in str(p) and isdir(p))
    make_host().start()
    assert [host["pid"] for host in hosts()] == [os.getpid()]


@pytest.mark.parametrize("by", ["command", "next host"])
def test_a_killed_host_s_files_are_cleared(launch, make_host, tmp_path, by):
    write(tmp_path / "app.py", APP)
    program = launch("serve", "app:main")
    processes(1)
    program.end(signal.SIGKILL)
    assert len(runtime_files()) == 2
    command("ps") if by == "command" else make_host().start().stop()
    assert runtime_files() == []


@pytest.mark.process
def test_a_socket_whose_host_died_before_its_card_is_cleared():
    with subprocess.Popen([sys.executable, "-c", ""]) as dead:
        pass
    folder = os.environ["HOTPLUG_RUNTIME_DIR"]
    sockets.listen(f"{folder}/{dead.pid}-00000000.sock").close()
    write(Path(folder, "notes.json"), "{}")
    assert command("ps").exit_code == 1
    assert runtime_files() == ["notes.json"]


@pytest.mark.parametrize("lost", ["*.sock", "*.json", "the folder"])
def test_deleted_files_are_put_back(make_host, monkeypatch, lost):
    monkeypatch.setattr(server, "_IDLE", 0.05)
    host = make_host().start()
    before, folder = client.programs(), Path(os.environ["HOTPLUG_RUNTIME_DIR"])
    if lost == "the folder":
        shutil.rmtree(folder.rename(f"{folder}.old"))
    else:
        next(folder.glob(lost)).unlink()
    wait_until(lambda: len(list(folder.glob("*.[sj][os]*"))) == 2)
    assert client.programs() == before and len(hosts()) == 1
    host.stop()
    stays(lambda: runtime_files() == [], 0.2)


def test_an_unsafe_spare_folder_is_not_used_and_hides_no_program(launch, tmp_path):
    (tmp_path / "xdg").mkdir(0o700)
    spare = tmp_path / f"runtime-{os.geteuid()}"
    (spare / "hotplug").mkdir(0o700, parents=True)
    spare.chmod(0o777)
    env = {"HOTPLUG_RUNTIME_DIR": "", "XDG_RUNTIME_DIR": str(tmp_path / "xdg")}
    env["TMPDIR"] = str(tmp_path)
    assert f"can write to the runtime folder {spare};" in run("ps", cwd=tmp_path, env=env).stderr
    write(tmp_path / "app.py", APP)
    launch("serve", "app:main", env=env).prints("running")
    assert "app:main" in run("ps", cwd=tmp_path, env=env).stdout
