"""Makes Python's reports of uncaught exceptions show the lines that ran.

The default hooks read each line from the file on disk or, from Python 3.13, from the newest
generation. Ours take their place, but leave the printing to them unless a file has changed.
"""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterator
from types import CodeType, CoroutineType, FunctionType, GeneratorType, MethodType, TracebackType
from typing import TYPE_CHECKING, Any

from hotplug.base import exceptions
from hotplug.base.origin import Origin, origin_of

if TYPE_CHECKING:
    from traceback import FrameSummary, TracebackException

line_sources: list[Callable[[CodeType], list[str] | None]] = []
"""Each gives the lines of the program's own code, if it knows that the file has been saved."""


def install() -> None:
    """Replace each of the three hooks, unless the program has set its own."""
    if sys.excepthook is sys.__excepthook__:
        sys.excepthook = _report_uncaught
    if threading.excepthook is threading.__excepthook__:
        threading.excepthook = _report_in_thread
    if sys.unraisablehook is sys.__unraisablehook__:
        sys.unraisablehook = _report_ignored


def _report_uncaught(
    kind: type[BaseException], error: BaseException, frames: TracebackType | None
) -> None:
    if not _print("", error):
        sys.__excepthook__(kind, error, frames)


def _report_in_thread(details: threading.ExceptHookArgs) -> None:
    heading = f"Exception in thread {(details.thread or threading.current_thread()).name}:\n"
    if details.exc_type is SystemExit or not _print(heading, details.exc_value):
        threading.__excepthook__(details)


def _report_ignored(
    details: Any,
    is_finalizing: Callable[[], bool] = sys.is_finalizing,
    pythons_hook: Callable[[Any], object] = sys.__unraisablehook__,
) -> None:
    if is_finalizing():  # Python may have cleared this module's globals by now.
        pythons_hook(details)
        return
    heading = details.err_msg or "Exception ignored in"
    if details.object is not None:
        # Any other object may be a proxy, whose attributes run code or raise.
        is_named = type(details.object) in (FunctionType, MethodType, GeneratorType, CoroutineType)
        named = details.object if is_named else type(details.object)
        heading += f": {getattr(named, '__qualname__', '?')}"
    if not _print(heading + "\n", details.exc_value):
        pythons_hook(details)


def _print(heading: str, error: BaseException | None) -> bool:
    """Print the report if it passes through a file that has changed, and say whether it did."""
    try:
        if error is None or not _passes_changed_file(error):
            return False
        import traceback

        report = traceback.TracebackException.from_exception(error)
        _use_loaded_lines(report, error)
        sys.stderr.write(heading + "".join(report.format()))
        sys.stderr.flush()
    except BaseException:  # Python's hook copes with odd errors, a lost stderr and its own exit.
        return False
    return True


def _passes_changed_file(error: BaseException) -> bool:
    errors, seen = [error], {id(error)}
    files: set[tuple[Origin | None, CodeType]] = set()
    for each in errors:
        files.update(_origins(each))
        new = {id(e): e for e in _linked(each) if e is not None and id(e) not in seen}
        seen.update(new)
        errors += new.values()
    return any(
        _has_changed(origin, code.co_filename) if origin else _own_lines(code)
        for origin, code in files
    )


def _own_lines(code: CodeType) -> list[str] | None:
    return next(filter(None, (source(code) for source in line_sources)), None)


def _origins(error: BaseException) -> Iterator[tuple[Origin | None, CodeType]]:
    """Yield the generation and the code of each frame in a traceback, outermost first."""
    for frame, _ in exceptions.frames_of(error):
        yield origin_of(frame.f_globals), frame.f_code


def _linked(error: BaseException) -> tuple[BaseException | None, ...]:
    return exceptions.cause_of(error), exceptions.context_of(error), *exceptions.members_of(error)


def _has_changed(origin: Origin, path: str) -> bool:
    if path not in origin.sources:
        return False
    try:
        with open(path, "rb") as file:
            return file.read() != origin.sources[path]
    except OSError:
        return True


def _use_loaded_lines(report: TracebackException, error: BaseException) -> None:
    frames = zip(report.stack, _origins(error), strict=False)
    for index, (frame, (origin, code)) in enumerate(frames):
        lines = origin.lines(frame.filename) if origin else _own_lines(code)
        if lines is not None and frame.lineno:
            report.stack[index] = _with_line(frame, lines)
    reports = (report.__cause__, report.__context__, *(report.exceptions or ()))
    for linked_report, linked_error in zip(reports, _linked(error), strict=False):
        if linked_report is not None and linked_error is not None:
            _use_loaded_lines(linked_report, linked_error)


def _with_line(frame: FrameSummary, lines: list[str]) -> FrameSummary:
    number = frame.lineno or 0
    text = "".join(lines[number - 1 : number])
    return type(frame)(frame.filename, number, frame.name, line=text)
