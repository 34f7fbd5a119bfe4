"""Signed releases, made by `hotplug sign` and by the standard tools."""

import json
import shutil
import subprocess

import pytest

from hotplug import HotplugError

from support.common import (
    answering,
    hammering,
    plugin,
    run,
    saying,
    states,
    stays,
    wait_until,
    write,
)
from support.trust import EVIL, Site, needs_ssh_keygen

pytestmark = [pytest.mark.process, needs_ssh_keygen]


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


@pytest.mark.long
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


def test_serve_does_not_run_the_program_on_a_bad_release(site):
    site.release(1, key="second")
    write(site.root / "app.py", "print('ran')")
    result = run("serve", "--allowed-signers", "signers", "app.py", cwd=site.root)
    assert (result.returncode, result.stdout) == (1, "")
    assert result.stderr.startswith("hotplug: plugins: the release is refused: the signer is")


def test_a_manifest_past_the_limit_is_named(site):
    site.release(1)
    site.sign(more="#" * (8 << 20))
    with pytest.raises(HotplugError, match="SHA256SUMS is past the limit of 8 MiB"):
        site.start()


def test_a_data_file_is_checked_against_each_release(site):
    site.release(1)
    host, _ = site.start()
    table = site.folder / "data/deep/table.csv"
    stays(host.reload, 0.1)  # by now its checksum is remembered
    site.release(2, folder=site.root / "new")
    shutil.copytree(
        site.root / "new", site.folder, dirs_exist_ok=True, ignore=lambda *_: [table.name]
    )
    assert not host.reload()
    table.write_text("2")
    assert host.reload()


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
