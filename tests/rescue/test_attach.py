"""`hotplug attach` and `detach`, on real processes that were started without hotplug."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from hotplug.inject.checks import can_call_functions

from support.common import needs, run, stays, wait_until, write
from support.manual import block_with
from support.published import fetch


def may_debug():
    scope = Path("/proc/sys/kernel/yama/ptrace_scope")
    return sys.platform == "linux" and (
        not scope.exists() or int(scope.read_text()) < (3 if os.geteuid() == 0 else 1)
    )


pytestmark = pytest.mark.skipif(
    not (may_debug() and can_call_functions()), reason="needs the right to debug, on x86-64 Linux"
)

BARE = [sys.executable, "-S"]
"""This Python has neither hotplug nor any of its libraries."""
TOP = """
import sys, threading, time

def step(n):
    return n

def answer():
    for line in sys.stdin:
        print(repr(eval(line)), flush=True)

if __name__ == "__main__":
    threading.Thread(target=answer, daemon=True).start()
"""
BUSY = """
import math
print("ready")
while True:  # A register that was not put back would change a sum.
    assert sum(math.sqrt(n * n) for n in range(2000)) == 1999000.0
    assert len(b"".join(bytes(n) for n in range(300))) == 44850
"""
ASYNC = """
import asyncio
async def main():
    print("ready")
    await asyncio.Event().wait()
asyncio.run(main())
"""
KINDS = {
    "busy": BUSY,
    "asleep": "print('ready')\ntime.sleep(1000)\nprint('woke early')",
    "on a lock": "print('ready')\nthreading.Event().wait()",
    "asyncio": ASYNC,
}
NEGATE = "import hotplug\n@hotplug.around('train:step')\ndef negate(call, n):\n    return -call(n)"


@pytest.fixture
def target(launch, tmp_path):
    def start(body=KINDS["asleep"], python=BARE, **env):
        write(tmp_path / "train.py", TOP + body)
        process = launch("train.py", command=python, env=env)
        process.has_printed("ready")
        return process

    return start


@pytest.fixture
def hotplug(tmp_path):
    def command(*words, code=0):
        done = run(*words, cwd=tmp_path)
        assert done.returncode == code, done.stderr
        return done.stdout + done.stderr

    return command


def ask(process, expression):
    """Evaluate an expression in the target, on a thread of its own."""
    before = len(process.out)
    process.popen.stdin.write(expression + "\n")
    process.popen.stdin.flush()
    wait_until(lambda: len(process.out) > before, explain=process.explain)
    return eval(process.out[-1])


def attaches_wraps_and_detaches(process, hotplug, tmp_path):
    write(tmp_path / "fixes/negate.py", NEGATE)
    assert "negate: live" in hotplug("attach", process.pid, "-p", "fixes")
    assert ask(process, "step(3)") == -3
    write(tmp_path / "fixes/negate.py", NEGATE.replace("-call", "2 * call"))
    wait_until(lambda: ask(process, "step(3)") == 6)
    assert "train.py:" in hotplug("stacks", "--host", process.pid)
    assert "detached" in hotplug("detach", process.pid)
    assert ask(process, "step(3)") == 3
    assert "woke early" not in process.stdout
    assert "Traceback" not in process.stderr
    assert process.end(signal.SIGINT) == -signal.SIGINT


@pytest.mark.long
@pytest.mark.parametrize("kind", KINDS)
def test_attach_wraps_a_function_and_detach_undoes_it(target, hotplug, tmp_path, kind):
    attaches_wraps_and_detaches(target(KINDS[kind]), hotplug, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("version", ["3.11", "3.12", "3.13", "3.14", "3.14t", "3.15"])
def test_the_target_may_run_any_supported_python(target, hotplug, tmp_path, version, kind):
    python = shutil.which(f"python{version}")
    if not python or subprocess.run([python, "-c", ""], capture_output=True).returncode:
        pytest.skip(f"python{version} is not on PATH")
    attaches_wraps_and_detaches(target(KINDS[kind], [python, "-S"]), hotplug, tmp_path)


def test_the_program_imports_what_it_would_have_imported(target, hotplug, tmp_path):
    write(tmp_path / "packaging.py", "MINE = True")
    write(tmp_path / "plugins/unasked.py", "raise SystemExit")
    process = target()
    state = "(sys.path, dict(__import__('os').environ), sorted(set(globals())))"
    before = ask(process, state)
    hotplug("attach", process.pid)
    assert json.loads(hotplug("status", "--json"))["hosts"][0]["plugins"] == []
    assert ask(process, state) == before
    find = "__import__('importlib.util').util.find_spec"
    assert ask(process, f"[{find}(n) for n in ('pluggy', 'watchdog', 'click')]") == [None] * 3
    assert ask(process, "__import__('packaging').MINE")


@pytest.mark.long
def test_the_instruments_work_in_a_process_without_hotplug(target, hotplug, tmp_path):
    process = target("print('ready')\nwhile True:\n    step([0] * 1000)\n    time.sleep(0.001)")
    hotplug("attach", process.pid)
    assert "step" in hotplug("trace", "train:step", "-n", "1")
    assert "train.py" in hotplug("profile", "-d", "0.5", "--mode", "wall")
    hotplug("memory", "-d", "0.2")
    hotplug("health")


def test_a_plugin_with_needs_and_entry_points_loads_on_borrowed_libraries(
    target, hotplug, tmp_path
):
    block = '# /// script\n# requires-python = ">=3"\n# dependencies = ["absent>=1"]\n# ///\n'
    write(tmp_path / "fixes/needy.py", block)
    write(tmp_path / "fixes/nosy.py", "import pluggy")
    process = target()
    said = hotplug("attach", process.pid, "-p", "fixes", "--group", "hotplug", code=1)
    assert "needy: waiting" in said
    assert "nosy: live" not in said


@pytest.mark.slow
@pytest.mark.parametrize("python", [BARE, [sys.executable]], ids=["bare", "with hotplug"])
def test_an_older_pluggy_stays_the_programs_own(target, hotplug, tmp_path, python):
    fetch(tmp_path / "old", "pluggy==1.0.0")
    process = target("import pluggy\n" + KINDS["asleep"], python, PYTHONPATH=str(tmp_path / "old"))
    assert "leave the flag out" in hotplug("attach", process.pid, "--adopt", "x", code=1)
    hotplug("attach", process.pid)
    assert ask(process, "__import__('pluggy').__version__") == "1.0.0"
    hotplug("detach")
    attaches_wraps_and_detaches(process, hotplug, tmp_path)


def test_a_gevent_program_can_be_attached_to(launch, hotplug, tmp_path):
    needs("gevent")
    patch = "from gevent import monkey; monkey.patch_all()\nimport time\ndef step(n): return n\n"
    write(tmp_path / "train.py", patch + "while True: print(step(3)); time.sleep(0.02)")
    process = launch("train.py", command=[sys.executable])
    process.prints("3")
    write(tmp_path / "fixes/negate.py", NEGATE)
    hotplug("attach", process.pid, "-p", "fixes")
    process.prints("-3")
    hotplug("detach")
    wait_until(lambda: process.out[-1] == "3")


@pytest.mark.long
def test_detach_leaves_no_thread_descriptor_or_file(target, hotplug, tmp_path):
    write(tmp_path / "fixes/a.py", "import hotplug, sys\nhotplug.on_unload(sys.stdout.flush)")
    process = target()

    def held():
        return [len(os.listdir(f"/proc/{process.pid}/{part}")) for part in ("task", "fd")]

    before, hook = held(), ask(process, "repr(sys.excepthook)")
    for _ in range(2):
        hotplug("attach", process.pid, "-p", "fixes")
        hotplug("detach", "--host", process.pid)
        wait_until(lambda: held() == before, explain=held)
    assert os.listdir(os.environ["HOTPLUG_RUNTIME_DIR"]) == []
    assert ask(process, "__import__('logging').getLogger('hotplug').handlers") == []
    assert ask(process, "'train' in sys.modules") is False
    assert "hotplug.rescue" not in hook + ask(process, "sys.excepthook.__module__")


@pytest.mark.long
def test_a_process_that_runs_no_python_in_time_never_gets_a_host(target, hotplug):
    holding_the_gil = "import ctypes\nprint('ready')\nctypes.PyDLL(None).pause()\n"
    handler = "import signal\nsignal.signal(signal.SIGUSR1, lambda *_: None)\n"
    process = target(handler + holding_the_gil + "print('free')\nwhile True: time.sleep(0.01)")
    said = hotplug("attach", process.pid, "--timeout", "2", code=1)
    assert "has run no Python in 2 s" in said
    wait_until(lambda: process.popen.send_signal(signal.SIGUSR1) or "free" in process.stdout)
    stays(lambda: not ask(process, "'hotplug' in sys.modules"), 0.5)
    assert process.stderr == ""
    hotplug("attach", process.pid)


@pytest.mark.long
def test_a_start_that_fails_is_reported_and_leaves_no_host(target, hotplug):
    process = target()
    assert "guard" in hotplug("attach", process.pid, "-p", "fixes", "--require", "guard", code=1)
    assert "leave the flag out" in hotplug("attach", process.pid, "--workers", code=1)
    assert f"`hotplug attach {process.pid}`" in hotplug("status", "--host", process.pid, code=1)
    hotplug("attach", process.pid)
    assert "has a host already" in hotplug("attach", process.pid, code=1)


def test_children_of_the_program_work_as_before(target, hotplug):
    pools = "import multiprocessing as mp\ndef use(kind):\n"
    pools += "    with mp.get_context(kind).Pool(1) as pool: return pool.apply(abs, (-4,))\n"
    body = "if __name__ == '__main__':\n    print('ready')\n    time.sleep(1000)"
    process = target(pools + body, [*BARE, "-W", "ignore"])
    hotplug("attach", process.pid)
    assert ask(process, "use('spawn')") == 4
    assert len(json.loads(hotplug("status", "--json"))["hosts"]) == 1


FORKING = """
import os
def fork():
    (questions, asking), (answers, answering) = os.pipe(), os.pipe()
    if not (pid := os.fork()):
        os.close(asking)
        while os.read(questions, 1):
            os.write(answering, b"%d" % step(3))
        os._exit(0)
    global child_step
    child_step = lambda: os.write(asking, b"?") and int(os.read(answers, 9))
    return pid
"""


@pytest.mark.long
def test_children_that_are_out_of_reach_are_named_and_can_be_attached_to(target, hotplug, tmp_path):
    write(tmp_path / "fixes/negate.py", NEGATE)
    process = target(FORKING + KINDS["asleep"], [*BARE, "-W", "ignore"])
    earlier = ask(process, "fork()")
    assert f"needs one: {earlier}\n" in hotplug("attach", process.pid, "-p", "fixes")
    later = ask(process, "fork()")
    assert f"keep the plugins as they were: {later};" in hotplug("detach", process.pid)
    assert ask(process, "child_step()") == -3
    hotplug("attach", later)
    assert ask(process, "child_step()") == 3
    hotplug("detach", later)
    assert "Traceback" not in process.stderr


@pytest.mark.long
def test_a_main_thread_that_waits_long_for_the_gil_is_not_deadlocked(target, hotplug):
    spin = "def spin():\n    while 'hotplug' not in sys.modules and time.time() < end: pass\n"
    begin = "sys.setswitchinterval(1)\nend = time.time() + 6\nprint('ready')\n"
    body = "threading.Thread(target=spin).start()\nwhile True: time.sleep(0.01)"
    process = target(spin + begin + body)
    hotplug("attach", process.pid, "--timeout", "20")
    assert process.end(signal.SIGINT) == -signal.SIGINT


def test_the_main_thread_imports_nothing_for_the_host(target, hotplug):
    noting = "main = threading.get_ident()\nimported = []\ndef note(event, arguments):\n"
    noting += "    if event == 'import' and threading.get_ident() == main:\n"
    noting += "        imported.append(arguments[0])\nimport os\nsys.addaudithook(note)\n"
    process = target(noting + KINDS["asleep"])
    hotplug("attach", process.pid)
    assert ask(process, "imported") == []


@pytest.mark.long
def test_the_defaults_are_as_the_help_says(target, hotplug, tmp_path):
    said = " ".join(hotplug("attach", "--help").split())
    assert "waited for. [default: none]" in said
    assert "Entry-point group. [default: none]" in said
    assert "-m MODULE" not in said
    assert "[default: plugins]" in " ".join(hotplug("serve", "--help").split())
    write(tmp_path / "pyproject.toml", '[tool.hotplug]\nplugins = ["other"]\nstate_dir = "state"')
    write(tmp_path / "other/negate.py", NEGATE)
    assert "negate" not in hotplug("attach", target().pid)
    assert not (tmp_path / "state").exists()


def test_the_attached_host_gives_way_to_the_programs_own(target, hotplug, tmp_path):
    write(tmp_path / "plugins/own.py", NEGATE.replace("train", "__main__"))
    process = target(python=[sys.executable])
    hotplug("attach", process.pid)
    started = "[p.name for p in __import__('hotplug').start().status().plugins]"
    assert ask(process, started) == ["own"]
    assert "`attach` did not start this host" in hotplug("detach", process.pid, code=1)
    assert "own" in hotplug("status")


def test_a_host_that_commands_cannot_see_is_left_alone(target, hotplug):
    body = "import hotplug\nhotplug.start(control=False)\n" + KINDS["asleep"]
    process = target(body, [sys.executable])
    assert "it has one of its own" in hotplug("attach", process.pid, code=1)


def test_an_older_hotplug_in_the_program_is_not_replaced(target, hotplug, tmp_path):
    write(tmp_path / "old/hotplug/__init__.py", "")
    process = target(PYTHONPATH=str(tmp_path / "old"))
    assert "too old for attach" in hotplug("attach", process.pid, code=1)


def test_what_cannot_get_a_host_is_refused_with_the_reason(launch, target, hotplug):
    assert "there is no process" in hotplug("attach", 2**22 + 1, code=1)
    assert "not CPython" in hotplug("attach", launch("100", command=["sleep"]).pid, code=1)
    process = target()
    thread = max(map(int, set(os.listdir(f"/proc/{process.pid}/task")) - {str(process.pid)}))
    assert f"give its process, {process.pid}" in hotplug("attach", thread, code=1)
    process.popen.send_signal(signal.SIGSTOP)
    wait_until(lambda: "T (stopped)" in Path(f"/proc/{process.pid}/status").read_text())
    assert "is stopped" in hotplug("attach", process.pid, code=1)


@pytest.mark.skipif(os.geteuid() or not shutil.which("setpriv"), reason="needs root and setpriv")
def test_a_command_without_the_right_to_debug_says_so(target, tmp_path):
    process = target()
    unprivileged = ["setpriv", "--bounding-set=-sys_ptrace", sys.executable, "-m", "hotplug"]
    done = run("attach", process.pid, cwd=tmp_path, command=unprivileged)
    assert done.returncode == 1
    assert "does not let this command debug" in done.stderr


def test_the_manuals_rescue_of_a_running_script(target, hotplug, tmp_path):
    write(tmp_path / "fixes/save.py", block_with("rescue.md", "train:step"))
    process = target("model = {'weights': 1}\n" + KINDS["asleep"])
    hotplug("attach", process.pid, "-p", "fixes", "--hold-on-error")
    assert ask(process, "step(100)") == 100
    assert (tmp_path / "step-100.pickle").exists()


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["busy", "asyncio"])
def test_many_cycles_neither_crash_nor_hang_the_target(target, hotplug, tmp_path, kind):
    write(tmp_path / "fixes/negate.py", NEGATE)
    process = target(KINDS[kind])
    for _ in range(int(os.environ.get("ATTACH_CYCLES", "20"))):
        hotplug("attach", process.pid, "-p", "fixes")
        assert ask(process, "step(3)") == -3
        hotplug("detach", process.pid)
        assert ask(process, "step(3)") == 3
    assert process.popen.poll() is None
    assert "Traceback" not in process.stderr
    wait_until(lambda: len(os.listdir(f"/proc/{process.pid}/task")) == 2)


def test_patch_works_on_a_script_that_ran_before_the_attach(target, hotplug, tmp_path):
    process = target()
    hotplug("attach", process.pid, "--patch", ".")
    source = (tmp_path / "train.py").read_text()
    write(tmp_path / "train.py", source.replace("return n", "return n + 1"))
    wait_until(lambda: ask(process, "step(3)") == 4, explain=process.explain)
