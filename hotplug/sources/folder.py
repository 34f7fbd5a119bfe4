"""A plugins folder as a source of units.

Events are only hints about where to look. Files are read under the folder's real path, which is
resolved once for a scan, so a symlink swap in the middle of one cannot mix two releases.
"""

from __future__ import annotations

import errno
import os
import stat

from hotplug.base import log
from hotplug.base.problems import Problem, Refusal
from hotplug.sources import listing as listings
from hotplug.sources.listing import MOST_FILES, NOTHING, Listing
from hotplug.sources.reading import STILL
from hotplug.sources.tree import GRACE, Tree, as_modules
from hotplug.sources.unit import Look, Unit, digest, same

_PASSING = (errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.EINTR, errno.EAGAIN, errno.ESTALE)
_MOST_ROUNDS = 5


def unit_name(filename: str) -> str | None:
    """The unit that an entry of the folder would be, as a file or else as a package."""
    name = filename[:-3] if listings.is_source(filename) else filename
    if name == filename and ("." in name or name.startswith("#") or name.endswith("~")):
        return None
    return None if name.startswith("__") and name.endswith("__") else name


class _Item:
    """What is known of one name in the folder."""

    def __init__(self) -> None:
        self.tree = Tree()
        self.listing = NOTHING
        self.as_package = False
        """Whether a folder of this name was there at the last listing."""


class Folder:
    def __init__(self, path: str) -> None:
        self.path = os.path.abspath(path)
        self.units: dict[str, Unit] = {}
        self.unsettled: dict[str, float] = {}
        self.problem: Problem | None = None
        self.renamed: dict[str, str] = {}
        """New name to old, for the catalog to take."""
        self.moved = False
        """Whether the last scan found another directory at the path."""
        self.listed = False
        """Whether the last scan listed the folder, so that watches may need renewing."""
        self._real: str | None = None
        self._identity: tuple[int, int] | None = None
        self._patient_until = 0.0
        self._items: dict[str, _Item] = {}
        self._count = 0
        self._route: list[str] = []
        self._inside: set[str] = set()
        self._links: set[str] = set()
        self._directories: dict[str, bool] = {}
        self._hinted: set[str] = set()
        self._rescan = False

    def directories(self) -> dict[str, bool]:
        return self._directories

    def note(self, path: str) -> bool:
        directory, filename = os.path.split(path)
        if path in self._links or path in self._inside:
            self._rescan = True
        elif directory == self._real and (name := unit_name(filename)):
            self._hinted.add(name)
            self._rescan |= name == filename  # it may be a package
        elif directory in self._inside and listings.may_be_module(filename):
            self._rescan = True
        else:
            return False
        return True

    def scan(self, look: Look) -> set[str]:
        hinted, self._hinted = self._hinted, set()
        names = hinted | {name for name, due in self.unsettled.items() if due <= look.now}
        changed: set[str] = set()
        everything = look.everything or self._rescan
        self._rescan = self.moved = self.listed = False
        if not everything and all(name in self.units and self._is_lone(name) for name in names):
            changed = self._visit_all(names, look, GRACE, may_remove=False)
            items = [self._items[name] for name in names]
            if not any(item.tree.missing_since or item.listing.links for item in items):
                return changed
        # A symlink may be swapped while we read: go on until a round finds nothing new.
        for _ in range(_MOST_ROUNDS):
            found = self._scan_everything(look)
            changed |= found
            if not found or (len(self._links) < 3 and self._resolve() == self._real):
                break
        return changed

    def _is_lone(self, name: str) -> bool:
        """Whether a unit is one regular file, which can be looked at without listing the folder."""
        item = self._items[name]
        return not item.as_package and not item.listing.links

    def _resolve(self) -> str:
        """The real folder. Kubernetes keeps a ConfigMap's files behind the symlink `..data`."""
        self._route = listings.steps(self.path)
        data = os.path.join(self._route[-1], "..data")
        self._route += listings.steps(data) if os.path.islink(data) else []
        real = self._route[-1]
        self._route.append(data)
        return real

    def _scan_everything(self, look: Look) -> set[str]:
        real, self.listed = self._resolve(), True
        try:
            status = os.stat(real)
            if not stat.S_ISDIR(status.st_mode):
                raise NotADirectoryError(errno.ENOTDIR, "Not a directory")
            with os.scandir(real) as entries:
                found = self._sort_entries(list(entries))
        except OSError as error:
            self._lose(error, look)
            return set()
        swapped = self._real not in (None, real)
        if (status.st_dev, status.st_ino) != self._identity or swapped:
            self._identity, self.moved = (status.st_dev, status.st_ino), True
            # A folder that is made again is empty at first, and is filled a moment later.
            self._patient_until = 0 if swapped or look.first else look.now + STILL
        self._real = real
        self._admit(found)
        if swapped:
            look = look._replace(asked=True)
        grace = 0 if swapped else STILL if look.now < self._patient_until else GRACE
        changed = self._visit_all(set(self._items), look, grace, may_remove=True)
        self._map()
        return changed

    @staticmethod
    def _sort_entries(entries: list[os.DirEntry[str]]) -> dict[str, bool]:
        """The names that could be units, each with whether a folder has it."""
        found: dict[str, bool] = {}
        for entry in entries:
            if name := unit_name(entry.name):
                if name != entry.name:
                    found.setdefault(name, False)
                elif listings.is_directory(entry):
                    found[name] = True
        return found

    def _admit(self, found: dict[str, bool]) -> None:
        """Take on new names, unless there are too many. Known ones keep working either way."""
        crowded = len(found) > MOST_FILES
        self._set_problem(
            listings.too_many(self.path) if crowded else None, "new files are refused"
        )
        for name in () if crowded else found.keys() - self._items.keys():
            self._items[name] = _Item()
        for name, item in self._items.items():
            item.as_package = found.get(name, False)

    def _lose(self, error: OSError, look: Look) -> None:
        """The folder cannot be listed. What it held keeps serving."""
        self.unsettled.clear()
        self._identity = None
        for item in self._items.values():
            item.tree.missing_since = None
        if isinstance(error, FileNotFoundError):
            message = "the folder does not exist; waiting for it"
        else:
            message = f"cannot read the folder ({error.strerror}); waiting until that is mended"
        self._set_problem(
            Problem("requirement", message, self.path),
            "its plugins keep serving" if self.units else "",
        )
        self._map()

    def _set_problem(self, problem: Problem | None, effect: str) -> None:
        if problem and problem != self.problem:
            suffix = f" ({effect})" if effect else ""
            log.warning(f"{log.short_path(self.path)}: {problem.message}{suffix}")
        self.problem = problem

    def _visit_all(self, names: set[str], look: Look, grace: float, may_remove: bool) -> set[str]:
        updates: dict[str, Unit | None] = {}
        # Known units first and single files before packages, so they are the last to meet a limit.
        for name in sorted(
            names, key=lambda n: (n not in self.units, self._items[n].as_package, n)
        ):
            self.unsettled.pop(name, None)
            unit = self._visit(name, look, grace if may_remove else float("inf"))
            if isinstance(unit, float):
                self.unsettled[name] = unit
            elif not same(unit, self.units.get(name)):
                updates[name] = unit
        self._pair_renames(updates, look)
        for name, unit in updates.items():
            if unit is None:
                del self.units[name]
            else:
                self.units[name] = unit
        for name in names - self.units.keys() - self.unsettled.keys():
            if not self._items[name].as_package and not self._items[name].listing.links:
                self._count -= len(self._items.pop(name).listing.files)
        return set(updates)

    def _visit(self, name: str, look: Look, grace: float) -> Unit | float | None:
        """The unit, `None` if there is none, or when to look again."""
        item, is_plugin = self._items[name], not name.startswith("_")
        shown = os.path.join(self.path, name)
        try:
            listing = self._list(name, item, shown)
            self._count += len(listing.files) - len(item.listing.files)
            item.listing = listing
            shown += ".py" if "" in listing.files else ""
            before = item.tree.settled
            due = item.tree.refresh(listing, shown, look, grace)
        except Refusal as refusal:
            return Unit(name, is_plugin, refusal.problem.file or shown, "", problem=refusal.problem)
        except OSError as error:
            if error.errno in _PASSING:
                return look.now + GRACE
            message = f"cannot read it ({error.strerror}); check its permissions and its folder's"
            return Unit(name, is_plugin, shown, "", problem=Problem("exception", message, shown))
        if due is not None or not item.tree.settled:
            return due
        known = self.units.get(name)
        if known and not known.problem and item.tree.settled == before:
            return known
        files = as_modules(item.tree.settled, shown)
        return Unit(name, is_plugin, files[""].path, digest(files), files, _misnamed(name, shown))

    def _list(self, name: str, item: _Item, shown: str) -> Listing:
        assert self._real is not None
        path = os.path.join(self._real, name)
        if not item.as_package:
            return listings.list_file(f"{path}.py")
        has_file = os.path.isfile(f"{path}.py")
        if os.path.lexists(os.path.join(path, "__init__.py")):
            if has_file:
                message = f"both {name}.py and {name}/ are there; remove or rename one of them"
                raise Refusal(Problem("conflict", message, f"{shown}.py"))
        elif has_file or not name.startswith("_"):
            # No package yet; watch it in case it becomes one.
            lone = listings.list_file(f"{path}.py")
            return lone._replace(directories=[os.path.realpath(path)])
        room = MOST_FILES - self._count + len(item.listing.files)
        return listings.list_package(path, shown, room)

    def _pair_renames(self, updates: dict[str, Unit | None], look: Look) -> None:
        """Keep a plugin from being live under two names while its old one waits out its grace."""
        leaving = [
            name
            for name in self.unsettled
            if self._items[name].tree.missing_since and self._is_gone(name)
        ]
        leaving += [name for name, unit in updates.items() if unit is None]
        arriving = [u for n, u in updates.items() if u and n not in self.units] if leaving else []
        strangers = []
        for unit in arriving:
            old = next((n for n in leaving if self.units[n].sha256 == unit.sha256 != ""), None)
            if old is None:
                strangers.append(unit)
            else:
                leaving.remove(old)
                updates[old], self.renamed[unit.name] = None, old
                self.unsettled.pop(old, None)
                self._items[old].tree = Tree()
        waits = [self.unsettled[n] for n in leaving if n in self.unsettled and n[0] != "_"]
        for unit in strangers if waits else ():
            if unit.is_plugin:  # it may be a leaving one, edited on the way
                del updates[unit.name]
                self.unsettled[unit.name] = min(waits)

    def _is_gone(self, name: str) -> bool:
        return name in self.units and not os.path.lexists(self.units[name].path)

    def _map(self) -> None:
        """Work out which events matter, and so which directories to watch."""
        self._links, self._inside = set(self._route), set()
        watched = {os.path.dirname(step): False for step in self._route}
        for item in self._items.values() if self._identity else ():
            self._links.update(item.listing.links)
            watched.update((os.path.dirname(step), True) for step in item.listing.links)
            self._inside.update(item.listing.directories)
        watched.update(dict.fromkeys(self._inside, True))
        if self._real and self._identity:
            watched[self._real] = True
        self._directories = watched


def _misnamed(name: str, shown: str) -> Problem | None:
    if "." not in name:
        return None
    better = name.replace(".", "_")
    message = f"a dot in its name would make it part of another module; rename it to {better}.py"
    return Problem("conflict", message, shown)
