"""Follows one file that a plugin has asked for: its configuration, a data file or a secret."""

from __future__ import annotations

import hashlib
import os

from hotplug.base.errors import LoadError, Problem
from hotplug.base.origin import DecryptedSource
from hotplug.sources.files import listing, permissions
from hotplug.sources.files.debounce import Debouncer
from hotplug.sources.files.listing import Listing
from hotplug.sources.resources.tracker import MAX_BYTES, Root, Tracker, check_signed
from hotplug.sources.unit import Pending, ScanContext, Unit

_STAMP_KEY = os.urandom(16)
"""With a key that never leaves the process, nobody can test guesses against a secret's stamp."""


class FileTracker(Tracker):
    """A file whose bytes become a unit. An absent file is a unit too, with no bytes."""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.data: bytes | None = None
        """The last whole contents, or `None` if the file is absent."""
        self._built: Unit | None = None
        self._debouncer = Debouncer(MAX_BYTES)

    def _read(self, root: Root, context: ScanContext, grace: float) -> Unit | Pending:
        steps = listing.steps(root.resolve(self.path))
        self.listing = Listing({"": steps[-1]}, [], steps, [])
        if self.unit and self.unit.sha256 == (root.listed or {}).get(root.relative(self.path)):
            return self.unit  # These are the signed bytes, whatever is on the disk by now.
        if root.listed is not None:  # The manifest says when a file is whole.
            context, grace = context._replace(asked=True), 0.0
        if pending := self._settle(context, grace):
            return pending
        data = self._debouncer.settled.get("", b"" if os.path.isfile(steps[-1]) else None)
        if data is not None and root.checks_permissions:
            self._check_permissions(steps[-1])
        if self._built is None or data != self.data:
            self.data, self._built = data, self._unit_of(data, self.path)
        check_signed(root, self.path, self._built.sha256 or None)
        return self._built

    def _settle(self, context: ScanContext, grace: float) -> Pending | None:
        try:
            return self._debouncer.refresh(self.listing, self.path, context, grace)
        except LoadError:
            message = (
                "the file is past the limit of 256 MiB; open it by its path, and list it under "
                "`data = [...]` in the plugin's `# /// script` block"
            )
            raise LoadError(Problem("too-large", message, self.path)) from None

    def _check_permissions(self, real: str) -> None:
        if self._debouncer.exposed is not None:
            raise permissions.refusal(real, "file")
        permissions.check_listing(self.listing)


class SecretTracker(FileTracker):
    """A secret's file. Its unit has neither the text nor a digest, but only a private stamp."""

    def _unit_of(self, data: bytes | None, path: str) -> Unit:
        stamp = b"" if data is None else hashlib.blake2b(data, key=_STAMP_KEY).digest()
        return Unit(self.name, False, path, "", plain=DecryptedSource(stamp))
