"""Winners across starts and processes, and the file that holds them."""

import json
import os
import signal
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hotplug.tuning.winners import entries

from support.common import run, wait_until, write
from support.tuning import declare_total, strategy

ONE = [([1],)]
APP = """
    import sys, time, hotplug

    PAUSE = 0.02

    @hotplug.hookpoint(firstresult=True, workload=len, same=lambda a, b: a[0] == b[0])
    def total(items):
        return slow_but_right(items), "reference"

    def slow_but_right(items):
        time.sleep(PAUSE)
        return sum(items)

    def main():
        for size in sys.argv[1:]:
            hotplug.start().tune(total, [([1] * int(size),)])
        print(total([1])[1])

    if __name__ == "__main__":
        main()
"""


@pytest.fixture(autouse=True)
def user_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    return tmp_path / "home"


@pytest.fixture
def file(tmp_path):
    return tmp_path / "winners.json"


@pytest.fixture
def start(make_host, file):
    def started(**options):
        host = make_host(**{"tuning_cache": file} | options).start()
        host.write("fast.py", strategy("'fast'"))
        return host, declare_total(host)

    return started


@pytest.fixture
def app(tmp_path):
    write(tmp_path / "plugins/fast.py", strategy("LABEL", above="from _util import LABEL"))
    write(tmp_path / "plugins/_util.py", "LABEL = 'fast'")
    return write(tmp_path / "app.py", APP)


def answer(folder, *arguments):
    done = run("serve", *arguments, cwd=folder)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def workloads(file):
    return sorted(winner["workload"] for winner in json.loads(file.read_text())["winners"])


@pytest.mark.process
@pytest.mark.long
def test_winners_are_used_at_the_next_start_until_their_source_changes(app, tmp_path):
    assert answer(tmp_path, "app:main", "--", 1) == "fast"
    assert answer(tmp_path, "app.py") == "fast"
    original = app.read_text()
    app.write_text(f"# moved down\n{original}\nUNRELATED = 1\n")
    assert answer(tmp_path, "app:main") == "fast"
    app.write_text(original.replace("0.02", "0.001"))
    assert answer(tmp_path, "app:main") == "reference"
    app.write_text(original)
    write(tmp_path / "plugins/_util.py", "LABEL = 'edited'")
    assert answer(tmp_path, "app:main") == "reference"


@pytest.mark.long
@pytest.mark.process
@pytest.mark.parametrize(
    ("statement", "use"),
    [
        ("from lib.pauses import PAUSE", "PAUSE"),
        ("from lib import pause", "pause()"),
        ("from lib import pauses", "pauses.PAUSE"),
        ("import lib.pauses", "lib.pauses.PAUSE"),
        ("import lib.pauses as p", "p.PAUSE"),
    ],
)
def test_the_programs_modules_that_the_reference_uses_count(app, tmp_path, statement, use):
    write(tmp_path / "lib/__init__.py", "from lib.pauses import pause")
    pauses = write(tmp_path / "lib/pauses.py", "PAUSE = 0.02\ndef pause(): return PAUSE")
    write(app, APP.replace("PAUSE = 0.02", statement).replace("(PAUSE)", f"({use})"))
    assert answer(tmp_path, "app:main", "--", 1) == "fast"
    assert answer(tmp_path, "app:main") == "fast"
    pauses.write_text(pauses.read_text().replace("0.02", "0"))
    assert answer(tmp_path, "app:main") == "reference"


def test_programs_with_other_plugins_folders_do_not_share_the_default_cache(start, user_cache):
    host, total = start(tuning_cache=None)
    host.tune(total, ONE)
    assert len(list(user_cache.rglob("*.json"))) == 1
    assert start(tuning_cache=None)[1]([1]) == (1, "fast")
    assert start(tuning_cache=None, folder="other")[1]([1]) == (1, "reference")


@pytest.mark.process
def test_a_program_with_nothing_to_tune_never_touches_the_cache(tmp_path, file):
    file.write_text("corrupt")
    write(tmp_path / "plugins/fast.py", strategy("'fast'"))
    source = """
        import sys, hotplug
        @hotplug.hookpoint
        def total(items): ...
        print(total([1]), "hotplug.tuning.winners.cache" in sys.modules)
    """
    write(tmp_path / "app.py", source)
    assert answer(tmp_path, "--tuning-cache", file, "app.py") == "[(1, 'fast')] False"
    assert file.read_text() == "corrupt"


def test_a_helper_that_is_imported_at_the_first_call_counts_too(start):
    def begin(label):
        host, total = start()
        host.write("_late.py", f"LABEL = {label!r}")
        host.write("fast.py", strategy("LABEL", "from _late import LABEL"))
        return host, total

    host, total = begin("fast")
    host.tune(total, ONE)
    host.stop()
    assert begin("fast")[1]([1]) == (1, "fast")
    assert begin("edited")[1]([1]) == (1, "reference")


def test_another_machines_winners_are_kept_but_not_used(start, file):
    host, total = start()
    host.tune(total, ONE)
    host.stop()
    document = json.loads(file.read_text())
    document["winners"][0]["machine"] = "a larger one"
    file.write_text(json.dumps(document))
    host, total = start()
    assert total([1]) == (1, "reference")
    host.tune(total, ONE)
    assert workloads(file) == [1, 1]


@pytest.mark.long
def test_running_hosts_follow_the_file(start, file):
    (host, total), (_, other) = start(), start()
    host.tune(total, ONE)
    wait_until(lambda: other([1]) == (1, "fast"))
    file.unlink()
    wait_until(lambda: other([1]) == (1, "reference"))


@pytest.mark.parametrize(
    ("content", "why"),
    [
        ('{"version": 1, "winn', "not valid JSON"),
        ("[" * 100_000, "not valid JSON"),
        ('{"version": 2}', "a newer hotplug"),
        ('{"version": 1, "winners": [{"hook": 3}]}', "no valid 'hook'"),
    ],
    ids=["cut short", "deep", "newer", "wrong type"],
)
def test_an_unusable_file_is_set_aside(start, file, logged, content, why):
    earlier = file.with_name("winners.json.unusable-1")
    earlier.write_text("earlier")
    file.write_text(content)
    host, total = start()
    assert total([1]) == (1, "reference")
    host.tune(total, ONE)
    assert workloads(file) == [1]
    assert earlier.read_text() == "earlier"
    assert file.with_name("winners.json.unusable-2").read_text() == content
    assert sum(why in line and "unusable-2" in line for line in logged) == 1


def test_winners_are_used_even_if_the_cache_cannot_be_written(start, file):
    os.mkfifo(file)
    host, total = start()
    assert "cannot write the tuning cache" in host.tune(total, ONE).notes[0]
    assert total([1]) == (1, "fast")
    assert file.is_fifo()


def test_a_linked_cache_stays_a_link_and_keeps_its_permissions(start, file, tmp_path):
    (real := tmp_path / "real.json").touch(0o640)
    file.symlink_to(real)
    host, total = start()
    host.tune(total, ONE)
    assert file.is_symlink()
    assert (workloads(real), real.stat().st_mode & 0o777) == ([1], 0o640)


def test_processes_that_tune_at_once_lose_no_winners(app, file, launch):
    shares = [range(first, 19, 3) for first in (1, 2, 3)]
    for process in [launch("serve", "app:main", "--tuning-cache", file, "--", *s) for s in shares]:
        assert process.wait() == 0, process.explain()
    assert workloads(file) == list(range(1, 19))


@pytest.mark.process
def test_a_writer_that_is_killed_leaves_the_file_whole_and_unlocked(app, file, tmp_path):
    answer(tmp_path, "app:main", "--tuning-cache", file, "--", 1)
    source = """
        import os, signal, sys, app, hotplug
        def die_at_the_rename(event, arguments):
            if event == "os.rename":
                os.kill(os.getpid(), signal.SIGKILL)
        host = hotplug.start(tuning_cache=sys.argv[1], control=False)
        sys.addaudithook(die_at_the_rename)
        host.tune(app.total, [([1, 2],)])
    """
    killed = run(write(tmp_path / "dies.py", source), file, cwd=tmp_path, command=[sys.executable])
    assert killed.returncode == -signal.SIGKILL
    assert workloads(file) == [1]
    answer(tmp_path, "app:main", "--tuning-cache", file, "--", 3)
    assert workloads(file) == [1, 3]
    assert not list(tmp_path.glob(".*.tmp"))


def test_a_reference_in_a_plugin_is_matched_by_its_source_too(host, probe):
    source = "import probe, time\nfrom hotplug import *\nfrom _pause import PAUSE\n" + (
        "@hookpoint(firstresult=True, workload=len, same=lambda a, b: True)\n"
        "def total(items):\n    time.sleep(PAUSE)\n    return 0, 'reference'\nprobe.total = total"
    )
    host.write("_pause.py", "PAUSE = 0.02")
    host.write("owner.py", source)
    host.write("fast.py", strategy("'fast'"))
    host.tune(probe.total, ONE)
    host.reload("owner")
    assert probe.total([1]) == (1, "fast")
    host.write("_pause.py", "PAUSE = 0")
    assert probe.total([1]) == (0, "reference")


def test_a_reference_without_a_file_is_matched_by_its_code(host):
    def declare(label):
        names = {"__name__": "typed_in"}
        exec(f"import time\ndef total(items):\n time.sleep(0.02)\n return {label!r}", names)
        options = {"firstresult": True, "workload": len, "same": lambda a, b: True}
        return host.hookpoint(**options)(names["total"])

    host.write("fast.py", strategy("'fast'"))
    host.tune(declare("one"), ONE)
    assert declare("one")([1]) == (1, "fast")
    assert declare("two")([1]) == "two"


SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3)
VALUES = st.recursive(
    SCALARS, lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner), max_leaves=4
)
VALID = entries.StoredWinner(
    "total", (1, "a"), "fast", {"tile": 2}, 1, 2, {"fast": "0"}, "r", "m", 0
)


@given(st.sampled_from(entries.StoredWinner._fields), VALUES)
@pytest.mark.long
def test_the_parser_refuses_a_value_or_keeps_it_through_a_rewrite(name, value):
    try:
        found = entries.parse(entries.render([VALID._replace(**{name: value})]))
    except entries.Unusable as why:
        assert name in str(why)
    else:
        assert entries.parse(entries.render(found)) == found
        assert {entry.key for entry in found}
