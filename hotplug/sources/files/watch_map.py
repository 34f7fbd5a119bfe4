"""Which directories a plugins folder needs watched, and which units an event concerns."""

from __future__ import annotations

import os
from collections.abc import Container, Iterable, Set

from hotplug.sources.files.listing import NOTHING, Listing, may_be_module


class _Owners(dict[str, set[str]]):
    """For each path, the names of the units that depend on it."""

    def replace(self, name: str, old: Iterable[str], new: Iterable[str]) -> None:
        for path in set(old):
            self[path].remove(name)
            if not self[path]:
                del self[path]
        for path in new:
            self.setdefault(path, set()).add(name)


class WatchMap:
    """The paths that matter to one plugins folder. It is updated one unit at a time."""

    def __init__(self) -> None:
        self.directories: dict[str, bool] = {}
        """Where to watch, and whether writes matter there or only names that come and go."""
        self._touched: set[str] = set()
        self._root: dict[str, bool] = {}
        self._listings: dict[str, Listing] = {}
        self._links, self._packages, self._watched = _Owners(), _Owners(), _Owners()

    @property
    def has_links(self) -> bool:
        return bool(self._links)

    def set_root(self, directories: dict[str, bool]) -> None:
        """Set the directories that the folder needs whatever units it has."""
        old, self._root = self._root, directories
        self._touch([*old, *directories])

    def set_unit(self, name: str, listing: Listing) -> None:
        old = self._listings.pop(name, NOTHING)
        if listing.directories or listing.links:
            self._listings[name] = listing
        elif old is NOTHING:
            return
        before, after = _to_watch(old), _to_watch(listing)
        self._links.replace(name, old.links, listing.links)
        self._packages.replace(name, old.directories, listing.directories)
        self._watched.replace(name, before, after)
        self._touch(before | after)

    def owners(self, path: str, suffixes: Container[str]) -> Set[str]:
        """The units that an event at this path may have changed."""
        owners, packages = self.owners_of_path(path), self.listers(os.path.dirname(path))
        return owners | packages if packages and may_be_module(path, suffixes) else owners

    def owners_of_path(self, path: str) -> Set[str]:
        """The units that have this very path among their links or their directories."""
        return self._links.get(path, set()) | self._watched.get(path, set())

    def listers(self, directory: str) -> Set[str]:
        """The units that a new entry of this directory could become part of."""
        return self._packages.get(directory, set())

    def take_touched(self) -> set[str]:
        """The directories whose watches must be added, renewed or removed.

        Each directory of a unit that was listed again is renewed, because it may have been
        replaced, and a watch follows the old directory.
        """
        touched, self._touched = self._touched, set()
        return touched

    def _touch(self, paths: Iterable[str]) -> None:
        for path in paths:
            self._touched.add(path)
            if path in self._watched or path in self._root:
                self.directories[path] = path in self._watched or self._root[path]
            else:
                self.directories.pop(path, None)


def _to_watch(listing: Listing) -> set[str]:
    return {*listing.directories, *map(os.path.dirname, listing.links)}
