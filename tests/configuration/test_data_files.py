"""`read_text`, `read_bytes`, and the files that a plugin lists under `data`."""

import gc
import tracemalloc

import pytest

import hotplug

from support.common import answering, plugin, states, stays, wait_until, write
from support.configuration import declaring, problem, reading, update_volume

BY_NAME = answering("hotplug.read_text(name)", "import hotplug")


def test_an_edit_reloads_the_readers_and_nothing_else(watching):
    host, greet = watching
    host.write("tables/deep/words.txt", "one")
    host.write("fraud.py", reading("tables/deep/words.txt"))
    host.write("other.py", answering("None"))
    write(host.folder / "tables/deep/words.txt", "two")
    wait_until(lambda: greet() == ["two"])
    write(host.folder / "tables/deep/unread.txt", "x")
    host.write("tables/deep/words.txt", "two")
    assert [plugin(host, name).generation for name in ("fraud", "other")] == [2, 1]


def test_a_plugin_is_retried_when_the_file_arrives_in_a_new_folder(watching):
    host, greet = watching
    host.write("fraud.py", reading("tables/deep/words.txt"))
    assert "FileNotFoundError" in problem(host).message
    write(host.folder / "tables/deep/words.txt", "here")
    wait_until(lambda: greet() == ["here"])


def test_a_deleted_file_is_a_bad_save_and_an_empty_one_is_not(host, greet):
    host.write("words.txt", "one")
    host.write("fraud.py", reading())
    host.remove("words.txt")
    assert (greet(), states(host)) == (["one"], {"fraud": "stale"})
    host.write("words.txt", "")
    assert (greet(), states(host)) == ([""], {"fraud": "live"})


def test_a_plugin_that_does_without_a_file_is_reloaded_when_it_arrives(host, greet):
    above = "import hotplug\ntry: A = hotplug.read_text('a')\nexcept FileNotFoundError: A = 0"
    host.write("fraud.py", answering("A", above))
    assert greet() == [0]
    host.write("a", "here")
    assert greet() == ["here"]


@pytest.mark.parametrize("data", [b"\xef\xbb\xbfa\r\n\xc3\xa9\r\n", b"a\r\xc3\xa9\r"])
def test_text_is_the_same_however_it_was_saved_and_bytes_are_exact(host, greet, data):
    (host.folder / "words.txt").write_bytes(data)
    host.write("a.py", reading())
    host.write("b.py", reading(function="read_bytes"))
    assert greet() == ["a\n\u00e9\n", data]


def test_another_encoding_is_named_or_can_be_given(host, greet):
    (host.folder / "words.txt").write_bytes("a\n\u00e9".encode("cp1252"))
    host.write("fraud.py", reading())
    assert "words.txt:2: this is not UTF-8 text" in problem(host).message
    host.write("fraud.py", reading().replace("')", "', encoding='cp1252')"))
    assert greet() == ["a\n\u00e9"]


def test_the_path_is_relative_to_the_calling_module(host, greet):
    for path in ("words.txt", "fraud/words.txt", "fraud/sub/words.txt"):
        host.write(path, path)
    paths = "['words.txt', '../words.txt', pathlib.Path(__file__).parents[2] / 'words.txt']"
    inner = f"import hotplug, pathlib\nALL = [hotplug.read_text(path) for path in {paths}]"
    host.write("fraud/sub/inner.py", inner)
    host.write("fraud/__init__.py", answering("ALL", "from .sub.inner import ALL"))
    assert greet() == [["fraud/sub/words.txt", "fraud/words.txt", "words.txt"]]


@pytest.mark.parametrize("path", ["../outside.txt", "a/../../outside.txt", "link", "dir/x", None])
def test_a_path_that_leaves_the_folder_is_refused(host, greet, tmp_path, path):
    outside = write(tmp_path / "outside.txt", "private")
    (host.folder / "link").symlink_to(outside)
    (host.folder / "dir").symlink_to(write(tmp_path / "plugins-old/x", "private").parent)
    host.write("fraud.py", reading(path or str(outside)))
    assert greet() == []
    assert "leaves the plugins folder" in problem(host).message


def test_a_package_that_is_a_symlink_reads_its_own_files(watching, tmp_path):
    host, greet = watching
    write(tmp_path / "work/words.txt", "one")
    write(tmp_path / "work/__init__.py", reading())
    (host.folder / "fraud").symlink_to(tmp_path / "work")
    wait_until(lambda: greet() == ["one"])
    write(tmp_path / "work/words.txt", "two")
    wait_until(lambda: greet() == ["two"])


def test_the_limit_is_256_mib(host, greet):
    host.write("fraud.py", reading("big", "read_bytes").replace("return DATA", "return len(DATA)"))
    for size in (9 * 2**20, 256 * 2**20 + 1):
        with open(host.folder / "big", "wb") as file:
            file.truncate(size)
        host.sync()
        assert greet() == [9 * 2**20]
    assert (problem(host).reason, "256 MiB" in problem(host).message) == ("too-large", True)


def test_plugins_that_share_a_file_change_together_or_not_at_all(host, greet):
    host.write("words.txt", "1")
    host.write("a.py", reading())
    host.write("b.py", reading() + "int(DATA)")
    host.write("words.txt", "one")
    assert (greet(), states(host)) == (["1", "1"], {"a": "stale", "b": "stale"})
    assert "held back by b" in problem(host, "a").message
    host.write("words.txt", "2")
    assert greet() == ["2", "2"]


def test_a_read_in_a_function_gets_its_generations_bytes(host, greet):
    host.write("words.txt", "one")
    host.write("fraud.py", BY_NAME)
    assert greet("words.txt") == ["one"]
    with hotplug.pinned():
        assert greet("words.txt") == ["one"]
        host.write("words.txt", "two")
        assert greet("words.txt") == ["one"]
    assert greet("words.txt") == ["two"]
    host.rollback("fraud")
    assert greet("words.txt") == ["one"]


def test_a_function_sees_files_come_and_go(watching):
    host, greet = watching
    host.write("fraud.py", BY_NAME)
    assert greet("new.txt") == []
    write(host.folder / "new.txt", "one")
    assert greet("new.txt") == ["one"]
    write(host.folder / "new.txt", "two")
    wait_until(lambda: greet("new.txt") == ["two"])
    (host.folder / "new.txt").unlink()
    wait_until(lambda: greet("new.txt") == [])
    assert states(host) == {"fraud": "live"}


def test_a_live_helper_that_reads_for_a_loading_plugin(host, greet):
    host.write("_files.py", "import hotplug\ndef load(path): return hotplug.read_text(path)")
    host.write("a.py", "import _files")
    host.write("fraud.py", answering("DATA", "import _files\nDATA = _files.load('words.txt')"))
    for text in ("one", "two"):
        host.write("words.txt", text)
        assert greet() == [text]


def test_a_file_that_changes_while_its_first_reader_loads(watching, probe):
    host, greet = watching
    host.write("words.txt", "one")
    waiting = "import probe, time\nprobe.note(DATA)\nwhile 'go' not in probe.seen: time.sleep(0.01)"
    write(host.folder / "fraud.py", reading() + waiting)
    wait_until(lambda: probe.seen)
    write(host.folder / "words.txt", "two")
    stays(lambda: greet() == [], 0.3)
    probe.note("go")
    wait_until(lambda: greet() == ["two"])


def test_the_bytes_are_held_once_and_freed_when_nothing_reads_the_file(host):
    def held():
        host.sync()
        gc.collect()
        return tracemalloc.get_traced_memory()[0] // 2**24

    (host.folder / "big").write_bytes(bytes(2**24))
    tracemalloc.start()
    try:
        host.write("fraud.py", reading("big", "read_bytes"))
        (host.folder / "big").touch()  # It is read again, and for that moment held twice.
        wait_until(lambda: held() == 1)
        host.remove("fraud.py")
        wait_until(lambda: held() == 0)
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("pattern", ["**/*.html", "templates", "./templates/", "*/a.htm?"])
def test_the_forms_of_a_pattern(host, greet, pattern):
    host.write("fraud/__init__.py", declaring(pattern))
    for text in ("one", "two"):
        host.write("fraud/templates/a.html", text)
        assert greet() == [text]


@pytest.mark.long
@pytest.mark.parametrize("pattern", ["templates/*.html", "**/*.html"])
def test_a_declared_file_reloads_its_plugin(watching, pattern):
    host, greet = watching
    host.write("fraud/__init__.py", declaring(pattern))
    assert states(host) == {"fraud": "failed"}
    for text in ("one", "two"):
        write(host.folder / "fraud/templates/a.html", text)
        wait_until(lambda: greet() == [text])  # noqa: B023
    write(host.folder / "fraud/templates/b.html", "new")
    wait_until(lambda: plugin(host, "fraud").generation == 3)
    (host.folder / "fraud/templates/b.html").unlink()
    wait_until(lambda: plugin(host, "fraud").generation == 4)


def test_what_the_pattern_does_not_match_reloads_nothing(host):
    host.write("templates/a.html", "one")
    (host.folder / "templates/loop").symlink_to(".")
    host.write("fraud.py", declaring("templates/**/*.html"))
    for name in ("a.txt", "a.html~", ".a.html", ".#a.html", "a.html"):
        host.write(f"templates/{name}", "one")
    assert plugin(host, "fraud").generation == 1


@pytest.mark.parametrize("pattern", ["../*.html", "/etc/*", "*/../../x"])
def test_a_pattern_that_leaves_the_folder_is_refused(host, pattern):
    host.write("fraud.py", declaring(pattern))
    assert f"{pattern!r} leaves the plugins folder" in problem(host).message


def test_both_kinds_of_file_in_a_config_map(watching):
    host, greet = watching
    for version in "123":
        files = {"a.py": reading("tables/words.txt"), "tables/words.txt": version}
        files |= {"b.py": declaring("templates/*"), "templates/a.html": version}
        update_volume(host.folder, version, files)
        wait_until(lambda: greet() == [version, version])  # noqa: B023
    assert [plugin(host, name).generation for name in "ab"] == [3, 3]
