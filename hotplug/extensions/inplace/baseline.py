"""Works out what a module was imported from, if that happened before hotplug began to record."""

from __future__ import annotations

import contextlib
import dis
import importlib.util
import marshal
from collections.abc import Iterator
from types import CodeType

from hotplug.base import log
from hotplug.base.processes import process_start
from hotplug.extensions.inplace import codes, live
from hotplug.extensions.inplace.live import Namespace
from hotplug.extensions.inplace.outline import Item
from hotplug.extensions.inplace.source import FileVersion
from hotplug.patching import layers, running

_BYTECODE_HEADER = 16
_SET_BY_THE_COMPILER = ("__firstlineno__", "__static_attributes__")


def reconstruct(disk: FileVersion, changed_at: float, namespace: Namespace) -> FileVersion | None:
    """Return a source that stands for what was imported, or `None` if there is no telling.

    If only function bodies have changed since, that is the text on disk with the imported code.
    """
    if changed_at < process_start():
        return disk
    try:
        compiled = disk.code
    except (SyntaxError, ValueError):
        return None
    functions = live.functions_by_name(namespace)
    serving = {layers.original_code(function) for function in functions}
    serving = {code for code in serving if code.co_filename == disk.path}
    for imported in _imported_code(disk.path, namespace):
        if serving <= set(codes.walk(imported)):
            if imported == compiled:
                return disk
            if _same_top_level(imported, compiled):
                return EarlierBodies(disk.path, disk.data, imported)
            return None
    constants = [item for item in disk.outline.items.values() if item.kind == "constant"]
    if serving <= set(codes.walk(compiled)) and all(_holds(namespace, c) for c in constants):
        _warn_of_doubt(disk.path)
        return disk
    return None


class EarlierBodies(FileVersion):
    """The text on disk, with the code of an earlier version that had other function bodies."""


def _imported_code(path: str, namespace: Namespace) -> Iterator[CodeType]:
    """Yield what may be the module's code: that of its running frame, and that of its `.pyc`."""
    for frame in running.frames():
        if frame.f_globals is namespace and frame.f_code.co_name == "<module>":
            yield frame.f_code
    if namespace.get("__spec__") is None:
        return
    with contextlib.suppress(OSError, ValueError, EOFError, TypeError):
        with open(importlib.util.cache_from_source(path), "rb") as file:
            data = file.read()
        if data.startswith(importlib.util.MAGIC_NUMBER):
            yield marshal.loads(data[_BYTECODE_HEADER:])


def _same_top_level(one: CodeType, other: CodeType) -> bool:
    return _steps(one) == _steps(other)


def _steps(code: CodeType) -> object:
    """Describe what code does as it is imported. Of a function, that is only how it is called."""
    if codes.is_named_function(code):
        return code.co_name, codes.parameters(code), code.co_flags & layers.KINDS
    steps: list[object] = []
    for step in dis.get_instructions(code):
        if step.opname == "STORE_NAME" and step.argval in _SET_BY_THE_COMPILER:
            steps.pop()
        elif type(step.argval) is CodeType:
            steps.append(_steps(step.argval))
        elif step.opname != "NOP":
            steps.append((step.opname, repr(step.argval)))
    return steps


def _holds(namespace: Namespace, constant: Item) -> bool:
    """Whether a constant has its value. One in lower case, or a container, may be a variable."""
    value = live.evaluate(constant.node.value, {})
    if not constant.name.isupper() or isinstance(value, list | dict | set):
        return True
    return live.is_same_literal(namespace.get(constant.name), value)


def _warn_of_doubt(path: str) -> None:
    log.warning(
        f"{log.short_path(path)}: the file is newer than this process, and was imported before the "
        "host started; its functions and constants are up to date, but if other top-level code "
        "was edited meanwhile, restart the program"
    )
