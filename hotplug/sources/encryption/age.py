"""The decryptor for `NAME.py.age`, through pyrage. No message here may quote a key."""

from __future__ import annotations

import os
import re
from typing import Any

from hotplug.base import log
from hotplug.base.errors import HotplugError, Reason, UsageError
from hotplug.base.text import some

SUFFIX = "age"
_AGE_KEY = "AGE-SECRET-KEY-"
_MAX_BYTES = 1024 * 1024
_KEY = re.compile(
    r"^[ \t]*(-----BEGIN [A-Z ]*PRIVATE KEY-----.*?PRIVATE KEY-----|[^#\s][^\n]*)",
    re.MULTILINE | re.DOTALL,
)
"""One key of an identity file: an SSH key's block, or a line that is not a comment."""


class DecryptionError(HotplugError):
    """A failure whose message is known to hold neither key nor plain text."""

    def __init__(self, message: str, reason: Reason = "untrusted") -> None:
        super().__init__(message)
        self.reason = reason


def is_key(text: str) -> bool:
    return _AGE_KEY in text.upper() or "PRIVATE KEY-----" in text


def read_identity(path: str) -> bytes:
    if is_key(path):
        raise UsageError("--identity takes the path of a file, not a key; put the key in a file")
    try:
        with open(path, "rb") as file:
            return file.read(_MAX_BYTES)
    except OSError as error:
        raise HotplugError(
            f"cannot read the identity {log.short_path(path)} ({error.strerror}); "
            "give an age key file or a private SSH key"
        ) from None


def as_identity(key: object) -> bytes:
    """An identity file's contents, from those or from its path."""
    if isinstance(key, bytes):
        return key
    if isinstance(key, str) and is_key(key):
        return key.encode(errors="replace")
    if isinstance(key, os.PathLike) or (isinstance(key, str) and os.path.exists(key)):
        return read_identity(os.fspath(key))
    raise UsageError("the key for age must be the path of an identity file, or its contents")


def identities(contents: bytes) -> tuple[list[Any], list[int]]:
    """The keys that pyrage can use, and the line numbers of the others.

    One file often serves several tools, so a hardware token's key does not spoil the rest.
    """
    pyrage = _pyrage()
    text = contents.decode("utf-8-sig", "replace")
    usable, skipped, has_passphrase = [], [], False
    for found in _KEY.finditer(text):
        key = found[1].strip()
        try:
            if key.startswith("-----"):
                usable.append(pyrage.ssh.Identity.from_buffer(f"{key}\n".encode()))
            else:
                usable.append(pyrage.x25519.Identity.from_str(key))
        except (pyrage.IdentityError, ValueError) as error:
            has_passphrase |= "decrypted first" in str(error)
            skipped.append(text.count("\n", 0, found.start()) + 1)
    if usable:
        return usable, skipped
    if has_passphrase:
        raise DecryptionError("the identity has a passphrase; give a key that has none")
    raise DecryptionError(
        "the identity is not a key from `age-keygen`, nor a private ed25519 or RSA SSH key; "
        "give one of those, without a passphrase"
    )


def decrypt(data: bytes, key: bytes | None) -> bytes:
    if key is None:
        message = "it is encrypted, and the host has no key; start it with --identity FILE"
        raise DecryptionError(message, "requirement")
    pyrage = _pyrage()
    usable, skipped = identities(key)
    try:
        plain: bytes = pyrage.decrypt(data, usable)
    except (pyrage.DecryptError, OSError) as error:
        if "No matching keys" in str(error):
            raise DecryptionError(
                "cannot decrypt it: it was encrypted for another key; "
                "encrypt it for this host's identity, or change the identity"
                + _skipped_note(skipped)
            ) from None
        raise DecryptionError(
            "cannot decrypt it: it is damaged, cut short or not an age file; encrypt it again"
        ) from None
    return plain


def _skipped_note(lines: list[int]) -> str:
    if not lines:
        return ""
    return (
        f" (line {some(lines)} of the identity was not tried: only age's X25519 keys "
        "and ed25519 or RSA SSH keys without a passphrase can be used)"
    )


def _pyrage() -> Any:
    import importlib

    try:
        return importlib.import_module("pyrage")
    except ImportError:
        message = "age needs hotplug's `age` extra; run `pip install pyrage`"
        raise DecryptionError(message, "requirement") from None
