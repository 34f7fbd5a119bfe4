"""The operation behind `history`. The command compares the texts, to spare the program that."""

from __future__ import annotations

from typing import Any

from hotplug.base.errors import HotplugError
from hotplug.base.origin import DecryptedSource, source_lines
from hotplug.control.server.request import Request
from hotplug.host import operations
from hotplug.host.engine import Engine
from hotplug.host.state.history import GoodSource
from hotplug.host.state.host_state import HostState
from hotplug.sources.unit import SourceFile

_MAX_TEXT_BYTES = 1 << 20


def history(engine: Engine, request: Request) -> list[dict[str, Any]]:
    """List a plugin's sources, newest first. With `texts`, add the files that each changed."""
    name, state = request.get("name", str), engine.state
    operations.expect_plugin(engine, name)
    with state.lock:
        record = state.records.get(name)
        sources = record.good if record else []
        serving = sources[-1] if sources and record and record.serving else None
    rows = [
        {"sha256": each.sha256, "time": each.time, "serving": each is serving}
        | {"plugin_sha256": each.plugin_sha256, "units": each.digests}
        for each in sources
    ]
    if request.get("texts", bool, False):
        for row, before, after in zip(rows[1:], sources, sources[1:], strict=False):
            row |= _compared(state, name, before, after)
    return rows[::-1]


def _compared(state: HostState, name: str, before: GoodSource, after: GoodSource) -> dict[str, Any]:
    try:
        old, new = _files(state, name, before), _files(state, name, after)
    except HotplugError as error:
        return {"unavailable": str(error)}
    pairs = ((path, old.get(path), new.get(path)) for path in sorted(old.keys() | new.keys()))
    return {"files": [_change(path, *files) for path, *files in pairs if files[0] != files[1]]}


def _files(state: HostState, name: str, source: GoodSource) -> dict[str, SourceFile]:
    files = (file for unit in state.units_of(name, source).values() for file in unit.files.values())
    return {file.path: file for file in files if not file.is_namespace}


def _change(path: str, *files: SourceFile | None) -> dict[str, Any]:
    """Describe one file before and after. A file that is absent has `None` for its lines."""
    for data in (file.data for file in files if file):
        if why := _why_withheld(data):
            return {"path": path, "withheld": why}
    before, after = (file and source_lines(file.data) for file in files)
    return {"path": path, "before": before, "after": after}


def _why_withheld(data: bytes) -> str | None:
    if isinstance(data, DecryptedSource):
        return "it is encrypted"
    if len(data) > _MAX_TEXT_BYTES:
        return "it is over 1 MiB"
    return "it is not text" if b"\0" in data else None
