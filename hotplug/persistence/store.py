"""The service behind `--state-dir`. It stores each plugin's changes, and reads its sources back."""

from __future__ import annotations

import functools
from collections.abc import Set

from hotplug.base import log
from hotplug.base.errors import HotplugError
from hotplug.base.text import some
from hotplug.host.engine import Engine, HostPhase, Service
from hotplug.host.state.history import GoodSource
from hotplug.host.state.overrides import Rejection
from hotplug.persistence import agreement, private_files, pruning, stored_source
from hotplug.persistence.entries import Damaged, Entry, StoredRollback
from hotplug.persistence.entries_file import EntriesFile, OtherVersion
from hotplug.persistence.folder import StateFolder
from hotplug.persistence.saver import Saver
from hotplug.persistence.snapshot import Snapshot
from hotplug.persistence.update import Update
from hotplug.sources.unit import Unit

_UNUSABLE = (OSError, Damaged, OtherVersion)


class StateStore(Service):
    """A service that keeps the state folder in step with a host."""

    def __init__(self, engine: Engine) -> None:
        assert engine.settings.state_dir
        self._engine, self._state = engine, engine.state
        self._folder = StateFolder(engine.settings.state_dir, engine.name, engine.settings.plugins)
        self._saver = Saver(engine, self._save)
        self._known: dict[str, Entry] = {}
        """This has each entry as this process last saw or left it. Only changes are written."""
        self._file_id: str | None = None
        """`_known` describes the file with this id."""
        self.waiting: dict[str, StoredRollback] = {}
        """These rollbacks stay stored while their plugins' files are absent."""
        self._at_start: EntriesFile | None = None
        """A start may need the source of every plugin, so the file is kept until the first save."""
        self._saver.note([""])  # A later run has to know even of a run with no plugins.
        engine.flush = self._saver.flush
        engine.state.read_stored = self._read_source
        engine.state.listeners.append(self._saver.note)

    def stop(self) -> None:
        self._saver.stop()

    def after_fork(self) -> None:
        self._saver.after_fork()

    def read_all(self) -> tuple[list[Entry], Set[str] | None]:
        """Return the usable entries, and the plugins that served last, if all that is known."""
        try:
            file = self._at_start = self._folder.read()
        except _UNUSABLE as error:
            self._saver.warn(f"the state folder is not used: {self._explain(error)}")
            return [], None
        found, damaged = [], []
        for plugin in file.lines:
            try:
                found.append(file.entry(plugin)._replace(contents={}))
            except Damaged:
                damaged.append(plugin)
        found = agreement.restored(found, file.serving)
        self._known = {entry.plugin: entry for entry in found}
        self._file_id = file.id
        if damaged or file.is_damaged:
            lost = f"the stored history and overrides of {some(damaged) or 'some plugins'}"
            self._saver.warn(f"starting without {lost}: {self._explain(Damaged())}")
            self._saver.note(damaged)
            return found, None
        return found, file.serving.keys() if file.exists else None

    def rejections_in(self, found: list[Entry]) -> list[Rejection]:
        """Return these entries' rejections, each with all its digests."""
        stored = [each for entry in found for each in entry.rejections]
        digests = {}
        for blob in {each.blob for each in stored}:
            try:
                digests[blob] = stored_source.unpack_digests(self._folder.read_blob(blob))
            except _UNUSABLE as error:
                self._saver.warn(f"starting without a stored rejection: {self._explain(error)}")
                if not isinstance(error, Damaged | FileNotFoundError):
                    self._leave_stored(blob)
        return [it.own._replace(digests=digests[it.blob]) for it in stored if it.blob in digests]

    def _leave_stored(self, blob: str) -> None:
        """Only what this process has known and has lost is removed. A later start may read this."""
        for name, entry in self._known.items():
            others = tuple(each for each in entry.rejections if each.blob != blob)
            self._known[name] = entry._replace(rejections=others)

    def take_as_stored(self, plugins: list[str]) -> None:
        """Leave what a worker has inherited to the process that it came from."""
        packer, snapshots = stored_source.Packer([]), list(map(self._snapshot, plugins))
        self._known |= {each.plugin: each.as_entry(packer) for each in snapshots}

    def _snapshot(self, plugin: str) -> Snapshot:
        return Snapshot.of(self._state, plugin, self.waiting.get(plugin))

    def _save(self) -> dict[str, str]:
        """Store all changes as of one moment, and return a message for each that has failed."""
        self._at_start = None
        try:
            update = Update(self._folder)
        except _UNUSABLE as error:
            return dict.fromkeys(self._saver.take(), self._not_stored(error))
        if update.stored.is_damaged:
            anew = "it is written anew from what this process knows"
            self._saver.warn(f"{self._explain(Damaged())}; {anew}")
        state, is_another_file = self._state, update.stored.id != self._file_id
        with state.lock:
            names = self._saver.take()
            if self._engine.phase is HostPhase.STOPPED:
                return {}  # The stop has emptied the state.
            if is_another_file:
                names = names.union(state.records, self._known)
                self._known = {name: Entry(name, it.history) for name, it in self._known.items()}
            snapshots = list(map(self._snapshot, names))
            last = {n: it.good[-1] for n, it in state.records.items() if it.live and it.good}
        try:
            self._apply(update, snapshots, {name: source.short for name, source in last.items()})
        except _UNUSABLE as error:
            return dict.fromkeys(names, self._not_stored(error))
        if is_another_file:
            self._file_id = update.stored.id
        return {name: self._not_stored(error) for name, error in update.failures.items()}

    def _apply(self, update: Update, snapshots: list[Snapshot], serving: dict[str, str]) -> None:
        packer = stored_source.Packer([folder.path for folder in self._engine.catalog.folders])
        for snapshot in sorted(snapshots, key=lambda it: it.plugin):
            self._saver.note_progress()
            before = self._known.get(snapshot.plugin, Entry(snapshot.plugin, []))
            now = snapshot.as_entry(packer)._replace(contents=snapshot.contents(packer))
            update.add(before, now, packer.blobs)
        update.commit(serving)
        known = self._known | update.taken
        self._known = {name: entry for name, entry in known.items() if not entry.is_empty}

    def _not_stored(self, error: Exception) -> str:
        return f"changes will not outlast a restart: {self._explain(error)}"

    def _read_source(self, plugin: str, source: GoodSource) -> dict[str, Unit]:
        failed = f"cannot use {plugin}'s source {source.short}"
        try:
            file = self._at_start or self._folder.read()
            stored = file.entry(plugin).contents if plugin in file.lines else {}
            if (contents := stored.get(source.sha256)) is None:
                raise HotplugError("it has been dropped from the state folder, or never fitted")
            found = stored_source.unpack(contents, functools.cache(self._folder.read_blob))
            if plugin not in contents:
                raise HotplugError("installed code is not stored; install that version again")
            return stored_source.loadable(found, self._engine.catalog)
        except _UNUSABLE as error:
            raise HotplugError(f"{failed}: {self._explain(error)}") from None
        except HotplugError as error:
            raise HotplugError(f"{failed}: {error}") from None

    def _explain(self, error: Exception) -> str:
        path = log.short_path(self._folder.entries_path)
        if isinstance(error, Damaged):
            return f"{path}, or a file that it names, is damaged"
        if not isinstance(error, OSError):
            advice = "run that release, or name another state folder"
            return f"{path} is from another release of hotplug; {advice}"
        cause = f"{log.short_path(error.filename or self._folder.root)}: {error.strerror or error}"
        if isinstance(error, private_files.Untrusted):
            return cause
        if isinstance(error, pruning.Full):
            return f"{cause}; delete from it the programs that no longer run"
        return f"{cause}; check --state-dir, its permissions and the free space"
