"""A change costs the same however many other plugins there are."""

import os
import shutil
import sys

import pytest

from hotplug.sources.files import listing
from hotplug.sources.watch import scanner

from support.common import declare_greet, plugin, run, saying, states, stays, wait_until, write

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="inotify")


@pytest.fixture
def host(make_host, monkeypatch):
    """A watching host with 120 plugins that answer nothing, whose backstop never comes."""
    monkeypatch.setattr(scanner, "_backstop_period", lambda cost: 1000)
    return fill(make_host(watch=True))


def fill(host):
    for number in range(60):
        write(host.folder / f"other{number}.py", "X = 1")
        write(host.folder / f"other_package{number}" / "__init__.py", "X = 1")
    write(host.folder / "file.py", saying("file"))
    write(host.folder / "pack" / "__init__.py", saying("pack"))
    return host


@pytest.fixture
def touched(host, monkeypatch):
    """Every path that the process examines or watches, once the host has started."""
    from watchdog.observers import inotify_c

    paths = []

    def record(module, name, place=0):
        def call(*arguments, real=getattr(module, name), **options):  # noqa: B008
            paths.append(f"{name} {arguments[place]}")
            return real(*arguments, **options)

        monkeypatch.setattr(module, name, call)

    host.start()
    for name in ("stat", "lstat", "open", "scandir", "listdir"):
        record(os, name)
    record(inotify_c, "inotify_add_watch", place=1)
    return paths


CHANGES = {
    "save": (lambda at: write(at / "file.py", saying("new")), ["new", "pack"]),
    "save in package": (lambda at: write(at / "pack/__init__.py", saying("new")), ["file", "new"]),
    "new file": (lambda at: write(at / "z.py", saying("z")), ["file", "pack", "z"]),
    "new package": (lambda at: write(at / "z/__init__.py", saying("z")), ["file", "pack", "z"]),
    "deleted file": (lambda at: (at / "file.py").unlink(), ["pack"]),
    "deleted package": (lambda at: shutil.rmtree(at / "pack"), ["file"]),
    "renamed file": (lambda at: (at / "file.py").rename(at / "z.py"), ["pack", "file"]),
    "renamed package": (lambda at: (at / "pack").rename(at / "a"), ["pack", "file"]),
}


@linux_only
@pytest.mark.parametrize("kind", CHANGES)
def test_a_change_examines_no_other_plugin(host, greet, touched, kind):
    change, answers = CHANGES[kind]
    change(host.folder)
    wait_until(lambda: greet() == answers)
    assert touched
    assert [path for path in touched if f"{host.folder}/other" in path] == []
    assert f"scandir {host.folder}" not in touched


@linux_only
def test_a_renamed_package_is_still_watched(host, greet):
    host.start()
    renamed = (host.folder / "pack").rename(host.folder / "a")
    wait_until(lambda: greet() == ["pack", "file"])
    write(renamed / "__init__.py", saying("new"))
    wait_until(lambda: greet() == ["new", "file"])


@linux_only
def test_a_data_file_without_an_extension_starts_no_scan(host, touched):
    for path in (host.folder / "pack" / "state", host.folder / "state"):
        path.write_text("data")
    stays(lambda: not [path for path in touched if path.endswith((".py", "/pack"))], 0.2)


@linux_only
@pytest.mark.parametrize("name", ["file.py", "pack/__init__.py"])
def test_the_backstop_finds_a_change_without_an_event(make_host, monkeypatch, tmp_path, name):
    monkeypatch.setattr(scanner, "_backstop_period", lambda cost: 0.01)
    host = fill(make_host(watch=True))
    os.link(host.folder / name, tmp_path / "unwatched")
    greet = declare_greet(host.start())
    stays(lambda: host.status().watcher == "events", 0.2)
    (tmp_path / "unwatched").write_text(saying("new"))
    wait_until(lambda: "new" in greet() and host.status().watcher == "poll")


def make_fan(folder):
    """Few folders and few links, but 16 million paths."""
    write(folder / "__init__.py", "X = 1")
    for level in range(25):
        (folder / f"d{level}").mkdir()
    for level in range(24):
        for name in "ab":
            (folder / f"d{level}" / name).symlink_to(f"../d{level + 1}")


def test_a_fan_of_symlinks_is_refused_alone(make_host):
    host = make_host()
    write(host.folder / "ok.py", "X = 1")
    make_fan(host.folder / "fan")
    problem = plugin(host.start(), "fan").problem
    assert (states(host)["ok"], problem.reason) == ("live", "too-large")
    assert f"same folders more than {listing.MAX_REVISITS:,} times" in problem.message


def test_subpackages_may_share_a_linked_folder(make_host):
    host = make_host()
    common = write(host.folder / "pack" / "common" / "x.py", "X = 1").parent
    for number in range(200):
        (write(host.folder / "pack" / f"s{number}" / "y.py", "").parent / "c").symlink_to(common)
    write(host.folder / "pack" / "__init__.py", "from .s199.c.x import X")
    assert states(host.start()) == {"pack": "live"}


@pytest.mark.process
def test_sign_refuses_a_fan_of_symlinks(tmp_path):
    make_fan(tmp_path / "plugins" / "fan")
    done = run("sign", "plugins", "--key", write(tmp_path / "key", "unused"), cwd=tmp_path)
    assert done.returncode == 1
    assert "cannot sign: plugins: its symlinks lead to the same folders" in done.stderr


@linux_only
def test_the_backstop_finds_a_new_name_without_an_event(make_host, monkeypatch, tmp_path):
    monkeypatch.setattr(scanner, "_backstop_period", lambda cost: 0.01)
    host = fill(make_host(watch=True))
    (host.folder / "z").symlink_to(tmp_path / "later")
    greet = declare_greet(host.start())
    write(tmp_path / "staged" / "__init__.py", saying("z")).parent.rename(tmp_path / "later")
    wait_until(lambda: greet() == ["file", "pack", "z"])
