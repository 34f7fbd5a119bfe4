"""`hotplug profile` and `hotplug record`, on real processes."""

import json
import os
import signal

import pytest

from hotplug.instruments.profile.formats import FILES

from support.common import ROOT, needs, run, wait_until, write
from support.profiles import BURNER

pytestmark = pytest.mark.process

APP = """
import hotplug

@hotplug.hookpoint
def greet(name): ...

def main():
    print("ready")
    while True:
        greet("world")
"""

WORKERS = """
import multiprocessing, sys, threading, time

def burn(seconds):
    end = time.process_time() + seconds
    while time.process_time() < end:
        pass

def in_worker():
    print("worker ready")
    while not any("instrument" in thread.name for thread in threading.enumerate()):
        burn(0.01)
    burn(float(sys.argv[2]))

if __name__ == "__main__":
    worker = multiprocessing.get_context(sys.argv[1]).Process(target=in_worker)
    worker.start()
    burn(0.2)
    worker.join()
"""


@pytest.fixture
def app(tmp_path, launch):
    write(tmp_path / "app.py", APP)
    write(tmp_path / "plugins/hot.py", BURNER.format(mark="[red]x"))
    process = launch("serve", "app:main")
    process.prints("ready")
    return process


def attached(folder):
    hosts = json.loads(run("status", "--json", cwd=folder).stdout)["hosts"]
    return [name for host in hosts for name in host["instruments"]]


@pytest.mark.long
def test_profile_prints_a_summary_and_writes_each_format(app, tmp_path):
    kinds = [word for name in FILES for word in ("-f", name)]
    done = run("profile", "-d", "0.5", "-o", "out", *kinds, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert "hot generation 1" in done.stdout and "plugins/hot.py:5" in done.stdout
    assert "# [red]x" in done.stdout
    assert all(f"wrote out/{name}" in done.stdout for name in FILES.values())
    stacks = (tmp_path / "out/profile.collapsed").read_text().splitlines()
    assert all(stack.startswith("main (") for stack in stacks)

    done = run("profile", "-d", "0.3", "-o", "out", "--clean", "--json", cwd=tmp_path)
    assert json.loads(done.stdout)["plugins"][0]["plugin"] == "hot"
    assert [name for name in os.listdir(tmp_path / "out") if name[0] != "."] == ["profile.html"]


@pytest.mark.parametrize("whom", ["command", "program"])
def test_the_results_so_far_are_written_when_either_side_is_ended(app, launch, tmp_path, whom):
    command = launch("profile", "-d", "600")
    command.logs("profiling app:main")
    command.end(signal.SIGINT) if whom == "command" else app.end()
    assert command.wait() == 0, command.explain()
    assert (tmp_path / "profile.html").exists()


def test_a_killed_command_detaches_its_instrument(app, launch, tmp_path):
    command = launch("profile", "-d", "600")
    command.logs("profiling app:main")
    assert attached(tmp_path) == ["profile"]
    command.end(signal.SIGKILL)
    wait_until(lambda: attached(tmp_path) == [])
    assert "error" not in app.stderr


def test_a_dropped_in_file_adds_an_instrument(app, tmp_path):
    source = (ROOT / "examples/instrument/plugins/gc_pauses.py").read_text()
    write(tmp_path / "plugins/gc_pauses.py", source)
    app.logs("gc_pauses")
    done = run("profile", "--using", "gc", "-d", "0.1", "--set", "slower_than=0.5", cwd=tmp_path)
    assert '"collections"' in done.stdout, done.stderr
    assert json.loads((tmp_path / "gc.json").read_text())["results"][0]["pid"] == app.pid

    write(tmp_path / "plugins/gc_pauses.py", source.replace('return {"coll', 'return {id: 1, "c'))
    app.logs("generation 2")
    done = run("profile", "--using", "gc", "-d", "0.1", cwd=tmp_path)
    assert done.returncode == 1 and "not JSON" in done.stderr


@pytest.mark.long
def test_bad_usage_is_explained(app, tmp_path):
    for arguments, code, message in [
        (["--using", "troch"], 2, "did you mean 'torch'"),
        (["--set", "idle"], 2, "--set takes a name and a value"),
        (["-d", "0"], 2, "duration must be"),
        (["-o", "app.py"], 2, "'app.py' is a file"),
        (["-o", "app.py/out"], 1, "cannot make the folder"),
    ]:
        done = run("profile", *arguments, cwd=tmp_path)
        assert (done.returncode, message in done.stderr) == (code, True), done.stderr


def test_without_torch_the_message_has_the_install_command(tmp_path, launch):
    write(tmp_path / "app.py", f"import sys\nsys.modules['torch'] = None\n{APP}")
    launch("serve", "app:main").prints("ready")
    done = run("profile", "--using", "torch", cwd=tmp_path)
    assert done.returncode == 1 and "-m pip install torch" in done.stderr


@pytest.mark.long
@pytest.mark.parametrize(
    ("ending", "code"),
    [
        ("pass", 0),
        ("sys.exit(3)", 3),
        ("1 / 0", 1),
        ("os.kill(os.getpid(), signal.SIGTERM); time.sleep(60)", -signal.SIGTERM),
        ("os.kill(os.getpid(), signal.SIGINT); time.sleep(60)", -signal.SIGINT),
    ],
)
def test_record_writes_its_files_however_the_program_ends(tmp_path, ending, code):
    script = f"""
        import os, signal, sys, time
        def burn():
            end = time.process_time() + 0.3
            while time.process_time() < end: pass
        print(sys.argv[1:], flush=True)
        os.chdir("/")
        burn()
        {ending}
    """
    write(tmp_path / "job.py", script)
    done = run("record", "-o", "out", "-f", "collapsed", "job.py", "--", "-r", cwd=tmp_path)
    assert (done.returncode, done.stdout) == (code, "['-r']\n"), done.stderr
    assert "job.py:4" in done.stderr
    assert ";burn (" in (tmp_path / "out/profile.collapsed").read_text()


def test_record_runs_an_async_function(tmp_path):
    write(tmp_path / "app.py", "async def main():\n    sum(n for n in range(5_000_000))")
    done = run("record", "-f", "collapsed", "app:main", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert "main.<locals>.<genexpr>" in (tmp_path / "profile.collapsed").read_text()


@pytest.mark.long
def test_record_outlasts_a_patching_by_gevent(tmp_path):
    needs("gevent")
    patch = "from gevent import monkey; monkey.patch_all()"
    write(tmp_path / "job.py", f"{patch}\nsum(n for n in range(5_000_000))")
    done = run("record", "--mode", "cpu", "-f", "collapsed", "job.py", cwd=tmp_path)
    assert (done.returncode, "Traceback" in done.stderr) == (0, False), done.stderr
    assert "job.py:2" in (tmp_path / "profile.collapsed").read_text()


def pids_and_names(folder):
    events = json.loads((folder / "profile.trace.json").read_text())["traceEvents"]
    burning = {event["pid"] for event in events if event["name"] == "burn"}
    return burning, {event["name"] for event in events}


@pytest.mark.long
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_record_merges_workers(tmp_path, method):
    write(tmp_path / "job.py", WORKERS)
    done = run("record", "-f", "chrome", "job.py", "--", method, "1", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    pids, names = pids_and_names(tmp_path)
    assert len(pids) == 2 and "in_worker" in names, done.stderr


@pytest.mark.long
def test_profile_merges_workers(tmp_path, launch):
    write(tmp_path / "job.py", WORKERS.replace("burn(0.2)", "burn(600)"))
    launch("serve", "job.py", "--", "fork", "600").prints("worker ready")
    wait_until(lambda: len(json.loads(run("status", "--json", cwd=tmp_path).stdout)["hosts"]) == 2)
    done = run("profile", "-d", "0.5", "-f", "chrome", cwd=tmp_path)
    assert "2 processes" in done.stdout, done.stderr
    assert len(pids_and_names(tmp_path)[0]) == 2
