"""The cache file, shared by any number of processes.

Only a rename ever changes it, so readers need no lock and a killed writer leaves it whole.
Writers hold a lock on a file beside it from their read to their rename, so none loses another's
winners. The system drops that lock when its process dies.
"""

from __future__ import annotations

import contextlib
import errno
import fcntl
import hashlib
import itertools
import os
import time
from collections.abc import Iterable, Iterator

from hotplug.base import files, log
from hotplug.host.state.settings import Settings
from hotplug.tuning.winners import entries
from hotplug.tuning.winners.entries import StoredWinner, Unusable

MAX_ENTRIES = 10_000
_MAX_BYTES = 64 << 20
_WRITER_TIMEOUT = 10.0
_READER_TIMEOUT = 0.2


def path_for(settings: Settings) -> str:
    """By default, programs share a cache only if they share their first plugins folder."""
    if settings.tuning_cache:
        return settings.tuning_cache
    import platformdirs

    folder = next(iter(settings.plugins), settings.app_dir)
    name = hashlib.sha256(os.fsencode(folder)).hexdigest()[:16]
    return os.path.join(platformdirs.user_cache_dir("hotplug"), f"tuning-{name}.json")


class Cache:
    """One cache file. Every method but `stamp` may raise `OSError`."""

    def __init__(self, path: str) -> None:
        self.path = path

    def stamp(self) -> object:
        """Return a value that changes whenever the file does."""
        try:
            found = os.stat(self.path)
        except OSError:
            return None
        return found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns

    def read(self) -> list[StoredWinner]:
        try:
            return self._parse()
        except Unusable:
            # Read it again under the lock: another process may have mended it by now.
            with self._locked(_READER_TIMEOUT):
                return self._parse_or_set_aside()

    def add(self, new: Iterable[StoredWinner]) -> None:
        """Add winners. Over the limit, those that were tuned longest ago are removed."""
        with self._locked(_WRITER_TIMEOUT):
            merged = {entry.key: entry for entry in (*self._parse_or_set_aside(), *new)}
            self._write(sorted(merged.values(), key=lambda entry: entry.tuned_at)[-MAX_ENTRIES:])

    def clear(self) -> int:
        """Remove every winner, and return how many there were."""
        if not os.path.exists(self.path):
            return 0
        with self._locked(_WRITER_TIMEOUT):
            had = self._parse_or_set_aside()
            self._write([])
        return len(had)

    @property
    def _real(self) -> str:
        return os.path.realpath(self.path)

    def _beside(self, suffix: str) -> str:
        folder, name = os.path.split(self._real)
        return os.path.join(folder, f".{name.lstrip('.')}.{suffix}")

    def _write(self, kept: list[StoredWinner]) -> None:
        files.replace(self._real, entries.render(kept), self._beside("tmp"))

    def _parse(self) -> list[StoredWinner]:
        self._check_kind()
        try:
            with open(self.path, "rb") as file:
                size = os.fstat(file.fileno()).st_size
                if size > _MAX_BYTES:
                    raise Unusable(f"it is larger than {_MAX_BYTES >> 20} MiB")
                data = file.read()
        except FileNotFoundError:
            return []
        return entries.parse(data) if data else []

    def _parse_or_set_aside(self) -> list[StoredWinner]:
        try:
            return self._parse()
        except Unusable as why:
            names = (f"{self._real}.unusable-{number}" for number in itertools.count(1))
            aside = next(name for name in names if not os.path.lexists(name))
            os.rename(self._real, aside)
            log.warning(
                f"the tuning cache {log.short_path(self.path)} cannot be used: {why}. It was set "
                f"aside as {log.short_path(aside)}; run `hotplug tune` to find the winners again"
            )
            return []

    @contextlib.contextmanager
    def _locked(self, timeout: float) -> Iterator[None]:
        self._check_kind()
        os.makedirs(os.path.dirname(self._real), exist_ok=True)
        lock = os.open(self._beside("lock"), os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
        try:
            deadline = time.monotonic() + timeout
            while not _try_lock(lock):
                if time.monotonic() > deadline:
                    raise OSError(errno.ETIMEDOUT, "another process keeps it locked")
                time.sleep(0.005)
            yield
        finally:
            with contextlib.suppress(OSError):
                # Closing would not be enough, as a forked child may share the descriptor.
                fcntl.flock(lock, fcntl.LOCK_UN)
            os.close(lock)

    def _check_kind(self) -> None:
        if os.path.exists(self.path) and not os.path.isfile(self.path):
            raise OSError(errno.EINVAL, "it is not a regular file")


def _try_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
