"""What the readers of the different kinds of resource have in common."""

from __future__ import annotations

import abc
import hashlib
import os
from collections.abc import Mapping
from typing import NamedTuple

from hotplug.base.errors import LoadError, Problem
from hotplug.base.exhaustion import is_shortage
from hotplug.sources import resource_names
from hotplug.sources.files.debounce import GRACE
from hotplug.sources.files.listing import NOTHING
from hotplug.sources.unit import Pending, ScanContext, SourceFile, Unit

MAX_BYTES = 256 * 1024 * 1024
_COPY_TIMEOUT = 0.5
"""Seconds for which a file may be ahead of its release's manifest before that is reported."""


class Root(NamedTuple):
    """The plugins folder that holds a resource, as one scan found it."""

    path: str = ""
    real: str = ""
    checks_permissions: bool = False
    listed: Mapping[str, str] | None = None
    """In a signed folder, the checksums of the accepted release."""

    def resolve(self, path: str) -> str:
        """Lead a path into the very directory from which the scan has read the plugins."""
        return self.real + path.removeprefix(self.path)

    def relative(self, path: str) -> str:
        return path.removeprefix(os.path.join(self.path, ""))


NO_ROOT = Root()
"""The root of a secret, and of a file in an installed package."""


class Tracker(abc.ABC):
    """Follows the files of one resource. One thread at a time uses it."""

    def __init__(self, name: str) -> None:
        self.name, self.path = name, resource_names.path_in(name)
        self.unit: Unit | None = None
        """The last whole state of the resource."""
        self.listing = NOTHING
        """The directories and links to watch for it."""
        self._doubted_since: float | None = None

    def refresh(self, root: Root, context: ScanContext, grace: float) -> Pending | None:
        """Update `unit`, or else return when to try again."""
        try:
            found = self._read(root, context, grace)
        except LoadError as refusal:
            found = self._refuse(refusal.problem, root, context)
        except OSError as error:
            if is_shortage(error):
                return Pending(context.now + GRACE)
            path = os.fsdecode(error.filename or self.path)
            message = f"cannot read it ({error.strerror}); check its permissions and its folder's"
            found = self._refuse(Problem("exception", message, path), root, context)
        else:
            self._doubted_since = None
        if isinstance(found, Pending):
            return found
        self.unit = found
        return None

    def is_concerned(self, path: str) -> bool:
        """Whether an event for an entry of one of its directories may have changed it."""
        return False

    @abc.abstractmethod
    def _read(self, root: Root, context: ScanContext, grace: float) -> Unit | Pending:
        """Raises `LoadError` or `OSError`."""

    def _unit_of(self, data: bytes | None, path: str) -> Unit:
        if data is None:
            return Unit(self.name, False, path, "")
        files = {"": SourceFile(path, data)}
        return Unit(self.name, False, path, hashlib.sha256(data).hexdigest(), files)

    def _refuse(self, problem: Problem, root: Root, context: ScanContext) -> Unit | Pending:
        """While a release is being copied, a new file may arrive before the manifest does."""
        if self._doubted_since is None:
            self._doubted_since = context.now
        end = self._doubted_since + _COPY_TIMEOUT
        if root.listed is not None and not context.asked and context.now < end:
            return Pending(end)
        return Unit(self.name, False, self.path, "", problem=problem)


def check_signed(root: Root, path: str, checksum: str | None) -> None:
    """Raise `LoadError` unless the release has this file, or lacks it if `checksum` is `None`."""
    if root.listed is None or (signed := root.listed.get(root.relative(path))) == checksum:
        return
    why = "has changed since SHA256SUMS was signed" if signed else "is not listed in SHA256SUMS"
    message = f"{root.relative(path)} {why}; sign the folder again with `hotplug sign`"
    raise LoadError(Problem("untrusted", message, path))
