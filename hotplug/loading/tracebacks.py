"""Makes Python's reports of uncaught exceptions show the lines that ran.

The default hooks read each line from the file on disk or, from Python 3.13, from the newest
generation. Ours take their place, but leave the printing to them unless a file has changed.
"""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterator
from types import CodeType, TracebackType
from typing import TYPE_CHECKING, Any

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


def _report_ignored(details: Any) -> None:
    heading = details.err_msg or "Exception ignored in"
    if details.object is not None:
        heading += f": {getattr(details.object, '__qualname__', type(details.object).__name__)}"
    if not _print(heading + "\n", details.exc_value):
        sys.__unraisablehook__(details)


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
    except Exception:  # Python's own hook copes with a lost stderr and a half-ended interpreter.
        return False
    return True


def _passes_changed_file(error: BaseException) -> bool:
    errors = [error]
    files: set[tuple[Origin | None, CodeType]] = set()
    for each in errors:
        files.update(_origins(each))
        linked = (each.__cause__, each.__context__, *_members(each))
        errors += [e for e in linked if e is not None and not any(e is seen for seen in errors)]
    return any(
        _has_changed(origin, code.co_filename) if origin else _own_lines(code)
        for origin, code in files
    )


def _own_lines(code: CodeType) -> list[str] | None:
    return next(filter(None, (source(code) for source in line_sources)), None)


def _origins(error: BaseException) -> Iterator[tuple[Origin | None, CodeType]]:
    """Yield the generation and the code of each frame in a traceback, outermost first."""
    link = error.__traceback__
    while link:
        yield origin_of(link.tb_frame.f_globals), link.tb_frame.f_code
        link = link.tb_next


def _members(error: BaseException) -> tuple[BaseException, ...]:
    return error.exceptions if isinstance(error, BaseExceptionGroup) else ()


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
    errors = (error.__cause__, error.__context__, *_members(error))
    for linked_report, linked_error in zip(reports, errors, strict=False):
        if linked_report is not None and linked_error is not None:
            _use_loaded_lines(linked_report, linked_error)


def _with_line(frame: FrameSummary, lines: list[str]) -> FrameSummary:
    number = frame.lineno or 0
    text = "".join(lines[number - 1 : number])
    return type(frame)(frame.filename, number, frame.name, line=text)
