"""Worker processes under each of multiprocessing's start methods, and commands to them."""

import json
import os
import signal
import sys

import pytest

from support.common import answering, run, saying, stays, wait_until, write
from support.operating import HOOKS, command, hosts, processes, runtime_files
from support.workers import NOTE, notes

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


@pytest.mark.long
@pytest.mark.parametrize("how", ["serve", "top", "guarded"])
@pytest.mark.parametrize("method", METHODS)
def test_pool_workers_follow_edits_and_commands(launch, tmp_path, method, how):
    write(tmp_path / "plugins/hello.py", saying("one"))
    program = start_pool(launch, tmp_path, method, how)
    processes(3, program.explain)
    assert ask(program, "old") == "['one']"
    write(tmp_path / "plugins/hello.py", saying("two"))
    wait_until(
        lambda: [host["plugins"][0]["generation"] for host in hosts()] == [2, 2, 2],
        explain=lambda: (hosts(), program.stderr),
    )
    assert ask(program, "old") == "['two']"
    assert len({host["name"] for host in hosts()}) == 1
    assert command("disable", "hello").stdout == "hello: disabled in 3 processes\n"
    assert ask(program, "old") == "[]"
    program.popen.stdin.close()
    assert program.wait() == 0, program.stderr
    assert runtime_files() == []


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.long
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


@pytest.mark.parametrize("method", METHODS)
def test_a_later_worker_outlives_a_save_that_its_parent_could_not_check(launch, tmp_path, method):
    source = """
        import multiprocessing, sys, time
        def work():
            from hooks import greet
            while True:
                print(greet())
                time.sleep(0.05)
        if __name__ == "__main__":
            for line in sys.stdin:
                multiprocessing.get_context(line.strip()).Process(target=work).start()
    """
    write(tmp_path / "hooks.py", HOOKS)
    write(tmp_path / "app.py", source)
    write(tmp_path / "plugins/hello.py", saying("one"))
    program = launch("serve", "app.py")
    processes(1, program.explain)
    write(tmp_path / "plugins/hello.py", saying("two").replace("(name)", "(nmae)"))
    assert command("reload").exit_code == 0
    print(method, file=program.popen.stdin, flush=True)
    program.prints("['one']", 60)
    wait_until(lambda: [host["plugins"][0]["state"] for host in hosts()] == ["stale", "stale"])
    text = command("status").stdout
    assert "no parameter 'nmae'" in text and "unmatched" not in text
    write(tmp_path / "plugins/hello.py", saying("three"))
    program.prints("['three']")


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


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.long
def test_a_pool_worker_ends_by_a_sigterm_that_did_not_wake_it(script, tmp_path, method):
    source = """
        import multiprocessing, signal
        def work():
            threading.Timer(0.3, signal.raise_signal, [signal.SIGTERM]).start()
            threading.Event().wait()
        if __name__ == "__main__":
            hotplug.start()
            with multiprocessing.get_context(sys.argv[1]).Pool(1) as pool:
                [worker] = multiprocessing.active_children()
                pool.apply_async(work)
                until(lambda: worker.exitcode == -signal.SIGTERM)
                print(worker.pid)
    """
    plugin = NOTE + "hotplug.keep('k', list, close=lambda _: note('close'), per_process=True)"
    worker = int(script(plugin, source, method))
    assert ("close", worker) in notes(tmp_path)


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


@pytest.mark.process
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
