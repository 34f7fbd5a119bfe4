"""What a host has been told about the code that may enter the process."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from hotplug.base import log
from hotplug.base.errors import HotplugError, UsageError, did_you_mean
from hotplug.base.origin import DecryptedSource
from hotplug.sources.encryption import age
from hotplug.sources.encryption.decrypt import Decryptor


class Identity(NamedTuple):
    """The age key that a host is using, in a form that a spawned worker can take over."""

    read: DecryptedSource
    """What the identity file last had."""
    decryptor: Decryptor | None
    """The age decryptor with its key, or `None` if the program has registered its own."""


class Trust:
    """A host's allowed signers, decryptors and rule on permissions.

    Any thread may change a decryptor: that is one assignment, and a scan works on a copy.
    """

    def __init__(
        self, allow_world_writable: bool, allowed_signers: str | None, identity: str | None
    ) -> None:
        self.allow_world_writable = allow_world_writable
        self.allowed_signers = allowed_signers
        self.identity = identity
        self._decryptors = {age.SUFFIX: Decryptor(age.decrypt, None)}
        self._identity_read = b""

    @property
    def files(self) -> list[str]:
        """The operator's files, whose edits take effect in a running host."""
        return [path for path in (self.allowed_signers, self.identity) if path]

    def register_decryptor(
        self, suffix: str, func: Callable[[bytes, Any], bytes], key: Any
    ) -> None:
        if not callable(func):
            raise UsageError("register_decryptor(suffix, func, key) needs a function as `func`")
        self._decryptors[_checked(suffix)] = Decryptor(func, key)

    def update_key(self, suffix: str, key: Any) -> None:
        suffix = _checked(suffix)
        if suffix not in self._decryptors:
            # The suffix is not quoted: with the arguments swapped, it is the key.
            advice = did_you_mean(suffix, self._decryptors) or "; call register_decryptor first"
            known = ", ".join(sorted(self._decryptors))
            raise UsageError(f"no decryptor has that suffix (there are: {known}){advice}")
        func = self._decryptors[suffix].func
        if func is age.decrypt:
            key = age.as_identity(key)
            # Read the identity file now, so that only a later edit of it overrules this key.
            self.decryptors()
        self._decryptors[suffix] = Decryptor(func, key)

    def decryptors(self) -> dict[str, Decryptor]:
        """The decryptors by suffix. If the identity file has gone, its key stays in use."""
        if self.identity and os.path.isfile(self.identity):
            with contextlib.suppress(HotplugError):
                self._take_identity(age.read_identity(self.identity))
        return self._decryptors.copy()

    def check_identity(self) -> None:
        """Raise `HotplugError` unless the identity, if there is one, can be used."""
        if self.identity is None:
            return
        if not self._identity_read:  # The identity may be a pipe, which can be read only once.
            self._take_identity(age.read_identity(self.identity))
        try:
            age.identities(self._identity_read)
        except age.DecryptionError as error:
            raise HotplugError(f"{log.short_path(self.identity)}: {error}") from None

    def identity_in_use(self) -> Identity:
        decryptor = self._decryptors[age.SUFFIX]
        is_ours = decryptor.func is age.decrypt
        return Identity(DecryptedSource(self._identity_read), decryptor if is_ours else None)

    def use_identity(self, identity: Identity) -> None:
        self._identity_read = bytes(identity.read)
        if identity.decryptor:
            self._decryptors[age.SUFFIX] = identity.decryptor

    def _take_identity(self, contents: bytes) -> None:
        if contents and contents != self._identity_read:
            self._identity_read = contents
            if self._decryptors[age.SUFFIX].func is age.decrypt:
                self._decryptors[age.SUFFIX] = Decryptor(age.decrypt, contents)


def _checked(suffix: object) -> str:
    if isinstance(suffix, str) and re.fullmatch(r"\.?(?!py$)[\w-]+", suffix):
        return suffix.removeprefix(".")
    raise UsageError("the suffix must be one word other than py, such as 'enc' for NAME.py.enc")
