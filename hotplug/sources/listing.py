"""Which files are source, and where symlinks lead."""

from __future__ import annotations

import os
from importlib.machinery import EXTENSION_SUFFIXES
from typing import NamedTuple

from hotplug.base.problems import Problem, Refusal

MOST_FILES = 20_000
MOST_LEVELS = 32
_MOST_LINKS = 40


def is_source(filename: str) -> bool:
    """Whether a name is that of a Python file, and no editor's working copy of one."""
    return (
        filename.endswith(".py")
        and not filename.startswith((".", "#", "~", "flycheck_"))
        and not filename.endswith("_flymake.py")
    )


class Listing(NamedTuple):
    files: dict[str, str]
    """Where to read each source file, by its path relative to the unit; "" for a lone file."""
    directories: list[str]
    links: list[str]
    """Every step on the way from the unit's symlinks to their targets."""
    compiled: list[str]
    """Extension modules."""


NOTHING = Listing({}, [], [], [])


def list_file(path: str) -> Listing:
    links = steps(path) if os.path.islink(path) else []
    return Listing({"": links[-1] if links else path}, [], links, [])


def list_package(path: str, shown: str, most: int = MOST_FILES) -> Listing:
    """Walk a package. Raises `Refusal` past a limit, and `OSError` if a folder is unreadable."""
    listing = Listing({}, [], [], [])

    def walk(directory: str, prefix: str, above: tuple[str, ...]) -> None:
        if os.path.islink(directory):
            listing.links.extend(steps(directory))
            directory = listing.links[-1]
        if directory in above:
            return
        if len(above) > MOST_LEVELS:
            message = f"it has more than {MOST_LEVELS} levels of subfolders, the limit; flatten it"
            raise Refusal(Problem("too-large", message, shown))
        listing.directories.append(directory)
        for entry in entries(directory):
            if is_source(entry.name) and "." not in entry.name[:-3]:
                if entry.is_symlink():
                    listing.links.extend(steps(entry.path))
                real = listing.links[-1] if entry.is_symlink() else entry.path
                listing.files[prefix + entry.name] = real
                if len(listing.files) > most:
                    raise Refusal(too_many(shown))
            elif entry.name.endswith(tuple(EXTENSION_SUFFIXES)):
                listing.compiled.append(entry.path)
            elif is_subpackage(entry.name) and is_directory(entry):
                walk(entry.path, f"{prefix}{entry.name}/", (*above, directory))

    walk(path, "", ())
    return listing


def is_subpackage(name: str) -> bool:
    return name.isidentifier() and name != "__pycache__"


def may_be_module(name: str) -> bool:
    return is_source(name) or is_subpackage(name)


def is_directory(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # a loop of symlinks
        return False


def too_many(shown: str) -> Problem:
    message = (
        f"the folder has more than {MOST_FILES:,} source files, the limit; "
        "move out what is not a plugin"
    )
    return Problem("too-large", message, shown)


def entries(directory: str) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(directory) as found:
            return list(found)
    except (FileNotFoundError, NotADirectoryError):
        return []


def steps(path: str) -> list[str]:
    """Each symlink met on the way along an absolute path, and last where it ends or breaks off.

    A change to any of these changes what the path means.
    """
    found: list[str] = []
    here, ahead = os.sep, path.split(os.sep)[::-1]
    while ahead and len(found) < _MOST_LINKS:
        step = os.path.normpath(os.path.join(here, ahead.pop()))
        try:
            target = os.readlink(step)
        except FileNotFoundError:
            missing = os.path.join(step, *ahead[::-1])
            return [*found, step, missing] if ahead else [*found, step]
        except OSError:
            here = step
            continue
        found.append(step)
        here = os.sep if os.path.isabs(target) else here
        ahead += target.split(os.sep)[::-1]
    return [*found, here]
