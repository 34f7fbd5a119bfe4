"""A plugins folder as a source of units.

An event only says which unit to read again, so the cost of a save does not depend on how many
other units there are. The whole folder is read when the folder itself changes, when someone asks,
and when the host polls.
"""

from __future__ import annotations

import errno
import math
import os
import time
from collections import defaultdict
from collections.abc import Iterator, Set

from hotplug.base.errors import LoadError, Problem
from hotplug.base.exhaustion import is_shortage
from hotplug.sources.encryption.decrypt import UnitBuilder
from hotplug.sources.files import permissions
from hotplug.sources.files.debounce import GRACE, QUIET, Debouncer
from hotplug.sources.files.listing import PLAIN_FILE, Listing
from hotplug.sources.files.reading import STILL
from hotplug.sources.files.renames import RenameDetector, UnitsByDigest
from hotplug.sources.index import FolderIndex
from hotplug.sources.trust import Trust
from hotplug.sources.unit import Findings, Pending, ScanContext, Unit, same

_PASSING_ERRORS = (errno.EINTR, errno.EAGAIN, errno.ESTALE)
_MAX_ROUNDS = 5
_SMALL_FOLDER = 100
"""The backstop checks a folder of up to this many names at once, and a larger one in turns."""
_BACKSTOP_TURN = 0.006
"""Seconds after which the backstop ends a turn, so that a save does not wait behind it."""
_BACKSTOP_STEP = 20


class Folder:
    """The source of the plugins and helpers in one folder that needs no signature."""

    def __init__(self, path: str, trust: Trust) -> None:
        self.index = FolderIndex(path, trust)
        self.path = self.index.path
        self.units: dict[str, Unit] = {}
        self.unsettled: dict[str, float] = {}
        self.findings = Findings()
        self._trust = trust
        self._debouncers: defaultdict[str, Debouncer] = defaultdict(Debouncer)
        self._builders: defaultdict[str, UnitBuilder] = defaultdict(UnitBuilder)
        self._by_digest = UnitsByDigest()
        self._refilling_until = 0.0
        self._unchecked: list[str] = []
        """The names that the backstop has yet to reach in its present round."""

    @property
    def problem(self) -> Problem | None:
        return self.index.problem

    @property
    def is_whole(self) -> bool:
        """Whether its files can be read now. While it is gone, what it held keeps serving."""
        return os.path.isdir(self.index.real or self.path)

    def directories(self) -> dict[str, bool]:
        return self.index.watches.directories

    def note(self, path: str) -> bool:
        return self.index.note(path)

    def scan(self, context: ScanContext) -> set[str]:
        self.findings = Findings()
        noted = self.index.take_noted()
        if noted is None or (context.everything and not self._can_take_turns(context)):
            return self._scan_everything(context)
        due = {name for name, until in self.unsettled.items() if until <= context.now}
        if not context.has_events:
            return self._scan_without_events(noted | due, context)
        for name in due - noted:
            if self._is_missing(name):
                self.index.update_forms(name)
        changed = self._update(noted | due, context, self.grace(context))
        if context.everything:
            changed |= self._scan_next_turn(context)
        return changed

    def _scan_everything(self, context: ScanContext) -> set[str]:
        """A symlink may be swapped meanwhile, so this goes on until a round finds nothing new."""
        changed: set[str] = set()
        for _ in range(_MAX_ROUNDS):
            found = self._scan_once(context)
            changed |= found
            if not found or not (self.index.watches.has_links or self.index.has_moved()):
                break
        return changed

    def _scan_without_events(self, names: set[str], context: ScanContext) -> set[str]:
        """Only a listing can tell a rename from a removal here, or find that a link was swapped."""
        changed: set[str] = set()
        if all(map(self._is_plain_file, names)):
            changed = self._update(names, context, grace=math.inf)
            if all(self._is_plain_file(name) and not self._is_missing(name) for name in names):
                return changed
        return changed | self._scan_everything(context)

    def _can_take_turns(self, context: ScanContext) -> bool:
        is_large = len(self.index.forms) > _SMALL_FOLDER
        return context.is_backstop and is_large and not self.index.has_changed_silently()

    def _scan_next_turn(self, context: ScanContext) -> set[str]:
        """Check the next few names for changes that no event announced."""
        deadline = time.monotonic() + _BACKSTOP_TURN
        names = set(self.index.unlisted)
        if not self._unchecked:
            self._unchecked = list(self.index.forms)
            names |= self.index.find_new_names()
        changed = self._update(names, context, self.grace(context))
        while self._unchecked:
            names = {name for name in self._unchecked[-_BACKSTOP_STEP:] if name in self.index.forms}
            del self._unchecked[-_BACKSTOP_STEP:]
            changed |= self._update(names, context, self.grace(context))
            if time.monotonic() > deadline:
                break
        return changed

    def _scan_once(self, context: ScanContext) -> set[str]:
        index = self.index
        if not index.list_all(has_units=bool(self.units)):
            self.unsettled.clear()
            for debouncer in self._debouncers.values():
                debouncer.missing_since = None
            return set()
        if index.was_replaced:
            self.findings.is_release = self.findings.needed_no_event = True
            is_whole = index.was_swapped or context.first
            self._refilling_until = 0.0 if is_whole else context.now + STILL
        names = set(index.forms)
        if index.was_swapped:
            changed = self._update(names, context._replace(asked=True), grace=0.0)
        else:
            changed = self._update(names, context, self.grace(context))
        if index.exposed and any(unit.is_plugin for unit in self.units.values()):
            index.problem = index.exposed  # The plugins report it, so the folder need not.
        index.report(
            index.exposed or index.crowded, "" if index.exposed else "new files are refused"
        )
        return changed

    def grace(self, context: ScanContext) -> float:
        """A folder that is made again is empty at first, so its files may be missing for longer."""
        return STILL if context.now < self._refilling_until else GRACE

    def _update(self, names: set[str], context: ScanContext, grace: float) -> set[str]:
        """Read these names again, and return those whose units changed."""
        updates: dict[str, Unit | None] = {}
        for name in sorted(names, key=self._reading_order):
            self.unsettled.pop(name, None)
            unit = self._read(name, context, grace)
            if isinstance(unit, Pending):
                self.unsettled[name] = unit.until
            elif not same(unit, self.units.get(name)):
                updates[name] = unit
        if updates:
            self._detect_renames(names, updates, context, grace)
            self.findings.is_release |= context.now < self._refilling_until
        for name, unit in updates.items():
            self._set_unit(name, unit)
        for name in names:
            self._forget_if_unused(name)
        return set(updates)

    def _reading_order(self, name: str) -> tuple[bool, bool, str]:
        """New units and packages come last, so that they are the ones to meet the file limit."""
        return name not in self.units, self.index.forms[name].as_package, name

    def _read(self, name: str, context: ScanContext, grace: float) -> Unit | Pending | None:
        debouncer, is_plugin = self._debouncers[name], name[0] != "_"
        shown = f"{self.path}{os.sep}{name}"
        try:
            listing = self._list(name)
            shown = self.index.shown_path(name)
            pending = debouncer.refresh(listing, shown, context, grace)
            if pending or not debouncer.settled:
                return pending
            if problem := self._permission_problem(listing, debouncer):
                return Unit(name, is_plugin, shown, "", problem=problem)
        except LoadError as refusal:
            return Unit(name, is_plugin, refusal.problem.file or shown, "", problem=refusal.problem)
        except OSError as error:
            if is_shortage(error) or error.errno in _PASSING_ERRORS:
                return Pending(context.now + GRACE)
            message = f"cannot read it ({error.strerror}); check its permissions and its folder's"
            return Unit(name, is_plugin, shown, "", problem=Problem("exception", message, shown))
        builder, decryptors = self._builders[name], self.index.decryptors
        return builder.unit(name, shown, debouncer.settled, listing.encrypted, decryptors)

    def _list(self, name: str) -> Listing:
        was_unlisted, old_links = name in self.index.unlisted, self.index.listing_of(name).links
        listing = self.index.list_unit(name)
        self.findings.needed_no_event |= was_unlisted
        if old_links and listing.links and listing.links != old_links:
            self.findings.is_release = True
        return listing

    def _permission_problem(self, listing: Listing, debouncer: Debouncer) -> Problem | None:
        if self._trust.allow_world_writable or self.index.exposed:
            return self.index.exposed
        if debouncer.exposed is not None:
            return permissions.refusal(listing.files[debouncer.exposed], "file").problem
        try:
            permissions.check_listing(listing)
        except LoadError as refusal:
            return refusal.problem
        return None

    def _detect_renames(
        self, names: Set[str], updates: dict[str, Unit | None], context: ScanContext, grace: float
    ) -> None:
        missing = [n for n in self.unsettled if self._is_missing(n) and is_gone(self.units.get(n))]
        detector = RenameDetector(self.units, updates, self.unsettled, context.now + QUIET)
        twins = self._by_digest.twins(detector.new_units(), names)
        detector.pair(missing, twins, self._real_path)
        if grace:
            detector.doubt_removals(self._listed_paths(names))
        self.findings.renames |= detector.renames
        for old in detector.renames.values():
            self._debouncers.pop(old, None)

    def _listed_paths(self, names: Set[str]) -> Iterator[str]:
        for name in names:
            forms = self.index.forms[name]
            if forms == PLAIN_FILE or forms.as_package:
                yield f"{self.index.real}{os.sep}{name}{'' if forms.as_package else '.py'}"

    def _real_path(self, unit: Unit) -> str:
        return f"{self.index.real}{unit.path.removeprefix(self.path)}"

    def _set_unit(self, name: str, unit: Unit | None) -> None:
        self._by_digest.replace(self.units.get(name), unit)
        if unit is None:
            del self.units[name]
        else:
            self.units[name] = unit

    def _forget_if_unused(self, name: str) -> None:
        """A subfolder or a symlink stays known and watched, because it may yet become a unit."""
        if name in self.units or name in self.unsettled:
            return
        self._debouncers.pop(name, None)
        self._builders.pop(name, None)
        if not (self.index.forms[name].as_package or self.index.listing_of(name).links):
            self.index.forget(name)

    def _is_missing(self, name: str) -> bool:
        return name in self._debouncers and self._debouncers[name].missing_since is not None

    def _is_plain_file(self, name: str) -> bool:
        """Whether a known unit is one regular file that is not encrypted."""
        is_file = self.index.forms.get(name) == PLAIN_FILE and name in self.units
        return is_file and not self.index.listing_of(name).links


def is_gone(unit: Unit | None) -> bool:
    """Whether a unit's file has left the disk, although its grace period may not be over."""
    return unit is not None and not os.path.lexists(unit.path)
