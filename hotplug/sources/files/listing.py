"""Which files are source, and where symlinks lead."""

from __future__ import annotations

import os
from collections.abc import Collection, Container, Mapping, Sequence
from importlib.machinery import EXTENSION_SUFFIXES
from typing import NamedTuple

from hotplug.base.errors import LoadError, Problem

MAX_FILES = 20_000
MAX_LEVELS = 32
MAX_REVISITS = 1_000
"""How often one walk may enter a folder that it has already reached by another path."""
_MAX_LINKS = 40
_LEFT_OVER = ("~", ".pyc", ".swp", ".swo", "__pycache__")


def is_source(filename: str) -> bool:
    """Whether a name is that of a Python file, and no editor's working copy of one."""
    return (
        filename.endswith(".py")
        and not filename.startswith((".", "#", "~", "flycheck_"))
        and not filename.endswith("_flymake.py")
    )


def is_left_over(filename: str) -> bool:
    """Whether a name is hidden, or is one that tools and editors leave behind."""
    return filename.startswith((".", "#")) or filename.endswith(_LEFT_OVER)


def split_suffix(filename: str, suffixes: Container[str]) -> tuple[str, str]:
    """For an encrypted source file, its name as plain text and its suffix; or else (name, "")."""
    plain, _, suffix = filename.rpartition(".")
    return (plain, suffix) if suffix in suffixes and is_source(plain) else (filename, "")


def unit_name(filename: str) -> str | None:
    """The unit that an entry of a plugins folder would be, as a file or else as a package."""
    name = filename[:-3] if is_source(filename) else filename
    if name == filename and ("." in name or name.startswith("#") or name.endswith("~")):
        return None
    return None if name.startswith("__") and name.endswith("__") else name


def is_loaded(path: str, others: Container[str], suffixes: Collection[str]) -> bool:
    """Whether a path in a plugins folder, beside these others, is a source file of some unit."""
    *folders, filename = path.split("/")
    filename = split_suffix(filename, suffixes)[0]
    if not folders:
        return is_source(filename) and unit_name(filename) is not None
    top = folders[0]

    def exists(plain: str) -> bool:
        return plain in others or any(f"{plain}.{suffix}" in others for suffix in suffixes)

    is_package = exists(f"{top}/__init__.py") or (top[0] == "_" and not exists(f"{top}.py"))
    is_module = _is_module(filename) and all(map(is_subpackage, folders[1:]))
    return is_package and is_module and unit_name(top) == top


def _is_module(filename: str) -> bool:
    return is_source(filename) and "." not in filename[:-3]


def conflict(one: str, other: str, path: str) -> LoadError:
    message = f"both {one} and {other} are there; remove or rename one of them"
    return LoadError(Problem("conflict", message, path))


class Listing(NamedTuple):
    """The files and directories of one unit, by their real paths."""

    files: dict[str, str]
    """Where to read each source file, by its path relative to the unit; "" for a lone file."""
    directories: list[str]
    links: list[str]
    """Every step on the way from the unit's symlinks to their targets."""
    compiled: list[str]
    """Extension modules."""
    encrypted: Mapping[str, str] = {}
    """The suffix of each encrypted file. Its key, here and in `files`, is without that."""
    holders: Sequence[str] = ()
    """The directories that have source in or below them."""


NOTHING = Listing({}, [], [], [])


def list_file(path: str) -> Listing:
    links = steps(path) if os.path.islink(path) else []
    return Listing({"": links[-1] if links else path}, [], links, [])


class RevisitLimit:
    """Ends a walk in which symlinks lead to the same folders over and over.

    Two links on each of 24 levels make 16 million paths, although no folder is deep or full.
    """

    def __init__(self, shown: str) -> None:
        self._shown = shown
        self._seen: set[str] = set()
        self._visits = 0

    def enter(self, real: str) -> None:
        """Raises `LoadError` past the limit."""
        self._seen.add(real)
        self._visits += 1
        if self._visits - len(self._seen) > MAX_REVISITS:
            message = (
                f"its symlinks lead to the same folders more than {MAX_REVISITS:,} times, "
                "the limit; remove some of the links"
            )
            raise LoadError(Problem("too-large", message, self._shown))


def list_package(
    path: str, shown: str, room: int = MAX_FILES, suffixes: Container[str] = ()
) -> Listing:
    """Walk a package. Raises `LoadError` past a limit, and `OSError` if a folder is unreadable."""
    walk = _PackageWalk(shown, room, suffixes)
    walk.enter(path, "", ())
    return walk.listing


class _PackageWalk:
    """One walk through a package, which fills in `listing`."""

    def __init__(self, shown: str, room: int, suffixes: Container[str]) -> None:
        self._shown, self._room, self._suffixes = shown, room, suffixes
        self._revisits = RevisitLimit(shown)
        self._encrypted: dict[str, str] = {}
        self._holders: list[str] = []
        self.listing = Listing({}, [], [], [], self._encrypted, self._holders)

    def enter(self, directory: str, prefix: str, above: tuple[str, ...]) -> None:
        if os.path.islink(directory):
            directory = self._follow(directory)
        if directory in above:
            return
        if len(above) > MAX_LEVELS:
            message = f"it has more than {MAX_LEVELS} levels of subfolders, the limit; flatten it"
            raise LoadError(Problem("too-large", message, self._shown))
        self._revisits.enter(directory)
        self.listing.directories.append(directory)
        count = len(self.listing.files)
        for entry in entries(directory):
            filename, suffix = split_suffix(entry.name, self._suffixes)
            if _is_module(filename):
                self._add(entry, prefix + filename, suffix)
            elif entry.name.endswith(tuple(EXTENSION_SUFFIXES)):
                self.listing.compiled.append(entry.path)
            elif is_subpackage(entry.name) and is_directory(entry):
                self.enter(entry.path, f"{prefix}{entry.name}/", (*above, directory))
        if len(self.listing.files) > count:
            self._holders.append(directory)

    def _add(self, entry: os.DirEntry[str], name: str, suffix: str) -> None:
        files = self.listing.files
        if name in files:
            suffixes = (suffix, self._encrypted.get(name, ""))
            one, other = sorted(f"{name}.{each}".rstrip(".") for each in suffixes)
            raise conflict(one, other, os.path.join(self._shown, one))
        files[name] = self._follow(entry.path) if entry.is_symlink() else entry.path
        if suffix:
            self._encrypted[name] = suffix
        if len(files) > self._room:
            raise LoadError(too_many(self._shown))

    def _follow(self, link: str) -> str:
        self.listing.links.extend(steps(link))
        return self.listing.links[-1]


class NameForms(NamedTuple):
    """The forms in which a plugins folder has one name."""

    as_package: bool = False
    """Whether a folder has it."""
    as_files: tuple[str, ...] = ()
    """The suffix of each file that has it; "" for plain text."""


ABSENT, PLAIN_FILE = NameForms(), NameForms(False, ("",))


def list_names(folder: str, suffixes: Container[str]) -> dict[str, NameForms]:
    """The names in a plugins folder that could be units."""
    found: dict[str, NameForms] = {}
    with os.scandir(folder) as children:
        for child in children:
            filename, suffix = split_suffix(child.name, suffixes)
            if not (name := unit_name(filename)):
                continue
            known = found.get(name, ABSENT)
            if name == filename:
                if is_directory(child):
                    found[name] = NameForms(True, known.as_files)
            elif known is ABSENT and not suffix:
                found[name] = PLAIN_FILE
            else:
                found[name] = NameForms(known.as_package, tuple(sorted((*known.as_files, suffix))))
    return found


def forms_of(path: str, suffixes: Collection[str]) -> NameForms:
    """What `list_names` would say of one name. `path` has no extension."""
    files = [s for s in ("", *sorted(suffixes)) if os.path.lexists(f"{path}.py.{s}".rstrip("."))]
    return NameForms(os.path.isdir(path), tuple(files))


def list_unit(
    path: str, shown: str, forms: NameForms, room: int, suffixes: Collection[str]
) -> Listing:
    """The files of one name in a plugins folder. `path` and `shown` have no extension."""
    if forms == PLAIN_FILE:
        return list_file(f"{path}.py")
    name = os.path.basename(path)
    endings = [f".py.{suffix}".rstrip(".") for suffix in forms.as_files or ("",)]
    if len(endings) > 1:
        raise conflict(name + endings[0], name + endings[1], shown + endings[0])
    file = path + endings[0]
    has_file = forms.as_package and os.path.isfile(file)
    tops = (f"{path}/__init__.py.{suffix}".rstrip(".") for suffix in ("", *suffixes))
    if forms.as_package and (any(map(os.path.lexists, tops)) or (name[0] == "_" and not has_file)):
        if has_file:
            raise conflict(name + endings[0], f"{name}/", shown + endings[0])
        return list_package(path, shown, room, suffixes)
    return list_file(file)._replace(
        # A folder that is no package yet is watched in case it becomes one.
        directories=[os.path.realpath(path)] if forms.as_package else [],
        encrypted={"": forms.as_files[0]} if any(forms.as_files) else {},
    )


def is_subpackage(name: str) -> bool:
    return name.isidentifier() and name != "__pycache__"


def may_be_module(path: str, suffixes: Container[str] = ()) -> bool:
    """Whether an event inside a package matters. Data files that a plugin writes there do not."""
    name = os.path.basename(path)
    if is_subpackage(name):
        return os.path.isdir(path)
    return is_source(split_suffix(name, suffixes)[0])


def is_directory(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # The entry is a loop of symlinks.
        return False


def too_many(shown: str) -> Problem:
    message = (
        f"the folder has more than {MAX_FILES:,} source files, the limit; "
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
    while ahead and len(found) < _MAX_LINKS:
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
