"""`hotplug serve --patch` on scripts, with workers, `around`, the tracer and `retry_on_save`."""

import json
import sys
import threading

import pytest

from support.common import run, wait_until, write
from support.operating import command, hosts, processes
from support.patching import edit

LOOP = """
import time
STEP = 1

def label():
    return "old"

def main():
    while True:
        print(label(), STEP, "loop")
        time.sleep(0.01)

main()
LATER = 1
def afterwards(): return 1
"""
WORKERS = """
import multiprocessing, sys
import shop

def own():
    return "old"

def work(pipe):
    while pipe.recv():
        pipe.send(f"{own()}-{shop.label()}")

if __name__ == "__main__":
    context, pipes = multiprocessing.get_context(sys.argv[1]), []
    while line := sys.stdin.readline():
        if line.strip() == "more":
            ours, theirs = context.Pipe()
            context.Process(target=work, args=[theirs], daemon=True).start()
            pipes.append(ours)
        print(*(pipe.send(True) or pipe.recv() for pipe in pipes), f"{own()}-{shop.label()}.")
"""
WRAPPER = (
    "import hotplug\n@hotplug.around('app:{}')\ndef wrap(call, *a): return ('wrapped', call(*a))"
)
FORKSERVER = pytest.param("forkserver", marks=pytest.mark.slow)


def tell(process, line):
    process.popen.stdin.write(f"{line}\n")
    process.popen.stdin.flush()


@pytest.fixture
def looping(tmp_path, launch):
    write(tmp_path / "app.py", LOOP)
    process = launch("serve", "app.py", "--patch", ".")
    process.prints("old 1 loop")
    return process


def test_a_running_script_takes_bodies_and_constants_and_status_lists_it(looping, tmp_path):
    edit(tmp_path / "app.py", '"old"', '"new"', "STEP = 1", "STEP = 2")
    looping.prints("new 2 loop")
    looping.logs("app.py: patched (STEP, label)")
    (host,) = hosts()
    assert host["patches"] == [
        {"file": str(tmp_path / "app.py"), "state": "patched", "problem": None}
    ]
    assert "patched: app.py" in run("status", cwd=tmp_path).stdout
    wait_until(lambda: "app.py: patched" in command("events").stdout)
    assert "still running" not in looping.stderr


@pytest.mark.parametrize("change", [("LATER = 1", "LATER = 2"), ("return 1", "return 2")])
def test_what_the_script_has_not_yet_defined_is_refused(looping, tmp_path, change):
    edit(tmp_path / "app.py", '"old"', '"new"', *change)
    looping.logs("has not yet defined")
    reloaded = command("reload")
    assert (reloaded.exit_code, "not patched (restart-needed)" in reloaded.stderr) == (1, True)
    assert "not patched (restart-needed)" in command("status").stdout
    assert command("health").exit_code == 1
    assert ("new" in looping.stdout, looping.stderr.count("not patched")) == (False, 1)


def test_the_log_says_that_a_patched_loop_is_still_running(looping, tmp_path):
    edit(tmp_path / "app.py", '"loop"', '"LOOP"')
    looping.logs("main() in app.py is still running, and that call keeps its old code")
    assert "move the loop's body into a function" in looping.stderr
    assert "LOOP" not in looping.stdout


def test_the_log_says_so_of_a_wrapped_loop_too_and_not_of_what_it_calls(looping, tmp_path):
    for name in ("label", "main"):
        write(tmp_path / f"plugins/on_{name}.py", WRAPPER.format(name).replace("app:", "__main__:"))
    looping.prints("wrapped")
    looping.logs("main() in app.py is still running, and that call does not go through")
    assert looping.stderr.count("still running") == 1


def test_a_script_that_was_edited_before_its_host_started_is_patched(tmp_path, launch):
    start = "print('ready'); input(); __import__('hotplug').start(patch=['.'])\nmain()"
    script = write(tmp_path / "app.py", LOOP.replace("\nmain()", f"\n{start}"))
    process = launch("app.py", command=[sys.executable])
    process.prints("ready")
    edit(script, '"old"', '(\n"new")')
    tell(process, "")
    process.prints("new 1 loop")
    edit(script, "STEP = 1", "STEP = 2")
    process.prints("new 2 loop")


def test_a_suspended_generator_is_reported_as_still_running(project, logged):
    app = project.load("app", "def count():\n    while True:\n        yield 1\n")
    items = app.count()
    next(items)
    project.patch("app", "yield 1", "yield 2")
    assert (next(items), next(app.count())) == (1, 2)
    assert "count() in" in logged[-1]
    assert "is still running" in logged[-1]


def test_a_crash_shows_the_lines_that_ran_and_not_a_refused_save(tmp_path, launch):
    source = (
        "def fail():\n    raise KeyError(1)\ndef main():\n    input('?\\n')\n    fail()\nmain()\n"
    )
    write(tmp_path / "app.py", source)
    process = launch("serve", "app.py", "--patch", ".")
    process.prints("?")
    edit(tmp_path / "app.py", "def fail", "# one\n# two\ndef fail", "(1)", "(2)")
    process.logs("patched (fail)")
    edit(tmp_path / "app.py", "# one", "class New: pass\n\n")
    process.logs("not patched")
    tell(process, "")
    assert process.wait() == 1
    assert "line 5, in main\n    fail()\n" in process.stderr
    assert "line 4, in fail\n    raise KeyError(2)\n" in process.stderr


@pytest.mark.parametrize(
    "method", ["fork", "spawn", pytest.param("forkserver", marks=pytest.mark.slow)]
)
def test_every_worker_is_patched_and_a_new_one_runs_what_the_others_do(tmp_path, launch, method):
    script = write(tmp_path / "app.py", WORKERS)
    shop = write(tmp_path / "shop.py", 'def label():\n    return "old"\n')
    process = launch("serve", "app.py", "--patch", ".", "--", method)

    def all_answer(text, count):
        def ask():
            tell(process, "")
            return process.out and process.out[-1] == " ".join([text] * count) + "."

        wait_until(ask, explain=process.explain)

    tell(process, "more")
    all_answer("old-old", 2)
    for path in (script, shop):
        edit(path, '"old"', '"new"')
    all_answer("new-new", 2)
    for path in (script, shop):
        edit(path, '"new"', '"refused"\nclass New: pass')
        process.logs(f"{path.name}: not patched")
    tell(process, "more")
    all_answer("new-new", 3)
    processes(3, process.explain)
    assert command("reload").exit_code == 1
    assert [[p["state"] for p in host["patches"]] for host in hosts()] == [["stale"] * 2] * 3
    for path in (script, shop):
        edit(path, '"refused"\nclass New: pass', '"last"')
    all_answer("last-last", 3)


def test_a_patch_goes_beneath_a_wrapper_and_outlasts_it(project):
    app = project.load("app", "def f(n=1): return n\n")
    project.host.write("wrap.py", WRAPPER.format("f"))
    project.patch("app", "n=1): return n", "n=2): return n * 10")
    assert app.f() == ("wrapped", 20)
    project.host.remove("wrap.py")
    wait_until(lambda: "__wrapped__" not in vars(app.f))
    assert app.f() == 20
    project.patch("app", "* 10", "* 100")
    assert app.f() == 200


@pytest.mark.process
@pytest.mark.parametrize("is_wrapped", [False, True])
def test_a_trace_goes_on_through_a_patch(looping, tmp_path, launch, is_wrapped):
    if is_wrapped:
        write(tmp_path / "plugins/wrap.py", WRAPPER.format("label").replace("app:", "__main__:"))
        looping.prints("wrapped")
    trace = launch("trace", "__main__:label", "--args", "--json", "-n", "100000")
    trace.has_printed("old")
    edit(tmp_path / "app.py", '"old"', '"new"')
    trace.has_printed("new")
    assert json.loads(trace.out[0])
    trace.close()
    wait_until(lambda: hosts()[0]["instruments"] == [])
    looping.prints("('wrapped', 'new')" if is_wrapped else "new 1")


def test_a_patch_wakes_retry_on_save_and_a_refused_save_does_not(unstarted, logged):
    unstarted.start(watch=True)
    app = unstarted.load(
        "app", "import hotplug\n@hotplug.retry_on_save\ndef step(n):\n    return n / 0\n"
    )
    results = []
    thread = threading.Thread(target=lambda: results.append(app.step(8)), daemon=True)
    thread.start()
    wait_until(lambda: any("step raised" in line for line in logged))
    unstarted.refuses("app", "/ 0", "/", reason="syntax")
    unstarted.patch("app", "n /", "n / 2")
    wait_until(lambda: results == [4])
    assert sum("step raised" in line for line in logged) == 1
    assert not any("still running" in line for line in logged)
