"""`retry_on_save` and `--hold-on-error`."""

import asyncio
import json
import pickle
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import hotplug

from support.common import answering, declare_greet, run, saying, stays, wait_until, write
from support.manual import block_with

WAITING = "it runs again after the next change"


@pytest.fixture
def greet(host):
    host.write("a.py", answering("1 / 0"))
    return declare_greet(host, errors="raise")


def waits(logged):
    return sum(WAITING in line for line in logged)


def test_a_call_runs_again_after_each_change_that_goes_live(host, greet, logged):
    tries = []

    @hotplug.retry_on_save
    def step(number, *, name):
        tries.append((number, name))
        return greet(name)

    with ThreadPoolExecutor() as pool:
        result = pool.submit(step, 7, name="x")
        wait_until(lambda: waits(logged) == 1)
        host.write("a.py", "def broken(")
        stays(lambda: len(tries) == 1, 0.2)
        host.write("a.py", answering("[][0]"))
        wait_until(lambda: waits(logged) == 2)
        host.write("a.py", saying("mended"))
        assert result.result(20) == ["mended"]
    assert tries == [(7, "x")] * 3
    assert "a.py:4 in greet" in next(line for line in logged if WAITING in line)


def test_an_around_wrapper_runs_inside_the_retry(tmp_path, launch):
    source = "import hotplug\n@hotplug.retry_on_save\ndef step(n): return 1 / n\n"
    write(tmp_path / "train.py", source + "def main(): print(step(0))")
    wrapper = "import hotplug\n@hotplug.around('train:step')\ndef mend(call, n): return {}(n + 2)"
    write(tmp_path / "plugins/mend.py", wrapper.format("cal"))
    program = launch("serve", "train:main")
    program.logs("name 'cal' is not defined")
    write(tmp_path / "plugins/mend.py", wrapper.format("call"))
    program.has_printed("0.5")
    assert WAITING in program.stderr


def test_an_async_call_waits_without_blocking_its_loop(host, greet, logged):
    @hotplug.retry_on_save
    async def step():
        return greet()

    async def main():
        task = asyncio.create_task(step())
        await asyncio.to_thread(wait_until, lambda: waits(logged))
        host.write("a.py", saying("mended"))
        return await task

    assert asyncio.run(main()) == ["mended"]


def test_the_error_passes_where_no_change_can_come(host, greet, logged):
    step = hotplug.retry_on_save(lambda: greet() + 1)
    with hotplug.pinned(), pytest.raises(ZeroDivisionError):
        step()
    assert "inside pinned()" in logged[-1]
    with ThreadPoolExecutor() as pool:
        result = pool.submit(step)
        wait_until(lambda: waits(logged))
        host.stop()
        assert isinstance(result.exception(20), ZeroDivisionError)
    with pytest.raises(TypeError):
        step()
    assert waits(logged) == 1


def test_a_generator_is_refused():
    with pytest.raises(hotplug.UsageError, match="cannot go on a generator"):
        hotplug.retry_on_save(lambda: (yield))


@pytest.mark.parametrize(
    "call", ["step()", "(t := threading.Thread(target=step)).start(); t.join()"]
)
def test_ctrl_c_ends_the_wait(tmp_path, launch, call):
    source = "import hotplug, threading\nstep = hotplug.retry_on_save(lambda: 1 / 0)\n"
    write(tmp_path / "train.py", source + call)
    program = launch("serve", "train.py")
    program.logs(WAITING)
    assert program.end(signal.SIGINT) == -signal.SIGINT


TRAIN = """
import sys, threading, time
{above}
def train():
    model = {{"epoch": 41}}
    model["loss"]
{ending}
"""
HOLDING = ["serve", "--hold-on-error"]
WAYS = {
    "script": ("", "train()", [*HOLDING, "train.py"]),
    "async": ("", "async def main(): train()", [*HOLDING, "train:main"]),
    "own hook": ("sys.excepthook = sys.__excepthook__", "train()", [*HOLDING, "train.py"]),
    "thread": (
        "threading.Thread(target=time.sleep, args=[600]).start()",
        "train()",
        [*HOLDING, "train.py"],
    ),
    "start": ("import hotplug; hotplug.start(hold_on_error=True)", "train()", None),
}


@pytest.mark.long
@pytest.mark.parametrize(
    ("way", "number"), [*((way, signal.SIGTERM) for way in WAYS), ("script", signal.SIGINT)]
)
def test_the_manuals_plugin_saves_a_crashed_programs_work(tmp_path, launch, way, number):
    above, ending, arguments = WAYS[way]
    write(tmp_path / "train.py", TRAIN.format(above=above, ending=ending))
    (tmp_path / "plugins").mkdir()
    program = launch(*arguments) if arguments else launch("train.py", command=[sys.executable])
    program.logs("is held until Ctrl-C")
    [host] = json.loads(run("stacks", "--json", cwd=tmp_path).stdout)["hosts"]
    assert host["threads"][0]["frames"][-1]["text"] == 'model["loss"]'
    health = run("health", "--ready", cwd=tmp_path)
    assert health.returncode == 1 and "has crashed: KeyError: 'loss'" in health.stdout
    status = run("status", cwd=tmp_path).stdout
    assert "crashed, and is held: KeyError: 'loss'" in status and 'model["loss"]' in status
    write(tmp_path / "plugins/rescue.py", block_with("rescue.md", "def hotplug_crashed"))
    assert run("reload", cwd=tmp_path).returncode == 0
    assert pickle.loads((tmp_path / "rescued.pickle").read_bytes()) == {"epoch": 41}
    assert program.end(number) == 1
    assert program.stderr.count("KeyError: 'loss'") == 1


@pytest.mark.process
@pytest.mark.parametrize(
    ("source", "code"),
    [("raise SystemExit(3)", 3), ("import os\nif not os.fork(): 1 / 0\nos.wait()", 0)],
)
def test_neither_an_exit_nor_a_worker_is_held(tmp_path, source, code):
    write(tmp_path / "train.py", source)
    assert run(*HOLDING, "train.py", cwd=tmp_path).returncode == code
