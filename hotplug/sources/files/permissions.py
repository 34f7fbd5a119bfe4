"""Refuses source that any user of the machine could have written."""

from __future__ import annotations

import os
import shlex
import stat
from collections.abc import Iterable

from hotplug.base import log
from hotplug.base.errors import LoadError, Problem
from hotplug.sources.files.listing import Listing


def is_exposed(path: str, mode: int) -> bool:
    """Whether every user can write to a path that has this mode."""
    if not mode & stat.S_IWOTH:
        return False
    try:
        return not os.statvfs(path).f_flag & os.ST_RDONLY
    except OSError:
        return True


def refusal(path: str, kind: str) -> LoadError:
    shown = log.short_path(path)
    message = (
        f"the {kind} {shown} is world-writable, so any user could run code in this program; "
        f"run `chmod o-w {shlex.quote(shown)}`, or pass --allow-world-writable "
        "(Docker Desktop and WSL mounts need it)"
    )
    return LoadError(Problem("untrusted", message, path))


def check_folders(paths: Iterable[str], unless: int = 0) -> None:
    """Raises `LoadError`. A folder that has the mode bit `unless` passes."""
    for path in paths:
        try:
            mode = os.stat(path).st_mode
        except (FileNotFoundError, NotADirectoryError):
            continue
        if not mode & unless and is_exposed(path, mode):
            raise refusal(path, "folder")


def check_listing(listing: Listing) -> None:
    """Check the folders in which someone could add or replace one of a unit's files."""
    if listing.holders:
        check_folders(listing.holders)
    if listing.links:
        check_folders({os.path.dirname(path) for path in listing.files.values()})
        # In a sticky folder such as /tmp, only its owner can replace a link or a subfolder.
        check_folders({os.path.dirname(step) for step in listing.links}, unless=stat.S_ISVTX)
