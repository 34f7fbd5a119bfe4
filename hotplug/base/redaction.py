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
        if len(part.strip()) >= _MIN_LENGTH:
            spellings = {repr(part)[1:-1], repr(part.encode("utf-8", "replace"))[2:-1]}
            # In a text that has both kinds of quote, `repr` escapes the single ones.
            _texts.update({part, *spellings, *(each.replace("'", "\\'") for each in spellings)})


def redact(text: str) -> str:
    for secret in sorted(_texts.copy(), key=len, reverse=True):
        text = text.replace(secret, _MASK)
    return text


def longest() -> int:
    """Return how far past a cut a text must be read, for `shorten` to find a secret across it."""
    return max(map(len, _texts.copy()), default=0)


def shorten(text: str, length: int) -> str:
    """Return a text without secrets, cut to a length. The cut leaves no part of a secret."""
    end = length
    for secret in _texts.copy():
        start = text.find(secret, max(length - len(secret) + 1, 0), length + len(secret) - 1)
        end = max(end, start + len(secret)) if start >= 0 else end
    shown = redact(text[:end])
    return shown if len(text) <= end and len(shown) <= length else f"{shown[: length - 3]}..."
