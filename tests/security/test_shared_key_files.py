"""Signers files and identity files that also hold lines for other tools."""

import subprocess

import pytest

from hotplug import HotplugError

from support.common import declare_greet, plugin, saying
from support.trust import Site, encrypt, needs_age, needs_ssh_keygen, new_identity

pytestmark = [pytest.mark.process, needs_ssh_keygen]


@pytest.fixture
def site(tmp_path, make_host):
    return Site(tmp_path, make_host)


def list_first_key(site, *starts):
    key = (site.root / "first.pub").read_text()
    site.signers.write_text("".join(f"{start} {key}" for start in starts))


@pytest.mark.parametrize(
    "earlier", ['alice namespaces="git"', 'alice,bob namespaces="!hotplug,*"', "# release"]
)
def test_a_key_is_accepted_by_a_later_line(site, earlier):
    list_first_key(site, earlier, 'mail namespaces="file"', '*@example.com namespaces="hotplug"')
    site.release(1)
    assert site.start()[1]() == ["a1", "b1"]


def test_an_authority_is_accepted_by_a_later_line(site):
    certify = ["ssh-keygen", "-q", "-s", "first", "-I", "ci", "-n", "alice,release", "second.pub"]
    subprocess.run(certify, cwd=site.root, check=True)
    list_first_key(site, 'alice cert-authority,namespaces="git"', "release cert-authority")
    site.release(1, key="second-cert.pub")
    assert site.start()[1]() == ["a1", "b1"]


def test_a_key_is_refused_if_no_line_allows_it(site):
    expired = 'old valid-before="20200101"'
    list_first_key(site, 'alice namespaces="git"', expired, 'mail namespaces="file"')
    site.release(1)
    with pytest.raises(HotplugError, match="does not allow the signing key"):
        site.start()


@needs_age
@pytest.mark.parametrize("kind", ["age", "ed25519"])
@pytest.mark.parametrize("unknown", ["AGE-PLUGIN-YUBIKEY-1QQQQ", "AGE-SECRET-KEY-PQ-1QQQQ"])
def test_an_identity_with_a_key_of_an_unknown_kind(tmp_path, make_host, kind, unknown):
    identity = tmp_path / "identity"
    encrypt(tmp_path / "plugins/ours.py.age", saying("ours"), new_identity(identity, kind))
    encrypt(tmp_path / "plugins/other.py.age", saying("other"), new_identity(tmp_path / "other"))
    text = f"# A token.\n{unknown}\n{identity.read_text()}"
    identity.write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    host = make_host(identity=identity).start()
    assert declare_greet(host)() == ["ours"]
    message = plugin(host, "other").problem.message
    assert "line 2 of the identity was not tried" in message
    assert unknown not in message
