"""What the fuzzer and the tests need to know of one parser."""

from collections.abc import Callable
from typing import NamedTuple


class Parser(NamedTuple):
    """A check of one parser, and the inputs from which others are made."""

    check: Callable[[bytes], bool]
    """Says whether the bytes were accepted, and raises if the parser is at fault."""
    samples: list[bytes]
    """Valid inputs to start from."""
    words: list[bytes]
    """Pieces that are worth inserting."""
    examples: int = 300
    """The tests try this many inputs."""


JSON = [
    *(b"null", b"true", b"NaN", b"-Infinity", b"1e999", b"9" * 400, b"9" * 5000),
    *(b"[]", b"{}", b'"', b"\\", b"\\ud800", b"[" * 40, b"]" * 40, b"[" * 3000, b"\xff"),
]
