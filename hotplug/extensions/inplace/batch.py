"""Gathers the files that change together, as in a `git checkout`, to be patched as one."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Iterable
from pathlib import Path

from hotplug.sources.files.reading import FileContents

Saves = dict[str, FileContents | None]
"""What each saved file holds, by its path. It is `None` for a file that is gone."""

_QUIET = 0.05
"""Once several files have changed, more may follow until none has for this long."""
_LONGEST = 4.0
"""A writer that never finishes holds up the other saves for only this long."""


class SaveBatch:
    """The saves that have been read and not yet dealt with. A single one waits for nothing."""

    def __init__(self, roots: Iterable[str]) -> None:
        self.saves: Saves = {}
        self._git_locks = {lock for root in roots if (lock := _git_lock(root))}
        self._first_at = self._last_at = 0.0

    def add(self, path: str, contents: FileContents | None) -> None:
        if path not in self.saves or data_of(self.saves[path]) != data_of(contents):
            self._last_at = time.monotonic()
        if not self.saves:
            self._first_at = self._last_at
        self.saves[path] = contents

    def is_overdue(self) -> bool:
        return time.monotonic() > self._first_at + _LONGEST

    def may_grow(self) -> bool:
        """Whether whatever has saved these files seems to be still at work."""
        is_burst = len(self.saves) > 1 and time.monotonic() < self._last_at + _QUIET
        return is_burst or any(map(_is_recent, self._git_locks))


def data_of(contents: FileContents | None) -> bytes | None:
    return contents.data if contents else None


def _git_lock(root: str) -> Path | None:
    """Return the file that exists while git rewrites the working tree that a folder is in."""
    for folder in (Path(root), *Path(root).parents):
        if os.path.isdir(git := folder / ".git"):
            return git / "index.lock"
        with contextlib.suppress(OSError):  # In a worktree or a submodule, it names the folder.
            named = os.fsdecode(git.read_bytes()).removeprefix("gitdir:").strip()
            return folder / named / "index.lock"
    return None


def _is_recent(lock: Path) -> bool:
    """An old lock belongs to a git that has crashed, or that waits for a commit message."""
    try:
        return time.time() - lock.stat().st_mtime < _LONGEST
    except (OSError, ValueError):
        return False
