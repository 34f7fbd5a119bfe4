"""Where a plugins folder really is, which names it holds, and which files each name has.

Files are listed under the folder's real path, which is resolved once for a scan. A symlink swap in
the middle of a scan therefore cannot mix two releases.
"""

from __future__ import annotations

import os

from hotplug.base import log
from hotplug.base.errors import LoadError, Problem
from hotplug.sources.encryption.decrypt import Decryptor
from hotplug.sources.files import listing, permissions, reading
from hotplug.sources.files.listing import ABSENT, MAX_FILES, NOTHING, PLAIN_FILE, Listing, NameForms
from hotplug.sources.files.watch_map import WatchMap
from hotplug.sources.trust import Trust


class FolderIndex:
    """The listing of one plugins folder, plain or signed. It reads no source."""

    def __init__(self, path: str, trust: Trust) -> None:
        self.path = os.path.abspath(path)
        self.real = ""
        """The path without symlinks, as it was when the folder was last listed."""
        self.forms: dict[str, NameForms] = {}
        self.watches = WatchMap()
        self.decryptors: dict[str, Decryptor] = {}
        self.problem: Problem | None = None
        """The last problem of the whole folder that was reported."""
        self.exposed: Problem | None = None
        """Set while every user can write to the folder itself."""
        self.crowded: Problem | None = None
        """Set while the folder has too many names. Known names keep working."""
        self.is_barred = False
        """Whether the folder exists but cannot be listed. No event tells when that ends."""
        self.was_replaced = False
        """Whether the last listing found another directory at the path."""
        self.was_swapped = False
        """Whether the last listing found that a symlink leads to another path."""
        self.unlisted: set[str] = set()
        """The names whose listing failed, so that some of their directories are not watched."""
        self._trust = trust
        self._listings: dict[str, Listing] = {}
        self._file_count = 0
        self._route: list[str] = []
        self._root_paths: set[str] = set()
        self._signature: reading.Signature | None = None
        self._had_event = False
        self._noted: set[str] = set()
        self._needs_listing = False

    def note(self, path: str) -> bool:
        """Remember an event for `take_noted`. Return false if the path is of no interest."""
        if path in self._root_paths:
            self._needs_listing = True
            return True
        names = set(self.watches.owners(path, self.decryptors))
        if os.path.dirname(path) == self.real:
            self._had_event = True
            if name := self._note_name(path):
                names.add(name)
        self._noted |= names
        return bool(names)

    def _note_name(self, path: str) -> str | None:
        filename, suffix = listing.split_suffix(os.path.basename(path), self.decryptors)
        if not (name := listing.unit_name(filename)):
            return None
        forms = self.forms.get(name, ABSENT)
        if name == filename and not (forms.as_package or os.path.isdir(path)):
            return None  # It is a data file without an extension.
        if name not in self.forms and (self.crowded or len(self.forms) >= MAX_FILES):
            self._needs_listing = True
        elif name != filename and not suffix and forms in (ABSENT, PLAIN_FILE):
            self.forms[name] = PLAIN_FILE  # The commonest save needs no system call here.
        else:
            self.update_forms(name)
        return name

    def take_noted(self) -> set[str] | None:
        """The names that events have concerned, or `None` if the whole folder must be listed."""
        noted, self._noted = self._noted, set()
        needs_listing, self._needs_listing = self._needs_listing, False
        return None if needs_listing or (noted and not self._signature) else noted

    def update_forms(self, name: str) -> None:
        self.forms[name] = listing.forms_of(f"{self.real}{os.sep}{name}", self.decryptors)

    def list_all(self, has_units: bool) -> bool:
        """List the folder, and return whether it could be read."""
        real, self._route = _resolve(self.path)
        self.decryptors = self._trust.decryptors()
        try:
            signature = reading.signature(os.stat(real))
            found = listing.list_names(real, self.decryptors)
            self.exposed = self._find_exposure(real)
        except OSError as error:
            self._lose(error, has_units)
            return False
        self.was_swapped = self.real not in ("", real)
        self.was_replaced = self.was_swapped or not self._is_same_directory(signature)
        self.real, self._signature = real, signature
        self.is_barred = self._had_event = False
        self._watch_root()
        self.crowded = listing.too_many(self.path) if len(found) > MAX_FILES else None
        names = self.forms if self.crowded else self.forms | found
        self.forms = {name: found.get(name, ABSENT) for name in names}
        return True

    def find_new_names(self) -> set[str]:
        """The names that are not yet known. This is several times quicker than `list_all`."""
        try:
            filenames = os.listdir(self.real)
        except OSError:
            return set()  # The next `has_changed_silently` or `list_all` reports a lasting error.
        unknown = [each for each in filenames if each.removesuffix(".py") not in self.forms]
        names = (self._note_name(os.path.join(self.real, each)) for each in unknown)
        return {name for name in names if name and name in self.forms}

    def has_moved(self) -> bool:
        """Whether the path leads elsewhere than at the last listing."""
        return _resolve(self.path)[0] != self.real

    def has_changed_silently(self) -> bool:
        """Whether the folder itself, or a key, has changed without an event. This lists nothing."""
        try:
            signature = reading.signature(os.stat(self.real))
            exposed = self._find_exposure(self.real)
        except OSError:
            return True
        if self._had_event and self._is_same_directory(signature):
            self._signature, self._had_event = signature, False
        found = (signature, exposed, _resolve(self.path)[1], self._trust.decryptors())
        return found != (self._signature, self.exposed, self._route, self.decryptors)

    def list_unit(self, name: str) -> Listing:
        """List the files of one name again. Raises `LoadError` or `OSError`."""
        path, shown = f"{self.real}{os.sep}{name}", f"{self.path}{os.sep}{name}"
        old, forms = self.listing_of(name), self.forms[name]
        room = MAX_FILES - self._file_count + len(old.files)
        try:
            found = listing.list_unit(path, shown, forms, room, self.decryptors)
        except (LoadError, OSError):
            self.unlisted.add(name)
            raise
        self.unlisted.discard(name)
        self._file_count += len(found.files) - len(old.files)
        self._listings[name] = found
        self.watches.set_unit(name, found)
        return found

    def listing_of(self, name: str) -> Listing:
        return self._listings.get(name, NOTHING)

    def forget(self, name: str) -> None:
        del self.forms[name]
        self.unlisted.discard(name)
        self._file_count -= len(self._listings.pop(name, NOTHING).files)
        self.watches.set_unit(name, NOTHING)

    def shown_path(self, name: str) -> str:
        """The unit's file or folder, as the user knows it."""
        found, path = self.listing_of(name), f"{self.path}{os.sep}{name}"
        if "" not in found.files:
            return path
        return f"{path}.py.{found.encrypted['']}" if found.encrypted else f"{path}.py"

    def report(self, problem: Problem | None, effect: str = "") -> None:
        """Set the problem of the whole folder, and log it if it is new."""
        if problem and problem != self.problem:
            suffix = f" ({effect})" if effect else ""
            text = f"{log.short_path(self.path)}: {problem.message}{suffix}"
            log.warning(text, in_status=not effect and problem.reason == "requirement")
        self.problem = problem

    def _is_same_directory(self, signature: reading.Signature) -> bool:
        return self._signature is not None and signature[:2] == self._signature[:2]

    def _find_exposure(self, real: str) -> Problem | None:
        """The folder that holds `..data` counts too, as whoever can write there can re-point it."""
        try:
            if not self._trust.allow_world_writable:
                permissions.check_folders(sorted({os.path.dirname(self._route[-1]), real}))
        except LoadError as refusal:
            return refusal.problem
        return None

    def _lose(self, error: OSError, has_units: bool) -> None:
        """Report that the folder cannot be listed. The units that it held keep serving."""
        self._signature = None
        self.is_barred = not isinstance(error, FileNotFoundError)
        if self.is_barred:
            message = f"cannot read the folder ({error.strerror}); waiting until that is mended"
        else:
            message = "the folder does not exist; waiting for it"
        effect = "its plugins keep serving" if has_units else ""
        self.report(Problem("requirement", message, self.path), effect)
        for name in self._listings:
            self.watches.set_unit(name, NOTHING)
        self._watch_root()

    def _watch_root(self) -> None:
        """Watch the folder, the way to it, and the way to the signers and identity files."""
        keys = [step for path in self._trust.files for step in listing.steps(path)]
        written = [os.path.dirname(step) for step in (*keys, self._route[-1])]
        if self._signature:
            written.append(self.real)
        on_the_way = {os.path.dirname(step): False for step in self._route}
        self.watches.set_root(on_the_way | dict.fromkeys(written, True))
        self._root_paths = {*self._route, *keys, *written}


def _resolve(path: str) -> tuple[str, list[str]]:
    """The real folder, and each path whose change could make it another one.

    Kubernetes keeps a ConfigMap's files behind the symlink `..data`, so that path always comes
    last, whether or not it exists.
    """
    route = listing.steps(path)
    data = os.path.join(route[-1], "..data")
    if os.path.islink(data):
        route += listing.steps(data)
    return route[-1], [*route, data]
