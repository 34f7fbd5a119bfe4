"""Chrome's trace events, for Perfetto and chrome://tracing: one timeline for each thread."""

from __future__ import annotations

import functools
import json
from collections.abc import Callable, Iterator
from typing import Any

from hotplug.instruments.profile.formats.naming import function_names
from hotplug.instruments.profile.model import ROOT, Frame, Profile, Track

BASE = "baseTimeNanoseconds"
"""The Unix time that `ts` counts from. torch's traces have the same field."""

TraceEvent = dict[str, Any]


def render(profile: Profile) -> bytes:
    name = function_names(profile)
    pids = _own_pids(profile)
    events = [
        {"ph": "M", "name": "process_name", "pid": pid, "tid": 0, "args": {"name": process}}
        for process, pid in pids.items()
    ]
    for track in profile.tracks:
        where = {"pid": pids[track.process], "tid": track.id}
        events.append({"ph": "M", "name": "thread_name", **where, "args": {"name": track.name}})
        bars = sorted(_bars(profile, track), key=lambda bar: (bar[0], -bar[1], bar[2]))
        events += [_event(frame, name, begin, end) | where for begin, end, _, frame in bars]
    document = {
        "traceEvents": events,
        "displayTimeUnit": "ms",
        BASE: round(profile.started * 1e6) * 1000,
        "otherData": {"exporter": "hotplug", "version": 1, "mode": profile.mode},
    }
    return json.dumps(document, separators=(",", ":")).encode()


def _own_pids(profile: Profile) -> dict[str, int]:
    """Give each process a number of its own. Those of different machines may have the same pid."""
    pids: dict[str, int] = {}
    last = 0
    for pid, process in sorted({(track.pid, track.process) for track in profile.tracks}):
        last = pids[process] = max(pid, last + 1)
    return pids


def _bars(profile: Profile, track: Track) -> Iterator[tuple[int, int, int, Frame]]:
    """Yield the begin, end, depth and frame of each bar.

    Times are whole microseconds, so that rounding cannot upset the nesting.
    """
    frames_of = functools.cache(profile.frames_of)
    by_line = profile.mode == "operator"
    opened: list[tuple[Frame, int]] = []
    end = 0
    for start, length, stack in [*track.slices, (0.0, 0.0, ROOT)]:
        begin = max(round(start * 1e6), end)
        frames = [frame if by_line else frame.whole() for frame in frames_of(stack)]
        same = 0
        while begin - end <= 1 and same < min(len(frames), len(opened)):
            if frames[same] != opened[same][0]:
                break
            same += 1
        while len(opened) > same:
            frame, since = opened.pop()
            yield since, end, len(opened), frame
        opened += [(frame, begin) for frame in frames[same:]]
        end = max(round((start + length) * 1e6), begin)


def _event(frame: Frame, name: Callable[[Frame], str], begin: int, end: int) -> TraceEvent:
    details: TraceEvent = {"file": frame.file, "line": frame.line} if frame.file else {}
    if frame.plugin:
        details |= {"plugin": frame.plugin, "generation": frame.generation}
    timing = {"ts": begin, "dur": end - begin}
    return {"ph": "X", "name": name(frame), "cat": frame.kind, **timing, "args": details}
