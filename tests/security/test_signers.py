"""Who may sign, what that means for a rollback, and running `ssh-keygen` to find out."""

import os
import subprocess
import sys

import pytest

from hotplug import Host, HotplugError, UsageError

from support.common import needs, plugin, run, states, wait_until, write
from support.trust import Site, needs_ssh_keygen

pytestmark = needs_ssh_keygen


@pytest.fixture
def site(tmp_path, make_host):
    return Site(tmp_path, make_host)


@pytest.mark.process
@pytest.mark.long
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


@pytest.mark.process
def test_rollback_needs_a_signer_who_is_still_allowed(site):
    host, greet = two_signers(site)
    site.allow("second")
    with pytest.raises(HotplugError, match="signer is unknown"):
        host.rollback("a")
    assert greet() == ["a2", "b2"]
    site.allow("first", "second")
    host.rollback("a")
    assert greet() == ["a1", "b2"]


@pytest.mark.process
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


@pytest.mark.process
def test_enable_does_not_revive_a_rollback_whose_signer_is_gone(site):
    host, greet = two_signers(site)
    host.rollback("a")
    host.disable("a")
    site.allow("second")
    host.enable("a")
    assert greet() == ["a2", "b2"]


@pytest.mark.process
def test_a_refused_release_does_not_end_a_rollback(site):
    host, greet = two_signers(site)
    host.rollback("a")
    host.write("stray.py", "")
    host.remove("stray.py")
    assert greet() == ["a1", "b2"]


@pytest.mark.process
def test_a_key_that_an_allowed_authority_has_certified(site):
    certify = ["ssh-keygen", "-q", "-s", "first", "-I", "ci", "-n", "first", "second.pub"]
    subprocess.run(certify, cwd=site.root, check=True)
    site.allow("first", options="cert-authority")
    site.release(1, key="second-cert.pub")
    assert site.start()[1]() == ["a1", "b1"]


@pytest.mark.process
def test_entry_points_must_be_asked_for(site):
    assert Host(allowed_signers=site.signers).settings.group is None
    assert Host(allowed_signers=site.signers, group="hotplug").settings.group == "hotplug"


@pytest.mark.process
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


def test_an_empty_setting_does_not_turn_the_check_off(monkeypatch):
    with pytest.raises(UsageError, match="allowed_signers must be a path"):
        Host(allowed_signers="")
    monkeypatch.setenv("HOTPLUG_ALLOWED_SIGNERS", "")
    with pytest.raises(UsageError, match="HOTPLUG_ALLOWED_SIGNERS must be a path"):
        Host()


@pytest.mark.process
def test_signers_that_are_no_file_stop_the_start(site):
    site.signers.unlink()
    site.signers.mkdir()
    with pytest.raises(HotplugError, match="it is not a regular file"):
        site.start()


@pytest.mark.process
@pytest.mark.parametrize(
    ("script", "cause"),
    [
        ("exit 0", "it gave no reason"),
        ("echo 'Good \"hotplug\" signature for me'; exit 1", "it gave no reason"),
        ("echo 'No user exists for uid 1234' >&2; exit 255", "not in /etc/passwd"),
        ("exec sleep 60", "gave no answer"),
    ],
)
def test_an_ssh_keygen_that_does_not_work_passes_nothing(site, monkeypatch, script, cause):
    site.release(1)
    write(site.root / "bin/ssh-keygen", f"#!/bin/sh\n{script}\n").chmod(0o755)
    monkeypatch.setenv("PATH", str(site.root / "bin"), prepend=os.pathsep)
    if "sleep" in script:
        monkeypatch.setattr("hotplug.sources.signing.ssh_keygen._TIMEOUT", 0.1)
    with pytest.raises(HotplugError, match=cause):
        site.start()


HABITS = {
    "ignores its children": "import signal; signal.signal(signal.SIGCHLD, signal.SIG_IGN)",
    "dies of SIGPIPE": "import signal; signal.signal(signal.SIGPIPE, signal.SIG_DFL)",
    "has closed stdin": "import os; os.close(0)",
    "uses gevent": "import gevent.monkey; gevent.monkey.patch_all()",
}
SWAPPING = """
import os, hotplug
host = hotplug.start("live", allowed_signers="signers", watch=False, control=False)
for release in ("bad", "good"):
    os.remove("live")
    os.symlink(release, "live")
    host.sync()
    status = host.status().plugin("a")
    print(status.generation, status.problem and "another namespace" in status.problem.message)
"""


@pytest.mark.process
@pytest.mark.parametrize("habit", HABITS)
def test_any_program_can_tell_a_good_release_from_a_bad_one(site, habit):
    if "gevent" in habit:
        needs("gevent")
    for version, name in enumerate(("plugins", "bad", "good")):
        site.release(version, folder=site.root / name)
    more_than_a_pipe_holds = "#" * 300_000
    site.sign(folder=site.root / "bad", namespace="git", more=more_than_a_pipe_holds)
    site.sign(folder=site.root / "good", more=more_than_a_pipe_holds)
    (site.root / "live").symlink_to("plugins")
    result = run("-c", HABITS[habit] + SWAPPING, command=[sys.executable], cwd=site.root)
    assert result.stdout == "1 True\n2 None\n", result.stderr
