"""However a file is saved, it is one reload, and the old generation serves throughout."""

import ctypes
import errno
import os
import shutil
import signal
import subprocess
import sys
import time

import pytest

import hotplug
from hotplug.sources.files import reading
from hotplug.sources.watch import watchers

from support.common import (
    answering,
    declare_greet,
    hammering,
    plugin,
    saying,
    states,
    stays,
    wait_until,
    write,
)

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="inotify")


@pytest.fixture(params=["events", "poll", "no lease", "observer"])
def host(request, make_host, monkeypatch):
    """A watching host with `hello.py`: as on Linux, polling, on others' files, and elsewhere."""
    if request.param == "no lease":
        monkeypatch.setattr(reading, "_lease", lambda descriptor: None)
    if request.param == "observer":
        monkeypatch.setattr(watchers, "open_watcher", watchers.ObserverWatcher)
    host = make_host(watch=True, poll=request.param == "poll")
    host.write("hello.py", saying("old"))
    return host.start()


def in_place(path, text):
    path.write_text(text)


def slowly(path, text):
    with path.open("w") as file:
        for line in ["first_half_is_valid = True\n", *text.splitlines(keepends=True)]:
            time.sleep(0.12)
            file.write(line)
            file.flush()


def rename_over(path, text):
    write(path.with_suffix(".py.tmp"), text).replace(path)


def from_elsewhere(path, text):
    write(path.parent.parent / "staged.py", text).replace(path)


def like_vim(path, text):
    write(path.with_name("4913"), "").unlink()
    backup = path.replace(path.with_suffix(".py~"))
    time.sleep(0.02)
    path.touch()
    time.sleep(0.02)
    path.write_text(text)
    backup.unlink()


def like_jetbrains(path, text):
    new = write(path.with_suffix(".py___jb_tmp___"), text)
    old = path.replace(path.with_suffix(".py___jb_old___"))
    new.replace(path)
    old.unlink()


def keeping_size_and_mtime(path, text):
    before = path.stat()
    with path.open("r+") as file:
        file.write(text.lstrip("\n"))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert path.stat().st_size == before.st_size


def in_a_new_folder(path, text):
    shutil.rmtree(path.parent)
    time.sleep(0.5)
    write(path, text)


def by_swapping_folders(path, text):
    new = write(path.parent.with_name("new") / path.name, text).parent
    path.parent.rename(path.parent.with_name("old"))
    new.rename(path.parent)


@pytest.mark.long
@pytest.mark.parametrize(
    "save",
    [
        in_place,
        slowly,
        rename_over,
        from_elsewhere,
        like_vim,
        like_jetbrains,
        keeping_size_and_mtime,
        in_a_new_folder,
        by_swapping_folders,
    ],
)
def test_one_save_is_one_reload(host, greet, save):
    path = host.folder / "hello.py"
    with hammering(greet) as seen:
        save(path, saying("new"))
        wait_until(lambda: greet() == ["new"])
        in_place(path, saying("still heard"))
        wait_until(lambda: greet() == ["still heard"])
    host.sync()
    assert seen <= {"['old']", "['new']", "['still heard']"}
    assert [event.kind for event in host.events] == ["loaded", "reloaded", "reloaded"]


def test_litter_reads_and_touch_do_nothing(host, greet):
    path = host.folder / "hello.py"
    litter = [".hello.py.swp", "hello.py~", "#hello.py#", ".hidden.py", "notes.txt", "a.pyc"]
    litter += ["flycheck_hello.py", "__init__.py", "__pycache__/x.py", "loose/x.py", "d.py/x.py"]
    for name in litter:
        write(host.folder / name, saying("litter"))
    (host.folder / ".#hello.py").symlink_to("user@host.123")
    os.mkfifo(host.folder / "pipe.py")
    path.read_text()
    os.utime(path)
    path.chmod(0o600)
    path.write_text(path.read_text())
    host.sync()
    assert (greet(), states(host), len(host.events)) == (["old"], {"hello": "live"}, 1)


@pytest.mark.parametrize("vanish", [os.unlink, lambda path: path.write_text("")])
def test_a_file_that_vanishes_or_turns_empty_is_unloaded_after_a_moment(host, greet, vanish):
    began = time.monotonic()
    vanish(host.folder / "hello.py")
    wait_until(lambda: greet() == [])
    assert time.monotonic() - began >= 0.25
    assert states(host) == {}


@pytest.mark.long
def test_a_file_left_open_loads_once_it_is_still(host, greet):
    with (host.folder / "hello.py").open("w") as file:
        began = time.monotonic()
        file.write(saying("new"))
        file.flush()
        wait_until(lambda: greet() == ["new"])
        assert time.monotonic() - began >= 1.9


@pytest.mark.parametrize("edited", [False, True])
def test_a_renamed_plugin_is_never_live_under_both_names(host, greet, edited):
    with hammering(lambda: len(greet())) as seen:
        if edited:
            (host.folder / "hello.py").unlink()
            write(host.folder / "renamed.py", saying("new"))
        else:
            (host.folder / "hello.py").rename(host.folder / "renamed.py")
        wait_until(lambda: states(host) == {"renamed": "live"})
    assert "2" not in seen
    assert edited or seen == {"1"}


def release(folder, number, names=("a", "b")):
    for name in names:
        write(folder / f"{name}.py", saying(number))
    return folder


def point(link, target):
    staged = link.with_name(f"{link.name}_tmp")
    staged.symlink_to(target)
    staged.replace(link)


def swap_config_map(folder, number, names):
    """As the kubelet does it: swap `..data`, then mend the visible links, then clean up."""
    old = (folder / "..data").resolve() if (folder / "..data").exists() else None
    point(folder / "..data", release(folder / f"..{number}", number, names).name)
    for name in "abc":
        link = folder / f"{name}.py"
        if name in names and not link.is_symlink():
            link.symlink_to(f"..data/{name}.py")
        elif name not in names:
            link.unlink(missing_ok=True)
    if old:
        shutil.rmtree(old)


def swap_folder_link(folder, number, names):
    point(folder, release(folder.with_name(f"release{number}"), number, names))


def swap_link_above(folder, number, names):
    target = release(folder.with_name(f"release{number}") / "inner", number, names).parent
    point(folder.with_name("current"), target)
    if not folder.is_symlink():
        folder.symlink_to("current/inner")


@pytest.mark.parametrize("poll", [False, True])
@pytest.mark.parametrize("swap", [swap_config_map, swap_folder_link, swap_link_above])
@pytest.mark.long
def test_a_symlink_swap_is_one_commit(tmp_path, swap, poll):
    folder = tmp_path / "plugins"
    swap(folder, 0, "ab")
    with hotplug.Host(folder, group=None, poll=poll) as host:
        greet = declare_greet(host)
        with hammering(lambda: (len(found := greet()), len(set(found)))) as seen:
            for number in range(1, 4 if poll else 20):
                swap(folder, number, "ac" if number % 2 else "ab")
                wait_until(lambda number=number: greet() == [number] * 2)
        assert seen == {"(2, 1)"}
        assert plugin(host, "a").source == str(folder / "a.py")
        assert host.status().watcher == ("poll" if poll else "events")


@pytest.mark.long
def test_a_symlinked_file_edited_elsewhere(host, greet, tmp_path):
    target = write(tmp_path / "elsewhere" / "real.py", saying("linked"))
    (host.folder / "link.py").symlink_to(target)
    wait_until(lambda: greet() == ["old", "linked"])
    rename_over(target, saying("edited"))
    wait_until(lambda: greet() == ["old", "edited"])


@pytest.mark.long
def test_a_package_is_followed_into_new_subfolders(host, greet):
    write(
        host.folder / "pack" / "__init__.py", saying("", "try: from .a.b import X\nexcept: X = 0")
    )
    wait_until(lambda: "pack" in states(host))
    for number in (1, 2):
        write(host.folder / "pack" / "a" / "b.py", f"X = {number}")
        wait_until(lambda number=number: number == sys.modules["hotplug_plugins.pack"].X)


def test_an_absent_folder_is_waited_for(tmp_path, logged):
    folder = tmp_path / "not" / "yet"
    with hotplug.Host(folder, group=None) as host:
        greet = declare_greet(host)
        assert "does not exist" in host.status().problems[0].message
        write(folder / "hello.py", saying("here"))
        wait_until(lambda: greet() == ["here"])
        assert (host.status().problems, host.status().watcher) == ([], "events")
        shutil.rmtree(tmp_path / "not")
        host.sync()
        stays(lambda: greet() == ["here"])


def test_without_watching_changes_wait_for_sync(make_host):
    host = make_host(watch=False).start()
    greet = declare_greet(host)
    host.write("hello.py", saying("one"), sync=False)
    stays(lambda: greet() == [], 0.6)
    host.sync()
    assert (greet(), host.status().watcher) == (["one"], "off")


@pytest.mark.long
@linux_only
def test_a_change_without_an_event_turns_on_polling(make_host, tmp_path, logged):
    host = make_host(watch=True)
    path = host.write("hello.py", saying("old"))
    os.link(path, tmp_path / "unwatched")
    greet = declare_greet(host.start())
    (tmp_path / "unwatched").write_text(saying("new"))
    wait_until(lambda: greet() == ["new"] and host.status().watcher == "poll")
    assert len([message for message in logged if "polling" in message]) == 1


@linux_only
@pytest.mark.long
def test_an_overflow_turns_on_polling(launch, tmp_path):
    write(tmp_path / "app.py", LOOP)
    write(tmp_path / "plugins" / "hello.py", saying("old"))
    served = launch("serve", "app.py")
    served.prints("old")
    served.popen.send_signal(signal.SIGSTOP)
    with open("/proc/sys/fs/inotify/max_queued_events") as limit:
        for _ in range(int(limit.read()) // 2 + 100):
            (tmp_path / "plugins" / "litter").mkdir()
            (tmp_path / "plugins" / "litter").rmdir()
    write(tmp_path / "plugins" / "hello.py", saying("new"))
    served.popen.send_signal(signal.SIGCONT)
    served.prints("new")
    served.logs("dropped file events; polling")


LOOP = """
    import time, hotplug
    @hotplug.hookpoint
    def greet(name): ...
    while True:
        print(greet("world"))
        time.sleep(0.02)
"""


@linux_only
@pytest.mark.parametrize(
    ("call", "code", "advice"),
    [
        ("inotify_init", errno.EMFILE, "max_user_instances"),
        ("inotify_add_watch", errno.ENOSPC, "max_user_watches"),
    ],
)
def test_an_inotify_limit_turns_on_polling(make_host, monkeypatch, logged, call, code, advice):
    """The real limits are shared with the user's other programs, so the refusal is staged."""

    def refuse(*arguments):
        ctypes.set_errno(code)
        return -1

    monkeypatch.setattr(f"watchdog.observers.inotify_c.{call}", refuse)
    host = make_host(watch=True).start()
    greet = declare_greet(host)
    host.write("hello.py", saying("heard"), sync=False)
    wait_until(lambda: greet() == ["heard"])
    assert host.status().watcher == "poll"
    assert len([message for message in logged if advice in message]) == 1


RENAMER = """
import os, random, time
chance, name = random.Random(1), "m0"
for _ in range(1500):
    os.rename(name + "{0}", (name := f"m{{chance.randrange(3)}}") + "{0}")
    time.sleep(chance.choice([0, 0.0003, 0.001]))
os.rename(name + "{0}", "last{0}")
"""


@pytest.mark.process
@pytest.mark.parametrize(("file", "ending"), [("m0.py", ".py"), ("m0/__init__.py", "")])
def test_a_plugin_that_is_renamed_during_scans_answers_once(make_host, file, ending):
    host = make_host(watch=True).start()
    greet = declare_greet(host)
    host.write(file, saying("once"))
    with hammering(greet) as seen:
        subprocess.run([sys.executable, "-c", RENAMER.format(ending)], cwd=host.folder, check=True)
        wait_until(lambda: states(host) == {"last": "live"})
    assert seen <= {"['once']", "[]"}


def test_copies_and_links_of_a_plugin_are_plugins_too(make_host):
    host = make_host().start()
    path = host.write("a/__init__.py", saying("same"))
    write(host.folder / "b/__init__.py", saying("same"))
    (host.folder / "c").symlink_to(path.parent)
    path = host.write("d.py", saying("same"))
    (host.folder / "e.py").symlink_to(path)
    (host.folder / "f.py").hardlink_to(path)
    host.sync()
    assert states(host) == dict.fromkeys("abcdef", "live")


def test_a_config_map_key_that_is_renamed_before_its_link_appears(make_host):
    host, source = make_host(), answering("keep('k', object)", "from hotplug import keep")
    write(host.folder / "..1/old.py", source)
    (host.folder / "..data").symlink_to("..1")
    greet = declare_greet(host.start())
    before = greet()
    write(host.folder / "..2/new.py", source)
    (host.folder / "..next").symlink_to("..2")
    (host.folder / "..next").replace(host.folder / "..data")
    host.sync()
    assert (states(host), greet()) == ({"new": "live"}, before)
