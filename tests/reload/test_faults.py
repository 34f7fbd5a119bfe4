"""The machine fails the program: no descriptors, no space, no stderr, no home, no permission."""

import json
import os
import resource
import sys

import pytest

from support.common import HOTPLUG, ROOT, answering, run, saying, stays, wait_until, write

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses prlimit and /dev/full")

APP = """
import select, sys, hotplug

@hotplug.hookpoint
def greet(name): ...

def main():
    while not select.select([sys.stdin], [], [], 0.01)[0]:
        print(greet("world"), flush=True)
    return 7
"""
OBEYING_MODES = ROOT / "soak/obeying_modes.py"


@pytest.fixture
def hello(tmp_path):
    write(tmp_path / "app.py", APP)
    return write(tmp_path / "plugins/hello.py", saying("one"))


def serve(launch, shell='exec "$@"', **options):
    command = [sys.executable, OBEYING_MODES, "/bin/sh", "-c", shell, "sh", *HOTPLUG]
    program = launch("serve", "app:main", command=command, **options)
    program.prints("one")
    return program


def ends_well(program):
    program.popen.stdin.close()
    assert program.wait() == 7, program.stderr
    assert "Traceback" not in program.stderr


def limit_descriptors(program, most):
    usual = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.prlimit(program.pid, resource.RLIMIT_NOFILE, (most or usual[0], usual[1]))


@pytest.mark.long
def test_a_save_while_no_descriptor_is_left_loads_once_there_is_one(launch, hello, tmp_path):
    site = tmp_path / "site-packages"
    site.mkdir()
    program = serve(launch, env={"PYTHONPATH": str(site)})
    limit_descriptors(program, 3)
    write(hello, saying("two"))
    write(hello.with_name("new.py"), saying("new"))
    write(site / "late.py", saying("late"))
    for name in ("RECORD", "INSTALLER", "METADATA"):
        write(site / "late-1.dist-info" / name, "")
    write(site / "late-1.dist-info/entry_points.txt", "[hotplug]\nlate = late\n")
    program.logs("Too many open files")
    stays(lambda: program.out[-1] == "['one']")
    limit_descriptors(program, None)
    program.prints("['two', 'late', 'new']")
    [host] = json.loads(run("status", "--json", cwd=tmp_path).stdout)["hosts"]
    assert {each["state"] for each in host["plugins"]} == {"live"}
    ends_well(program)


def test_a_load_that_ran_out_of_descriptors_is_tried_again(launch, hello):
    program = serve(launch)
    use_up = """
        import os, resource, sys
        if not hasattr(sys, "has_run_out"):
            sys.has_run_out = True
            resource.setrlimit(resource.RLIMIT_NOFILE, (3, resource.getrlimit(7)[1]))
        import colorsys
    """
    write(hello, saying("two", use_up))
    program.logs("generation 1 keeps serving")
    limit_descriptors(program, None)
    program.prints("two")
    ends_well(program)


def test_a_plugin_that_always_runs_out_is_not_tried_for_ever(host, greet, probe, logged):
    source = "import probe; probe.note(1); raise OSError(24, 'Too many open files')"
    host.write("greedy.py", answering(1, source))
    wait_until(lambda: len(probe.seen) == 4)
    stays(lambda: len(probe.seen) == 4, 0.8)
    assert len([message for message in logged if "Too many" in message]) == 1
    host.write("greedy.py", answering(2, source))
    wait_until(lambda: len(probe.seen) == 8)


@pytest.mark.parametrize(
    "shell",
    ['exec "$@" 2>&-', 'exec "$@" 2>/dev/full', 'ulimit -f 0; exec "$@" 2>log'],
    ids=["closed stderr", "full stderr", "full disk"],
)
def test_a_log_that_cannot_be_written_changes_nothing(launch, hello, tmp_path, shell):
    program = serve(launch, shell, env={"PYTHONUNBUFFERED": ""})
    write(hello, "def (")
    assert run("reload", cwd=tmp_path).returncode == 1
    write(hello, saying("two"))
    program.prints("two")
    ends_well(program)
    assert set(program.out) == {"['one']", "['two']"}


def test_a_reader_of_stderr_that_goes_away_changes_nothing(launch, hello, tmp_path):
    os.mkfifo(tmp_path / "log")
    program = serve(launch, 'head -c 1 log >/dev/null & exec "$@" 2>log')
    for word in ("two", "three"):
        write(hello, saying(word))
        program.prints(word)
    ends_well(program)


def test_an_unreadable_folder_keeps_serving(launch, hello):
    program = serve(launch)
    hello.parent.chmod(0o300)
    write(hello.with_name("new.py"), saying("new"))
    program.logs("cannot read the folder (Permission denied)")
    assert program.out[-1] == "['one']"
    hello.parent.chmod(0o755)
    program.prints("['one', 'new']")
    ends_well(program)


def test_a_read_only_home(launch, hello, tmp_path, monkeypatch):
    home, temporary = tmp_path / "home", os.environ["HOTPLUG_RUNTIME_DIR"]
    home.mkdir(mode=0o555)
    monkeypatch.delenv("HOTPLUG_RUNTIME_DIR")
    env = {"HOME": str(home), "XDG_CACHE_HOME": "", "XDG_RUNTIME_DIR": temporary}
    program = serve(launch, env=env)
    write(hello, saying("two"))
    program.prints("two")
    assert "hello" in run("status", cwd=tmp_path, env=env).stdout
    ends_well(program)
    assert "warn" not in program.stderr.lower() and not list(home.iterdir())
