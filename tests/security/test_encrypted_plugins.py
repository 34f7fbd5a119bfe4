"""Decryptors, age, and that neither plain text nor keys get out."""

import hashlib
import inspect
import json
import linecache
import subprocess
import sys
import traceback

import pytest

from hotplug import Host, HotplugError, UsageError

from support.common import answering, declare_greet, plugin, run, saying, states, wait_until, write
from support.trust import encrypt, needs_age, new_identity, xor

KEY = b"correct-horse"


def seal(host, name, source, key=KEY):
    path = host.folder / f"{name}.xor"
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(xor(source.encode(), key))
    return path


def all_that_is_shown(host, logged):
    return json.dumps(host.status().as_json()) + repr(host.events) + "\n".join(logged)


def test_plugins_helpers_and_package_files_are_decrypted(make_host):
    host = make_host(watch=True)
    host.register_decryptor(".xor", xor, KEY)
    path = seal(host, "a.py", answering("_words.WORD", "import _words"))
    seal(host, "_words.py", "WORD = 'helper'")
    seal(host, "b/__init__.py", answering("x.WORD + y.WORD", "from . import x, y"))
    seal(host, "b/x.py", "WORD = 'sealed'")
    host.write("b/y.py", "WORD = ' and plain'")
    greet = declare_greet(host.start())
    assert greet() == ["helper", "sealed and plain"]
    status = plugin(host, "a")
    assert status.source == str(path)
    assert status.sha256 == hashlib.sha256(path.read_bytes()).hexdigest()
    seal(host, "_words.py", "WORD = 'edited'")
    seal(host, "b/x.py", "WORD = 'edited'")
    wait_until(lambda: greet() == ["edited", "edited and plain"])
    path.unlink()
    wait_until(lambda: greet() == ["edited and plain"])
    assert host.status().watcher == "events"


def test_a_wrong_key_leaves_the_old_generation_until_it_is_updated(host, greet):
    seal(host, "a.py", saying("one"))
    host.sync()
    assert states(host) == {}
    host.register_decryptor("xor", xor, KEY)
    assert greet() == ["one"]
    seal(host, "a.py", saying("two"), b"rotated")
    host.sync()
    assert (greet(), states(host)) == (["one"], {"a": "stale"})
    host.update_key("xor", b"rotated")
    assert (greet(), states(host)) == (["two"], {"a": "live"})
    host.update_key("xor", b"rotated")
    assert plugin(host, "a").generation == 2
    host.rollback("a")
    assert greet() == ["one"]


def test_a_loading_plugin_can_register_a_decryptor(host, greet, probe):
    probe.register = lambda: host.register_decryptor("xor", xor, KEY)
    seal(host, "a.py", saying("one"))
    host.write("keys.py", "import probe; probe.register()")
    wait_until(lambda: greet() == ["one"])


@pytest.mark.parametrize(
    "outcome", [ValueError, SystemExit, bytes.decode, lambda _: bytes(9 << 20)]
)
def test_a_broken_decryptor_is_reported_once_without_the_key(host, greet, logged, outcome):
    calls = []

    def broken(data, key):
        calls.append(data)
        if isinstance(result := outcome(key), BaseException):
            raise result
        return result

    host.register_decryptor("xor", broken, KEY)
    seal(host, "a.py", saying("sealed"))
    host.write("b.py", saying("plain"))
    host.sync()
    assert (greet(), states(host), len(calls)) == (["plain"], {"a": "failed", "b": "live"}, 1)
    assert "decrypt" in plugin(host, "a").problem.message
    assert KEY.decode() not in all_that_is_shown(host, logged)


@pytest.mark.parametrize("name", ["a.py", "a/__init__.py"])
def test_two_spellings_of_one_file_conflict(host, greet, name):
    host.register_decryptor("xor", xor, KEY)
    host.write(name, saying("plain"))
    seal(host, name, saying("sealed"))
    host.sync()
    assert (greet(), plugin(host, "a").problem.reason) == (["plain"], "conflict")
    host.remove(name)
    assert greet() == ["sealed"]


def test_misuse_is_refused_without_quoting_the_key(host):
    for call in (
        lambda: host.register_decryptor("py", xor, "hunter2"),
        lambda: host.register_decryptor("a/b", xor, "hunter2"),
        lambda: host.register_decryptor("xor", "hunter2", xor),
        lambda: host.update_key("hunter2", "xor"),
        lambda: host.update_key("age", "hunter2"),
        lambda: Host(identity=b"AGE-SECRET-KEY-1hunter2"),
    ):
        with pytest.raises(UsageError) as raised:
            call()
        assert "hunter2" not in str(raised.value)


@pytest.mark.parametrize(
    ("source", "line"),
    [
        ("x = 1\nCLASSIFIED = (", 2),
        ("def f(CLASSIFIED, CLASSIFIED): pass", 1),
        ("x = 1\nx / 0  # CLASSIFIED", 2),
        ("# /// script\n# dependencies = ['CLASSIFIED ???']\n# ///", 2),
        ("import hotplug\n@hotplug.hookimpl  # CLASSIFIED\ndef greet(x): 'CLASSIFIED'", 2),
    ],
)
def test_problems_give_the_line_but_not_its_text(host, greet, logged, source, line):
    host.register_decryptor("xor", xor, KEY)
    path = seal(host, "a.py", source)
    host.sync()
    assert plugin(host, "a").problem[2:4] == (str(path), line)
    assert "CLASSIFIED" not in all_that_is_shown(host, logged)


def test_tracebacks_and_introspection_have_no_source(host, logged, probe):
    greet = declare_greet(host, errors="raise")
    host.register_decryptor("xor", xor, KEY)
    above = "import probe, sys; probe.note(sys.modules[__name__])"
    path = seal(host, "a.py", answering("1 / 0  # CLASSIFIED", above))
    host.sync()
    module = probe.seen[0]
    for _ in range(2):
        with pytest.raises(ZeroDivisionError) as raised:
            greet()
        shown = "".join(traceback.format_exception(raised.value))
        assert "a.py.xor" in shown
        assert "CLASSIFIED" not in shown + all_that_is_shown(host, logged)
        linecache.clearcache()
    assert module.__loader__.get_source(module.__name__) is None
    assert module.__loader__.get_data(str(path)) == path.read_bytes()
    host.sync()
    with pytest.raises(OSError, match="source"):
        inspect.getsource(module.greet)


def test_needs_are_read_from_the_plain_text(host):
    host.register_decryptor("xor", xor, KEY)
    seal(host, "a.py", "# /// script\n# [tool.hotplug]\n# needs = ['b']\n# ///")
    host.sync()
    assert states(host) == {"a": "waiting"}


@pytest.mark.process
@needs_age
@pytest.mark.parametrize(
    ("kind", "more"), [("age", []), ("age", ["-a"]), ("ed25519", []), ("rsa", [])]
)
def test_files_made_by_age(tmp_path, make_host, kind, more):
    options = new_identity(tmp_path / "key", kind)
    encrypt(tmp_path / "plugins/a.py.age", saying("opened"), options + more)
    assert declare_greet(make_host(identity=tmp_path / "key").start())() == ["opened"]


@pytest.mark.process
@needs_age
def test_age_keys_can_be_replaced(tmp_path, make_host, logged):
    keys = [tmp_path / name for name in ("first", "second", "third")]
    options, path = [new_identity(key) for key in keys], tmp_path / "plugins/a.py.age"
    encrypt(path, saying(1), options[0])
    host = make_host(identity=keys[0], watch=True).start()
    greet = declare_greet(host)

    encrypt(path, saying(2), options[1])
    host.sync()
    assert (greet(), plugin(host, "a").problem.reason) == ([1], "untrusted")
    assert "another key" in plugin(host, "a").problem.message
    keys[0].write_text(keys[0].read_text() + keys[1].read_text())
    wait_until(lambda: greet() == [2])

    for number, key in enumerate([keys[2], str(keys[2]), keys[2].read_text()], 3):
        host.update_key("age", b"AGE-SECRET-KEY-1BROKEN")
        encrypt(path, saying(number), options[2])
        host.update_key("age", key)
        assert greet() == [number]
    path.write_bytes(path.read_bytes()[:-5])
    host.sync()
    assert "damaged" in plugin(host, "a").problem.message
    assert "AGE-SECRET-KEY" not in all_that_is_shown(host, logged)


def test_an_age_file_waits_for_an_identity(host):
    host.write("a.py.age", "age-encryption.org/v1")
    assert states(host) == {"a": "waiting"}
    assert "--identity" in plugin(host, "a").problem.message


@pytest.mark.process
@needs_age
def test_an_unusable_identity_stops_the_start(tmp_path, make_host, monkeypatch):
    locked = ["ssh-keygen", "-q", "-t", "ed25519", "-N", "pass phrase", "-f", tmp_path / "locked"]
    subprocess.run(locked, check=True)
    for name, cause in {
        "absent": "cannot read the identity",
        "locked": "has a passphrase",
        "locked.pub": "not a key from",
        "AGE-SECRET-KEY-1XYZ": "^--identity takes the path of a file, not a key; [a-z ]+$",
    }.items():
        with pytest.raises(HotplugError, match=cause):
            make_host(identity=tmp_path / name).start()
    new_identity(tmp_path / "key")
    monkeypatch.setitem(sys.modules, "pyrage", None)
    with pytest.raises(HotplugError, match="pip install pyrage"):
        make_host(identity=tmp_path / "key").start()


@pytest.mark.process
@needs_age
def test_a_profile_of_a_signed_and_encrypted_plugin_writes_no_plain_text(tmp_path):
    source = answering("sum(n * n for n in range(20000))  # CLASSIFIED")
    encrypt(tmp_path / "plugins/a.py.age", source, new_identity(tmp_path / "key", "ed25519"))
    write(tmp_path / "signers", "team " + (tmp_path / "key.pub").read_text())
    app = """
        import hotplug
        @hotplug.hookpoint
        def greet(name): ...
        for _ in range(300):
            assert greet("world")
    """
    write(tmp_path / "app.py", app)
    assert run("sign", "--key", "key", cwd=tmp_path).returncode == 0
    formats = [f"--format={f}" for f in ("html", "speedscope", "chrome", "collapsed", "pstats")]
    trust = ["--identity", "key", "--allowed-signers", "signers"]
    env = {"PYTHONDONTWRITEBYTECODE": "", "TMPDIR": str(tmp_path)}
    result = run("record", "-o", "out", *formats, *trust, "app.py", cwd=tmp_path, env=env)
    assert result.returncode == 0, result.stderr
    assert "a.py.age" in (tmp_path / "out/profile.collapsed").read_text()
    written = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    assert b"CLASSIFIED" not in written + (result.stdout + result.stderr).encode()
    assert not list((tmp_path / "plugins").rglob("*.pyc"))
