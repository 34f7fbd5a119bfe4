"""Worker processes: `os.fork`, and multiprocessing under each start method."""

import json
import os
import signal
import sys
import textwrap

import pytest

from operating import HOOKS, command, hosts, processes, runtime_files
from support import answering, run, saying, stays, wait_until, write

METHODS = ["fork", "spawn", "forkserver"]
POOL = """
import multiprocessing, os, sys, hotplug
from hooks import greet
{top}

def work(_=None):
    return greet()

if __name__ == "__main__":
    {guarded}
    context = multiprocessing.get_context(sys.argv[1])
    with context.Pool(2) as pool:
        for count, line in enumerate(sys.stdin):
            if line == "old\\n":
                print(count, pool.apply(work))
            else:
                with context.Pool(1) as later:
                    print(count, later.apply(work))
"""
NOTE = """
import os, hotplug
def note(text):
    with open("notes", "a") as file:
        file.write(f"{text} {os.getpid()}\\n")
"""
PRELUDE = """
import os, sys, threading, time, warnings, hotplug
from pathlib import Path
from hooks import greet
warnings.simplefilter("ignore", DeprecationWarning)

def until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.005)

def in_child(work):
    if (pid := os.fork()) == 0:
        work()
        sys.exit()
    assert os.waitpid(pid, 0)[1] == 0
    return pid

def save(text):
    Path("plugins/hello.py").write_text(Path("plugins/hello.py").read_text().replace("one", text))
"""


@pytest.fixture
def script(tmp_path, launch):
    """Runs a program to its end, beside `plugins/hello.py`, and returns what it printed."""

    def execute(plugin, source, *arguments):
        write(tmp_path / "hooks.py", HOOKS)
        write(tmp_path / "plugins/hello.py", plugin)
        write(tmp_path / "app.py", PRELUDE + textwrap.dedent(source))
        program = launch("app.py", *arguments, command=[sys.executable])
        wait_until(lambda: program.popen.poll() is not None, 90, program.explain)
        assert program.wait() == 0, program.stderr
        assert "internal error" not in program.stderr and "Exception ign" not in program.stderr
        return program.stdout

    return execute


def notes(folder):
    path = folder / "notes"
    lines = path.read_text().splitlines() if path.exists() else []
    return [(text, int(pid)) for text, pid in map(str.split, lines)]


def start_pool(launch, folder, method, how="serve", flags=()):
    write(folder / "hooks.py", HOOKS)
    starts = {"top": "", "guarded": ""} | {how: "hotplug.start()"}
    write(folder / "app.py", POOL.format(**starts))
    if how == "serve":
        return launch("serve", *flags, "app.py", "--", method)
    return launch("app.py", method, command=[sys.executable])


def ask(program, worker):
    count = len(program.out)
    print(worker, file=program.popen.stdin, flush=True)
    program.prints(f"{count} [", 60)
    return program.out[-1].partition(" ")[2]


@pytest.mark.parametrize("how", ["serve", "top", "guarded"])
@pytest.mark.parametrize("method", METHODS)
def test_pool_workers_follow_edits_and_commands(launch, tmp_path, method, how):
    write(tmp_path / "plugins/hello.py", saying("one"))
    program = start_pool(launch, tmp_path, method, how)
    processes(3, program.explain)
    assert ask(program, "old") == "['one']"
    write(tmp_path / "plugins/hello.py", saying("two"))
    wait_until(lambda: [host["plugins"][0]["generation"] for host in hosts()] == [2, 2, 2])
    assert ask(program, "old") == "['two']"
    assert len({host["name"] for host in hosts()}) == 1
    assert command("disable", "hello").stdout == "hello: disabled in 3 processes\n"
    assert ask(program, "old") == "[]"
    program.popen.stdin.close()
    assert program.wait() == 0, program.stderr
    assert runtime_files() == []


@pytest.mark.parametrize("method", METHODS)
def test_a_later_worker_gets_orders_and_the_last_good_source(launch, tmp_path, method):
    for name in ("back", "off", "stale"):
        write(tmp_path / f"rules/{name}.py", saying(f"{name} one"))
    program = start_pool(launch, tmp_path, method, flags=["-p", "rules"])
    processes(3, program.explain)
    write(tmp_path / "rules/back.py", saying("back two"))
    write(tmp_path / "rules/stale.py", "x = (")
    assert command("reload").exit_code == 1
    assert command("rollback", "back").exit_code == command("disable", "off").exit_code == 0
    assert ask(program, "new") == "['back one', 'stale one']"


def test_a_worker_that_is_starting_during_a_command_catches_up(launch, tmp_path):
    write(tmp_path / "plugins/hello.py", saying("one"))
    source = """
        import multiprocessing, os, time
        if __name__ == "__main__":
            multiprocessing.get_context("spawn").Process(target=time.sleep, args=[600]).start()
            time.sleep(600)
        print("starting")
        while not os.path.exists("go"):
            time.sleep(0.01)
    """
    write(tmp_path / "app.py", source)
    launch("serve", "app.py").prints("starting")
    assert command("disable", "hello").stdout == "hello: disabled\n"
    write(tmp_path / "go", "")
    wait_until(lambda: [host["plugins"][0]["state"] for host in hosts()] == ["disabled"] * 2)


def test_a_spawned_worker_gets_every_setting(script):
    source = """
        import multiprocessing
        def settings():
            return hotplug.start().settings
        if __name__ == "__main__":
            host = hotplug.start(name="x", adopt="shop", tuning_cache="t.json", load_timeout=7)
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                print(pool.apply(settings) == host.settings)
    """
    assert script(saying("one"), source) == "True"


def test_a_fork_server_that_preloads_the_program_is_no_second_program(script, tmp_path):
    write(tmp_path / "preloaded.py", "import hotplug, hooks\nhost = hotplug.start()")
    source = """
        import multiprocessing, preloaded
        from hotplug.control import client
        def work():
            return greet(), preloaded.host.status().watcher
        if __name__ == "__main__":
            context = multiprocessing.get_context("forkserver")
            context.set_forkserver_preload(["preloaded"])
            with context.Pool(1) as pool:
                print(pool.apply(work), [len(each.workers) for each in client.programs()])
    """
    assert script(saying("one"), source) == "(['one'], 'events') [2]"


@pytest.mark.parametrize("method", METHODS)
def test_jobs_run_in_each_worker_and_clean_ups_where_they_were_registered(script, tmp_path, method):
    plugin = """
@hotplug.background
def each(stop): note("each"); stop.wait(); note("stopped")
@hotplug.background(once=True)
def once(stop): note("once")
hotplug.on_unload(lambda: note("unload"))
hotplug.keep("shared", list, close=lambda value: note("close"))
"""
    source = """
        import multiprocessing
        def work():
            Path("notes").touch()
            until(lambda: f"each {os.getpid()}" in Path("notes").read_text())
        if __name__ == "__main__":
            hotplug.start()
            work()
            child = multiprocessing.get_context(sys.argv[1]).Process(target=work)
            child.start()
            child.join()
            print(os.getpid(), child.pid)
    """
    parent, child = map(int, script(NOTE + plugin, source, method).split())
    by = {
        pid: sorted(text for text, who in notes(tmp_path) if who == pid) for pid in (parent, child)
    }
    assert by[parent] == ["close", "each", "once", "stopped", "unload"]
    own = ["each", "stopped"] + ([] if method == "fork" else ["close", "unload"])
    assert by[child] == sorted(own)


def test_a_forked_worker_hands_over_and_cleans_up_only_its_own(script, tmp_path):
    plugin = """
hotplug.on_unload(lambda: note("unload-one"))
hotplug.keep("shared", list, close=lambda value: note("close"))
@hotplug.while_live
def route():
    note("add-one")
    yield
    note("remove-one")
"""
    source = """
        host = hotplug.start(watch=False)
        print(in_child(lambda: (save("two"), host.sync())))
    """
    child = int(script(NOTE + plugin, source))
    in_child = [text for text, pid in notes(tmp_path) if pid == child]
    assert in_child == ["remove-one", "add-two", "remove-two", "unload-two"]


@pytest.mark.parametrize("is_broken", [False, True])
def test_a_per_process_value_is_made_before_fork_returns(script, tmp_path, is_broken):
    above = """
own = hotplug.keep("own", os.getpid, close=lambda pid: note(f"close-{pid}"), per_process=True)
shared = hotplug.keep("shared", os.getpid)
"""
    source = f"""
        host, parent = hotplug.start(), os.getpid()
        if {is_broken}:
            save("'")
            Path("plugins/hello.py").write_text("x = (")
            host.sync()
        def work():
            assert greet() == [(os.getpid(), parent)]
            host.sync()
            print(host.status().plugins[0].state)
        in_child(work)
        assert greet() == [(parent, parent)]
    """
    printed = script(answering("own, shared", NOTE + above), source)
    assert printed == ("stale" if is_broken else "live")
    assert [text for text, _ in notes(tmp_path)] == [f"close-{pid}" for _, pid in notes(tmp_path)]
    assert len(notes(tmp_path)) == 2


def test_forking_in_the_middle_of_a_load(script, tmp_path):
    heavy = (
        "import __main__ as m, os\nif os.getpid() == m.parent: m.inside.set(); m.go.wait()\nOK = 1"
    )
    write(tmp_path / "heavy.py", heavy)
    source = """
        parent, inside, go = os.getpid(), threading.Event(), threading.Event()
        interval = sys.getswitchinterval()
        hotplug.start()
        save("two")
        inside.wait()
        def work():
            assert greet() in (["one"], ["two"])
            import heavy
            assert heavy.OK
            until(lambda: greet() == ["two"] and sys.getswitchinterval() == interval)
        in_child(work)
        assert greet() == ["one"]
        go.set()
        until(lambda: greet() == ["two"])
        Path("plugins/hello.py").unlink()
        until(lambda: greet() == [])
        print(hotplug.start().status().watcher)
    """
    plugin = saying(
        "one", "import hotplug\nif 'one' == 'two': hotplug.keep('k', lambda: __import__('heavy'))"
    )
    assert script(plugin, source) == "events"


def test_forking_again_and_again_while_reloading(script):
    source = """
        host, done = hotplug.start(), threading.Event()
        def churn():
            while not done.is_set():
                host.reload("hello")
        thread = threading.Thread(target=churn)
        thread.start()
        def work():
            assert greet() == ["one"] and host.reload("hello") and greet() == ["one"]
            host.stop()
            os._exit(0)
        try:
            for _ in range(25):
                in_child(work)
        finally:
            done.set()
        thread.join()
        save("two")
        until(lambda: greet() == ["two"])
    """
    above = "import hotplug\n@hotplug.while_live\ndef route(): yield\nhotplug.on_unload(list)"
    assert script(saying("one", above), source) == ""


def test_async_jobs_begin_again_on_the_worker_s_loop(script, tmp_path):
    plugin = NOTE + "@hotplug.background\nasync def job(): note('job')"
    source = """
        import asyncio
        host = hotplug.start()
        async def main():
            host.use_loop(asyncio.get_running_loop())
            ran = lambda: Path("notes").exists() and str(os.getpid()) in Path("notes").read_text()
            await asyncio.to_thread(until, ran)
        asyncio.run(main())
        print(os.getpid(), in_child(lambda: asyncio.run(main())))
    """
    pids = script(plugin, source).split()
    assert notes(tmp_path) == [("job", int(pid)) for pid in pids]


def test_other_subprocesses_are_left_alone(script, tmp_path):
    source = """
        import subprocess
        hotplug.start()
        def alone():
            assert threading.active_count() == 1
        code = "import hooks; print(hooks.greet())"
        subprocess.run([sys.executable, "-c", code], preexec_fn=alone, check=True)
        print(len(os.listdir(os.environ["HOTPLUG_RUNTIME_DIR"])))
    """
    plugin = saying("one", NOTE + "hotplug.keep('k', lambda: note('made'), per_process=True)")
    assert script(plugin, source) == "[]\n2"
    assert len(notes(tmp_path)) == 1


def test_with_workers_off_a_fork_only_keeps_what_it_inherited(script, tmp_path):
    source = """
        host = hotplug.start(workers=False)
        def work():
            assert threading.active_count() == 1 and greet() == ["one"]
            assert len(os.listdir(os.environ["HOTPLUG_RUNTIME_DIR"])) == 2
        in_child(work)
        in_child(host.sync)
        print(os.getpid())
    """
    parent = script(saying("one", NOTE + "hotplug.on_unload(lambda: note('unload'))"), source)
    assert notes(tmp_path) == [("unload", int(parent))]


@pytest.mark.parametrize("how", ["job(None)", "hotplug.background(job)"])
def test_a_plugin_that_forks_does_not_fork_for_ever(script, tmp_path, how):
    plugin = """
import time
def job(stop):
    note("job")
    if len(open("notes").readlines()) < 4 and os.fork() == 0:
        time.sleep(0.3)
        os._exit(0)
    os.wait()
    open("done", "w").close()
"""
    script(NOTE + plugin + how, "hotplug.start()\nuntil(Path('done').exists)")
    assert len(notes(tmp_path)) == 1


def test_a_daemon_that_closes_every_descriptor_keeps_its_own_files(script):
    source = """
        from hotplug.control import client
        hotplug.start()
        def work():
            os.closerange(3, 100)
            files = [open(f"file{n}", "w+") for n in range(12)]
            save("two")
            until(lambda: greet() == ["two"])
            until(lambda: len(client.ask(client.choose(None), "status").results) == 2)
            hotplug.start().stop()
            print({file.read() + str(file.tell()) for file in files})
        in_child(work)
    """
    assert script(saying("one"), source) == "{'0'}"


def test_status_shows_where_workers_disagree(launch, tmp_path):
    write(tmp_path / "app.py", HOOKS + "import os, time\nos.fork()\ntime.sleep(600)")
    write(tmp_path / "plugins/hello.py", saying("one"))
    program = launch("serve", "app.py")
    parent, child = processes(2, program.explain)
    write(tmp_path / "plugins/hello.py", saying("two", f"import os\nassert os.getpid() != {child}"))
    result = command("reload")
    assert result.exit_code == 1 and f"in pid {child}" in result.stderr
    text = command("status", "--host", child).stdout
    rows = [line.split() for line in text.splitlines() if line.startswith("hello  ")]
    assert [(row[1], row[-1]) for row in rows] == [("live", str(parent)), ("stale", str(child))]
    assert "the workers disagree" in text
    assert json.loads(command("ps", "--json").stdout)["programs"][0]["workers"] == [child]
    os.kill(child, signal.SIGTERM)
    processes(1)
    stays(lambda: len(hosts()) == 1, 0.1)


def test_a_spawned_worker_s_plugin_gets_the_running_script(tmp_path):
    main = """
import multiprocessing
def work():
    print(greet())
if __name__ == "__main__":
    child = multiprocessing.get_context("spawn").Process(target=work)
    child.start()
    child.join()
"""
    write(tmp_path / "app.py", HOOKS + main)
    write(tmp_path / "plugins/hello.py", answering("app.__name__", "import app"))
    assert run("serve", "app.py", cwd=tmp_path).stdout == "['__mp_main__']\n"
