"""Files as people save and name them, and the limits on what a folder may hold."""

import os
import time

import pytest

from hotplug.sources.files import listing

from support.common import declare_greet, hammering, plugin, saying, states, wait_until, write

TEXT = saying("café")


@pytest.mark.parametrize(
    "data",
    [
        TEXT.encode("utf-8-sig"),
        TEXT.replace("\n", "\r\n").encode(),
        TEXT.replace("\n", "\r").encode(),
        TEXT.rstrip().encode(),
        ("# -*- coding: latin-1 -*-\n" + TEXT).encode("latin-1"),
        ("#!/usr/bin/env python\r\n# coding: cp1252\r\n" + TEXT).encode("cp1252"),
    ],
    ids=["bom", "crlf", "cr", "no final newline", "latin-1", "shebang and cp1252"],
)
def test_encodings_and_line_ends(host, greet, data):
    (host.folder / "hello.py").write_bytes(data)
    host.sync()
    assert greet() == ["café"]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (TEXT.encode("utf-16"), "UTF-16"),
        (TEXT.encode("utf-16-le"), "UTF-16"),
        (TEXT.encode("utf-16-be"), "UTF-16"),
        (TEXT.encode("latin-1"), "byte 0xe9 is not UTF-8"),
        (b"# coding: nonsense\n", "nonsense"),
        (b"x = " + b"(" * 500 + b")" * 500, "nested"),
    ],
    ids=["utf-16", "utf-16-le", "utf-16-be", "undeclared", "unknown", "deep"],
)
def test_what_cannot_be_read_names_the_cause(host, data, cause):
    (host.folder / "hello.py").write_bytes(data)
    host.sync()
    problem = plugin(host, "hello").problem
    assert problem.reason == "syntax"
    assert cause in problem.message


@pytest.mark.parametrize("name", ["10-first", "with space", "ünï", "class", os.fsdecode(b"b\xff")])
def test_names(host, greet, name):
    host.write(f"{name}.py", saying("x"))
    assert (greet(), states(host)) == (["x"], {name: "live"})


def test_a_dot_in_the_name_is_explained(host):
    host.write("hello.v2.py", saying("x"))
    assert "rename it to hello_v2.py" in plugin(host, "hello.v2").problem.message


def test_a_file_and_a_package_of_one_name_conflict(host, greet):
    host.write("hello.py", saying("file"))
    host.write("hello/data.txt", "a folder of data is no rival")
    assert states(host) == {"hello": "live"}
    host.write("hello/__init__.py", saying("package"))
    assert (greet(), plugin(host, "hello").problem.reason) == (["file"], "conflict")
    host.remove("hello.py")
    assert (greet(), states(host)) == (["package"], {"hello": "live"})


def test_one_name_in_two_folders_conflicts(host, greet, tmp_path):
    host.write("hello.py", saying("first"))
    write(tmp_path / "more" / "hello.py", saying("second"))
    write(tmp_path / "more" / "_util.py", "X = 1")
    write(tmp_path / "more" / "other.py", saying("other"))
    host.add_folder(tmp_path / "more")
    problem = plugin(host, "hello").problem
    assert (greet(), problem.reason) == (["first", "other"], "conflict")
    assert "plugins/hello.py" in problem.message
    assert "more/hello.py" in problem.message
    host.remove("hello.py")
    host.write("user.py", "import _util")
    assert (greet(), set(states(host).values())) == (["second", "other"], {"live"})


def test_the_size_limit_is_exact(host, greet):
    host.write("big.py", saying("big").lstrip().ljust(8 * 1024 * 1024, "#"))
    assert greet() == ["big"]


def test_too_deep_a_package_is_refused_alone(host, greet):
    host.write("ok/" + "d/" * 32 + "x.py", "", sync=False)
    host.write("ok/__init__.py", saying("ok"))
    (host.folder / "ok" / "loop").symlink_to(".")
    host.write("deep/" + "d/" * 33 + "x.py", "", sync=False)
    host.write("deep/__init__.py", saying("deep"))
    problem = plugin(host, "deep").problem
    assert (greet(), problem.reason) == (["ok"], "too-large")
    assert "32 levels" in problem.message


@pytest.mark.parametrize("inside", ["", "pack"])
def test_too_many_files_are_refused_and_the_rest_works_on(make_host, logged, inside):
    host = make_host().start()
    greet = declare_greet(host)
    host.write("hello.py", saying("one"))
    first = host.write(os.path.join(inside, "__init__.py"), "x = 1", sync=False)
    for number in range(20_000):
        os.link(first, first.with_name(f"p{number}.py"))
    host.write("hello.py", saying("two"))
    assert greet() == ["two"]
    assert len([message for message in logged if "20,000" in message]) == 1
    status = host.status()
    problem = status.plugin("pack").problem if inside else status.problems[0]
    assert problem.reason == "too-large"


def test_a_file_moved_over_another_or_to_another_folder(host, greet, tmp_path, logged):
    host.add_folder(write(tmp_path / "more" / "_keep.py", "x = 1").parent)
    first = host.write("a.py", saying("a"))
    second = host.write("b.py", saying("b"))
    with hammering(greet) as seen:
        first.replace(second)
        host.sync()
        second.replace(tmp_path / "more" / "b.py")
        host.sync()
    assert seen <= {"['a', 'b']", "['a']"}
    assert plugin(host, "b").source == str(tmp_path / "more" / "b.py")
    assert not [message for message in logged if "failed" in message]


def test_a_plugin_that_outruns_slow_scans_is_not_taken_for_deleted(host, greet, monkeypatch):
    paths = [host.write("m0.py", saying("here"))]

    def slow_listing(*arguments, listed=listing.list_names):
        names = listed(*arguments)
        if len(paths) < 30:
            paths.append(paths[-1].rename(paths[-1].with_stem(f"m{len(paths)}")))
            time.sleep(0.02)
        return names

    monkeypatch.setattr(listing, "list_names", slow_listing)
    with hammering(greet) as seen:
        wait_until(lambda: host.sync() or states(host) == {"m29": "live"})
    assert seen == {"['here']"}
