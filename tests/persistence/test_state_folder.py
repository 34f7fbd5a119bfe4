"""The folder itself: who may have written it, damage, its size, and several writers."""

import errno
import gc
import json
import os
import random
import shutil
import stat

import pytest

from hotplug import HotplugError
from hotplug.persistence import folder, pruning

from support.common import declare_greet, saying, states, wait_until, write
from support.configuration import reading
from support.operating import command
from support.restarts import BROKEN, history, mentions


@pytest.fixture
def warnings(caplog):
    return lambda: [each.getMessage() for each in caplog.records if each.levelname == "WARNING"]


def test_only_its_owner_can_enter_it(program):
    write(program.folder / "a.py", saying("a"))
    before = os.umask(0)
    try:
        program.start().stop()
    finally:
        os.umask(before)
    paths = [program.state, *program.state.rglob("*")]
    modes = {(path.is_dir(), stat.S_IMODE(path.stat().st_mode)) for path in paths}
    assert modes == {(True, 0o700), (False, 0o600)}
    assert json.loads(program.entries_file.read_text().splitlines()[0])["version"] == 1


@pytest.mark.long
@pytest.mark.parametrize("part", [".", "*-*", "*/blobs", "*/entries"])
@pytest.mark.parametrize("bit", [stat.S_IWGRP, stat.S_IWOTH])
def test_what_others_can_write_to_is_not_read(program, warnings, part, bit):
    program.start({"a.py": saying("a")}).disable("a")
    program.stop()
    [path] = [program.state] if part == "." else program.state.glob(part)
    path.chmod(path.stat().st_mode | bit)
    assert states(program.start()) == {"a": "live"}
    program.save("b", "c")
    [warning] = warnings()
    assert "other users can write to it; run `chmod go-w" in warning


def test_what_another_user_owns_is_neither_read_nor_written(program, warnings, monkeypatch):
    program.start({"a.py": saying("a")}).disable("a")
    program.stop()
    before, other = program.stored_bytes(), os.geteuid() + 1
    monkeypatch.setattr(os, "geteuid", lambda: other)
    assert states(program.start(control=False)) == {"a": "live"}
    program.save("b")
    [warning] = warnings()
    assert "another user owns it" in warning and program.stored_bytes() == before


def test_an_unusable_folder_costs_one_warning_and_is_used_once_it_is_mended(program, warnings):
    program.state.write_text("a file is in the way")
    program.start({"a.py": saying("a"), "b.py": saying("b")})
    program.save("a2")
    result = command("disable", "b")
    assert result.exit_code == 0 and "will not outlast a restart" in result.stderr
    assert len(warnings()) == 1
    program.state.unlink()
    wait_until(lambda: program.has_stored("a"))
    assert states(program.start({"a.py": BROKEN})) == {"a": "stale", "b": "disabled"}


@pytest.mark.parametrize("damage", [b"", b"{", b"[]", b"\xff\0", b'{"version": 1}', b"[" * 100_000])
def test_a_damaged_entry_costs_one_warning_and_no_other_entry(program, warnings, damage):
    program.start({"a.py": saying("a"), "b.py": saying("b")}).disable("b")
    program.stop()
    program.replace_entry("a", damage)
    assert states(program.start(canary=0.1)) == {"a": "live", "b": "disabled"}
    program.start()
    [warning] = warnings()
    assert "overrides of a: " in warning and "/entries" in warning and "damaged" in warning


@pytest.mark.parametrize("damage", [b"", b"\xff\0", b'{"version": 1}', b"[" * 100_000])
@pytest.mark.parametrize("line", [0, 1])
def test_a_line_that_is_lost_costs_one_warning_and_no_other_line(program, warnings, line, damage):
    program.start({"a.py": saying("a"), "b.py": saying("b")}).disable("b")
    program.stop()
    lines = program.entries_file.read_bytes().splitlines()
    lines[line] = damage
    program.entries_file.write_bytes(b"\n".join([*lines, b""]))
    assert states(program.start(canary=0.1)) == {"a": "live", "b": "disabled"}
    assert states(program.start({"a.py": BROKEN})) == {"a": "stale", "b": "disabled"}
    damaged, fallen_back = warnings()
    assert "damaged" in damaged and "its last good source" in fallen_back


@pytest.mark.parametrize(
    "damage",
    [
        lambda path: path.write_bytes(b""),
        lambda path: path.write_bytes(path.read_bytes().partition(b'\n"b"')[0]),
        lambda path: path.write_bytes(path.read_bytes().partition(b'"b"\t')[0]),
        lambda path: path.write_bytes(path.read_bytes().replace(b"true", b"t#ue")),
        lambda path: path.chmod(0o660),
    ],
    ids=["emptied", "cut short", "cut after a line", "altered", "not trusted"],
)
def test_a_running_program_writes_a_damaged_file_anew(program, warnings, damage):
    program.start({f"{name}.py": saying(name) for name in "abc"}).disable("b")
    damage(program.entries_file)
    program.save("a2")
    [warning] = warnings()
    assert "damaged; it is written anew" in warning
    assert states(program.start({"c.py": BROKEN})) == {"a": "live", "b": "disabled", "c": "stale"}


def test_each_process_adds_its_part_to_a_file_that_was_written_anew(program):
    first = program.start({"a.py": saying("a"), "b.py": saying("b")})
    (second := program.make_host(state_dir=program.state, control=False).start()).sync()
    first.disable("b")
    program.entries_file.write_text("")
    second.write("a.py", saying("a2"))
    second.stop()
    first.sync()  # It takes in the save, and so has a change to store.
    assert states(program.start()) == {"a": "live", "b": "disabled"}


def test_a_command_is_stored_if_a_source_would_leave_no_room_for_the_entries(program, monkeypatch):
    program.start({"a.py": saying("a"), "b.py": saying("b")}).sync()
    real = os.fsync

    def fsync(file):
        sizes = (path.stat().st_size for path in program.state.rglob("*") if path.is_file())
        if sum(sizes) > room:
            raise OSError(errno.ENOSPC, "No space left on device")
        real(file)

    room = len(program.stored_bytes()) + 50_500
    monkeypatch.setattr(os, "fsync", fsync)
    program.save("x" * 50_000)
    program.host.disable("b")
    assert states(program.start({"a.py": BROKEN})) == {"a": "stale", "b": "disabled"}
    assert program.greet() == ["a"]


def test_the_damaged_entry_of_a_plugin_that_is_gone_is_removed(program, warnings):
    program.start({"a.py": saying("a")}).stop()
    program.replace_entry("a", b"{")
    (program.folder / "a.py").unlink()
    program.start()
    program.start()
    assert len(warnings()) == 1 and not program.stored()


def leaves(value, path=()):
    yield path
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield from leaves(value[key], (*path, key))


@pytest.mark.long
def test_no_value_in_an_entry_stops_a_start(program):
    host = program.start({"a.py": reading(), "words.txt": "one"}, canary=0.1)
    host.write("words.txt", "two")
    host.promote("a")
    host.write("words.txt", "three")
    host.rollback("a")  # This rejects the candidate.
    host.rollback("a")
    program.stop()
    shutil.copytree(program.state, intact := program.state.with_name("intact"))
    text, chance = json.dumps(program.stored()["a"]), random.Random(1)
    for *parents, key in chance.sample(list(leaves(json.loads(text)))[1:], 50):
        place = content = json.loads(text)
        for each in parents:
            place = place[each]
        place[key] = chance.choice([None, 1e999, -1, "", "\0", "file:/\0", [], {}, [[]], True])
        shutil.copytree(intact, program.state, dirs_exist_ok=True)
        program.replace_entry("a", json.dumps(content).encode())
        program.start(canary=chance.choice([0, 0.1]), control=False)
        assert program.greet() in ([], ["one"], ["two"], ["three"])
        program.stop()


def test_damaged_source_is_never_run(program, logged):
    host = program.start()
    good, _ = program.save("good", "bad")
    host.rollback("a")
    program.stop()
    [blob] = program.state.glob(f"*/blobs/{good}")
    blob.write_text(saying("goof"))
    host = program.start()
    assert program.greet() == ["bad"] and len(mentions(logged, "its rollback has ended")) == 1
    with pytest.raises(HotplugError, match="damaged"):
        host.rollback("a", to=good)


def test_a_start_mends_the_stored_source_of_what_serves(program):
    program.start({"a.py": saying("good")}).stop()
    [blob] = program.state.glob("*/blobs/*")
    blob.write_text("")
    program.start()
    program.start({"a.py": BROKEN})
    assert program.greet() == ["good"]


def test_a_file_of_another_version_is_left_as_it_is(program, warnings):
    program.start({"a.py": saying("a")}).stop()
    later = program.entries_file.read_text().replace('"version": 1', '"version": 2')
    program.entries_file.write_text(later := later.replace('"disabled": false', '"disabled": true'))
    assert states(program.start()) == {"a": "live"}
    program.save("b")
    [warning] = warnings()
    assert "another release of hotplug" in warning and program.entries_file.read_text() == later


def test_a_folder_that_is_removed_is_made_again_at_the_next_change(program):
    program.start({"b.py": saying("b")})
    program.save("one")
    shutil.rmtree(program.state)
    program.save("two")
    program.start({"b.py": BROKEN})
    assert len(history()) == 2 and program.greet() == ["two", "b"]


@pytest.mark.long
def test_the_oldest_sources_make_room_within_the_limit(program, monkeypatch, warnings):
    monkeypatch.setattr(pruning, "MAX_BYTES", 100_000)
    program.start({"b.py": saying("b")})
    for number in range(8):
        *_, last = program.save(str(number) * 30_000)
        assert len(program.stored_bytes()) <= 100_000
    assert not warnings()
    program.save("x" * 90_000)
    program.host.disable("b")
    [warning] = warnings()
    assert "at its limit" in warning
    assert states(program.start({"a.py": BROKEN})) == {"a": "stale", "b": "disabled"}
    assert history()[0]["sha256"] == last


def test_the_entries_count_towards_the_limit(program, monkeypatch, warnings):
    monkeypatch.setattr(pruning, "MAX_BYTES", 20_000)
    program.start({f"p{number}.py": saying(str(number)) for number in range(40)}).stop()
    assert len(program.stored_bytes()) <= 22_000 and "at its limit" in warnings()[0]


def test_two_copies_of_a_program_do_not_undo_each_other(program):
    first = program.start({"a.py": saying("one"), "b.py": saying("b")})
    second = program.make_host(state_dir=program.state)
    greet = declare_greet(second.start())
    first.disable("b")
    second.write("b.py", saying("b2"))
    program.save("two")
    second.write("a.py", saying("three"))
    assert greet() == ["three", "b2"]
    second.stop()
    assert states(program.start()) == {"a": "live", "b": "disabled"} and len(history()) == 3


@pytest.mark.long
def test_a_process_forgets_the_blobs_that_another_has_deleted(program, monkeypatch):
    monkeypatch.setattr(folder, "MAX_REMEMBERED", 12)
    program.start({"a.py": saying("one")})
    second = program.make_host(state_dir=program.state, control=False).start()
    for number in range(25):
        program.save(str(number))
        second.sync()
    ours = (it for it in gc.get_objects() if type(it) is folder.StateFolder)
    assert max(len(it._intact) for it in ours if it.root == str(program.state)) <= 13


def test_a_slow_process_does_not_make_an_older_source_the_last(program):
    program.start({"a.py": saying("one")}).sync()
    slow = program.make_host(state_dir=program.state, control=False).start()
    program.save("two", "three")
    slow.write("a.py", saying("two"))  # It is as if it had read the file before the last save.
    slow.stop()
    program.start({"a.py": BROKEN})
    assert program.greet() == ["three"]
