"""Keeps the program's own modules as they are on disk, or says why not.

Each save goes through the same steps: read it whole, plan, apply, report. They run on the patcher's
thread, or on one that calls `sync`, and `_lock` lets one thread in at a time. Applying also takes
the host's lock, which a fork holds too, so that no child inherits half a patch.
"""

from __future__ import annotations

import linecache
import os
import threading
import time
from types import CodeType

from hotplug.base import log, reports
from hotplug.base.errors import LoadError, Problem
from hotplug.concurrency import locks, switch_interval, threads
from hotplug.concurrency.scheduler import Task, Wait
from hotplug.extensions.inplace import dependents, planning, recording, reporting, supervision
from hotplug.extensions.inplace.baseline import EarlierBodies
from hotplug.extensions.inplace.following import FileFollower
from hotplug.extensions.inplace.imported import ImportedFiles
from hotplug.extensions.inplace.modules import ImportedFile
from hotplug.extensions.inplace.plan import Plan
from hotplug.extensions.inplace.source import Source
from hotplug.host.engine import Engine, HostPhase
from hotplug.host.state.status import PatchStatus
from hotplug.loading import tracebacks
from hotplug.sources.files import permissions
from hotplug.sources.files.reading import FileContents
from hotplug.sources.watch.scanner import HURRIED

_FIND_IMPORTS_EVERY = 0.1
_SYNC_TIMEOUT = 5.0
"""A file that never stops changing holds a `sync` for only this long."""
_STOP_TIMEOUT = 1.0


class PatchService:
    """A service of the engine, made before the first load if the `patch` setting is given."""

    def __init__(self, engine: Engine) -> None:
        self._engine, settings = engine, engine.settings
        self._recorder = recording.recorder_for(settings)
        self._files = ImportedFiles(self._recorder)
        self._refused: dict[ImportedFile, FileContents | None] = {}
        """For each stale file, what was on disk when it was last tried."""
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
        if self._lines_of in tracebacks.line_sources and not self._refused:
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
            files = [file for file in files if file.problem]
        return {file.path: file.serving.data for file in files if file.serving}

    # Following the files.

    def _begin(self) -> None:
        settings = self._engine.settings
        self._lock = locks.PollingLock()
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
                events = self._follower.wait(_FIND_IMPORTS_EVERY)
                with self._lock:
                    self._follower.note(events)
                    self._find_imports()
                    self._take_saves(is_asked=False)
            except Exception:
                log.internal_error("watching the program's own files")
                threads.sleep(1)

    def _find_imports(self, thoroughly: bool = False) -> None:
        if thoroughly:
            self._recorder.folders.leave_out(each.path for each in self._engine.catalog.folders)
        if new := self._files.update(thoroughly):
            self._follower.follow(file.path for file in new)
            current = self._files.by_path
            self._refused = {f: disk for f, disk in self._refused.items() if current[f.path] is f}

    def _take_saves(self, is_asked: bool) -> bool:
        """Deal with each file that is due and whole. Return whether none is left."""
        is_done, has_patched = True, False
        for path in self._follower.due():
            file = self._files.by_path[path]
            try:
                is_settled, contents = self._follower.read(path, is_asked)
            except (OSError, LoadError) as error:
                self._refuse(file, None, _unreadable(path, error))
                continue
            is_done &= is_settled
            if is_settled and not self._is_stopped and self._is_news(file, contents):
                has_patched |= self._try(file, contents)
        if has_patched:
            self._retry_refused(only_failed_imports=True)
        return is_done

    def _is_news(self, file: ImportedFile, contents: FileContents | None) -> bool:
        if not file.namespaces:
            return False  # Its import has failed.
        if not file.problem or file.problem.reason == "untrusted":
            return True
        return _data(contents) != _data(self._refused.get(file))

    def _retry_refused(self, only_failed_imports: bool = False) -> None:
        """Try again what may have been waiting for another file, a package or the script."""
        for file, contents in list(self._refused.items()):
            has_raised = file.problem and file.problem.reason == "exception"
            if contents and (has_raised or not only_failed_imports):
                self._try(file, contents)

    # One save.

    def _try(self, file: ImportedFile, contents: FileContents | None) -> bool:
        """Apply or refuse what is on disk, and return whether that has changed the program."""
        serving = file.serving
        if serving and _data(contents) == serving.data and not isinstance(serving, EarlierBodies):
            if file.problem:
                file.problem = None
                self._refused.pop(file, None)
                reporting.restored(self._engine, file)
            return False
        switch_interval.lower(self, HURRIED)
        try:
            self._apply(plan := self._prepare(file, contents))
        except LoadError as error:
            self._refuse(file, contents, error.problem)
            return False
        finally:
            switch_interval.restore(self)
        self._finish(plan)
        return True

    def _prepare(self, file: ImportedFile, contents: FileContents | None) -> Plan:
        new = Source(file.serving.path if file.serving else file.path, _data(contents) or b"")
        if contents is None:
            raise new.refusal(None, "the file is gone, but the program has imported it")
        if not self._engine.settings.allow_world_writable:
            if contents.exposed:
                raise permissions.refusal(file.path, "file")
            self._recorder.folders.check_permissions(file.path)
        try:
            return planning.prepare(file, new, list(self._files.by_path.values()))
        except LoadError:
            raise
        except Exception:
            log.internal_error(f"planning a patch of {file.name}")
            raise new.refusal(None, "hotplug has failed to work out this change") from None

    def _apply(self, plan: Plan) -> None:
        supervision.report_patch()  # This comes first, as the new code may crash at once.
        with self._engine.state.lock:
            plan.apply()
            plan.file.patches, plan.file.problem = plan.file.patches + 1, None
            self._refused.pop(plan.file, None)
            reporting.pin_lines(plan.file)
            dependents.clear_caches([*plan.changed, *plan.readers])

    def _finish(self, plan: Plan) -> None:
        """Deal with what has used the old code. This may read many files, so the patch is live."""
        reporting.applied(plan)
        callers = dependents.Dependents(plan.files, [*plan.changed, *plan.readers])
        dependents.clear_caches(callers.functions.keys() - {*plan.changed, *plan.readers})
        reporting.patched(self._engine, plan.file)  # A retried call must find the caches empty.
        reporting.what_a_patch_missed(plan, callers)

    def _refuse(self, file: ImportedFile, contents: FileContents | None, problem: Problem) -> None:
        is_reported = file.problem == problem and _data(self._refused.get(file)) == _data(contents)
        file.problem, self._refused[file] = problem, contents
        if not is_reported:
            reporting.pin_lines(file)
            reporting.refused(self._engine, file, problem)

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


def _data(contents: FileContents | None) -> bytes | None:
    return contents.data if contents else None


def _unreadable(path: str, error: OSError | LoadError) -> Problem:
    if isinstance(error, LoadError):
        return error.problem
    return Problem("exception", f"cannot read the file ({error.strerror})", path)
