"""Writes profiles into a folder, and removes only what was written there before."""

from __future__ import annotations

import contextlib
import hashlib
import importlib
import json
import os
from collections.abc import Iterable, Mapping
from pathlib import Path

from hotplug.base import files
from hotplug.base.errors import HotplugError, UsageError, did_you_mean
from hotplug.instruments.profile.model import Profile

FILES = {
    "html": "profile.html",
    "speedscope": "profile.speedscope.json",
    "chrome": "profile.trace.json",
    "collapsed": "profile.collapsed",
    "pprof": "profile.pb.gz",
    "pstats": "profile.pstats",
}
"""Each format has a module of its name, with a function `render(profile) -> bytes`."""

INDEX = ".hotplug-files.json"
"""The names and digests of the files that hotplug has written into a folder."""


def write(profile: Profile, folder: str | os.PathLike[str], formats: Iterable[str]) -> list[Path]:
    names = [formats] if isinstance(formats, str) else list(formats)
    for name in names:
        if name not in FILES:
            advice = did_you_mean(name, FILES) or f"; there are {', '.join(FILES)}"
            raise UsageError(f"no format is named {name!r}{advice}")
    modules = {FILES[name]: importlib.import_module(f"{__name__}.{name}") for name in names}
    return store(Path(folder), {file: each.render(profile) for file, each in modules.items()})


def store(folder: Path, contents: Mapping[str, bytes]) -> list[Path]:
    prepare(folder)
    index = _read_index(folder)
    for name, data in contents.items():
        replace(folder / name, data)
        index[name] = hashlib.sha256(data).hexdigest()
    replace(folder / INDEX, json.dumps({"version": 1, "files": index}).encode())
    return [folder / name for name in contents]


def prepare(folder: Path) -> None:
    """Make sure that files can be written there, before anything is measured."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        why = "it is a file" if isinstance(error, FileExistsError) else error.strerror
        raise HotplugError(f"cannot make the folder {folder} ({why}); choose another") from None
    if not os.access(folder, os.W_OK | os.X_OK):
        raise HotplugError(f"cannot write to the folder {folder}; choose another")


def clean(folder: Path) -> None:
    """Remove the files that hotplug wrote there, unless they have changed since."""
    for name, digest in _read_index(folder).items():
        path = folder / name
        with contextlib.suppress(OSError, ValueError):
            is_plain = path.name == name and path.is_file() and not path.is_symlink()
            if is_plain and hashlib.sha256(path.read_bytes()).hexdigest() == digest:
                path.unlink()
    with contextlib.suppress(OSError):
        (folder / INDEX).unlink()


def replace(path: Path, data: bytes) -> None:
    """Write a file in one step, so that a failure leaves the one that was there."""
    try:
        files.replace(str(path), data)
    except OSError as error:
        raise HotplugError(f"cannot write {path} ({error.strerror})") from None


def _read_index(folder: Path) -> dict[str, str]:
    try:
        index = json.loads((folder / INDEX).read_bytes())
        return dict(index["files"]) if index["version"] == 1 else {}
    except (OSError, ValueError, LookupError, TypeError):
        return {}
