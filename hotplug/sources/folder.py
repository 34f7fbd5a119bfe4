"""A plugins folder as a source of units.

Events are only hints about where to look. Files are read under the folder's real path, which is
resolved once for a scan, so a symlink swap in the middle of one cannot mix two releases.
"""

from __future__ import annotations

import errno
import os
from collections.abc import Iterable, Iterator

from hotplug.base import log
from hotplug.base.errors import LoadError, Problem
from hotplug.base.exhaustion import is_shortage
from hotplug.sources.encryption.decrypt import Decryptor, UnitBuilder
from hotplug.sources.files import listing as listings
from hotplug.sources.files import permissions, renames
from hotplug.sources.files.debounce import GRACE, QUIET, Debouncer
from hotplug.sources.files.listing import ABSENT, MAX_FILES, NOTHING, PLAIN_FILE, Listing, NameForms
from hotplug.sources.files.reading import STILL
from hotplug.sources.trust import Trust
from hotplug.sources.unit import ScanContext, Unit, same

_PASSING = (errno.EINTR, errno.EAGAIN, errno.ESTALE)
_MAX_ROUNDS = 5


class _Item:
    """What is known of one name in the folder."""

    def __init__(self) -> None:
        self.tree = Debouncer()
        self.listing = NOTHING
        self.entry = ABSENT
        """How the folder had the name at the last listing."""
        self.assembly = UnitBuilder()

    @property
    def is_there(self) -> bool:
        return self.entry is not ABSENT


class Folder:
    def __init__(self, path: str, trust: Trust) -> None:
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
        self.is_barred = False
        """Whether it is there but cannot be listed. No event will tell when it can again."""
        self._trust = trust
        self._decryptors: dict[str, Decryptor] = {}
        self._exposed: Problem | None = None
        """Set while every user can write to the folder itself."""
        self._real: str | None = None
        self._identity: tuple[int, int] | None = None
        self._patient_until = 0.0
        self._items: dict[str, _Item] = {}
        self._count = 0
        self._route: list[str] = []
        self._inside: set[str] = set()
        self._links: set[str] = set()
        self._keys: set[str] = set()
        """The way to the signers and identity files."""
        self._directories: dict[str, bool] = {}
        self._hinted: set[str] = set()
        self._rescan = False

    def directories(self) -> dict[str, bool]:
        return self._directories

    def note(self, path: str) -> bool:
        directory, filename = os.path.split(path)
        filename, suffix = listings.split_suffix(filename, self._decryptors)
        if path in self._links or path in self._keys or self._directories.get(path):
            self._rescan = True
        elif directory == self._real and (name := listings.unit_name(filename)):
            self._hinted.add(name)
            self._rescan |= name == filename or bool(suffix)  # a package, or a second spelling
        elif directory in self._inside and listings.may_be_module(filename):
            self._rescan = True
        else:
            return False
        return True

    def scan(self, context: ScanContext) -> set[str]:
        hinted, self._hinted = self._hinted, set()
        names = hinted | {name for name, due in self.unsettled.items() if due <= context.now}
        changed: set[str] = set()
        everything = context.everything or self._rescan
        self._rescan = self.moved = self.listed = False
        if not everything and all(name in self.units and self._is_lone(name) for name in names):
            changed = self._visit_all(names, context, GRACE, may_remove=False)
            items = [self._items[name] for name in names]
            if not any(item.tree.missing_since or item.listing.links for item in items):
                return changed
        # A symlink may be swapped while we read: go on until a round finds nothing new.
        for _ in range(_MAX_ROUNDS):
            found = self._scan_everything(context)
            changed |= found
            if not found or (len(self._links) < 3 and self._resolve() == self._real):
                break
        return changed

    def _is_lone(self, name: str) -> bool:
        """Whether a unit is one regular file, which can be looked at without listing the folder."""
        item = self._items[name]
        return item.entry is PLAIN_FILE and not item.listing.links

    def _resolve(self) -> str:
        """The real folder. Kubernetes keeps a ConfigMap's files behind the symlink `..data`."""
        self._route = listings.steps(self.path)
        data = os.path.join(self._route[-1], "..data")
        self._route += listings.steps(data) if os.path.islink(data) else []
        real = self._route[-1]
        self._route.append(data)
        return real

    def _scan_everything(self, context: ScanContext) -> set[str]:
        real, self.listed = self._resolve(), True
        self._decryptors = self._trust.decryptors()
        try:
            status = os.stat(real)
            found = listings.list_names(real, self._decryptors)
            self._exposed = self._exposure(real)
        except OSError as error:
            self._lose(error)
            return set()
        self.is_barred = False
        swapped = self._real not in (None, real)
        if (status.st_dev, status.st_ino) != self._identity or swapped:
            self._identity, self.moved = (status.st_dev, status.st_ino), True
            # A folder that is made again is empty at first, and is filled a moment later.
            self._patient_until = 0 if swapped or context.first else context.now + STILL
        self._real = real
        crowded = self._admit(found)
        if swapped:
            context = context._replace(asked=True)
        grace = 0 if swapped else STILL if context.now < self._patient_until else GRACE
        changed = self._take(context, grace, self._exposed or crowded)
        self._map()
        return changed

    def _exposure(self, real: str) -> Problem | None:
        """The folder that holds `..data` counts too: whoever can write there can re-point that."""
        try:
            if not self._trust.allow_world_writable:
                permissions.check_folders(sorted({os.path.dirname(self._route[-1]), real}))
        except LoadError as refusal:
            return refusal.problem
        return None

    def _admit(self, found: dict[str, NameForms]) -> Problem | None:
        """Take on new names, unless there are too many. Known ones keep working either way."""
        crowded = len(found) > MAX_FILES
        for name in () if crowded else found.keys() - self._items.keys():
            self._items[name] = _Item()
        for name, item in self._items.items():
            item.entry = found.get(name, ABSENT)
        return listings.too_many(self.path) if crowded else None

    def _take(self, context: ScanContext, grace: float, fault: Problem | None) -> set[str]:
        """Bring every unit up to date. `fault` is one of the folder as a whole."""
        changed = self._visit_all(set(self._items), context, grace, may_remove=True)
        if self._exposed and any(unit.is_plugin for unit in self.units.values()):
            self.problem = fault  # the plugins will report it
        self._set_problem(fault, "" if self._exposed else "new files are refused")
        return changed

    def _lose(self, error: OSError) -> None:
        """The folder cannot be listed. What it held keeps serving."""
        self.unsettled.clear()
        self._identity = None
        for item in self._items.values():
            item.tree.missing_since = None
        self.is_barred = not isinstance(error, FileNotFoundError)
        if self.is_barred:
            message = f"cannot read the folder ({error.strerror}); waiting until that is mended"
        else:
            message = "the folder does not exist; waiting for it"
        self._set_problem(
            Problem("requirement", message, self.path),
            "its plugins keep serving" if self.units else "",
        )
        self._map()

    def _set_problem(self, problem: Problem | None, effect: str) -> None:
        if problem and problem != self.problem:
            suffix = f" ({effect})" if effect else ""
            text = f"{log.short_path(self.path)}: {problem.message}{suffix}"
            log.warning(text, in_status=not effect and problem.reason == "requirement")
        self.problem = problem

    def _visit_all(
        self, names: set[str], context: ScanContext, grace: float, may_remove: bool
    ) -> set[str]:
        updates: dict[str, Unit | None] = {}
        # Known units first and single files before packages, so they are the last to meet a limit.
        for name in sorted(
            names, key=lambda n: (n not in self.units, self._items[n].entry.as_package, n)
        ):
            self.unsettled.pop(name, None)
            unit = self._visit(name, context, grace if may_remove else float("inf"))
            if isinstance(unit, float):
                self.unsettled[name] = unit
            elif not same(unit, self.units.get(name)):
                updates[name] = unit
        self._review(updates, context, self._listed_paths(names) if grace else ())
        for name, unit in updates.items():
            if unit is None:
                del self.units[name]
            else:
                self.units[name] = unit
        for name in names - self.units.keys() - self.unsettled.keys():
            if not self._items[name].entry.as_package and not self._items[name].listing.links:
                self._count -= len(self._items.pop(name).listing.files)
        return set(updates)

    def _visit(self, name: str, context: ScanContext, grace: float) -> Unit | float | None:
        """The unit, `None` if there is none, or when to look again."""
        item, is_plugin = self._items[name], name[0] != "_"
        shown = f"{self.path}{os.sep}{name}"
        try:
            listing = self._relist(name, item)
            shown = self._shown(name, item)
            due = item.tree.refresh(listing, shown, context, grace)
            if due is not None or not item.tree.settled:
                return due
            if problem := self._distrust(item):
                return Unit(name, is_plugin, shown, "", problem=problem)
        except LoadError as refusal:
            return Unit(name, is_plugin, refusal.problem.file or shown, "", problem=refusal.problem)
        except OSError as error:
            if is_shortage(error) or error.errno in _PASSING:
                return context.now + GRACE
            message = f"cannot read it ({error.strerror}); check its permissions and its folder's"
            return Unit(name, is_plugin, shown, "", problem=Problem("exception", message, shown))
        return item.assembly.unit(
            name, shown, item.tree.settled, listing.encrypted, self._decryptors
        )

    def _relist(self, name: str, item: _Item) -> Listing:
        path, shown = f"{self._real}{os.sep}{name}", f"{self.path}{os.sep}{name}"
        room = MAX_FILES - self._count + len(item.listing.files)
        listing = listings.list_unit(path, shown, item.entry, room, self._decryptors)
        self._count += len(listing.files) - len(item.listing.files)
        item.listing = listing
        return listing

    def _shown(self, name: str, item: _Item) -> str:
        """The unit's file or folder, as the user knows it."""
        if "" not in item.listing.files:
            return f"{self.path}{os.sep}{name}"
        path, encrypted = f"{self.path}{os.sep}{name}.py", item.listing.encrypted
        return f"{path}.{encrypted['']}" if encrypted else path

    def _distrust(self, item: _Item) -> Problem | None:
        if self._trust.allow_world_writable or self._exposed:
            return self._exposed
        if (exposed := item.tree.exposed) is not None:
            return permissions.refusal(item.listing.files[exposed], "file").problem
        try:
            permissions.check_listing(item.listing)
        except LoadError as refusal:
            return refusal.problem
        return None

    def _review(
        self, updates: dict[str, Unit | None], context: ScanContext, listed: Iterable[str]
    ) -> None:
        missing = [n for n in self.unsettled if self._items[n].tree.missing_since]
        review = renames.RenameDetector(self.units, updates, self.unsettled, context.now + QUIET)
        review.pair(list(filter(self.is_gone, missing)), self._place)
        review.doubt_removals(listed)
        self.renamed |= review.renamed
        for old in review.renamed.values():
            self._items[old].tree = Debouncer()

    def _listed_paths(self, names: set[str]) -> Iterator[str]:
        for name in names:
            entry = self._items[name].entry
            if entry is PLAIN_FILE or entry.as_package:
                yield f"{self._real}{os.sep}{name}{'' if entry.as_package else '.py'}"

    def _place(self, unit: Unit) -> str:
        return f"{self._real}{unit.path.removeprefix(self.path)}"

    def is_gone(self, name: str) -> bool:
        return name in self.units and not os.path.lexists(self.units[name].path)

    def _map(self) -> None:
        """Work out which events matter, and so which directories to watch."""
        self._links, self._inside = set(self._route), set()
        watched = {os.path.dirname(step): False for step in self._route}
        self._keys = {step for path in self._trust.files for step in listings.steps(path)}
        watched.update((os.path.dirname(step), True) for step in (*self._keys, self._route[-1]))
        for item in self._items.values() if self._identity else ():
            self._links.update(item.listing.links)
            watched.update((os.path.dirname(step), True) for step in item.listing.links)
            self._inside.update(item.listing.directories)
        watched.update(dict.fromkeys(self._inside, True))
        if self._real and self._identity:
            watched[self._real] = True
        self._directories = watched
