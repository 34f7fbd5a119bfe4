"""Tells the log, the subscribers and tracebacks what became of each save."""

from __future__ import annotations

import linecache
import time
from collections.abc import Mapping

from hotplug.base import log, reports
from hotplug.base.errors import Problem
from hotplug.base.origin import source_lines
from hotplug.base.text import some
from hotplug.concurrency import threads
from hotplug.extensions.inplace import live, memos, supervision
from hotplug.extensions.inplace.dependents import Dependents
from hotplug.extensions.inplace.modules import ImportedFile
from hotplug.extensions.inplace.plan import PatchPlan
from hotplug.host.engine import Engine
from hotplug.host.events import Event, Kind
from hotplug.patching import running


def applied(plan: PatchPlan) -> None:
    names = some(dict.fromkeys(plan.names))
    log.info(f"{plan.file.name}: patched{f' ({names})' if names else ''}")


def patched(engine: Engine, file: ImportedFile) -> None:
    _publish(engine, "patched", file)


def restored(engine: Engine, file: ImportedFile) -> None:
    _publish(engine, "restored", file)
    log.info(f"{file.name}: back as it was")


def refused(engine: Engine, file: ImportedFile, problem: Problem) -> None:
    _publish(engine, "failed", file)
    headline = f"{file.name}: not patched ({problem.reason}), the old code keeps running"
    log.error(reports.render(headline, problem), in_status=True)
    if problem.reason == "restart-needed":
        supervision.ask_for_restart()


def held_back(
    engine: Engine, files: list[ImportedFile], problems: Mapping[ImportedFile, Problem]
) -> None:
    """Report the files that could be patched, but for the others that were saved with them."""
    problem = problem_of_the_rest(problems)
    for file in files:
        _publish(engine, "failed", file)
    headline = f"{some(file.name for file in files)}: not patched ({problem.reason})"
    log.error(reports.render(f"{headline}, the old code keeps running", problem), in_status=True)
    if problem.reason == "restart-needed":
        supervision.ask_for_restart()


def problem_of_the_rest(problems: Mapping[ImportedFile, Problem]) -> Problem:
    """Return the problem of a file that was saved together with these refused ones."""
    why = f"saved together with {some(file.name for file in problems)}, which cannot be patched"
    reasons = {problem.reason for problem in problems.values()}
    if reasons <= {"syntax", "untrusted"}:
        return Problem(min(reasons), f"{why}; mend that, and the whole save is tried again")
    return Problem("restart-needed", f"{why}; undo or mend that, or restart the program")


def mixed(patched: list[ImportedFile], stale: list[ImportedFile]) -> None:
    new, old = (some(file.name for file in files) for files in (patched, stale))
    log.warning(
        f"the program runs the new {new} with the old {old}, which changed a moment apart; "
        "if they belong together, undo both or restart the program"
    )


def what_a_patch_missed(plan: PatchPlan, dependents: Dependents) -> None:
    """Warn of each thing that goes on with the old code or its results."""
    notes = list(dict.fromkeys(plan.notes))
    if kept := sorted(set(memos.kept_results(plan, dependents))):
        notes.append(
            f"{some(kept, 3)}; the results that are kept already stay, so if those matter, "
            "restart the program"
        )
    if captures := list(memos.captured_models(plan, dependents)):
        notes.append(
            f"a model that {some(captures, 3)} has already recorded keeps the old code; "
            "if that matters, restart the program"
        )
    names = [item.name for item in plan.edit.added if not item.context.classes]
    names += [match.new.name for match in plan.edit.constants]
    if names and (use := plan.new.usage.top_level_read("globals")):
        notes.append(
            f"top-level code at {plan.new.place(use.line)} reads globals(), and what it has made "
            f"of them does not follow {some(names)}; if that matters, restart the program"
        )
    is_start_up_code = any(
        not Dependents(plan.files, [each]).may_run_again for each in dependents.finished_calls
    )
    if live.running_scripts() < plan.running_scripts:
        return  # The new code has ended the script, whose calls only now seem to be over.
    for function, caller in dependents.finished_calls.items():
        notes.append(
            f"{caller} has called {function.qualname}(), and it does not run "
            "again; if what that call did matters, restart the program"
        )
    for note in notes:
        log.warning(f"{plan.file.name}: {note}")
    if is_start_up_code:
        supervision.ask_for_restart()  # Nothing will ever run the new code.
    calls, deadline = running.RunningCalls(plan.outdated), time.monotonic() + running.LONG_CALL
    while (remaining := calls.remaining()) and time.monotonic() < deadline:
        threads.sleep(0.002)
    for code in remaining:
        log.warning(running.still_running(code, "keeps its old code"))


def pin_lines(file: ImportedFile) -> None:
    """Have tracebacks and `inspect` show the text that serves, whatever is on disk."""
    if source := file.serving:
        lines = source_lines(source.data)
        linecache.cache[source.path] = len(source.data), None, lines, source.path


def _publish(engine: Engine, kind: Kind, file: ImportedFile) -> None:
    event = Event(kind, file.name, file.patches, time.time(), file.problem)
    with engine.state.lock:
        engine.runtime.publisher.announce(event)
