"""Programs that run themselves again, by `exec` or as a subprocess."""

import os
import sys

import pytest

from support.common import needs, run, saying, wait_until, write
from support.operating import HOOKS, command, hosts, processes, runtime_files
from support.workers import NOTE, notes

pytestmark = pytest.mark.process

APP = """
import os, subprocess, sys, hotplug
from hooks import greet
{start}
def main():
    print("run", os.getenv("RUN", "1"), greet(), sys.argv[1:], os.getenv("HOTPLUG_RERUN"))
    sys.stdin.readline()
    os.environ["RUN"] = "2"
    {again}
if __name__ == "__main__":
    main()
"""
EXEC = "os.execv(sys.executable, [sys.executable, *sys.argv])"
RUN = "subprocess.run([sys.executable, *sys.argv])"
ONCE = NOTE + "@hotplug.background(once=True)\ndef job(stop): note('once'); stop.wait()"


@pytest.fixture
def start(tmp_path, launch):
    def begin(again, *target, above=""):
        write(tmp_path / "hooks.py", HOOKS)
        call = "" if target else "hotplug.start('mine')"
        write(tmp_path / "app.py", APP.format(again=again, start=call))
        write(tmp_path / "mine/hello.py", saying("one", above))
        if target:
            program = launch("serve", "-p", "mine", *target, "--", "-x", "a b")
        else:
            program = launch("app.py", "-x", "a b", command=[sys.executable])
        program.prints("run 1 ['one']")
        return program

    return begin


def go_on(program):
    program.popen.stdin.write("\n")
    program.popen.stdin.flush()


@pytest.mark.long
@pytest.mark.parametrize(
    ("again", "target", "count"),
    [
        (EXEC, "app.py", 1),
        (EXEC, "app:main", 1),
        (EXEC, "-m app", 1),
        (EXEC, "", 1),
        ("os.execl(sys.executable, 'python', '-u', '-m', 'app', *sys.argv[1:])", "-m app", 1),
        ("os.execv(sys.executable, sys.orig_argv)", "app.py", 1),
        pytest.param(
            "os.execv('/proc/self/exe', [sys.executable, *sys.argv])",
            "app.py",
            1,
            marks=pytest.mark.skipif(sys.platform != "linux", reason="it needs /proc"),
        ),
        ("os.chdir('/'); os.execv(sys.executable, ['py', __file__, *sys.argv[1:]])", "app.py", 1),
        ("os.execve(sys.executable, ['py', '-u', *sys.argv], dict(RUN='2'))", "app.py", 1),
        (RUN, "app.py", 2),
        (RUN, "", 2),
        ("subprocess.run(args=[sys.executable, '-W', 'once', *sys.argv])", "app.py", 2),
        ("subprocess.run([sys.executable, *sys.orig_argv[1:]])", "app.py", 2),
        (
            "os.posix_spawn(sys.executable, [sys.executable, *sys.argv], os.environ); os.wait()",
            "app.py",
            2,
        ),
    ],
)
def test_the_new_run_has_the_plugins_and_is_the_same_program(start, tmp_path, again, target, count):
    program = start(again, *target.split())
    go_on(program)
    program.prints("run 2 ['one'] ['-x', 'a b'] None")
    processes(count, program.explain)
    write(tmp_path / "mine/hello.py", saying("two"))
    wait_until(lambda: [host["plugins"][0]["generation"] for host in hosts()] == [2] * count)


@pytest.mark.parametrize("again", [EXEC, RUN])
@pytest.mark.parametrize("target", ["app.py", ""])
def test_overrides_and_last_good_source_last_into_the_new_run(start, tmp_path, again, target):
    program = start(again, *target.split())
    write(tmp_path / "mine/other.py", saying("other"))
    assert command("disable", "other").exit_code == 0
    write(tmp_path / "mine/hello.py", "def broken(")
    assert command("reload").exit_code == 1
    go_on(program)
    program.prints("run 2 ['one']")
    assert not [name for name in runtime_files() if name.endswith(".orders")]


@pytest.mark.long
def test_the_new_run_takes_over_the_once_jobs_when_the_first_ends(start, tmp_path):
    program = start("subprocess.Popen([sys.executable, *sys.argv]).wait()", "app.py", above=ONCE)
    go_on(program)
    first, second = processes(2, program.explain)
    assert notes(tmp_path) == [("once", first)]
    program.popen.terminate()
    program.popen.wait()
    wait_until(lambda: notes(tmp_path) == [("once", first), ("once", second)])


def test_other_subprocesses_are_left_alone(start, tmp_path):
    write(tmp_path / "tool/app.py", "import os; print('tool', os.getenv('HOTPLUG_RERUN'))")
    program = start("subprocess.run([sys.executable, 'app.py'], cwd='tool')", "app.py")
    go_on(program)
    assert program.wait() == 0
    assert program.out[-1] == "tool None" and program.stderr.count("live: hello") == 1


def test_a_plugin_that_runs_the_program_as_it_loads_does_not_recurse(tmp_path):
    write(tmp_path / "app.py", "import sys; print(sys.argv[1:])")
    plugin = "import subprocess, sys; subprocess.run([sys.executable, 'app.py', 'inner'])"
    write(tmp_path / "plugins/hello.py", plugin)
    assert run("serve", "app.py", cwd=tmp_path).stdout.split() == ["['inner']", "[]"]


def test_another_interpreter_is_reported(start, tmp_path):
    os.symlink(sys.executable, tmp_path / "python")
    program = start("subprocess.run(['./python', *sys.argv])", "app.py")
    go_on(program)
    program.logs("runs itself with another interpreter, ./python, and has no plugins there")


def test_a_shell_is_reported(start):
    program = start("subprocess.run(f'{sys.executable} app.py', shell=True)", "app.py")
    go_on(program)
    program.logs("runs itself through a shell, and has no plugins there")


@pytest.mark.parametrize(
    "words", ["'env', 'A=1', sys.executable, *sys.argv", "sys.executable, '-m', 'app'"]
)
def test_a_run_by_another_command_is_reported(start, words):
    program = start(f"subprocess.run([{words}])", "app.py")
    go_on(program)
    program.logs("runs itself by another command, and has no plugins there")


def test_huppers_worker_has_the_plugins(start):
    needs("hupper")
    program = start("import hupper; hupper.start_reloader('app.main')", "app.py")
    go_on(program)
    program.prints("run 2 ['one']")


def test_the_wrapped_functions_can_still_be_sent_to_a_pool(script):
    source = """
        import multiprocessing
        hotplug.start()
        if __name__ == "__main__":
            with multiprocessing.Pool(1) as pool:
                print(pool.map(os.system, ["true"]))
    """
    assert script(saying("one"), source) == "[0]"
