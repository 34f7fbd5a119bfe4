"""Turns the files of a unit, some of them perhaps encrypted, into the unit."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from typing import Any

from hotplug.base.errors import LoadError, Problem, Reason
from hotplug.base.origin import DecryptedSource
from hotplug.sources.encryption.age import DecryptionError
from hotplug.sources.files.debounce import as_modules
from hotplug.sources.files.reading import MAX_BYTES
from hotplug.sources.unit import Unit, digest


class Decryptor:
    """A function with its key. A new key makes a new decryptor, and no `repr` shows either."""

    def __init__(self, func: Callable[[bytes, Any], bytes], key: Any) -> None:
        self.func, self._key = func, key

    def decrypt(self, data: bytes, path: str) -> DecryptedSource:
        """Raises `LoadError`."""
        reason: Reason = "untrusted"
        try:
            plain: object = self.func(data, self._key)
        except DecryptionError as error:
            reason, message = error.reason, str(error)
        except KeyboardInterrupt:
            raise
        except BaseException as error:
            message = (
                f"cannot decrypt it: the decryptor raised {type(error).__name__} (its message is "
                "withheld, as it may quote the key); check the key, and change it with update_key"
            )
        else:
            if not isinstance(plain, bytes | bytearray | memoryview):
                kind = type(plain).__name__
                reason, message = "exception", f"the decryptor returned {kind}; return bytes"
            elif len(plain) > MAX_BYTES:
                reason, message = "too-large", "decrypted, it is past the limit of 8 MiB; split it"
            else:
                return DecryptedSource(plain)
        raise LoadError(Problem(reason, message, path))


class UnitBuilder:
    """Makes the unit of one name, and makes it again only when a file or a key has changed."""

    _stored: object = None
    _keys: object = None
    _unit: Unit | None = None

    def unit(
        self,
        name: str,
        shown: str,
        stored: dict[str, bytes],
        encrypted: Mapping[str, str],
        decryptors: Mapping[str, Decryptor],
    ) -> Unit:
        """`stored` has the bytes on disk, and `encrypted` the suffix of each encrypted file."""
        keys = {file: (s, decryptors[s]) for file, s in encrypted.items()} if encrypted else None
        if self._unit is None or stored != self._stored or keys != self._keys:
            files = as_modules(stored, shown, encrypted)
            problem = _misnamed(name, shown)
            unit = Unit(name, name[0] != "_", files[""].path, digest(files), files, problem)
            self._unit = decrypted(unit, decryptors) if encrypted else unit
        self._stored, self._keys = stored, keys
        return self._unit


def decrypted(unit: Unit, decryptors: Mapping[str, Decryptor]) -> Unit:
    files = dict(unit.files)
    try:
        for module, file in unit.files.items():
            if decryptor := decryptors.get(os.path.splitext(file.path)[1][1:]):
                plain = decryptor.decrypt(file.data, file.path)
                files[module] = file._replace(data=plain, encrypted=file.data)
    except LoadError as refusal:
        return unit._replace(files={}, problem=refusal.problem)
    return unit._replace(files=files, plain=DecryptedSource(digest(files).encode()))


def _misnamed(name: str, shown: str) -> Problem | None:
    if "." not in name:
        return None
    better = name.replace(".", "_")
    message = f"a dot in its name would make it part of another module; rename it to {better}.py"
    return Problem("conflict", message, shown)
