"""What a host does where file events are scarce, late or forbidden."""

import queue
import sys

import pytest
from watchdog.events import DirModifiedEvent

from hotplug.sources.watch import watchers

from support.common import declare_greet, saying, wait_until, write

SHORT_OF_DESCRIPTORS = """
    import os, resource, time, hotplug
    from hotplug.sources.watch import inotify, watchers

    def open_with_none_left(real=watchers.open_watcher):
        limits = resource.getrlimit(resource.RLIMIT_NOFILE)
        if not os.path.exists("plenty"):
            resource.setrlimit(resource.RLIMIT_NOFILE, (0, limits[1]))
        try:
            return real()
        finally:
            resource.setrlimit(resource.RLIMIT_NOFILE, limits)

    watchers.open_watcher = open_with_none_left
    @hotplug.hookpoint
    def greet(name): ...
    host = hotplug.start("plugins", control=False)
    while True:
        print(host.status().watcher, greet("world"))
        time.sleep(0.02)
"""
FORKING = """
    import os, sys, sysconfig, hotplug
    sysconfig.get_paths()
    sys.platform = "other"
    host = hotplug.start("plugins", control=False)
    if os.fork() == 0:
        print("child", host.status().watcher, flush=True)
        os._exit(0)
    os.wait()
    print("parent", host.status().watcher)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="inotify")
def test_events_come_back_after_a_shortage_of_descriptors(launch, tmp_path):
    hello = write(tmp_path / "plugins" / "pack" / "__init__.py", saying("one"))
    served = launch(write(tmp_path / "app.py", SHORT_OF_DESCRIPTORS), command=[sys.executable])
    served.prints("poll ['one']")
    write(tmp_path / "plenty", "")
    served.prints("events ['one']")
    write(hello, saying("two"))
    served.prints("events ['two']")
    assert served.stderr.count("polling for changes instead") == 1


@pytest.mark.skipif(sys.platform != "linux", reason="it disguises Linux")
def test_off_linux_a_forked_child_polls(launch, tmp_path):
    write(tmp_path / "plugins" / "hello.py", saying("one"))
    served = launch(write(tmp_path / "app.py", FORKING), command=[sys.executable])
    assert (served.wait(), served.out) == (0, ["child poll", "parent events"]), served.stderr
    assert "polling" not in served.stderr


def test_a_new_subfolder_that_is_reported_only_as_a_change_of_its_parent(make_host, monkeypatch):
    dropped = queue.SimpleQueue()

    class LikeMacOS(watchers.ObserverWatcher):
        def dispatch(self, event):
            if event.is_directory and not isinstance(event, DirModifiedEvent):
                dropped.put(event)
            else:
                super().dispatch(event)

    monkeypatch.setattr(watchers, "open_watcher", LikeMacOS)
    monkeypatch.setattr("hotplug.sources.watch.scanner._backstop_period", lambda cost: 1000)
    host = make_host(watch=True).start()
    greet = declare_greet(host)
    write(host.folder / "pack" / "__init__.py", saying("new"))
    wait_until(lambda: greet() == ["new"])
    assert host.status().watcher == "events"
    assert not dropped.empty() or sys.platform != "linux"
