"""What a host has been told about the code that may enter the process."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any


class Trust:
    def __init__(
        self, allow_world_writable: bool, allowed_signers: str | None, identity: str | None
    ) -> None:
        self.allow_world_writable = allow_world_writable
        self.allowed_signers = allowed_signers
        self.identity = identity

    def register_decryptor(
        self, suffix: str, func: Callable[[bytes, Any], bytes], key: Any
    ) -> None:
        raise NotImplementedError

    def update_key(self, suffix: str, key: Any) -> None:
        raise NotImplementedError
