"""What a watcher reports."""

from __future__ import annotations

from typing import Literal, NamedTuple


class FileEvent(NamedTuple):
    """Something happened at a path. It only tells where to scan: the disk has the last word."""

    path: str
    kind: Literal["writing", "whole", "deleted", "other", "lost"]
    """A file is "whole" once closed or moved into place. "lost" means that events were dropped."""
