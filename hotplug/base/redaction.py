"""Keeps the text of secrets out of what hotplug reports.

A plugin can put a secret into an exception by accident, as `int(key.reveal())` does. So each
secret is remembered for the life of the process, and taken out of messages.
"""

from __future__ import annotations

_MASK = "<secret>"
_MIN_LENGTH = 4
"""A shorter text turns up in ordinary words, where the mask would give it away."""
_texts: set[str] = set()


def conceal(secret: str) -> None:
    """Have `redact` remove a secret, also as `repr` spells it, and each line of a long one."""
    for part in {secret, secret.strip(), *secret.splitlines()}:
        spellings = {part, repr(part)[1:-1], repr(part.encode("utf-8", "replace"))[2:-1]}
        if len(part.strip()) >= _MIN_LENGTH:
            _texts.update(spellings)


def redact(text: str) -> str:
    for secret in sorted(_texts.copy(), key=len, reverse=True):
        text = text.replace(secret, _MASK)
    return text


def redact_start(text: str, length: int) -> str:
    """Return the start of a text that may be huge. The cut leaves no part of a secret."""
    if not _texts:
        return text[:length]
    return redact(text[: length + max(map(len, _texts.copy()))])[:length]
