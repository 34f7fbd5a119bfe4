"""Makes and checks SSH signatures with `ssh-keygen`, as git does."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
from collections.abc import Iterator

from hotplug.base import log
from hotplug.base.errors import HotplugError
from hotplug.concurrency import run_command
from hotplug.sources.signing.manifest import MANIFEST, SIGNATURE
from hotplug.sources.unit import SignedManifest

NAMESPACE = "hotplug"
_TIMEOUT = 20
_GOOD = re.compile(rf'^Good "{NAMESPACE}" signature for (.+)$', re.MULTILINE)
_AGAIN = "sign the release again with `hotplug sign`"
_DAMAGED = f"{SIGNATURE} is truncated or is not an SSH signature; copy it again, or {_AGAIN}"
_CAUSES = {
    "namespace does not match": f"{SIGNATURE} was made for another namespace than "
    f"'{NAMESPACE}'; {_AGAIN}, or with `ssh-keygen -Y sign -n {NAMESPACE}`",
    "incorrect signature": f"{SIGNATURE} is not the signature of this {MANIFEST}: one of them "
    f"was changed or is from another release; copy both again, or {_AGAIN}",
    "key has expired": "the signing key has expired ({said}); sign with a current key",
    "not yet valid": "the signing key is not yet valid ({said}); sign with a current key",
    "not permitted": f"{{signers}} does not allow the signing key in the namespace '{NAMESPACE}'; "
    "add that to the key's `namespaces=`",
    "No user exists": "ssh-keygen does not run for a user who is not in /etc/passwd ({said}); "
    "add the user to the image",
    "sshsig_armor": _DAMAGED,
    "sshsig_get_pubkey": _DAMAGED,
    "parse signature": _DAMAGED,
    "invalid key": "the signer is unknown, and a line cannot be read ({said}); "
    "each line is a name, a key type and a public key",
    "No principal matched": "the signer is unknown: the key that made "
    f"{SIGNATURE} is not in {{signers}}; add it there, or sign with a key that is",
}
"""What `ssh-keygen` says, and what that means for a release."""


class Unverified(HotplugError):
    """The signature is not a good one of an allowed signer, or could not be checked."""


def program() -> str:
    if found := shutil.which("ssh-keygen"):
        return found
    raise Unverified(
        "signed releases need ssh-keygen, and it is not on PATH; "
        "install OpenSSH 8.2 or later (on Debian: `apt install openssh-client`)"
    )


def verify(proof: SignedManifest, signers: str) -> str:
    """Return who signed, and with which key. Raises `Unverified`."""
    answer = _run(["find-principals", "-f", signers], proof.signature)
    failures = []
    for principal in _principals(answer, proof.signature, signers):
        options = ["verify", "-f", signers, "-n", NAMESPACE, "-I", os.fsdecode(principal)]
        verdict = _run(options, proof.signature, proof.manifest)
        good = _GOOD.search(verdict.stdout.decode(errors="replace"))
        if good and not verdict.failed:
            return good[1]
        failures.append(verdict)
    # A line for another namespace, such as git's, is the cause only if no other line has the key.
    failures.sort(key=lambda failure: b"not permitted" in failure.stderr)
    said = (failures[0] if failures else answer).stderr
    raise Unverified(_explain(said.decode(errors="replace"), signers))


def _principals(
    first: run_command.CommandResult, signature: bytes, signers: str
) -> Iterator[bytes]:
    """The names under which the signing key is listed.

    `find-principals` stops at the first line that has the key, even if that line is for another
    namespace. So if its answer does not verify, it is asked again about single lines.
    """
    tried = first.stdout.splitlines()
    yield from tried
    if not tried:
        return
    for line in _lines_that_share_a_key(signers):
        answer = _run(["find-principals", "-f", "/dev/stdin"], signature, line + b"\n")
        new = [principal for principal in answer.stdout.splitlines() if principal not in tried]
        tried += new
        yield from new


def _lines_that_share_a_key(signers: str) -> list[bytes]:
    try:
        with open(signers, "rb") as file:
            data = file.read()
    except OSError:
        return []  # The file has just been read, so it is being replaced, which is checked anew.
    return [
        line
        for line in data.splitlines()
        if any(data.count(key) > 1 for key in re.findall(rb"AAAA[\w+/]+", line))
    ]


def sign(path: str, key: str) -> None:
    """Write `path`.sig. The terminal stays connected, for a passphrase or a security key."""
    command = [program(), "-q", "-Y", "sign", "-f", key, "-n", NAMESPACE, path]
    if subprocess.run(command, check=False).returncode or not os.path.exists(f"{path}.sig"):
        raise HotplugError(
            f"ssh-keygen could not sign with {log.short_path(key)}, so nothing was written; "
            "give a private SSH key, or the public key of one that ssh-agent holds"
        )


def _run(options: list[str], signature: bytes, data: bytes = b"") -> run_command.CommandResult:
    """The signature goes through a pipe: nobody can swap that, and it needs no writable disk."""
    command = [program(), "-Y", *options, "-s", "/dev/fd/3"]
    try:
        return run_command.run(command, {0: data, 3: signature}, _TIMEOUT)
    except TimeoutError:
        raise Unverified(f"ssh-keygen gave no answer in {_TIMEOUT} s; try again") from None
    except OSError as error:
        raise Unverified(f"cannot run ssh-keygen ({error.strerror}); try again") from None


def _explain(said: str, signers: str) -> str:
    # The time of the check is left out, so that a retry gives the same message and is not logged.
    lines = re.sub(r"verify time \S+ [<>] ", "", said).splitlines()
    for words, cause in _CAUSES.items():
        if line := next((line for line in lines if words in line), None):
            return cause.format(said=line.strip(), signers=log.short_path(signers))
    reason = lines[0].strip()[:200] if lines else "it gave no reason"
    return f"ssh-keygen (8.2 or later is needed) did not accept {SIGNATURE}: {reason}; {_AGAIN}"
