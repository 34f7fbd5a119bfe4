"""Applies or refuses one save, which may be of several files, and remembers what is stale."""

from __future__ import annotations

import time

from hotplug.base.errors import LoadError, Problem
from hotplug.extensions.inplace import dependents, reporting, supervision
from hotplug.extensions.inplace import plan as plans
from hotplug.extensions.inplace.baseline import EarlierBodies
from hotplug.extensions.inplace.batch import Saves, data_of
from hotplug.extensions.inplace.folders import PatchFolders
from hotplug.extensions.inplace.imported import ImportedFiles
from hotplug.extensions.inplace.modules import ImportedFile
from hotplug.extensions.inplace.plan import PatchPlan
from hotplug.extensions.inplace.planning import Planner
from hotplug.extensions.inplace.source import FileVersion
from hotplug.host.engine import Engine
from hotplug.sources.files import permissions
from hotplug.sources.files.reading import FileContents

_A_MOMENT = 1.0
"""Files that change within this time may belong together, although they were taken apart."""

Save = dict[ImportedFile, FileContents | None]


class SaveHandler:
    """Takes a save through `complete`, `plan`, `carry_out` and `finish`, one at a time."""

    def __init__(self, engine: Engine, files: ImportedFiles, folders: PatchFolders) -> None:
        self._engine, self._files, self._folders = engine, files, folders
        self.refused: Save = {}
        """For each stale file, what was on disk when it was last tried."""
        self._tried_at: dict[ImportedFile, float] = {}

    def is_news(self, file: ImportedFile, contents: FileContents | None) -> bool:
        if not file.namespaces:
            return False  # Its import has failed.
        if not file.problem:
            return not _is_serving(file, contents)
        is_refused = data_of(contents) == data_of(self.refused.get(file))
        return file.problem.reason == "untrusted" or not is_refused

    def complete(self, saves: Saves) -> Save:
        """Add the stale files that were saved with these earlier. They stand or fall together."""
        save = {self._files.by_path[path]: contents for path, contents in saves.items()}
        groups = {file.saved_with for file in save if file.problem and file.saved_with}
        return {f: old for f, old in self.refused.items() if f.saved_with in groups} | save

    def plan(self, save: Save) -> Planner:
        planner = Planner(list(self._files.by_path.values()))
        for file, contents in save.items():
            if not _is_serving(file, contents):
                try:
                    planner.add(file, self._source_of(file, contents))
                except LoadError as error:
                    planner.problems[file] = error.problem
        planner.finish()
        return planner

    def carry_out(self, save: Save, planner: Planner) -> bool:
        """Apply or refuse all of a save, and return whether that has changed the program."""
        changed = {file: each for file, each in save.items() if not _is_serving(file, each)}
        for file in save:
            if file not in changed and file.problem:
                self._mark_current(file)
                reporting.restored(self._engine, file)
        if planner.problems:
            self._refuse(changed, planner.problems)
        elif planner.plans:
            self._apply(planner.plans)
        return bool(planner.plans) and not planner.problems

    def refuse_unreadable(self, file: ImportedFile, problem: Problem) -> None:
        file.saved_with = frozenset()
        if self._mark_stale(file, None, problem):
            reporting.refused(self._engine, file, problem)

    def finish(self, applied: list[PatchPlan]) -> None:
        """Deal with what has used the old code. This may read many files, so the patch is live."""
        callers = {}
        for plan in applied:
            reporting.applied(plan)
            changed = [*plan.changed, *plan.readers]
            callers[plan] = dependents.Dependents(plan.files, changed)
            dependents.clear_caches(callers[plan].functions.keys() - changed)
        for plan in applied:
            reporting.patched(self._engine, plan.file)  # A retried call must find the caches empty.
        for plan in applied:
            reporting.what_a_patch_missed(plan, callers[plan])

    def warn_of_a_mix(self, saves: Saves) -> None:
        """Say so if files that were saved a moment apart have come to different ends."""
        now, latest = time.monotonic(), [self._files.by_path[path] for path in saves]
        recent = {file: at for file, at in self._tried_at.items() if at > now - _A_MOMENT}
        self._tried_at = recent | dict.fromkeys(latest, now)
        stale = [file for file in self._tried_at if file.problem]
        patched = [file for file in self._tried_at if file.patches and not file.problem]
        if stale and patched and not recent.keys() >= set(latest):
            reporting.mixed(patched, stale)

    def _source_of(self, file: ImportedFile, contents: FileContents | None) -> FileVersion:
        new = FileVersion(
            file.serving.path if file.serving else file.path, data_of(contents) or b""
        )
        if contents is None:
            raise new.refusal(None, "the file is gone, but the program has imported it")
        if not self._engine.settings.allow_world_writable:
            if contents.exposed:
                raise permissions.refusal(file.path, "file")
            self._folders.check_permissions(file.path)
        return new

    def _apply(self, ready: list[PatchPlan]) -> None:
        supervision.report_patch()  # This comes first, as the new code may crash at once.
        with self._engine.state.lock:
            plans.apply(ready)
            for plan in ready:
                plan.file.patches += 1
                self._mark_current(plan.file)
                reporting.pin_lines(plan.file)
                dependents.clear_caches([*plan.changed, *plan.readers])

    def _refuse(self, save: Save, problems: dict[ImportedFile, Problem]) -> None:
        paths = frozenset(file.path for file in save)
        of_the_rest = reporting.problem_of_the_rest(problems)
        news = []
        for file, contents in save.items():
            file.saved_with = paths
            problem = problems.get(file) or of_the_rest._replace(file=file.path)
            if self._mark_stale(file, contents, problem):
                news.append(file)
        for file in (each for each in news if each in problems):
            reporting.refused(self._engine, file, problems[file])
        if rest := [file for file in news if file not in problems]:
            reporting.held_back(self._engine, rest, problems)

    def _mark_stale(
        self, file: ImportedFile, contents: FileContents | None, problem: Problem
    ) -> bool:
        """Return whether this has yet to be reported."""
        is_same = data_of(self.refused.get(file)) == data_of(contents)
        is_reported = is_same and file.problem == problem
        file.problem, self.refused[file] = problem, contents
        if not is_reported:
            reporting.pin_lines(file)
        return not is_reported

    def _mark_current(self, file: ImportedFile) -> None:
        file.problem, file.saved_with = None, frozenset()
        self.refused.pop(file, None)


def _is_serving(file: ImportedFile, contents: FileContents | None) -> bool:
    serving = file.serving
    if serving is None or isinstance(serving, EarlierBodies):
        return False
    return data_of(contents) == serving.data
