"""Joins Chrome traces, hotplug's and others', into one timeline."""

from __future__ import annotations

import gzip
import json
import math
import zlib
from pathlib import Path
from typing import Any, NamedTuple

from hotplug.base.errors import HotplugError
from hotplug.instruments.profile.formats.chrome import BASE, TraceEvent

_EPOCH_US = 10**15
"""A timestamp above this counts from 1970, as those of older versions of torch do."""
_LINKED = frozenset("stfbneSTpF")
"""The phases of flow and async events, whose `id` must stay apart from other files'."""


class ChromeTrace(NamedTuple):
    """The events of one trace file, with the timestamp of its first event."""

    path: Path
    events: list[TraceEvent]
    base: int | None
    """The Unix time in microseconds at which its `ts` is 0, if the file tells."""
    first: float


class NotATrace(HotplugError):
    """A file that is valid JSON, but of another kind."""


def gather(paths: list[Path], output: Path) -> list[ChromeTrace]:
    """Read the files, and the traces in the folders and below. Each file counts once."""
    found: dict[Path, ChromeTrace] = {}
    for path in paths:
        if not path.is_dir():
            found[path.resolve()] = read(path)
            continue
        for file in sorted([*path.rglob("*.json"), *path.rglob("*.json.gz")]):
            if file.is_file() and file.resolve() != output.resolve():
                try:
                    found[file.resolve()] = read(file)
                except NotATrace:
                    continue
    if not found:
        raise HotplugError(
            f"no Chrome trace is in {', '.join(map(str, paths))}; "
            "write one with `hotplug profile -f chrome`"
        )
    return list(found.values())


def read(path: Path) -> ChromeTrace:
    document = _load(path)
    events = document.get("traceEvents") if isinstance(document, dict) else document
    if not isinstance(events, list) or not all(isinstance(e, dict) and "ph" in e for e in events):
        raise NotATrace(f"{path} is not a Chrome trace: it has no list of traceEvents")
    for event in events:
        if not _is_time(event.get("ts", 0)):
            raise HotplugError(f"{path} has an event whose ts is {event['ts']!r}, not a number")
    first = min((e["ts"] for e in events if "ts" in e and e["ph"] != "M"), default=0)
    base = document.get(BASE) if isinstance(document, dict) else None
    if isinstance(base, int):
        return ChromeTrace(path, events, base // 1000, first)
    return ChromeTrace(path, events, 0 if first > _EPOCH_US else None, first)


def join(traces: list[ChromeTrace]) -> bytes:
    """Merge traces by the times that they state. Those that state none begin with the earliest."""
    origin = min((t.base + math.floor(t.first) for t in traces if t.base is not None), default=0)
    merged: list[TraceEvent] = []
    taken: set[int] = set()
    links: dict[tuple[int, str], int] = {}
    for index, trace in enumerate(traces):
        shift = -trace.first if trace.base is None else trace.base - origin
        pids = _own_pids(trace, taken)
        names = {pid: str(pid) for pid in pids}
        for event in trace.events:
            pid = str(event.get("pid", 0))
            if event["ph"] == "M" and event.get("name") == "process_name":
                details = event.get("args")
                names[pid] = str(details.get("name", pid)) if isinstance(details, dict) else pid
                continue
            moved = event | {"pid": pids[pid]}
            if "ts" in event:
                moved["ts"] = 0 if event["ph"] == "M" else round(event["ts"] + shift, 3)
            if "id" in event and str(event["ph"]) in _LINKED:
                moved["id"] = links.setdefault((index, str(event["id"])), len(links) + 1)
            merged.append(moved)
        for pid, name in names.items():
            label = {"name": f"{name} ({trace.path})"}
            merged.append({"ph": "M", "name": "process_name", "pid": pids[pid], "args": label})
    other = {"exporter": "hotplug", "version": 1}
    document = {"traceEvents": merged, "displayTimeUnit": "ms", "otherData": other}
    return json.dumps(document | ({BASE: origin * 1000} if origin else {})).encode()


def _own_pids(trace: ChromeTrace, taken: set[int]) -> dict[str, int]:
    """Give a file's processes pids of their own. Each keeps its number unless that is taken."""
    pids = {}
    for pid in dict.fromkeys(str(event.get("pid", 0)) for event in trace.events):
        number = int(pid) if pid.isdecimal() else 1
        while number in taken:
            number += 1
        taken.add(number)
        pids[pid] = number
    return pids


def _is_time(value: object) -> bool:
    return isinstance(value, int | float) and abs(value) < 1e19


def _load(path: Path) -> Any:
    try:
        data = path.read_bytes()
        data = (gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data).strip()
        # The format allows a list that is never closed.
        if data.startswith(b"[") and not data.endswith(b"]"):
            data = data.rstrip(b",") + b"]"
        return json.loads(data.decode("utf-8-sig", "replace"), strict=False)
    except OSError as error:
        raise HotplugError(f"cannot read {path} ({error.strerror or error})") from None
    except (ValueError, EOFError, RecursionError, zlib.error) as error:
        raise HotplugError(f"{path} is not whole JSON ({error}); mend it or leave it out") from None
