"""The files of one checkout or copy go live together."""

import contextlib
import os
import shutil
import subprocess
import sys
import time

import pytest

import hotplug
from hotplug.sources.catalog import Catalog
from hotplug.sources.trust import Trust
from hotplug.sources.watch.scanner import Scanner

from support.common import (
    answering,
    declare_greet,
    hammering,
    saying,
    states,
    stays,
    wait_until,
    write,
)

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs inotify and /proc")
APP = """
    import time, hotplug
    @hotplug.hookpoint
    def greet(name): ...
    while True:
        print(greet("world"))
        time.sleep(0.02)
"""
COMMANDS = {
    "git": "git --git-dir=repository --work-tree=plugins checkout -q {0}",
    "tar": "tar xf {0}.tar -C plugins",
    "cp": "cp -r {0}/. plugins",
}


def write_version(folder, version, plugin="price.py"):
    write(folder / "_rates.py", f"RATE = {version!r}")
    for number in range(30):
        write(folder / "docs" / f"{number}.txt", version * 999)
    write(folder / plugin, answering(f"{version!r} + _rates.RATE", "import _rates"))


def shell(command, folder):
    subprocess.run(command, shell=True, check=True, cwd=folder, capture_output=True)


def make_versions(root, plugin):
    """Versions a and b, each as a folder, an archive and a branch. b is in `plugins`."""
    git = "git --git-dir=repository --work-tree=plugins -c user.name=x -c user.email=x@example.org"
    for version in "ab":
        write_version(root / version, version, plugin)
        write_version(root / "plugins", version, plugin)
        shell(f"tar cf {version}.tar -C {version} .", root)
        shell(f"{git} init && {git} checkout -b {version}", root)
        shell(f"{git} add -A && {git} commit -m {version}", root)


@linux_only
@pytest.mark.process
@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
@pytest.mark.parametrize("tool", COMMANDS)
@pytest.mark.parametrize(
    ("plugin", "poll"), [("price.py", False), ("price/__init__.py", False), ("price.py", True)]
)
def test_a_plugin_and_its_helper_are_never_mixed(make_host, tmp_path, tool, plugin, poll):
    make_versions(tmp_path, plugin)
    greet = declare_greet(make_host(watch=True, poll=poll).start())
    with hammering(greet) as seen:
        for version in "ab" * (1 if poll else 4):
            shell(COMMANDS[tool].format(version), tmp_path)
            wait_until(lambda version=version: greet() == [version * 2])
    assert seen <= {"['aa']", "['bb']"}


@linux_only
@pytest.mark.process
def test_a_tar_that_waits_for_its_input_is_waited_for(make_host, tmp_path, monkeypatch):
    monkeypatch.setattr("hotplug.sources.watch.batching._COPIER_TIMEOUT", 60)
    monkeypatch.setattr("hotplug.sources.watch.batching._BURST_TIMEOUT", 60)
    write_version(tmp_path / "plugins", "a")
    write_version(tmp_path / "b", "b")
    shell("tar cf b.tar -C b _rates.py docs price.py", tmp_path)
    archive = (tmp_path / "b.tar").read_bytes()
    greet = declare_greet(make_host(watch=True).start())
    words = ["tar", "xf", "-", "-C", "plugins"]
    with subprocess.Popen(words, cwd=tmp_path, stdin=subprocess.PIPE) as tar:
        tar.stdin.write(archive[:20480])
        tar.stdin.flush()
        stays(lambda: greet() == ["aa"], 0.5)
        tar.stdin.write(archive[20480:])
    wait_until(lambda: greet() == ["bb"])


@linux_only
def test_a_plugin_that_a_checkout_removes_never_meets_the_new_helper(make_host):
    host = make_host(watch=True)
    write_version(host.folder, "a")
    greet = declare_greet(host.start())
    with hammering(greet) as seen:
        (host.folder / "price.py").unlink()
        write(host.folder / "_rates.py", "RATE = 'b'")
        wait_until(lambda: greet() == [])
    assert seen <= {"['aa']", "[]"}


@contextlib.contextmanager
def scanning(folder, **options):
    catalog = Catalog(None, Trust(False, None, None))
    catalog.add_folder(str(folder))
    scanner = Scanner(catalog, watch=True, poll=False, **options)
    try:
        scanner.scan(everything=True, asked=True, first=True)
        yield scanner
    finally:
        scanner.relax()
        scanner.watcher.close()


def next_changes(scanner):
    return set(wait_until(lambda: scanner.wait(0) or scanner.scan()))


@linux_only
def test_a_single_save_is_returned_by_the_first_scan(tmp_path, monkeypatch):
    monkeypatch.setattr("hotplug.sources.watch.copiers._TOOLS", ())  # Other tests run them.
    write_version(tmp_path, "a")
    with scanning(tmp_path) as scanner:
        for name in ("price", "_rates"):
            write(tmp_path / f"{name}.py", "X = 1")
            scanner.wait(1)
            assert (list(scanner.scan()), scanner.found_release) == ([name], False)


@pytest.mark.parametrize("link", ["plugins", "shared"])
def test_a_swap_is_a_release(tmp_path, link):
    for version in "ab":
        write_version(tmp_path / version, version)
    (tmp_path / link).symlink_to("a")
    if link == "shared":
        (tmp_path / "plugins").mkdir()
        for name in ("price.py", "_rates.py"):
            (tmp_path / "plugins" / name).symlink_to(f"../shared/{name}")
    with scanning(tmp_path / "plugins") as scanner:
        (tmp_path / "next").symlink_to("b")
        (tmp_path / "next").replace(tmp_path / link)
        assert (next_changes(scanner), scanner.found_release) == ({"price", "_rates"}, True)


def test_a_settled_batch_is_a_release(tmp_path):
    with scanning(tmp_path, settle=0.05) as scanner:
        write_version(tmp_path, "a")
        assert (next_changes(scanner), scanner.found_release) == ({"price", "_rates"}, True)


@linux_only
def test_a_file_that_stays_open_does_not_hold_up_a_later_save(make_host):
    host = make_host(watch=True).start()
    greet = declare_greet(host)
    with (host.folder / "slow.py").open("w", buffering=1) as slow:
        stays(lambda: slow.write("X = 1\n"), 0.3)
        write(host.folder / "hello.py", saying("new"))
        wait_until(lambda: slow.write("X = 1\n") and greet() == ["new"])
        assert states(host) == {"hello": "live"}


@pytest.mark.long
@pytest.mark.parametrize("poll", [False, True])
def test_settle_waits_while_any_file_is_being_copied(make_host, poll):
    host = make_host(watch=True, poll=poll, settle=0.6)
    write_version(host.folder, "a")
    greet = declare_greet(host.start())
    with hammering(greet) as seen:
        write(host.folder / "_rates.py", "RATE = 'b'")
        partial = write(host.folder / "docs" / "deep-down" / ".large.Xa1b2c", "")
        with partial.open("a", buffering=1) as copy:
            stays(lambda: copy.write("more\n") and greet() == ["aa"], 1.2)
        write_version(host.folder, "b")
        finished = time.monotonic()
        wait_until(lambda: greet() == ["bb"])
        assert time.monotonic() - finished > 0.55
    assert seen <= {"['aa']", "['bb']"}


@pytest.mark.long
def test_settle_names_a_file_that_never_stops_changing(make_host, logged):
    host = make_host(watch=True, settle=0.2).start()
    with (host.folder / "audit.log").open("a", buffering=1) as audit:
        write(host.folder / "hello.py", saying("new"))
        wait_until(lambda: audit.write("x\n") and any("audit.log keeps" in m for m in logged))
    wait_until(lambda: states(host) == {"hello": "live"})


def test_sync_does_not_wait_for_settle_and_renames_keep_their_values(make_host):
    host = make_host(watch=True, settle=600).start()
    greet = declare_greet(host)
    path = host.write("one.py", answering("keep('k', object)", "from hotplug import keep"))
    kept = greet()
    for name in ("two", "three"):
        path = path.rename(path.with_stem(name))
        stays(lambda: states(host) == {"one": "live"}, 0.15)
    host.sync()
    assert (states(host), greet()) == ({"three": "live"}, kept)


def test_settle_is_a_setting_like_the_others(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert hotplug.Host().settings.settle == 0
    write(tmp_path / "pyproject.toml", "[tool.hotplug]\nsettle = 2")
    assert hotplug.Host().settings.settle == 2
    monkeypatch.setitem(os.environ, "HOTPLUG_SETTLE", "0.5")
    assert hotplug.Host().settings.settle == 0.5
    with pytest.raises(hotplug.UsageError, match="settle must be a number of seconds"):
        hotplug.Host(settle=-1)


def test_the_settle_flag_reaches_the_host(launch, tmp_path):
    write(tmp_path / "app.py", APP)
    hello = write(tmp_path / "plugins" / "hello.py", saying("old"))
    served = launch("serve", "--settle", "1", "app.py")
    served.prints("old")
    write(hello, saying("new"))
    stays(lambda: "new" not in served.stdout, 0.7)
    served.prints("new")
