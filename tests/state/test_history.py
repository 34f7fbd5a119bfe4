"""`hotplug history`, and `rollback --to`."""

import hashlib
import json
import time

import pytest

from hotplug import HotplugError, UsageError
from hotplug.control import protocol

from support.common import answering, plugin, saying
from support.operating import command
from support.trust import xor


def history(name="hello", *more):
    return json.loads(command("history", name, "--json", *more).stdout)["history"]


def save(host, *texts):
    """Save each text in turn, and return the digests of the files."""
    paths = (host.write("hello.py", saying(text)) for text in texts)
    return [hashlib.sha256(path.read_bytes()).hexdigest() for path in paths]


def test_the_last_ten_sources_that_served_are_listed_newest_first(host, greet):
    began, digests = time.time(), save(host, *map(str, range(12)))
    host.write("hello.py", "x = (")
    rows = history()
    assert [row["sha256"] for row in rows] == digests[:1:-1]
    assert [row["serving"] for row in rows] == [True] + [False] * 9
    times = [time.time(), *(row["time"] for row in rows), began]
    assert times == sorted(times, reverse=True)
    lines = command("history", "hello").stdout.splitlines()
    assert len(lines) == 11 and lines[1].startswith(digests[-1][:12]) and "serving" in lines[1]


def test_after_good_bad_bad_the_good_source_can_be_reached(host, greet):
    good, *_ = save(host, "good", "bad", "worse")
    assert f"hotplug rollback hello --to {good[:12]}" in command("rollback", "hello").stderr
    for _ in range(12):  # Going to and fro must not push the good one out.
        host.rollback("hello")
    result = command("rollback", "hello", "--to", good[:6].upper())
    assert result.exit_code == 0 and "rolled back" in result.stdout
    assert greet() == ["good"] and plugin(host, "hello").sha256 == good
    assert [row["sha256"] == good for row in history()] == [True, False, False]
    save(host, "mended")
    assert greet() == ["mended"]


def test_loading_the_same_source_again_changes_no_history(host):
    save(host, "one")
    before = history()
    assert host.reload("hello") and history() == before


def test_a_disabled_or_failed_plugin_has_nothing_serving(host):
    host.write("broken.py", "x = (")
    assert history("broken") == []
    assert "no source has served" in command("history", "broken").stdout
    save(host, "one")
    host.disable("hello")
    assert [row["serving"] for row in history()] == [False]
    result = command("history", "helo")
    assert result.exit_code == 2 and "did you mean 'hello'" in result.stderr


def test_sources_that_differ_only_in_a_helper_are_told_apart(host, greet):
    host.write("hello.py", answering("_words.WORD", "import _words"))
    for word in ("one", "two", "three"):
        host.write("_words.py", f"WORD = {word!r}")
    with pytest.raises(UsageError, match="ambiguous"):
        host.rollback("hello", to=plugin(host, "hello").sha256)
    assert command("history", "hello").stdout.splitlines()[1].split()[-1] == "_words"
    host.rollback("hello", to=history()[2]["sha256"])
    assert greet() == ["one"]


def test_the_digest_that_status_showed_names_a_source_with_helpers_too(host, greet):
    host.write("_words.py", "WORD = 'one'")
    host.write("hello.py", answering("_words.WORD", "import _words"))
    shown = plugin(host, "hello").sha256
    save(host, "two", "three")
    assert command("rollback", "hello", "--to", shown).exit_code == 0
    assert greet() == ["one"]


def test_a_helper_cannot_be_rolled_back_to_two_versions(host, greet):
    for name in ("a", "b"):
        host.write(f"{name}.py", answering("_words.WORD", "import _words"))
    for word in ("one", "two", "three"):
        host.write("_words.py", f"WORD = {word!r}")
    oldest = history("b")[-1]["sha256"]
    host.rollback("a")
    with pytest.raises(HotplugError, match="hotplug reload a"):
        host.rollback("b", to=oldest)
    assert greet() == ["two", "two"]


@pytest.mark.parametrize(
    ("prefix", "why"), [("0" * 12, "has no source"), ("", "not a SHA-256"), ("v1", "not a SHA-256")]
)
def test_a_prefix_that_names_no_source_changes_nothing(host, greet, prefix, why):
    save(host, "one", "two")
    result = command("rollback", "hello", "--to", prefix)
    assert result.exit_code == 2 and why in result.stderr
    with pytest.raises(UsageError, match=why):
        host.rollback("hello", to=prefix)
    assert greet() == ["two"]


def test_an_ambiguous_prefix_is_refused_with_the_choices(host, greet):
    texts = (str(n) for n in range(500))
    alike = [t for t in texts if hashlib.sha256(saying(t).lstrip().encode()).hexdigest()[0] == "a"]
    digests = save(host, *alike[:2])
    result = command("rollback", "hello", "--to", "a")
    assert result.exit_code == 2 and all(digest[:12] in result.stderr for digest in digests)
    assert greet() == [alike[1]]


def test_an_older_host_does_no_plain_rollback_in_its_place(host, greet, monkeypatch):
    oldest, *_ = save(host, "one", "two", "three")
    monkeypatch.delitem(protocol.OPERATIONS, "history")
    monkeypatch.delitem(protocol.OPERATIONS, "rollback-to")
    result = command("rollback", "hello", "--to", oldest)
    assert result.exit_code == 1 and "older hotplug" in result.stderr
    assert greet() == ["three"]
    assert command("rollback", "hello").exit_code == 0 and greet() == ["two"]


def test_diff_shows_what_each_source_changed(host):
    host.write("_words.py", "WORD = 'two'\n")
    save(host, "one")
    host.write("hello.py", answering("_words.WORD", "import _words"))
    host.write("_words.py", "WORD = 'three'\n")
    newest, middle, oldest = (row["diff"] for row in history("hello", "--diff"))
    assert "-WORD = 'two'\n+WORD = 'three'\n" in newest and "hello.py" not in newest
    assert "--- /dev/null" in middle and "-    return 'one'\n" in middle
    assert oldest is None
    assert newest in command("history", "hello", "--diff").stdout


def test_diff_spells_out_escape_codes(host):
    save(host, "one")
    host.write("hello.py", saying("two", "# \x1b[2J\x1b]0;title\x07 \u202e [bold]x[/bold]"))
    shown = command("history", "hello", "--diff").stdout
    assert r"+# \x1b[2J\x1b]0;title\x07 \u202e [bold]x[/bold]" in shown and "\x1b" not in shown


def test_diff_never_shows_decrypted_source(host):
    host.register_decryptor("xor", xor, b"key")
    for text in ("secret one", "secret two"):
        (host.folder / "hello.py.xor").write_bytes(xor(saying(text).encode(), b"key"))
        host.sync()
    for form in ([], ["--json"]):
        shown = command("history", "hello", "--diff", *form).stdout
        assert "it is encrypted" in shown and "secret" not in shown
