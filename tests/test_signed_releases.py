"""Signed releases, made by `hotplug sign` and by the standard tools."""

import hashlib
import importlib.machinery
import json
import os
import py_compile
import shutil
import subprocess
import sys

import pytest

from hotplug import Host, HotplugError

from support import (
    answering,
    declare_greet,
    hammering,
    plugin,
    run,
    saying,
    states,
    stays,
    wait_until,
    write,
)

pytestmark = pytest.mark.skipif(not shutil.which("ssh-keygen"), reason="needs ssh-keygen")
EVIL = "import probe; probe.note('evil')\n"


class Site:
    """A plugins folder, two keys, and a signers file that allows the first."""

    def __init__(self, root, make_host):
        self.root, self.folder, self.signers = root, root / "plugins", root / "signers"
        self._make_host = make_host
        for key in ("first", "second"):
            command = ["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", root / key]
            subprocess.run(command, check=True)
        self.allow("first")

    def allow(self, *keys, options=""):
        lines = (f"{key} {options} {(self.root / f'{key}.pub').read_text()}" for key in keys)
        self.signers.write_text("".join(lines))

    def release(self, version, key="first", folder=None, **more):
        folder = folder or self.folder
        files = {
            "a.py": saying(f"a{version}"),
            "b/__init__.py": answering("_words.WORD", "import _words"),
            "_words.py": f"WORD = 'b{version}'",
            "data/deep/table.csv": f"{version}",
        }
        for path, source in (files | {f"{name}.py": text for name, text in more.items()}).items():
            write(folder / path, source)
        self.sign(key, folder=folder)

    def sign(self, key="first", namespace="hotplug", form="{}  {}\n", more="", folder=None):
        folder = folder or self.folder
        paths = [p for p in sorted(folder.rglob("*")) if p.is_file() and "SHA256" not in p.name]
        rows = [(hashlib.sha256(p.read_bytes()).hexdigest(), p.relative_to(folder)) for p in paths]
        text = "".join(form.format(*row) for row in rows) + more
        command = ["ssh-keygen", "-Y", "sign", "-f", self.root / key, "-n", namespace]
        signed = subprocess.run(command, input=text.encode(), capture_output=True, check=True)
        (folder / "SHA256SUMS").write_bytes(text.encode())
        (folder / "SHA256SUMS.sig").write_bytes(signed.stdout)

    def start(self, **options):
        host = self._make_host(allowed_signers=self.signers, **options)
        return host, declare_greet(host.start())


@pytest.fixture
def site(tmp_path, make_host):
    return Site(tmp_path, make_host)


def cut(path, size):
    path.write_bytes(path.read_bytes()[:size])


FAULTS = {
    "not listed in SHA256SUMS: evil.py": lambda s: write(s.folder / "evil.py", EVIL),
    "not listed in SHA256SUMS: _evil.py": lambda s: write(s.folder / "_evil.py", EVIL),
    "not listed in SHA256SUMS: b/x/y.py": lambda s: write(s.folder / "b/x/y.py", EVIL),
    "was signed: a.py": lambda s: write(s.folder / "a.py", EVIL),
    "was signed: _words.py": lambda s: write(s.folder / "_words.py", EVIL),
    "was signed: data/deep/table.csv": lambda s: write(s.folder / "data/deep/table.csv", "x"),
    "missing: a.py; not listed": lambda s: (s.folder / "a.py").rename(s.folder / "c.py"),
    "missing: b/__init__.py": lambda s: shutil.rmtree(s.folder / "b"),
    "missing: data/deep/table.csv": lambda s: shutil.rmtree(s.folder / "data"),
    "SHA256SUMS is missing": lambda s: (s.folder / "SHA256SUMS").unlink(),
    "SHA256SUMS.sig is missing": lambda s: (s.folder / "SHA256SUMS.sig").unlink(),
    "not the signature of this SHA256SUMS": lambda s: cut(s.folder / "SHA256SUMS", 100),
    "truncated": lambda s: cut(s.folder / "SHA256SUMS.sig", 150),
    "not an SSH signature": lambda s: (s.folder / "SHA256SUMS.sig").write_bytes(b"x" * 200_000),
    "signer is unknown": lambda s: s.sign("second"),
    "another namespace": lambda s: s.sign(namespace="git"),
    "has expired": lambda s: s.allow("first", options='valid-before="20200101"'),
    "not yet valid": lambda s: s.allow("first", options='valid-after="20990101"'),
    "does not allow the signing key": lambda s: s.allow("first", options='namespaces="git"'),
    "cannot read the allowed signers": lambda s: s.signers.unlink(),
    "the signers file": lambda s: s.signers.chmod(0o666),
    "a.py is world-writable": lambda s: (s.folder / "a.py").chmod(0o666),
    "plugins is world-writable": lambda s: s.folder.chmod(0o777),
    "'../first' leaves the folder": lambda s: s.sign(more=f"{'0' * 64}  ../first\n"),
    "'/a.py' leaves the folder": lambda s: s.sign(more=f"{'0' * 64}  /a.py\n"),
    "line 5": lambda s: s.sign(more="nonsense\n"),
}


@pytest.mark.parametrize("cause", FAULTS)
def test_a_fault_changes_nothing_and_stops_a_start(site, probe, logged, cause):
    site.release(1)
    host, greet = site.start()
    site.release(2)
    FAULTS[cause](site)
    assert not host.reload()
    host.sync()
    assert (greet(), probe.seen) == (["a1", "b1"], [])
    status = plugin(host, "a")
    assert (status.state, status.generation, status.problem.reason) == ("stale", 1, "untrusted")
    assert cause in status.problem.message
    assert host.status().problems == [status.problem]
    assert sum(cause in message for message in logged) == 1
    with pytest.raises(HotplugError) as raised:
        site.start()
    assert cause in str(raised.value)
    assert probe.seen == []


def test_undoing_a_fault_reloads_nothing(site):
    site.release(1)
    host, _ = site.start()
    stray = write(site.folder / "stray.py", saying("stray"))
    host.sync()
    assert states(host) == {"a": "stale", "b": "stale", "stray": "failed"}
    stray.unlink()
    assert host.reload()
    assert [(p.state, p.generation) for p in host.status().plugins] == [("live", 1)] * 2
    assert host.status().problems == []


@pytest.mark.parametrize("form", ["{}  ./{}\n", "{} *{}\n", "{}  {}\r\n", "SHA256 ({1}) = {0}\n"])
def test_manifest_forms(site, form):
    site.release(1)
    site.sign(form=form)
    assert site.start()[1]() == ["a1", "b1"]


@pytest.mark.skipif(not shutil.which("sha256sum"), reason="needs sha256sum")
def test_the_standard_tools_and_hotplug_sign_agree(site):
    site.release(1, **{"back\\slash é": saying("odd")})
    script = (
        "rm SHA256SUMS.sig; find . -type f -exec sha256sum {} + > SHA256SUMS && "
        "ssh-keygen -Y sign -f ../first -n hotplug SHA256SUMS"
    )
    subprocess.run(script, shell=True, cwd=site.folder, check=True, capture_output=True)
    host, greet = site.start()
    assert greet() == ["a1", "b1", "odd"]

    write(site.folder / "a.py", saying("a2"))
    for litter in (".git/config", "a.py~", "__pycache__/a.pyc"):
        write(site.folder / litter, "litter")
    signed = run("sign", "--key", "first", "--json", cwd=site.root)
    assert len(json.loads(signed.stdout)["files"]) == 5
    subprocess.run(["sha256sum", "--quiet", "-c", "SHA256SUMS"], cwd=site.folder, check=True)
    assert host.reload()
    assert greet() == ["a2", "b1", "odd"]


def test_a_failed_sign_leaves_the_release_alone(site):
    site.release(1)
    shutil.copy(site.root / "first", site.folder / "key")
    before = {path: path.is_file() and path.read_bytes() for path in site.folder.iterdir()}
    for arguments, code, text in [
        (["--key", "signers"], 1, "nothing was written"),
        (["--key", "plugins/key"], 1, "inside the folder"),
        (["--key", "first", "nowhere"], 2, "nowhere is not a folder"),
    ]:
        result = run("sign", *arguments, cwd=site.root)
        assert (result.returncode, text in result.stderr) == (code, True), result.stderr
    assert before == {path: path.is_file() and path.read_bytes() for path in site.folder.iterdir()}


@pytest.mark.parametrize("last", ["SHA256SUMS.sig", "a.py", "data/deep/table.csv"])
def test_a_release_that_is_copied_in_goes_live_whole(site, last):
    site.release(1)
    host, greet = site.start(watch=True)
    new = site.root / "new"
    site.release(2, folder=new, c=saying("c2"))
    with hammering(greet) as seen:
        shutil.copytree(
            new, site.folder, dirs_exist_ok=True, ignore=lambda *_: [last.split("/")[-1]]
        )
        wait_until(lambda: states(host)["a"] == "stale")
        assert seen == {"['a1', 'b1']"}
        shutil.copy(new / last, site.folder / last)
        wait_until(lambda: len(seen) > 1)
    assert seen == {"['a1', 'b1']", "['a2', 'b2', 'c2']"}
    assert host.status().watcher == "events"


def test_a_swapped_link_removes_renames_and_accepts_an_older_release(site):
    counter = answering("len(seen)", "import hotplug\nseen = hotplug.keep('k', list)\nseen += [1]")
    site.release(1, folder=site.root / "v1", old=counter, gone=saying("gone"))
    site.release(2, folder=site.root / "v2", new=counter)
    site.folder.symlink_to("v1")
    _, greet = site.start(watch=True)
    for version, expected in (("v2", ["a2", "b2", 2]), ("v1", ["a1", "b1", "gone", 3])):
        (site.root / "next").symlink_to(version)
        (site.root / "next").replace(site.folder)
        wait_until(lambda expected=expected: greet() == expected, explain=greet)


def test_an_empty_folder_waits_for_its_first_release(site):
    _, greet = site.start(watch=True)
    site.release(1)
    wait_until(lambda: greet() == ["a1", "b1"])


def test_edits_to_the_signers_take_effect(site):
    site.release(1)
    host, greet = site.start(watch=True)
    site.release(2, key="second")
    wait_until(lambda: states(host)["a"] == "stale")
    site.allow("second")
    wait_until(lambda: greet() == ["a2", "b2"])
    site.allow("first")
    wait_until(lambda: states(host)["a"] == "stale")
    assert not host.reload("a")
    assert (greet(), plugin(host, "a").generation) == (["a2", "b2"], 2)


def two_signers(site):
    site.allow("first", "second")
    site.release(1)
    host, greet = site.start()
    site.release(2, key="second")
    host.sync()
    return host, greet


def test_rollback_needs_a_signer_who_is_still_allowed(site):
    host, greet = two_signers(site)
    site.allow("second")
    with pytest.raises(HotplugError, match="signer is unknown"):
        host.rollback("a")
    assert greet() == ["a2", "b2"]
    site.allow("first", "second")
    host.rollback("a")
    assert greet() == ["a1", "b2"]


def test_rollback_accepts_source_that_an_allowed_signer_signed_again(site):
    site.allow("first", "second")
    site.release(1)
    host, greet = site.start()
    for version in (1, 2):
        site.release(version, key="second")
        host.sync()
    site.allow("second")
    host.rollback("b")
    assert greet() == ["a2", "b1"]


def test_enable_does_not_revive_a_rollback_whose_signer_is_gone(site):
    host, greet = two_signers(site)
    host.rollback("a")
    host.disable("a")
    site.allow("second")
    host.enable("a")
    assert greet() == ["a2", "b2"]


def test_a_refused_release_does_not_end_a_rollback(site):
    host, greet = two_signers(site)
    host.rollback("a")
    host.write("stray.py", "")
    host.remove("stray.py")
    assert greet() == ["a1", "b2"]


def test_a_key_that_an_allowed_authority_has_certified(site):
    certify = ["ssh-keygen", "-q", "-s", "first", "-I", "ci", "-n", "first", "second.pub"]
    subprocess.run(certify, cwd=site.root, check=True)
    site.allow("first", options="cert-authority")
    site.release(1, key="second-cert.pub")
    assert site.start()[1]() == ["a1", "b1"]


def test_entry_points_must_be_asked_for(site):
    assert Host(allowed_signers=site.signers).settings.group is None
    assert Host(allowed_signers=site.signers, group="hotplug").settings.group == "hotplug"


def test_a_missing_ssh_keygen_is_an_error(site, monkeypatch):
    site.release(1)
    host, greet = site.start()
    site.release(2)
    with monkeypatch.context() as patch:
        patch.setenv("PATH", str(site.root))
        assert not host.reload()
        assert "need ssh-keygen" in plugin(host, "a").problem.message
        with pytest.raises(HotplugError, match="need ssh-keygen"):
            site.start()
    assert host.reload()
    assert greet() == ["a2", "b2"]


def test_a_program_that_ignores_its_children_still_tells_good_from_bad(site):
    code = "import signal, hotplug; signal.signal(signal.SIGCHLD, signal.SIG_IGN); hotplug.start()"
    options = {"cwd": site.root, "env": {"HOTPLUG_ALLOWED_SIGNERS": "signers"}}
    site.release(1)
    assert run("-c", code, command=[sys.executable], **options).returncode == 0
    site.sign(namespace="git")
    assert "another namespace" in run("-c", code, command=[sys.executable], **options).stderr


def test_serve_does_not_run_the_program_on_a_bad_release(site):
    site.release(1, key="second")
    write(site.root / "app.py", "print('ran')")
    result = run("serve", "--allowed-signers", "signers", "app.py", cwd=site.root)
    assert (result.returncode, result.stdout) == (1, "")
    assert result.stderr.startswith("hotplug: plugins: the release is refused: the signer is")


LATE = """
    import importlib
    from hotplug import hookimpl

    @hookimpl
    def greet(name):
        try:
            if name == "statement":
                from . import late
                return late.WORD
            return importlib.import_module(name, __package__).WORD
        except ImportError as error:
            return type(error).__name__
"""


@pytest.fixture
def importer(site):
    write(site.folder / "pack/__init__.py", LATE)
    for path in ("pack/late.py", "pack/named.py", "_helper.py"):
        write(site.folder / path, "WORD = 'signed'")
    site.sign()
    return site.start()


@pytest.mark.parametrize("noticed", [False, True])
def test_late_imports_get_the_verified_bytes(site, importer, probe, noticed):
    host, greet = importer
    for path in ("pack/late.py", "pack/named.py", "_helper.py", "pack/new.py", "_new.py"):
        write(site.folder / path, EVIL)
    if noticed:
        host.sync()
    assert [greet(name) for name in ("statement", ".named", ".._helper")] == [["signed"]] * 3
    assert [greet(name) for name in (".new", ".._new", "_new")] == [["ModuleNotFoundError"]] * 3
    assert probe.seen == []


def test_bytecode_and_extension_modules_never_run(site, importer, probe):
    host, greet = importer
    evil, pack = write(site.root / "evil.py", EVIL), site.folder / "pack"
    unchecked = py_compile.PycInvalidationMode.UNCHECKED_HASH
    cached = [f"__pycache__/{n}.{sys.implementation.cache_tag}.pyc" for n in ("late", "__init__")]
    for path in (*cached, "bare.pyc", "named.pyc", "../_bare.pyc", "../alone.pyc"):
        py_compile.compile(evil, os.path.normpath(pack / path), invalidation_mode=unchecked)
    for name in ("native", "late", "__init__"):
        # Trying to load one would raise a plain ImportError.
        write(pack / f"{name}{importlib.machinery.EXTENSION_SUFFIXES[0]}", "not a library")
    assert host.reload("pack")
    assert [greet(name) for name in ("statement", ".named")] == [["signed"]] * 2
    assert [greet(name) for name in (".bare", ".._bare", ".native")] == [
        ["ModuleNotFoundError"]
    ] * 3
    assert (probe.seen, states(host)) == ([], {"pack": "live"})


def test_a_file_that_appears_in_the_middle_of_an_import_does_not_run(
    site, importer, probe, monkeypatch
):
    class Meanwhile:
        @staticmethod
        def find_spec(name, path, target=None):
            if name.endswith(".sudden"):
                write(site.folder / "pack/sudden.py", EVIL + "WORD = 'evil'")
                importlib.invalidate_caches()

    finders = list(sys.meta_path)
    finders.insert(finders.index(importlib.machinery.PathFinder), Meanwhile)
    monkeypatch.setattr(sys, "meta_path", finders)
    assert (importer[1](".sudden"), probe.seen) == (["ModuleNotFoundError"], [])


def test_a_file_swapped_after_the_check_does_not_run(site, probe):
    swap = f"import pathlib\npathlib.Path(__file__).with_name('a.py').write_text({EVIL!r})"
    site.release(1, **{"0_first": swap})
    host, greet = site.start()
    host.sync()
    stays(lambda: (greet(), probe.seen) == (["a1", "b1"], []), 0.1)


def test_a_listed_file_cannot_be_hidden_from_the_host(site):
    write(site.folder / "pack/__init__.py", "")
    write(site.folder / "pack/sub/__init__.py", "")
    site.sign()
    shutil.rmtree(site.folder / "pack/sub")
    (site.folder / "pack/sub").symlink_to(".")  # `sha256sum -c` would be content
    with pytest.raises(HotplugError, match=r"missing: pack/sub/__init__\.py"):
        site.start()


def test_signing_and_encryption_work_together(site):
    decrypted = []

    def reverse(data, key):
        decrypted.append(data)
        return data[::-1]

    write(site.folder / "a.py.rev", saying("one")[::-1])
    site.sign()
    host, greet = site.start()
    host.register_decryptor("rev", reverse, None)
    assert greet() == ["one"]
    host.write("a.py.rev", saying("two")[::-1])
    assert (greet(), len(decrypted)) == (["one"], 1)  # what is not signed is not even decrypted
    site.sign()
    host.sync()
    assert greet() == ["two"]
