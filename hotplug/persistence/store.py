"""The service behind `--state-dir`. It stores each plugin's changes, and reads its sources back."""

from __future__ import annotations

import functools

from hotplug.base import log
from hotplug.base.errors import HotplugError
from hotplug.base.text import counted
from hotplug.host.engine import Engine, HostPhase, Service
from hotplug.host.state.history import GoodSource
from hotplug.persistence import private_files, pruning, stored_source
from hotplug.persistence.entries import Damaged, Entry, OtherVersion, StoredRollback
from hotplug.persistence.folder import StateFolder
from hotplug.persistence.saver import Saver
from hotplug.sources.unit import Unit

_UNUSABLE = (OSError, Damaged, OtherVersion)


class StateStore(Service):
    """A service that keeps the state folder in step with a host."""

    def __init__(self, engine: Engine) -> None:
        assert engine.settings.state_dir
        self._engine, self._state = engine, engine.state
        self._folder = StateFolder(engine.settings.state_dir, engine.name, engine.settings.plugins)
        self._saver = Saver(engine, self._save, self._folder.mark_complete)
        self._known: dict[str, Entry] = {}
        """This has each entry as this process last saw or left it. Only changes are written."""
        self.waiting: dict[str, StoredRollback] = {}
        """These rollbacks stay stored while their plugins' files are absent."""
        self._saver.note([""])  # A run with no plugins has to be marked as complete too.
        engine.flush = self._saver.flush
        engine.state.read_stored = self._read_source
        engine.state.listeners.append(self._saver.note)

    def stop(self) -> None:
        self._saver.stop()

    def after_fork(self) -> None:
        self._saver.after_fork()

    def read_all(self) -> tuple[list[Entry], bool]:
        """Return the usable entries, and whether every plugin that has served has one."""
        found, causes = [], []
        try:
            is_complete, paths = self._folder.is_complete(), self._folder.entry_paths()
        except OSError as error:
            self._saver.warn(f"the state folder is not used: {self._explain(error)}")
            return [], False
        for path in paths:
            try:
                found.append(self._folder.read(path)._replace(contents={}))
            except FileNotFoundError:
                pass  # Another process has just removed it.
            except _UNUSABLE as error:
                causes.append(self._explain(error, path))
        if causes:
            lost = f"the stored history and overrides of {counted(len(causes), 'plugin')}"
            self._saver.warn(f"starting without {lost}: {causes[0]}")
        self._known = {entry.plugin: entry for entry in found}
        return found, is_complete and not causes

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
            entry = entry._replace(is_serving=bool(history and self._state.live(plugin)))
        return entry, [each for each in sources if each.units]

    def _save(self, plugin: str) -> None:
        nothing = Entry(plugin, [])
        before, (now, sources) = self._known.get(plugin, nothing), self._describe(plugin)
        if before == now == nothing or self._engine.phase is HostPhase.STOPPED:
            return  # It is a helper, or else the stop has emptied the state.
        packer = stored_source.Packer([folder.path for folder in self._engine.catalog.folders])
        contents = {each.sha256: packer.pack(each.units) for each in sources}
        try:
            with self._folder.writing():
                self._update(before, now._replace(contents=contents), packer.blobs)
        except _UNUSABLE as error:
            cause = self._explain(error, self._folder.path_of(plugin))
            raise HotplugError(f"changes will not outlast a restart: {cause}") from error

    def _update(self, before: Entry, now: Entry, blobs: dict[str, bytes]) -> None:
        try:
            self._folder.update(before, now, blobs)
        except OSError:
            # If there is no room for a source, there may still be for an operator's command.
            overrides = now._replace(history=before.history, contents={})
            if overrides != before:
                self._folder.update(before, overrides, {})
                self._known[now.plugin] = overrides
            raise
        self._known[now.plugin] = now._replace(contents={})

    def _read_source(self, plugin: str, source: GoodSource) -> dict[str, Unit]:
        path, failed = self._folder.path_of(plugin), f"cannot use {plugin}'s source {source.short}"
        try:
            contents = self._folder.read(path).contents.get(source.sha256)
            if contents is None:
                raise HotplugError("it has been dropped from the state folder, or never fitted")
            found = stored_source.unpack(contents, functools.cache(self._folder.read_blob))
            if plugin not in contents:
                raise HotplugError("installed code is not stored; install that version again")
            return stored_source.loadable(found, self._engine.catalog)
        except _UNUSABLE as error:
            raise HotplugError(f"{failed}: {self._explain(error, path)}") from None
        except HotplugError as error:
            raise HotplugError(f"{failed}: {error}") from None

    def _explain(self, error: Exception, path: str | None = None) -> str:
        if isinstance(error, Damaged):
            return f"{log.short_path(path or '')}, or a file that it names, is damaged"
        if not isinstance(error, OSError):
            advice = "run that release, or name another state folder"
            return f"{log.short_path(path or '')} is from another release of hotplug; {advice}"
        cause = f"{log.short_path(error.filename or self._folder.root)}: {error.strerror or error}"
        if isinstance(error, private_files.Untrusted):
            return cause
        if isinstance(error, pruning.Full):
            return f"{cause}; delete from it the programs that no longer run"
        return f"{cause}; check --state-dir, its permissions and the free space"
