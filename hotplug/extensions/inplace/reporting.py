"""Tells the log, the subscribers and tracebacks what became of each save."""

from __future__ import annotations

import linecache
import time

from hotplug.base import log, reports
from hotplug.base.errors import Problem
from hotplug.base.text import some
from hotplug.concurrency import threads
from hotplug.extensions.inplace import supervision
from hotplug.extensions.inplace.dependents import Dependents
from hotplug.extensions.inplace.modules import ImportedFile
from hotplug.extensions.inplace.plan import Plan
from hotplug.extensions.inplace.source import lines_of
from hotplug.host.engine import Engine
from hotplug.host.events import Event, Kind
from hotplug.patching import running


def applied(plan: Plan) -> None:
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


def what_a_patch_missed(plan: Plan, dependents: Dependents) -> None:
    """Warn of each thing that goes on with the old code or its results."""
    notes = list(dict.fromkeys(plan.notes))
    for function, caller in dependents.finished_calls.items():
        notes.append(
            f"{caller} has called {function.qualname}(), and it does not run "
            "again; if what that call did matters, restart the program"
        )
    for note in notes:
        log.warning(f"{plan.file.name}: {note}")
    if any(not Dependents(plan.files, [each]).may_run_again for each in dependents.finished_calls):
        supervision.ask_for_restart()  # Nothing will ever run the new code.
    calls, deadline = running.RunningCalls(plan.outdated), time.monotonic() + running.LONG_CALL
    while (remaining := calls.remaining()) and time.monotonic() < deadline:
        threads.sleep(0.002)
    for code in remaining:
        log.warning(running.still_running(code, "keeps its old code"))


def pin_lines(file: ImportedFile) -> None:
    """Have tracebacks and `inspect` show the text that serves, whatever is on disk."""
    if source := file.serving:
        linecache.cache[source.path] = len(source.data), None, lines_of(source.data), source.path


def _publish(engine: Engine, kind: Kind, file: ImportedFile) -> None:
    event = Event(kind, file.name, file.patches, time.time(), file.problem)
    with engine.state.lock:
        engine.runtime.publisher.announce(event)
