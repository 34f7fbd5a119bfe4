"""SIGTERM ends a process whatever it is doing, and a signal handler may give the host commands."""

import signal
import sys

import pytest

from support.common import declare_greet, run, saying, states, wait_until, write
from support.plugins import version

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="it needs Linux's sigaction")
ENDLESS = {
    "releases the GIL": (
        'sqlite3.connect(":memory:").execute("with recursive c(x) as '
        '(select 1 union all select x + 1 from c) select count(*) from c").fetchall()'
    ),
    "holds the GIL": "sum(itertools.repeat(0))",
}
PRELUDE = "import hotplug, itertools, multiprocessing, os, sqlite3, time\n"
CLEANING = "import hotplug, os\nhotplug.on_unload(lambda: print('cleaned', flush=True))"


@linux_only
@pytest.mark.parametrize("source", ["X = 1", CLEANING])
def test_sigterm_ends_a_program_in_a_c_call(tmp_path, launch, source):
    write(tmp_path / "plugins/a.py", source)
    write(tmp_path / "app.py", f"{PRELUDE}print('running')\n{ENDLESS['releases the GIL']}")
    program = launch("serve", "app.py")
    program.prints("running")
    before = processor_ticks(program.pid)
    wait_until(lambda: processor_ticks(program.pid) > before + 5)  # It is in the call by now.
    assert program.end() == -signal.SIGTERM
    assert ("cleaned" in program.stdout) == (source == CLEANING)


def processor_ticks(pid):
    with open(f"/proc/{pid}/stat") as file:
        return int(file.read().rpartition(")")[2].split()[11])


@linux_only
@pytest.mark.process
@pytest.mark.parametrize("method", ["fork", "spawn"])
@pytest.mark.parametrize(
    ("call", "source"), [("holds the GIL", "X = 1"), ("releases the GIL", CLEANING)]
)
def test_terminate_ends_a_worker_in_a_c_call(tmp_path, method, call, source):
    write(tmp_path / "plugins/a.py", source)
    write(
        tmp_path / "app.py",
        f"""
        {PRELUDE.strip()}
        def work(began):
            hotplug.start().reload("a")  # A forked worker now has clean-ups of its own.
            began.send(os.getpid())
            {ENDLESS[call]}
        if __name__ == "__main__":
            context = multiprocessing.get_context({method!r})
            here, there = context.Pipe()
            (worker := context.Process(target=work, args=[there])).start()
            here.recv()
            time.sleep(0.1)
            print("terminating", flush=True)
            worker.terminate()
            worker.join(15)
            print(worker.exitcode, flush=True)
            worker.kill()
        """,
    )
    result = run("serve", "app.py", cwd=tmp_path, env={"PYTHONWARNINGS": "ignore"})
    after = result.stdout.split("terminating")[1].split()
    assert after[: 1 + (source == CLEANING)] == ["cleaned"] * (source == CLEANING) + ["-15"]


@pytest.mark.process
def test_a_worker_forked_inside_a_call_does_not_wait_for_that_call(tmp_path):
    write(
        tmp_path / "plugins/a.py",
        """
        import hotplug, os, sys
        @hotplug.hookimpl
        def greet(name):
            if os.fork() == 0:
                hotplug.on_unload(lambda: print("cleaned"))
                name.reload("a")
                name.finish()
                sys.stdout.flush()
                os._exit(0)
            os.wait()
        """,
    )
    write(tmp_path / "app.py", "import hotplug\n@hotplug.hookpoint\ndef greet(name): ...")
    with (tmp_path / "app.py").open("a") as file:
        file.write("\ngreet(hotplug.start())")
    result = run("serve", "--drain-timeout", "600", "app.py", cwd=tmp_path)
    assert result.stdout == "cleaned\n"


@pytest.mark.process
def test_a_reload_on_sighup_works_while_the_main_thread_asks_for_status(tmp_path):
    write(tmp_path / "plugins/a.py", saying(0))
    write(
        tmp_path / "app.py",
        """
        import hotplug, pathlib, signal
        host, path, seen = hotplug.start(), pathlib.Path("plugins/a.py"), []
        @hotplug.hookpoint
        def greet(name=None): ...
        def on_signal(*_):
            path.write_text(path.read_text().replace(f"n {len(seen)}", f"n {len(seen) + 1}"))
            seen.append(host.reload() and greet() == [len(seen) + 1])
            signal.setitimer(signal.ITIMER_REAL, 0.003 * (len(seen) < 15))
        signal.signal(signal.SIGALRM, on_signal)
        signal.setitimer(signal.ITIMER_REAL, 0.003)
        while len(seen) < 15:
            host.status()
        print(all(seen))
        """,
    )
    assert run("serve", "--no-watch", "app.py", cwd=tmp_path).stdout == "True\n"


@pytest.mark.long
@pytest.mark.parametrize("lock", ["registry", "history"])
def test_a_command_from_a_handler_that_interrupted_a_lock_ends_later(host, greet, logged, lock):
    registry = host.hookpoint.registry
    host.write("a.py", saying("one"), sync=False)
    usual = signal.signal(signal.SIGHUP, lambda *_: host.reload())
    try:
        with registry.lock if lock == "registry" else registry.history.lock:
            signal.raise_signal(signal.SIGHUP)
            assert greet() == []
    finally:
        signal.signal(signal.SIGHUP, usual)
    wait_until(lambda: greet() == ["one"])
    assert any("goes on after the handler has returned" in line for line in logged)


def test_a_start_after_finish_doubles_nothing(make_host, probe):
    host = make_host()
    greet = declare_greet(host)
    host.write("a.py", version(1, "note(__name__)\non_unload(lambda: note('cleaned'))"))
    host.start().finish()
    assert greet() == [1]
    host.start()
    assert (greet(), states(host)) == ([1], {"a": "live"})
    assert probe.seen == ["hotplug_plugins.a", "cleaned", "hotplug_plugins.a"]


@pytest.mark.process
def test_the_default_host_starts_again_after_finish(tmp_path):
    write(tmp_path / "plugins/a.py", saying("a"))
    code = "import hotplug\ngreet = hotplug.hookpoint(name='greet')(lambda name: None)\n"
    code += "hotplug.start().finish()\nhotplug.start()\nprint(greet(0))"
    assert run("-c", code, cwd=tmp_path, command=[sys.executable]).stdout == "['a']\n"


@linux_only
def test_sigterm_is_heard_in_a_c_call_after_the_program_has_borrowed_it(tmp_path, launch):
    write(tmp_path / "plugins/a.py", CLEANING)
    write(
        tmp_path / "app.py",
        f"""
        {PRELUDE.strip()}, signal
        usual = signal.signal(signal.SIGTERM, signal.SIG_IGN)
        time.sleep(0.3)
        signal.signal(signal.SIGTERM, usual)
        print("running")
        {ENDLESS["releases the GIL"]}
        """,
    )
    program = launch("serve", "app.py")
    program.prints("running")
    before = processor_ticks(program.pid)
    wait_until(lambda: processor_ticks(program.pid) > before + 60)
    assert (program.end(), "cleaned" in program.stdout) == (-signal.SIGTERM, True)


@pytest.mark.process
def test_a_burst_of_sighups_neither_crashes_the_program_nor_loses_a_reload(tmp_path):
    write(tmp_path / "plugins/a.py", "import time\ntime.sleep(0.02)")
    write(
        tmp_path / "app.py",
        """
        import hotplug, os, pathlib, signal, sys, threading, time
        host = hotplug.start()
        signal.signal(signal.SIGHUP, lambda *_: host.reload("a") and host.reload())
        sys.setrecursionlimit(200)
        def burst():
            for number in range(100):
                if number == 99:
                    pathlib.Path("plugins/b.py").write_text("X = 1")
                os.kill(os.getpid(), signal.SIGHUP)
                time.sleep(0.003)
        (thread := threading.Thread(target=burst)).start()
        thread.join()
        while len(host.status().plugins) < 2:
            time.sleep(0.01)
        print("done")
        """,
    )
    assert run("serve", "--no-watch", "app.py", cwd=tmp_path).stdout == "done\n"


@pytest.mark.process
def test_a_burst_of_sighups_during_a_slow_load_piles_up_no_threads_or_reloads(tmp_path):
    gated = "import sys\nif gate := getattr(sys, 'gate', None):\n    gate.wait()"
    write(tmp_path / "plugins/a.py", gated)
    write(
        tmp_path / "app.py",
        """
        import hotplug, os, signal, sys, threading, time
        host, sys.gate = hotplug.start(), threading.Event()
        signal.signal(signal.SIGHUP, lambda *_: host.reload("a"))
        signal.signal(signal.SIGUSR1, lambda *_: host.disable("a"))
        def burst():
            before = threading.active_count()
            for number in [signal.SIGHUP] * 100 + [signal.SIGUSR1]:
                os.kill(os.getpid(), number)
                time.sleep(0.005)
            print(threading.active_count() - before)
            sys.gate.set()
        (thread := threading.Thread(target=burst)).start()
        thread.join()
        while host.status().plugin("a").state != "disabled":
            time.sleep(0.01)
        print(sum(event.kind == "reloaded" for event in host.events))
        """,
    )
    threads, reloads = map(int, run("serve", "--no-watch", "app.py", cwd=tmp_path).stdout.split())
    assert threads <= 4 and 1 <= reloads <= 5


@linux_only
@pytest.mark.process
def test_a_handler_that_c_code_has_set_stays_in_the_program_and_its_fork(tmp_path):
    write(tmp_path / "plugins/a.py", CLEANING)
    write(
        tmp_path / "app.py",
        """
        import faulthandler, os, signal, time
        faulthandler.register(signal.SIGTERM, all_threads=False)
        time.sleep(0.5)
        child = os.fork()
        signal.raise_signal(signal.SIGTERM)
        os.waitpid(child, 0) if child else os._exit(0)
        """,
    )
    result = run("serve", "app.py", cwd=tmp_path)
    assert (result.returncode, result.stderr.count("most recent call first")) == (0, 2)
