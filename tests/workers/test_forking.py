"""What `os.fork` does to a host, in the parent and in the child."""

import pytest

from support.common import answering, saying, write
from support.workers import NOTE, notes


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


@pytest.mark.long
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


def test_no_thread_opens_a_file_just_after_a_fork_when_a_daemon_closes_them_all(script):
    source = """
        hotplug.start()
        opened, soon = [], time.monotonic() + 1
        def note(event, arguments):
            if event in ("open", "os.scandir", "os.listdir") and time.monotonic() < soon:
                if threading.get_native_id() != os.getpid():
                    opened.append(arguments[0])
        os.register_at_fork(after_in_child=opened.clear)
        sys.addaudithook(note)
        in_child(lambda: (time.sleep(0.3), print(opened)))
    """
    assert script(saying("one"), source) == "[]"


@pytest.mark.parametrize("starts_in", ["parent", "child"])
def test_cpu_mode_does_not_count_the_sleep_of_a_forked_worker(script, starts_in):
    source = f"""
        def work():
            with hotplug.start().attach("profile", mode="cpu") as profile:
                time.sleep(1)
            print(sum(sum(track.totals.values()) for track in profile.result.tracks))
        if {starts_in == "parent"}:
            hotplug.start()
        in_child(work)
    """
    assert float(script(saying("one"), source)) < 0.5
