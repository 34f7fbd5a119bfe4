"""Signed releases, encrypted plugins and secrets in the state folder."""

import hashlib
import json

import pytest

from hotplug import HotplugError

from support.common import answering, declare_greet, saying, write
from support.configuration import KEYED, configured, declaring, reading
from support.restarts import BROKEN, mentions
from support.trials import call_until
from support.trust import EVIL, Site, encrypt, needs_age, needs_ssh_keygen, new_identity, xor


@pytest.fixture
def site(tmp_path, make_host):
    return Site(tmp_path, make_host)


@needs_ssh_keygen
@pytest.mark.process
class TestSignedReleases:
    def test_a_broken_release_falls_back_with_all_kinds_of_file(self, program, site):
        opens = "data/deep/table.csv"
        more = {"c": reading(opens), "d": configured(), "e": declaring("data", opens=opens)}
        site.release(1, **more)
        program.start(allowed_signers=site.signers).stop()
        site.release(2, _words=BROKEN, **dict.fromkeys("acde", BROKEN))
        program.start(allowed_signers=site.signers)
        # The last plugin opens its file itself, so it gets the one on disk.
        assert program.greet() == ["a1", "b1", "1", 500, "2"]

    def test_a_release_that_does_not_verify_still_fails_the_start(self, program, site):
        site.release(1)
        program.start(allowed_signers=site.signers)
        with pytest.raises(HotplugError, match="changed since SHA256SUMS was signed"):
            program.start({"a.py": saying("unsigned")}, allowed_signers=site.signers)

    def test_a_rollback_ends_with_its_signer(self, program, site, logged):
        site.allow("first", "second")
        site.release(1)
        host = program.start(allowed_signers=site.signers)
        site.release(2, key="second")
        host.sync()
        host.rollback("a")
        program.start(allowed_signers=site.signers).sync()
        assert program.greet() == ["a1", "b2"]
        program.stop()
        site.allow("second")
        program.start(allowed_signers=site.signers)
        assert program.greet() == ["a2", "b2"] and mentions(logged, "is untrusted now")

    @pytest.mark.parametrize("changed", ["a.py", "words.txt"])
    def test_stored_source_that_was_edited_is_refused(self, program, site, probe, logged, changed):
        write(site.folder / "words.txt", "words")
        site.release(1, a=reading())
        program.start(allowed_signers=site.signers).stop()
        old = hashlib.sha256((site.folder / changed).read_bytes()).hexdigest()
        new = hashlib.sha256(EVIL.encode()).hexdigest()
        (program.entries_file.parent / "blobs" / new).write_text(EVIL)
        program.entries_file.write_text(program.entries_file.read_text().replace(old, new))
        site.release(2, a=BROKEN)
        program.start(allowed_signers=site.signers)
        assert program.greet() == ["b2"] and not probe.seen
        assert mentions(logged, f"{changed} is not as its signed release had it")

    def test_source_from_before_signing_is_refused(self, program, site, logged):
        program.start({"a.py": saying("unsigned")}).stop()
        site.release(1, a=BROKEN)
        program.start(allowed_signers=site.signers)
        assert program.greet() == ["b1"] and mentions(logged, "stored with no signature")


def test_encrypted_source_is_stored_encrypted_and_needs_its_key(program, logged):
    def save(source):
        program.folder.mkdir(exist_ok=True)
        (program.folder / "a.py.xor").write_bytes(xor(source.encode(), b"key"))

    def start(**settings):
        program.stop()
        program.host = program.make_host(state_dir=program.state, **settings)
        program.host.register_decryptor("xor", xor, b"key")
        return declare_greet(program.host.start())

    save(saying("confidential"))
    greet = start(canary=0.5)
    save(answering("confidential_name / 0", "confidential_name = 1"))
    program.host.sync()
    call_until(program.host, greet, "rejected")
    assert start()() == ["confidential"] and program.condition() == ("stale", "rejected")
    assert b"confidential" not in program.stored_bytes()
    program.start({"a.py": BROKEN})
    assert program.greet() == [] and mentions(logged, "call register_decryptor before the start")


@needs_age
@needs_ssh_keygen
@pytest.mark.process
def test_a_signed_package_with_an_age_file_falls_back(program, site, tmp_path):
    options = new_identity(tmp_path / "identity")
    write(site.folder / "c/__init__.py", answering("WORD", "from .deep.word import WORD"))
    encrypt(secret := site.folder / "c/deep/word.py.age", "WORD = 'confidential'", options)
    site.release(1)
    settings = {"allowed_signers": site.signers, "identity": tmp_path / "identity"}
    program.start(**settings).stop()
    encrypt(secret, BROKEN, options)
    site.sign()
    program.start(**settings)
    assert program.greet() == ["a1", "b1", "confidential"]
    program.stop()
    assert b"confidential" not in program.stored_bytes()


def test_only_the_references_to_secrets_are_stored(program, tmp_path):
    def reference(path):
        return f"api_key = {{ file = {json.dumps(str(path))} }}"

    secret = write(tmp_path / "token", "first-token")
    files = {"a.py": configured("limits.api_key.reveal()", KEYED), "a.toml": reference(secret)}
    host = program.start(files, canary=0.5)
    host.write("a.py", configured("int(limits.api_key.reveal())", KEYED))
    call_until(host, program.greet, "rejected")
    host.write("a.toml", "api_key = 'pasted-token'")
    host.rollback("a", to=program.stored()["a"]["history"][-1]["sha256"])
    write(secret, "second-token")
    program.start()
    assert program.greet() == ["second-token"]
    program.stop()
    stored = program.stored_bytes()
    assert reference(secret).encode() in stored and b"-token" not in stored
    assert hashlib.sha256(b"first-token").hexdigest().encode() not in stored
