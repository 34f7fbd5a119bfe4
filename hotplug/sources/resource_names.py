"""The unit names of resources. A name says all that is needed to find the files again.

Each has a slash, so no plugin can have it.
"""

from __future__ import annotations

FILE, SECRET, PATTERN = "file:/", "secret:/", "data:/"
PREFIXES = (FILE, SECRET, PATTERN)


def of_file(path: str) -> str:
    """A file whose bytes hotplug hands to the plugin. Its path is absolute and normalised."""
    return f"file:{path}"


def of_secret(path: str) -> str:
    return f"secret:{path}"


def of_pattern(directory: str, pattern: str) -> str:
    """The files that one entry of `data = [...]` matches. The plugin opens these itself."""
    return f"data:{directory}//{pattern}"


def path_in(name: str) -> str:
    """The path of a file or a secret, or the directory at which a pattern begins."""
    return name.partition(":")[2].partition("//")[0]


def pattern_in(name: str) -> str:
    return name.partition("//")[2]
