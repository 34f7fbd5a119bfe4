"""The service behind `--state-dir`. It stores each plugin's changes, and reads its sources back."""

from __future__ import annotations

import functools
import os
from collections.abc import Set

from hotplug.base import log
from hotplug.base.errors import HotplugError
from hotplug.base.text import some
from hotplug.host.engine import Engine, HostPhase, Service
from hotplug.host.state.history import GoodSource
from hotplug.persistence import entries_file, private_files, pruning, stored_source
from hotplug.persistence.entries import Damaged, Entry, StoredRollback
from hotplug.persistence.entries_file import EntriesFile, OtherVersion
from hotplug.persistence.folder import StateFolder
from hotplug.persistence.saver import Saver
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
        found = entries_file.in_agreement(found, file.serving or {})
        self._known = {entry.plugin: entry for entry in found}
        if damaged or file.has_lost_lines:
            whose = "some plugins" if file.has_lost_lines else some(damaged)
            lost = f"the stored history and overrides of {whose}"
            self._saver.warn(f"starting without {lost}: {self._explain(Damaged())}")
            self._saver.note(damaged)
            return found, None
        return found, None if file.serving is None else file.serving.keys()

    def take_as_stored(self, plugin: str) -> None:
        """Leave what a worker has inherited to the process that it came from."""
        self._known[plugin] = self._describe(plugin)[0]

    def _describe(self, plugin: str) -> tuple[Entry, list[GoodSource]]:
        """Return a plugin's entry as it is now, without contents, and the sources in memory."""
        overrides = self._state.overrides
        with self._state.lock:
            rollback = self.waiting.get(plugin)
            record = self._state.records.get(plugin)
            sources = record.good if record else []
            history = [each._replace(units={}) for each in sources]
            if rolled_back := overrides.rollback_of(plugin):
                sources = [source := GoodSource.of(plugin, rolled_back.units), *sources]
                over = {name: it.sha256 if it else "" for name, it in rolled_back.over.items()}
                rollback = StoredRollback(source._replace(units={}), over)
            rejections = overrides.rejections_of(plugin)
            entry = Entry(plugin, history, overrides.is_disabled(plugin), rollback, rejections)
        return entry, [each for each in sources if each.units]

    def _save(self) -> dict[str, str]:
        """Store all changes as of one moment, so that no reload is stored for only some plugins."""
        state, is_lost = self._state, not os.path.exists(self._folder.entries_path)
        with state.lock:
            names, self._at_start = self._saver.take(), None
            if self._engine.phase is HostPhase.STOPPED:
                return {}  # The stop has emptied the state.
            if is_lost:
                names = names.union(state.records, self._known)
            described = [self._describe(name) for name in sorted(names)]
            records = state.records.items()
            serving = {name: it.good[-1].short for name, it in records if it.live and it.good}
        try:
            return self._update(described, serving)
        except _UNUSABLE as error:
            return dict.fromkeys(names, self._not_stored(error))

    def _update(
        self, described: list[tuple[Entry, list[GoodSource]]], serving: dict[str, str]
    ) -> dict[str, str]:
        """Return a message for each plugin whose source had to be left out."""
        packer = stored_source.Packer([folder.path for folder in self._engine.catalog.folders])
        update, known, failed = Update(self._folder), dict(self._known), {}
        for now, sources in described:
            self._saver.note_progress()
            before = known.pop(now.plugin, Entry(now.plugin, []))
            contents = {each.sha256: packer.pack(each.units) for each in sources}
            try:
                update.add(before, now._replace(contents=contents), packer.blobs)
            except TimeoutError:
                raise
            except OSError as error:
                # If there is no room for a source, there may still be for an operator's command.
                failed[now.plugin] = self._not_stored(error)
                update.add(before, now := now._replace(history=before.history), {})
            if not now.is_empty:
                known[now.plugin] = now
        update.commit(serving)
        self._known = known
        return failed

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
