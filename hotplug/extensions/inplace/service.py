"""Keeps the program's own modules as they are on disk, or says why not.

Each save goes through the same steps: gather its files, plan, apply, report. They run on the
patcher's thread, or on one that calls `sync`, and `_lock` lets one thread in at a time. Applying
also takes the host's lock, which a fork holds too, so that no child inherits half a patch.
"""

from __future__ import annotations

import contextlib
import linecache
import os
import threading
import time
from collections.abc import Iterator
from types import CodeType

from hotplug.base import log, reports
from hotplug.base.errors import LoadError, Problem
from hotplug.concurrency import locks, switch_interval, threads
from hotplug.concurrency.scheduler import Task, Wait
from hotplug.extensions.inplace import recording
from hotplug.extensions.inplace.batch import SaveBatch, Saves, data_of
from hotplug.extensions.inplace.following import FileFollower
from hotplug.extensions.inplace.imported import ImportedFiles
from hotplug.extensions.inplace.modules import ImportedFile
from hotplug.extensions.inplace.planning import Planner
from hotplug.extensions.inplace.saves import Save, SaveHandler
from hotplug.host.engine import Engine, HostPhase, Service
from hotplug.host.state.status import PatchStatus
from hotplug.loading import tracebacks
from hotplug.sources.files import permissions
from hotplug.sources.watch.scanner import HURRIED

_FIND_IMPORTS_EVERY = 0.1
_BATCH_STEP = 0.01
_SYNC_TIMEOUT = 5.0
"""A file that never stops changing holds a `sync` for only this long."""
_STOP_TIMEOUT = 1.0


class PatchService(Service):
    """A service of the engine, made before the first load if the `patch` setting is given."""

    def __init__(self, engine: Engine) -> None:
        self._engine, settings = engine, engine.settings
        self._recorder = recording.recorder_for(settings)
        self._files = ImportedFiles(self._recorder)
        self._handler = SaveHandler(engine, self._files, self._recorder.folders)
        self._is_stopped = False
        engine.patcher = self
        tracebacks.line_sources.append(self._lines_of)
        self._warn_of_permissions()
        self._begin()
        self._find_imports()

    def stop(self) -> None:
        self._is_stopped = True
        self._follower.watcher.wake()
        threads.join(self._thread, _STOP_TIMEOUT)
        self._follower.watcher.close()
        recording.stop(self._engine.settings)
        if self._lines_of in tracebacks.line_sources and not self._handler.refused:
            tracebacks.line_sources.remove(self._lines_of)
        for file in self._touched():
            if not file.problem:
                linecache.cache.pop(file.path, None)

    def after_fork(self) -> None:
        self._follower.watcher.disown()
        self._begin()
        self._follower.follow(self._files.by_path)

    def sync(self) -> None:
        """Return once every save is applied or reported."""
        deadline = time.monotonic() + _SYNC_TIMEOUT
        with self._lock:
            self._find_imports(thoroughly=True)
            self._follower.due(rescan=True)
            while not self._take_saves(is_asked=True) and time.monotonic() < deadline:
                threads.sleep(0.005)
            self._retry_refused()

    def statuses(self) -> list[PatchStatus]:
        return [
            PatchStatus(file.path, "stale" if file.problem else "patched", file.problem)
            for file in self._touched()
        ]

    def unlike_disk(self) -> dict[str, bytes]:
        """Return the serving source of each file that a new process must not take from the disk."""
        files = list(self._files.by_path.values())
        if self._engine.settings.watch:
            # A save that is not yet dealt with may be refused, so the new process must try it too.
            files = [file for file in files if file.problem or _has_changed(file)]
        return {file.path: file.serving.data for file in files if file.serving}

    # Following the files.

    def _begin(self) -> None:
        settings = self._engine.settings
        self._lock = locks.PollingLock()
        self._batch = SaveBatch(self._recorder.folders.roots)
        self._thread: threading.Thread | None = None
        self._follower = FileFollower(uses_events=settings.watch and not settings.poll)
        if settings.watch:
            self._engine.runtime.scheduler.add(self._start_thread())

    def _start_thread(self) -> Task:
        """Wait until the host follows changes. One that only loads must have no thread."""
        yield Wait(lambda: self._is_stopped or self._engine.phase is HostPhase.FOLLOWING)
        if not self._is_stopped:
            self._thread = threads.spawn("patcher", self._run)

    def _run(self) -> None:
        while not self._is_stopped:
            try:
                longest = _BATCH_STEP if self._batch.saves else _FIND_IMPORTS_EVERY
                events = self._follower.wait(longest)
                with self._lock:
                    self._follower.note(events)
                    self._find_imports()
                    self._take_saves(is_asked=False)
            except Exception:
                log.internal_error("watching the program's own files")
                threads.sleep(1)

    def _find_imports(self, thoroughly: bool = False) -> bool:
        """Follow the files that the program has newly imported, and say whether there are any."""
        if thoroughly:
            self._recorder.folders.leave_out(each.path for each in self._engine.catalog.folders)
        if new := self._files.update(thoroughly):
            self._follower.follow(file.path for file in new)
            current, refused = self._files.by_path, self._handler.refused.items()
            self._handler.refused = {f: disk for f, disk in refused if current[f.path] is f}
        return bool(new)

    def _take_saves(self, is_asked: bool) -> bool:
        """Deal with the files that have changed, once all are whole. Say whether none is left."""
        batch, is_whole = self._batch, self._read_due(is_asked)
        if not batch.saves or self._is_stopped:
            return is_whole
        if not batch.is_overdue() and not (is_whole and (is_asked or not batch.may_grow())):
            return False
        saves, batch.saves = batch.saves, {}
        with self._hurrying():
            planner = self._plan(complete := self._handler.complete(saves))
            if not is_asked and not batch.is_overdue() and self._has_grown(saves):
                return False
            has_patched = self._handler.carry_out(complete, planner)
        if has_patched:
            self._handler.finish(planner.plans)
            self._retry_refused(only_failed_imports=True)
        self._handler.warn_of_a_mix(saves)
        return is_whole

    def _read_due(self, is_asked: bool) -> bool:
        """Add to the batch each due file that has changed, and return whether all were whole."""
        is_whole = True
        for path in self._follower.due():
            file = self._files.by_path[path]
            try:
                is_settled, contents = self._follower.read(path, is_asked)
            except (OSError, LoadError) as error:
                self._batch.saves.pop(path, None)
                self._handler.refuse_unreadable(file, _unreadable(path, error))
                continue
            is_whole &= is_settled
            if is_settled and self._handler.is_news(file, contents):
                self._batch.add(path, contents)
            elif is_settled:
                self._batch.saves.pop(path, None)
        return is_whole

    def _has_grown(self, saves: Saves) -> bool:
        """Put these saves back if more have come while they were planned, and say so."""
        self._batch.saves = dict(saves)
        self._follower.catch_up()
        is_whole = self._read_due(is_asked=False)
        before, now = ({p: data_of(c) for p, c in s.items()} for s in (saves, self._batch.saves))
        if is_whole and before == now:
            self._batch.saves = {}
            return False
        return True

    def _retry_refused(self, only_failed_imports: bool = False) -> None:
        """Try again what may have been waiting for another file, a package or the script."""
        tried: set[ImportedFile] = set()
        for file, contents in list(self._handler.refused.items()):
            has_raised = file.problem and file.problem.reason == "exception"
            if contents and file not in tried and (has_raised or not only_failed_imports):
                tried.update(complete := self._handler.complete({file.path: contents}))
                with self._hurrying():
                    has_patched = self._handler.carry_out(complete, planner := self._plan(complete))
                if has_patched:
                    self._handler.finish(planner.plans)

    def _plan(self, save: Save) -> Planner:
        planner = self._handler.plan(save)
        # A new import has brought in more of the program, which may have copied a constant.
        if not planner.problems and self._recorder.sources and self._find_imports():
            return self._handler.plan(save)
        return planner

    @contextlib.contextmanager
    def _hurrying(self) -> Iterator[None]:
        switch_interval.lower(self, HURRIED)
        try:
            yield
        finally:
            switch_interval.restore(self)

    # Describing.

    def _touched(self) -> list[ImportedFile]:
        files = (
            file for file in list(self._files.by_path.values()) if file.patches or file.problem
        )
        return sorted(files, key=lambda file: file.path)

    def _lines_of(self, code: CodeType) -> list[str] | None:
        file = self._files.by_path.get(os.path.abspath(code.co_filename))
        return file.lines_of(code) if file and (file.patches or file.problem) else None

    def _warn_of_permissions(self) -> None:
        try:
            if not self._engine.settings.allow_world_writable:
                permissions.check_folders(self._recorder.folders.roots)
        except LoadError as error:
            log.warning(reports.render("no save will be patched (untrusted)", error.problem))


def _has_changed(file: ImportedFile) -> bool:
    try:
        with open(file.path, "rb") as disk:
            return not file.serving or disk.read() != file.serving.data
    except OSError:
        return True


def _unreadable(path: str, error: OSError | LoadError) -> Problem:
    if isinstance(error, LoadError):
        return error.problem
    return Problem("exception", f"cannot read the file ({error.strerror})", path)
