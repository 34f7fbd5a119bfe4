"""The interface through which a higher layer sends some calls to other commits than the current."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from hotplug.hooks.dispatch.call_sites import CallSites
from hotplug.hooks.dispatch.commit import Commit


class Split(Protocol):
    """A table that chooses a whole commit for each call. It is immutable, as a commit is."""

    @property
    def candidates(self) -> Sequence[CallSites]:
        """The call sites of the commits that stand beside the current one."""

    def __getitem__(self, index: int) -> Any:
        """Return one call's item of a table. It must follow pins."""

    def pin(self, key: bytes | None) -> Commit:
        """Choose the commit for a `pinned()` block."""


Splitter = Callable[[Commit], Split | None]
"""It is given each commit just before callers see it, under the registry's lock."""
